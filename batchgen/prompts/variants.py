"""Reads `--prompt-variants`: templates by name."""

import json
from collections import Counter
from pathlib import Path
from typing import Any

import yaml

from batchgen.errors import Refusal
from batchgen.inputs.text_files import read_text

FLAG = "--prompt-variants"
QUOTE = "Put a template in quotes, or on the lines after `name: |`."


def read_variants(value: str) -> dict[str, str]:
    """`value` is the mapping as JSON, or the name of a file that holds it as YAML or JSON."""
    text = value if value.lstrip().startswith("{") else read_text(Path(value))
    try:
        # YAML is not quite a superset: it takes JSON's escaped surrogate pair for two characters.
        pairs = json.loads(text, object_pairs_hook=tuple)
    except (ValueError, RecursionError):
        pairs = _yaml_pairs(text)
    if not (pairs and isinstance(pairs, tuple)):
        raise Refusal(
            f"{FLAG} must map names to templates, as in `brief: 'Sum up {{{{ text }}}}'`."
        )
    for name, template in pairs:
        if not (isinstance(name, str) and name.strip() and name.isprintable()):
            raise Refusal(f"{FLAG} has a name that is empty, or is not a line of text.")
        if not (isinstance(template, str) and template.strip()):
            raise Refusal(f"In {FLAG}, {name!r} is empty or is not text. {QUOTE}")
    name, count = Counter(name for name, _ in pairs).most_common(1)[0]
    if count > 1:
        raise Refusal(f"{FLAG} has the name {name!r} twice.")
    return dict(pairs)


def _yaml_pairs(text: str) -> tuple[tuple[Any, Any], ...]:
    """Names and templates stay text, though YAML would read `no` as false and 1.10 as 1.1."""
    try:
        root = yaml.compose(text, yaml.SafeLoader)
    except (yaml.YAMLError, RecursionError) as error:
        raise Refusal(f"Can't read {FLAG} as YAML: {error}\n{QUOTE}") from error
    pairs = root.value if isinstance(root, yaml.MappingNode) else ()
    return tuple((key.value, node.value) for key, node in pairs)
