"""Reads flat YAML files of settings: job files and site profiles."""

import difflib
import os
from collections.abc import Collection
from pathlib import Path
from typing import Any

import yaml

from batchgen.errors import Refusal
from batchgen.settings import JOB_GROUPS
from batchgen.settings.declaration import declared

MOST_BYTES = 2**20
NULL = "tag:yaml.org,2002:null"
# One job file serves several commands, so it may also hold the flags that only one of them has.
COMMAND_KEYS = (
    *("input", "output", "gpu", "bench", "show", "input-len", "json", "site", "nodes", "time"),
    *("account", "partition", "gpus-per-node", "container", "bind", "setup", "dry-run"),
)
# What may name a file or a folder, by its Python name. `build_job` expands `input` and `output`.
PATHS = (
    *("job", "model", "draft_model", "prompt_template", "json_schema", "chat_template_kwargs"),
    *("prompt_variants", "system_template", "chat_template", "rollout"),
    *("tune_cache", "bench", "site", "container", "bind", "setup"),
)


def read_job_file(path: Path) -> dict[str, str | list[str]]:
    """By the flags' Python names. The value of a flag that may be repeated is always a list."""
    repeats = {key: key in ("input", "bind") for key in COMMAND_KEYS}
    repeats |= {s.flag.removeprefix("--"): s.repeats for s in declared(*JOB_GROUPS)}
    values = {}
    for key, value in read_mapping(path, repeats).items():
        if isinstance(value, list) and not repeats[key]:
            raise Refusal(f"{path}: `{key}` takes one value, not a list.")
        listed = [value] if repeats[key] and isinstance(value, str) else value
        name = key.replace("-", "_")
        values[name] = expand_home(name, listed)
    return values


def expand_home(name: str, value: Any) -> Any:
    """Expand ~ at the start of a setting's path, as a shell does on the command line."""
    if name not in PATHS:
        return value
    if isinstance(value, list | tuple):
        return [expand_home(name, item) for item in value]
    if not isinstance(value, str | os.PathLike):
        return value
    text: str = os.fspath(value)
    paths = text.split(",") if name == "bind" else [text]
    expanded = ",".join(map(os.path.expanduser, paths))
    # A template's own text may begin with ~ too.
    is_text = name.endswith("_template") and not os.path.isfile(expanded)  # noqa: PTH113
    return value if is_text else expanded


def read_mapping(path: Path, known: Collection[str]) -> dict[str, str | list[str]]:
    """Keys take dashes or underscores, and are returned with dashes. A null value is left out.

    Values stay text, since YAML would read a time of 2:00:00 as 7200 and the word `no` as false.
    """
    try:
        with path.open("rb") as file:
            content = file.read(MOST_BYTES + 1)
        if len(content) > MOST_BYTES:
            raise Refusal(f"{path} is over 1 MiB, too large for a file of settings.")
        root = yaml.compose(content, yaml.SafeLoader)
    except (OSError, yaml.YAMLError, RecursionError) as error:
        raise Refusal(f"Can't read {path} as YAML: {error}") from error
    if not isinstance(root, yaml.MappingNode):
        raise Refusal(f"{path} must hold `key: value` lines.")

    values: dict[str, str | list[str]] = {}
    seen = set()
    for key_node, node in root.value:
        where = f"{path}, line {key_node.start_mark.line + 1}"
        key = _text(key_node, where).replace("_", "-")
        if key not in known:
            nearest = difflib.get_close_matches(key, known, n=1, cutoff=0)[0]
            raise Refusal(f"{where}: unknown key `{key_node.value}`. The nearest is `{nearest}`.")
        if key in seen:
            raise Refusal(f"{where}: `{key}` is given twice.")
        seen.add(key)
        if isinstance(node, yaml.SequenceNode):
            values[key] = [_text(item, where) for item in node.value]
        elif node.tag != NULL:
            values[key] = _text(node, where)
    return values


def _text(node: yaml.Node, where: str) -> str:
    if not isinstance(node, yaml.ScalarNode):
        raise Refusal(f"{where}: nothing can be nested here. Quote text that has braces or colons.")
    return node.value
