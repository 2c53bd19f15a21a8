"""The Arrow type of a JSON schema, and JSON values as cells of that type.

The type depends on the schema alone, so every part of a job has the same one.
"""

import json
import math
from collections.abc import Sequence
from itertools import count
from typing import Any
from urllib.parse import unquote

import pyarrow as pa

from batchgen.inputs.json_values import MOST_DEPTH, SURROGATE, dump

JSON = pa.json_()  # for values that no other type holds unchanged
SCALARS = {
    "string": pa.string(),
    "integer": pa.int64(),
    "number": pa.float64(),
    "boolean": pa.bool_(),
    "null": pa.null(),
}
PYTHON_TYPES = {str: "string", int: "integer", float: "number", bool: "boolean", type(None): "null"}
# Past these a value is JSON, since a few references can describe a type of exponential size.
MOST_LEVELS, MOST_SUBSCHEMAS = 20, 20_000


class Misfit(ValueError):
    """A value can't be stored unchanged."""


def arrow_type(json_schema: str | dict[str, Any]) -> pa.DataType:
    root = json.loads(json_schema) if isinstance(json_schema, str) else json_schema
    return _storable(_SchemaReader(root).type_of(root, ()))


class _SchemaReader:
    """`outer` holds the subschemas that lead to the one that is being read."""

    def __init__(self, root: dict[str, Any]) -> None:
        self._root, self._visits = root, count()

    def type_of(self, schema: Any, outer: tuple[Any, ...]) -> pa.DataType:
        if not isinstance(schema, dict) or any(schema is other for other in outer):
            return JSON
        if len(outer) > MOST_LEVELS or next(self._visits) > MOST_SUBSCHEMAS:
            return JSON
        outer = (*outer, schema)
        # A value meets all of these at once.
        types = [self.type_of(other, outer) for other in _listed(schema.get("allOf"))]
        if "$ref" in schema:
            types.append(self.type_of(self._resolve(schema["$ref"]), outer))
        for key in schema.keys() & {"anyOf", "oneOf"}:
            types.append(_union([self.type_of(other, outer) for other in _listed(schema[key])]))
        if "enum" in schema or "const" in schema:
            values = [schema["const"]] if "const" in schema else _listed(schema["enum"])
            return _union([_type_of_value(value) for value in values])
        names = _listed(schema.get("type"))
        if "properties" in schema or "items" in schema:
            names = names or ["object" if "properties" in schema else "array"]
        elif types:
            names = [name for name in names if name not in ("object", "array")]
        own = _union([self._named(name, schema, outer) for name in names])
        if own in SCALARS.values() and not (types and own == pa.null()):
            return own
        return _union([*types, own] if names else types)

    def _named(self, name: Any, schema: dict[str, Any], outer: tuple[Any, ...]) -> pa.DataType:
        if name == "object":
            keys = schema.get("properties")
            if not (isinstance(keys, dict) and _lists_its_keys(schema)):
                return JSON
            return pa.struct({k: _storable(self.type_of(v, outer)) for k, v in keys.items()})
        if name == "array":
            items = _listed(schema.get("prefixItems"))
            if (rest := schema.get("items", True)) is not False:
                items = [*items, rest]
            return pa.list_(_storable(_union([self.type_of(item, outer) for item in items])))
        return SCALARS.get(str(name), JSON)

    def _resolve(self, reference: Any) -> Any:
        """What a JSON pointer into this schema leads to. None for any other reference."""
        start, *steps = unquote(str(reference)).split("/")
        found: Any = self._root if start == "#" else None
        for step in steps:
            items = dict(zip(map(str, count()), found)) if isinstance(found, list) else found  # noqa: B905
            key = step.replace("~1", "/").replace("~0", "~")
            found = items.get(key) if isinstance(items, dict) else None
        return found


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]


def _lists_its_keys(schema: dict[str, Any]) -> bool:
    """Whether an object asks for no keys but its `properties`, and those can name fields."""
    keys = schema["properties"]
    if schema.get("additionalProperties", False) is not False or schema.get("patternProperties"):
        return False
    if not all(str(key) in keys for key in _listed(schema.get("required"))):
        return False
    # Parquet has no struct without fields, and DuckDB's names ignore case.
    return 0 < len(keys) == len({key.lower() for key in keys if key and key.isprintable()})


def _type_of_value(value: Any) -> pa.DataType:
    return SCALARS.get(PYTHON_TYPES.get(type(value), ""), JSON)


def _union(types: Sequence[pa.DataType]) -> pa.DataType:
    """The type that holds the values of all these. Every type holds null."""
    others = [kind for kind in types if kind != pa.null()] or types[:1]
    if others and all(kind == others[0] for kind in others):
        return others[0]
    numbers = others and all(kind in (pa.int64(), pa.float64()) for kind in others)
    return pa.float64() if numbers else JSON


def _storable(kind: pa.DataType) -> pa.DataType:
    return JSON if kind == pa.null() else kind


def misfit(json_text: str, kind: pa.DataType, other_keys: bool = False) -> str | None:
    """Why a value can't be stored unchanged, or None. `other_keys` is as for `to_cell`."""
    try:
        to_cell(json_text, kind, other_keys)
    except Misfit as error:
        return str(error)
    return None


def to_cell(json_text: str, kind: pa.DataType, other_keys: bool = False) -> Any:
    """A value as `build_array` takes it. Raises Misfit.

    With `other_keys`, an object's keys that its struct lacks are left out.
    """
    try:
        value = json.loads(json_text, object_pairs_hook=_object)
    except Misfit:
        raise
    except RecursionError as error:
        raise Misfit(f"it is nested over {MOST_DEPTH} levels deep") from error
    except ValueError as error:
        raise Misfit(f"it can't be read as JSON: {error}") from error
    _check(value, "$", 0)
    return _cell(value, kind, "$", other_keys)


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(value := dict(pairs)) < len(pairs):
        raise Misfit("an object has the same key twice")
    return value


def _check(value: Any, path: str, depth: int) -> None:
    """Refuse what no type holds. `datasets` can't read these even from a column of JSON."""
    if depth > MOST_DEPTH:
        raise Misfit(f"it is nested over {MOST_DEPTH} levels deep")
    if isinstance(value, dict):
        for key, item in value.items():
            _check(key, f"a key of {path}", depth)
            _check(item, f"{path}.{key}", depth + 1)
    elif isinstance(value, list):
        for index, item in enumerate(value):
            _check(item, f"{path}[{index}]", depth + 1)
    elif isinstance(value, str) and not value.isascii() and SURROGATE.search(value):
        raise Misfit(f"{path} has half of a surrogate pair, which is not valid Unicode")
    elif isinstance(value, int) and not -(2**63) <= value < 2**63:
        raise Misfit(f"{path} is an integer of over 64 bits")
    elif isinstance(value, float) and not math.isfinite(value):
        raise Misfit(f"{path} is not a finite float64")


def _cell(value: Any, kind: pa.DataType, path: str, other_keys: bool) -> Any:
    if value is None:
        return None
    if kind == JSON:
        return dump(value)
    if pa.types.is_struct(kind) and isinstance(value, dict):
        cells = {
            field.name: _cell(value.get(field.name), field.type, f"{path}.{field.name}", other_keys)
            for field in kind
        }
        if not other_keys and (others := value.keys() - cells.keys()):
            raise Misfit(f"{path} has the key {min(others)!r}, which its type lacks")
        return cells
    if pa.types.is_list(kind) and isinstance(value, list):
        return [_cell(v, kind.value_type, f"{path}[{i}]", other_keys) for i, v in enumerate(value)]
    if _type_of_value(value) == kind:
        return value
    if type(value) in (int, float) and kind in (pa.int64(), pa.float64()):
        number = float(value) if kind == pa.float64() else int(value)
        if number == value and (type(value) is int or abs(value) < 2**53):
            return number
    raise Misfit(f"{path} is {dump(value)[:40]}, which the type {kind} can't hold")


def build_array(cells: Sequence[Any], kind: pa.DataType) -> pa.Array:
    """`pa.array` for types with JSON inside. A cell of JSON is its text, as Arrow reads it."""
    return pa.array(cells, _with_text(kind)).cast(kind)


def _with_text(kind: pa.DataType) -> pa.DataType:
    if pa.types.is_struct(kind):
        return pa.struct({field.name: _with_text(field.type) for field in kind})
    if pa.types.is_list(kind):
        return pa.list_(_with_text(kind.value_type))
    return pa.string() if kind == JSON else kind
