"""`--job FILE.yaml`: flags as the keys of a file."""

from pathlib import Path
from typing import Any

import click


def load_job_file(context: click.Context, option: click.Parameter, path: Path | None) -> None:
    """Make the file's values the command's defaults, so that the command line wins."""
    if path is None:
        return
    from batchgen.errors import Refusal
    from batchgen.yaml_file import read_mapping

    # One file serves several commands, so each passes over the others' keys.
    root = context.find_root().command
    commands = root.commands.values() if isinstance(root, click.Group) else [root]
    options = {
        other.opts[0].removeprefix("--"): other
        for command in commands
        if option.name in (param.name for param in command.params)
        for other in command.params
        if other.expose_value
    }
    try:
        values = read_mapping(path, options)
    except Refusal as refusal:
        raise click.BadParameter(str(refusal)) from refusal

    defaults: dict[str, Any] = {}
    for key, value in values.items():
        param = options[key]
        if isinstance(value, list) and not param.multiple:
            raise click.BadParameter(f"{path}: `{key}` takes one value, not a list.")
        defaults[str(param.name)] = [value] if param.multiple and isinstance(value, str) else value
    context.default_map = defaults
