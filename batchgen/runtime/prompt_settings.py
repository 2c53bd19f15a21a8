"""Resolves the settings that build prompts against the input's columns. It needs no model."""

import json
import os
import re
from pathlib import Path
from typing import Any

import pyarrow as pa

from batchgen.errors import Refusal
from batchgen.inputs import columns
from batchgen.inputs.draws import named_files
from batchgen.inputs.text_files import read_text
from batchgen.prompts.builder import INDICES
from batchgen.prompts.template import PromptTemplate
from batchgen.prompts.variants import read_variants
from batchgen.settings import TextSettings
from batchgen.settings.declaration import flag_of

# Each of these names a column, or a path in one.
COLUMN_SETTINGS = (
    *("max_tokens_column", "temperature_column", "seed_column", "tools_column"),
    "json_schema_column",
)
JINJA = re.compile(r"\{[{%]")
FILE_NAME = re.compile(r"[^\s{]+\.[a-z]\w{0,6}")


def check_exclusive(text: TextSettings, *groups: tuple[str, ...]) -> None:
    """Of the settings in a group, at most one may be given."""
    for group in groups:
        if len(given := [flag_of(name) for name in group if getattr(text, name)]) > 1:
            raise Refusal(f"{' and '.join(given)} can't be used together.")


def read_template(text: TextSettings, setting: str) -> str | None:
    """A setting's own text, or that of the file which it names."""
    source: str | None = getattr(text, setting)
    if source is None or not os.path.isfile(source):  # noqa: PTH113 (no error for a long text)
        return source
    if not (source := read_text(Path(source))).strip():
        raise Refusal(f"{flag_of(setting)} names an empty file.")
    return source


def most_rows(text: TextSettings) -> int | None:
    """The recipe's `max_examples`. `--rows` is a limit on an input that has no end."""
    variants = len(read_variants(text.prompt_variants)) if text.prompt_variants else 1
    return min(filter(None, (text.max_examples, text.rows and text.rows * variants)), default=None)


def resolve_prompt(text: TextSettings, schema: pa.Schema) -> dict[str, Any]:
    """The recipe's values that say what is read of a row. `schema` is the job's final input."""
    check_exclusive(
        text,
        ("prompt_column", "prompt_template", "prompt_variants"),
        ("system_prompt", "system_template"),
    )
    values: dict[str, Any] = {
        s: read_template(text, s) for s in ("prompt_template", "system_template")
    }
    variants = read_variants(text.prompt_variants) if text.prompt_variants else {}
    prompts = {f"--prompt-variants {name}": source for name, source in variants.items()}
    if values["prompt_template"] is not None:
        prompts["--prompt-template"] = values["prompt_template"]
    used = _system_columns(text, values["system_template"], schema)
    for flag, source in prompts.items():
        used = used + _prompt_columns(text, flag, source, schema, values["system_template"])
    column, named = None, {flag_of(s): name for s in COLUMN_SETTINGS if (name := getattr(text, s))}
    if text.rollout is not None:
        used = [field.name for field in columns.own_fields(schema)]
    elif not prompts:
        if text.rows and text.prompt_column is None:
            raise Refusal("--rows needs --prompt-template, --prompt-variants or --rollout.")
        used = [*used, column := columns.choose_column(schema, text.prompt_column)]
    for flag, name in named.items():
        columns.field_at(schema, name, flag)
    return values | {
        "prompt_column": column,
        "prompt_variants": json.dumps(variants) if variants else None,
        "document_column": _document(text, schema, used),
        "derived_columns": tuple(sorted({*used, *named.values()} - {*schema.names})),
        "keep_columns": _kept_columns(text, schema),
    }


def _template_columns(flag: str, template: PromptTemplate, schema: pa.Schema) -> list[str]:
    columns.require_columns(schema, (n for n in template.columns if n not in INDICES), flag)
    return template.columns


def _system_columns(text: TextSettings, source: str | None, schema: pa.Schema) -> list[str]:
    if source is None:
        return []
    if source == text.system_template and not JINJA.search(source):
        raise Refusal(
            "--system-template is neither a file's name nor a template, as in 'Be {{ role }}'. "
            "For fixed text, give --system-prompt."
        )
    template = PromptTemplate(source, flag="--system-template")
    if template.builds_chat:
        raise Refusal("--system-template is one turn. Message blocks go in --prompt-template.")
    return _template_columns("--system-template", template, schema)


def _prompt_columns(
    text: TextSettings, flag: str, source: str, schema: pa.Schema, system: str | None
) -> list[str]:
    """A template that would give every row of an input one prompt is probably a mistake."""
    template = PromptTemplate(source, flag=flag)
    needs_no_column = text.rows or (system and PromptTemplate(system).columns)
    if not template.columns and (not needs_no_column or FILE_NAME.fullmatch(source)):
        what = "is not" if text.prompt_variants else "is neither a file's name nor"
        raise Refusal(
            f"{flag} {what} a template that uses a column, as in 'Summarise: {{{{ text }}}}'."
        )
    return _template_columns(flag, template, schema)


def _added_columns(text: TextSettings, schema: pa.Schema) -> list[str]:
    added = [*named_files(text.draw), *(columns.PIECE_COLUMNS if text.split_tokens else ())]
    if text.prompt_variants:
        own = f"{text.output_column}_{columns.VARIANT}"
        added.append(own if text.output_column and own in schema.names else columns.VARIANT)
    return added


def _document(text: TextSettings, schema: pa.Schema, used: list[str]) -> str | None:
    if not (text.truncate_documents or text.split_tokens):
        return None
    used, added = list(dict.fromkeys(used)), _added_columns(text, schema)
    # A drawn text is the document only if it is named as that.
    candidates = [name for name in used if name not in added or name == text.document_column]
    return columns.choose_document(schema, candidates or used, text.document_column)


def _kept_columns(text: TextSettings, schema: pa.Schema) -> tuple[str, ...] | None:
    if text.keep_columns is None and not text.rows:
        return None
    names = {name.strip() for name in (text.keep_columns or "").split(",")} - {""}
    columns.require_columns(schema, names, "--keep-columns")
    return tuple(sorted(names.union(_added_columns(text, schema))))
