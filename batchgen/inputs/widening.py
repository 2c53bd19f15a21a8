"""Finds one schema for shards whose types differ, and casts their cells without losing values."""

import math
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import pyarrow as pa

from batchgen.inputs.cells import BadCell, CellReader, Struct, is_json
from batchgen.inputs.json_columns import MOST_FIELDS, exactness, python_type
from batchgen.inputs.json_values import COMPANION, as_text, dump, without_companions
from batchgen.settings import EDITION
from batchgen.store.folder import STAGING


def widening(paths: Sequence[Path], edition: int) -> Callable[[pa.Schema, pa.Schema], pa.Schema]:
    """Make the function that adds a shard's schema to the job's. It raises Arrow's errors."""
    if edition == 1:
        return _unify
    ours = (p.parent.name == STAGING or re.fullmatch(r"part-\d{6}\.parquet", p.name) for p in paths)
    return partial(_widen, inferred=any(ours))


def _unify(schema: pa.Schema, other: pa.Schema) -> pa.Schema:
    return pa.unify_schemas([schema, other], promote_options="permissive")


def _widen(schema: pa.Schema, other: pa.Schema, inferred: bool) -> pa.Schema:
    """`inferred` says that batchgen chose some of the types, rather than the files' author."""
    if other.equals(schema):
        return schema
    fields = {field.name: field for field in schema}
    for field in _unify(other, other):  # which refuses a name that is repeated
        before = fields.setdefault(field.name, field)
        if before.type != field.type:
            fields[field.name] = merged = _merge(before, field, inferred)
            kinds = (before.type, field.type)
            if _is_plain(merged.type) and any(_changes(k, merged.type, inferred) for k in kinds):
                name = field.name + COMPANION
                fields.setdefault(name, pa.field(name, pa.string()))
    names = without_companions(fields)
    companions = [name + COMPANION for name in names if name + COMPANION in fields]
    if len(names) + len(companions) < len(fields) or any(
        python_type(fields[name].type) not in (str, type(None)) for name in companions
    ):
        raise pa.ArrowTypeError(f"names that end in {COMPANION} are reserved. Rename that column")
    return pa.schema([*map(fields.get, names), *(pa.field(n, pa.string()) for n in companions)])


def _merge(one: pa.Field, other: pa.Field, inferred: bool) -> pa.Field:
    """Their common type. For JSON that is text if there is none, or if the keys pile up."""
    if not (inferred and _is_plain(one.type) and _is_plain(other.type)):
        return _unify(pa.schema([one]), pa.schema([other]))[0]
    with suppress(pa.ArrowException):
        merged = _unify(pa.schema([one]), pa.schema([other]))[0]
        both, earlier, added = (len(list(_leaves(field.type))) for field in (merged, one, other))
        if both <= max(MOST_FIELDS, earlier, 2 * added):
            return merged
    return one.with_type(pa.string())


def _children(kind: pa.DataType) -> dict[str | None, pa.DataType]:
    """A struct's fields by name, or a list's items under None."""
    if pa.types.is_struct(kind):
        return {field.name: field.type for field in kind}
    is_list = hasattr(kind, "value_field") and not pa.types.is_map(kind)
    return {None: kind.value_type} if is_list else {}


def _leaves(kind: pa.DataType) -> Iterator[pa.DataType]:
    if not (children := _children(kind)):
        yield kind
    for child in children.values():
        yield from _leaves(child)


def _is_plain(kind: pa.DataType) -> bool:
    """Whether it holds only what JSON can."""
    return all(python_type(leaf) or is_json(leaf) for leaf in _leaves(kind))


def _changes(old: pa.DataType, new: pa.DataType, keys_count: bool) -> bool:
    """Whether a cast changes values. With `keys_count`, so does padding or reordering a struct."""
    if pa.types.is_null(old):
        return False
    before, after = _children(old), _children(new)
    if not (before and after):
        return python_type(old) is not python_type(new)
    return (keys_count and list(before) != list(after)) or any(
        _changes(kind, after[name], keys_count) for name, kind in before.items()
    )


def widen_batch(batch: pa.RecordBatch, schema: pa.Schema) -> pa.RecordBatch:
    """Cast each column that has a companion in `schema`, and fill that with what the cast loses."""
    columns, names = dict(zip(batch.schema.names, batch.columns, strict=True)), set(schema.names)
    changed = [
        field
        for field in schema
        if field.name in columns
        and field.name + COMPANION in names
        and _is_plain(field.type)
        and _changes(columns[field.name].type, field.type, keys_count=True)
    ]
    for field in changed:
        columns[field.name], columns[field.name + COMPANION] = _cast(batch, field)
    return pa.record_batch(columns) if changed else batch


def _cast(batch: pa.RecordBatch, field: pa.Field) -> tuple[pa.Array, pa.Array]:
    name, to_text = field.name, python_type(field.type) is str
    reader, holds = CellReader({name: name}, EDITION, math.inf), exactness(field.type)
    values, texts = [], []
    for row in reader.rows(batch):
        try:
            value = reader.values(row)[name]
        except (BadCell, UnicodeError) as error:
            if to_text:
                raise pa.ArrowInvalid(f"column {name!r} can't become text: {error}") from error
            value = None  # Arrow's cast keeps the cell, which fails its own row later.
        had_companion = name + COMPANION in row and row[name + COMPANION].is_valid
        # JSON would turn a struct's padding into nulls that the row seems to have written.
        needed = (had_companion or not holds(value)) and (to_text or not _is_padded(value))
        values.append(value)
        texts.append(dump(value) if needed and value is not None else None)
    if to_text:
        return pa.array(map(as_text, values), field.type), pa.array(texts, pa.string())
    # An unsafe cast rounds an integer that a double can't hold, and the companion keeps it.
    return batch[name].cast(field.type, safe=False), pa.array(texts, pa.string())


def _is_padded(value: Any) -> bool:
    return isinstance(value, Struct) or (isinstance(value, list) and any(map(_is_padded, value)))
