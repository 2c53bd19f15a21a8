"""Reads a flat YAML file of settings: a job file or a site profile."""

import difflib
from collections.abc import Collection
from pathlib import Path

import yaml

from batchgen.errors import Refusal

MOST_BYTES = 2**20
NULL = "tag:yaml.org,2002:null"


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
