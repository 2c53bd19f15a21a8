"""Renders the Jinja templates of the report and the dataset card."""

from dataclasses import fields
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined, select_autoescape

from batchgen.settings import Recipe
from batchgen.store.manifest import Manifest

ALWAYS_SHOWN = ("temperature", "top_p", "seed", "n")


def render(template: str, **values: Any) -> str:
    environment = Environment(
        loader=PackageLoader("batchgen.results"),
        autoescape=select_autoescape(["html.jinja"]),
        undefined=StrictUndefined,
        trim_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters["grouped"] = "{:,.0f}".format
    return environment.get_template(template).render(values)


def describe_settings(manifest: Manifest) -> dict[str, Any]:
    """List the model and the settings in use. A local model's path is private, so only its name."""
    model, recipe = manifest.model, manifest.recipe
    settings = {
        "model": model.name if model.commit else Path(model.name).name,
        "revision": model.commit,
        "weights_fingerprint": model.weights,
    }
    unset = Recipe(max_model_len=0)
    for field in fields(recipe):
        value = getattr(recipe, field.name)
        if field.name == "chat_template" or (field.name == "tool_use_template" and value):
            settings[field.name] = "the model's" if value else "none"
        elif field.name in ALWAYS_SHOWN or value != getattr(unset, field.name):
            settings[field.name] = value
    return {name: value for name, value in settings.items() if value is not None}
