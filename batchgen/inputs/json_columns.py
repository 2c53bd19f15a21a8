"""Builds an Arrow column from JSON values, with a companion if its type changes any of them."""

from collections import defaultdict
from collections.abc import Callable
from itertools import chain
from types import NoneType
from typing import Any

import pyarrow as pa

from batchgen.inputs.json_values import as_text, dump, without_surrogates

# A struct has a slot for every key in every row. A column is held as text instead if it has more
# fields than this, at all depths together, and also more slots than this for each value.
MOST_FIELDS, MOST_SLOTS = 256, 16
# Arrow can't read back a schema that is much deeper.
MOST_TYPE_DEPTH = 32


class _NoType(Exception):
    """The values have no common type that Parquet can hold at a reasonable size."""


class _Inference:
    """Finds the type that Arrow would, in time that is linear in the values."""

    def __init__(self) -> None:
        self.uniform = True  # whether that type surely changes no value
        self._fields = self._slots = self._values = 0

    def column_type(self, values: list[Any]) -> pa.DataType:
        kind = self._type(values, len(values), 0)
        if self._fields > MOST_FIELDS and self._slots > MOST_SLOTS * self._values:
            raise _NoType
        return kind

    def _type(self, values: list[Any], slots: int, depth: int) -> pa.DataType:
        """`slots` is the length of their array, which has nulls where a key is absent."""
        self._slots, self._values = self._slots + slots, self._values + len(values)
        kinds = set(map(type, values)) - {NoneType}
        if kinds.isdisjoint((list, dict)):
            self.uniform &= len(kinds) <= 1
            return pa.infer_type(values) if kinds else pa.null()
        if len(kinds) > 1 or depth == MOST_TYPE_DEPTH:
            raise _NoType
        filled = [value for value in values if value is not None]
        if list in kinds:
            items = list(chain.from_iterable(filled))
            return pa.list_(self._type(items, len(items), depth + 1))
        return self._struct(filled, slots, depth + 1)

    def _struct(self, objects: list[dict[str, Any]], slots: int, depth: int) -> pa.DataType:
        children: dict[str, list[Any]] = defaultdict(list)
        if len(set(map(tuple, objects))) == 1:
            children = {key: [item[key] for item in objects] for key in objects[0]}
        else:
            self.uniform = False
            for key, value in chain.from_iterable(map(dict.items, objects)):
                children[key].append(value)
        if not children:
            raise _NoType
        self._fields += len(children)
        self.uniform = self.uniform and not any(None in child for child in children.values())
        return pa.struct([(k, self._type(child, slots, depth)) for k, child in children.items()])


def json_column(values: list[Any]) -> tuple[pa.Array, pa.Array | None]:
    """The typed column, and its companion if it needs one."""
    try:
        column, uniform = _typed(values)
        texts = [] if uniform else _companion_texts(values, column.type)
    except UnicodeError:
        shown = list(map(without_surrogates, values))
        column, _ = _typed(shown)
        triples = zip(values, shown, _companion_texts(values, column.type), strict=True)
        texts = [text if value is clean else dump(value) for value, clean, text in triples]
    return column, pa.array(texts, pa.string()) if any(texts) else None


def _typed(values: list[Any]) -> tuple[pa.Array, bool]:
    inference = _Inference()
    try:
        return pa.array(values, inference.column_type(values)), inference.uniform
    except (_NoType, pa.ArrowException, OverflowError):
        # Strings go to Arrow as they are, so that one with half a surrogate pair is noticed.
        texts = [value if isinstance(value, str) else as_text(value) for value in values]
        return pa.array(texts, pa.string()), False


def _companion_texts(values: list[Any], kind: pa.DataType) -> list[str | None]:
    holds = exactness(kind)
    return [None if holds(value) else dump(value) for value in values]


def exactness(kind: pa.DataType) -> Callable[[Any], bool]:
    """Make a test of whether a value that was stored as `kind` reads back unchanged."""
    if pa.types.is_struct(kind):
        tests = {field.name: exactness(field.type) for field in kind}
        names = tuple(tests)
        # A null field would be taken for padding.
        return lambda value: (
            value is None
            or (
                tuple(value) == names
                and all(item is not None and tests[key](item) for key, item in value.items())
            )
        )
    if hasattr(kind, "value_field"):
        test = exactness(kind.value_type)
        return lambda value: value is None or all(map(test, value))
    wanted = (python_type(kind), NoneType)
    return lambda value: type(value) in wanted


def python_type(kind: pa.DataType) -> type | None:
    """The type of JSON scalar that `kind` holds, if it holds one."""
    if kind in (pa.string(), pa.large_string(), pa.string_view()):
        return str
    if pa.types.is_integer(kind):
        return int
    if pa.types.is_floating(kind):
        return float
    if pa.types.is_boolean(kind):
        return bool
    return NoneType if pa.types.is_null(kind) else None
