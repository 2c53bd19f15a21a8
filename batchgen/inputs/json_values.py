"""JSON values as text, and the companion columns that hold what an Arrow type would change.

An Arrow column has one type, so 18 beside 2.5 becomes 18.0, and every object gets the keys of all.
Such a column has a companion with the JSON text of each cell that differs, and null for the others.
"""

import json
import math
import re
from collections.abc import Collection, Mapping
from contextlib import suppress
from itertools import chain
from typing import Any

COMPANION = "__batchgen_json"  # follows the name of the column that it belongs to
# Far below Python's recursion limit, so that the caller's stack never decides what can be read.
MOST_DEPTH = 200
SURROGATE = re.compile("[\ud800-\udfff]")


def _finite(text: str) -> float | None:
    return number if math.isfinite(number := float(text)) else None


# For json.JSONDecoder. NaN and the infinities are null, and so is a number such as 1e999.
FINITE: dict[str, Any] = {"parse_float": _finite, "parse_constant": _finite}
_decode = json.JSONDecoder(**FINITE).decode
_encode = json.JSONEncoder(ensure_ascii=False).encode


def load(text: str) -> Any:
    """Parse a cell's JSON. Raises ValueError if it is not valid or is nested too deeply."""
    try:
        value = _decode(text)
        if text.count("[") + text.count("{") <= MOST_DEPTH or depth_of(value) <= MOST_DEPTH:
            return value
    except RecursionError:
        pass
    raise ValueError(f"it is nested over {MOST_DEPTH} levels deep, the limit")


def dump(value: Any) -> str:
    """A companion's text. Half a surrogate pair has no UTF-8 form, so it is escaped."""
    text = _encode(value)
    return text if text.isascii() else text.encode(errors="backslashreplace").decode()


def depth_of(value: Any) -> int:
    depth, level = 0, [value]
    while level := [item for item in level if isinstance(item, dict | list)]:
        depth += 1
        level = list(chain.from_iterable(v.values() if isinstance(v, dict) else v for v in level))
    return depth


def as_text(value: Any) -> str | None:
    """A value's cell in a column of text: a string is itself, and anything else is its JSON."""
    if value is None:
        return None
    text = value if isinstance(value, str) else _encode(value)
    return text if text.isascii() else SURROGATE.sub("\ufffd", text)


def without_surrogates(value: Any) -> Any:
    """`value` itself, or a copy with U+FFFD for each half of a surrogate pair, in keys too."""
    text, replaced = SURROGATE.subn("\ufffd", _encode(value))
    return _decode(text) if replaced else value


def stands_for(cell: Any, value: Any) -> bool:
    """Whether `cell` is what a typed column makes of `value`. If not, someone has edited it."""
    if isinstance(cell, str):
        return cell == as_text(value)
    if isinstance(cell, list) and isinstance(value, list):
        return len(cell) == len(value) and all(map(stands_for, cell, value))
    if isinstance(cell, dict) and isinstance(value, dict):
        own = {as_text(key): item for key, item in value.items()}
        return all(stands_for(cell.get(key), own.get(key)) for key in cell.keys() | own.keys())
    if isinstance(cell, float) and isinstance(value, int) and value.bit_length() <= 64:
        return cell == float(value)
    return bool(cell == value)


def own_value(cell: Any, companion: str | None) -> Any:
    """The companion's value, unless the cell has been edited since. ValueError if too deep."""
    with suppress(json.JSONDecodeError):
        if companion and stands_for(cell, value := load(companion)):
            return value
    return cell


def is_companion(name: str, names: Collection[str]) -> bool:
    return name.endswith(COMPANION) and name.removesuffix(COMPANION) in names


def without_companions(names: Collection[str]) -> list[str]:
    return [name for name in names if not is_companion(name, names)]


def with_companions(kept: Mapping[str, str], names: Collection[str]) -> dict[str, str]:
    """Extend a map from columns to their new names, so that each companion follows its column."""
    own = {old: new for old, new in kept.items() if not is_companion(old, names)}
    added = {
        old + COMPANION: new + COMPANION for old, new in own.items() if old + COMPANION in names
    }
    return {old: new for old, new in own.items() if new not in added.values()} | added
