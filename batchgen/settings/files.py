"""Reads YAML files of settings: job files and site profiles."""

import difflib
import json
import math
import os
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import yaml

from batchgen.errors import Refusal
from batchgen.settings import JOB_GROUPS
from batchgen.settings.declaration import COMMA_LIST, declared
from batchgen.settings.export import ExportSettings

MOST_BYTES = 2**20
NULL, MERGE = "tag:yaml.org,2002:null", "tag:yaml.org,2002:merge"
# One job file serves several commands, so it may also hold the flags that only one of them has.
COMMAND_KEYS = (
    *("input", "output", "gpu", "bench", "show", "input-len", "json", "site", "nodes", "time"),
    *("account", "partition", "gpus-per-node", "container", "bind", "setup", "dry-run"),
    *("stages", "export"),
)
# What may name a file or a folder, by its Python name. `build_job` expands `input` and `output`.
PATHS = (
    *("job", "model", "draft_model", "prompt_template", "json_schema", "chat_template_kwargs"),
    *("prompt_variants", "system_template", "chat_template", "rollout", "draw"),
    *("tune_cache", "bench", "site", "container", "bind", "setup"),
)
JSON_KEYS = ("json-schema", "chat-template-kwargs", "prompt-variants")
JSON_NUMBER = re.compile(r"-?(0|[1-9]\d*)(\.\d+)?([eE][-+]?\d+)?", re.ASCII)
# What a key takes: a list (True), one value (False), or names to be joined by commas (None).
Keys = dict[str, bool | None]


def _keys_of(*groups: type) -> Keys:
    return {s.flag[2:]: None if s.kind is COMMA_LIST else s.repeats for s in declared(*groups)}


JOB_KEYS = {key: key in ("input", "bind") for key in COMMAND_KEYS} | _keys_of(*JOB_GROUPS)
STAGE_KEYS = {"name": False, "accept": True} | _keys_of(*JOB_GROUPS)
EXPORT_KEYS = _keys_of(ExportSettings)


def read_job_file(path: Path) -> dict[str, Any]:
    """By the flags' Python names. The value of a flag that may be repeated is always a list.

    `stages` is a list of such dicts, in which None undoes a key at the top. `export` is one.
    """
    values = _settings(_compose(path), JOB_KEYS, path)
    return {name: value for name, value in values.items() if value is not None}


def read_mapping(path: Path, known: Collection[str]) -> dict[str, str | list[str]]:
    """Keys take dashes or underscores, and are returned with dashes. A null value is left out."""
    entries = _entries(_compose(path), known, path)
    return {key: _flat(node, where) for key, node, where in entries if node.tag != NULL}


def known_key(given: str, known: Collection[str], where: str) -> str:
    """The key with dashes."""
    if (key := given.replace("_", "-")) in known:
        return key
    if key in JOB_KEYS and "accept" in known:
        raise Refusal(f"{where}: `{given}` goes at the top of the file, not in a stage.")
    nearest = difflib.get_close_matches(key, known, n=1, cutoff=0)[0]
    raise Refusal(f"{where}: unknown key `{given}`. The nearest is `{nearest}`.")


def expand_home(name: str, value: Any) -> Any:
    """Expand ~ at the start of a setting's path, as a shell does on the command line."""
    if name not in PATHS:
        return value
    if isinstance(value, list | tuple):
        return [expand_home(name, item) for item in value]
    if not isinstance(value, str | os.PathLike):
        return value
    text: str = os.fspath(value)
    if name == "draw":
        column, sign, path = text.partition("=")
        return column + sign + os.path.expanduser(path)  # noqa: PTH111
    paths = text.split(",") if name == "bind" else [text]
    expanded = ",".join(map(os.path.expanduser, paths))
    # A template's own text may begin with ~ too.
    is_text = name.endswith("_template") and not os.path.isfile(expanded)  # noqa: PTH113
    return value if is_text else expanded


def _compose(path: Path) -> yaml.Node | None:
    try:
        with path.open("rb") as file:
            content = file.read(MOST_BYTES + 1)
        if len(content) > MOST_BYTES:
            raise Refusal(f"{path} is over 1 MiB, too large for a file of settings.")
        root: yaml.Node | None = yaml.compose(content, yaml.SafeLoader)
    except (OSError, yaml.YAMLError, RecursionError) as error:
        raise Refusal(f"Can't read {path} as YAML: {error}") from error
    # An alias repeats a node, so a small file can describe a huge value, or an endless one.
    waiting, size = [root] if root else [], 0
    while waiting:
        node = waiting.pop()
        if (size := size + 16 + len(node.value)) > 16 * MOST_BYTES:
            raise Refusal(f"{path} is too large once its aliases are written out.")
        if isinstance(node, yaml.MappingNode):
            waiting += [child for pair in node.value for child in pair]
        elif isinstance(node, yaml.SequenceNode):
            waiting += node.value
        else:  # JSON escapes an emoji as a surrogate pair, which PyYAML leaves in halves.
            halves = node.value.encode("utf-16", "surrogatepass")
            node.value = halves.decode("utf-16", "surrogatepass")
    return root


def _entries(
    mapping: yaml.Node | None, known: Collection[str] | None, path: Path
) -> Iterator[tuple[str, yaml.Node, str]]:
    """Each key, its value and its place in the file. Without `known`, any key will do."""
    if not isinstance(mapping, yaml.MappingNode):
        raise Refusal(f"{_place(path, mapping) if mapping else path} must hold `key: value` lines.")
    seen = set()
    for key_node, node in mapping.value:
        key = _text(key_node, where := _place(path, key_node))
        if key_node.tag == MERGE:
            raise Refusal(f"{where}: YAML's `<<` is not supported. Write the keys out.")
        if (key := key if known is None else known_key(key, known, where)) in seen:
            raise Refusal(f"{where}: `{key}` is given twice.")
        seen.add(key)
        yield key, node, where


def _settings(mapping: yaml.Node | None, keys: Keys, path: Path) -> dict[str, Any]:
    """Values stay text, since YAML would read a time of 2:00:00 as 7200 and `no` as false."""
    values = {}
    for key, node, where in _entries(mapping, keys, path):
        value: Any
        if key == "stages":
            if not (isinstance(node, yaml.SequenceNode) and node.value):
                raise Refusal(f"{where}: `stages` takes a list, with `- name: NAME` for each.")
            value = [_settings(stage, STAGE_KEYS, path) for stage in node.value]
        elif key == "export":
            value = {} if node.tag == NULL else _settings(node, EXPORT_KEYS, path)
        elif node.tag == NULL:
            value = None
        elif key in JSON_KEYS and isinstance(node, yaml.MappingNode):
            try:
                value = json.dumps(_json(node, key, path), ensure_ascii=False)
            except RecursionError as error:
                raise Refusal(f"{where}: `{key}` is nested too deeply.") from error
        elif isinstance(value := _flat(node, where), str):
            value = [value] if keys[key] else value
        elif keys[key] is None:
            value = ",".join(value)
        elif not keys[key]:
            raise Refusal(f"{path}: `{key}` takes one value, not a list.")
        name = key.replace("-", "_")
        values[name] = expand_home(name, value)
    return values


def _json(node: yaml.Node, setting: str, path: Path) -> Any:
    """Only what JSON would read so is a number, a boolean or null. A date or `no` is text."""
    if isinstance(node, yaml.MappingNode):
        return {key: _json(child, setting, path) for key, child, _ in _entries(node, None, path)}
    if isinstance(node, yaml.SequenceNode):
        return [_json(child, setting, path) for child in node.value]
    assert isinstance(node, yaml.ScalarNode)
    word = node.value.lower()
    if node.style or setting == "prompt-variants":
        return node.value
    if node.tag == NULL:
        return None
    if word in ("true", "false") or (JSON_NUMBER.fullmatch(word) and math.isfinite(float(word))):
        return json.loads(word)
    # As text, `enable_thinking: no` would count as true.
    if setting == "chat-template-kwargs" and word in ("yes", "no", "on", "off"):
        raise Refusal(f"{_place(path, node)}: for `{word}`, write true or false, or quote it.")
    return node.value


def _flat(node: yaml.Node, where: str) -> str | list[str]:
    if isinstance(node, yaml.SequenceNode):
        return [_text(item, where) for item in node.value]
    return _text(node, where)


def _text(node: yaml.Node, where: str) -> str:
    if not isinstance(node, yaml.ScalarNode):
        raise Refusal(f"{where}: nothing can be nested here. Quote text that has braces or colons.")
    return node.value


def _place(path: Path, node: yaml.Node) -> str:
    return f"{path}, line {node.start_mark.line + 1}"
