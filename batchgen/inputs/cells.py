"""Reads the cells of an input table, or of a part, as Python values."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import pyarrow as pa

from batchgen.inputs.json_values import COMPANION, load, own_value

# A longer cell is an error row, whatever the settings.
MOST_CELL_BYTES = 2**23

Row = dict[str, pa.Scalar]  # not yet converted, so that a bad cell fails its own row alone
# Corrects what Arrow's `as_py` gives for a cell that is not null. Objects become the given class.
Decoder = Callable[[Any, type], Any]


class BadCell(Exception):
    """A cell has no value that a prompt could use."""


class Struct(dict[str, Any]):
    """An Arrow struct, in a cell whose null fields may be keys that the row never had.

    If none of a cell's structs has a null field, nothing is in doubt, and they are plain dicts.
    """


@dataclass(frozen=True)
class CellReader:
    """`names` maps each wanted value's name to its column, which a part may have renamed."""

    names: Mapping[str, str]
    edition: int
    most_bytes: float = MOST_CELL_BYTES

    def columns(self, available: list[str]) -> list[str]:
        """Which of a table's columns `rows` needs."""
        return list(dict.fromkeys(self._columns(available).values()))

    def rows(self, table: pa.Table) -> Iterator[Row]:
        columns = self._columns(table.column_names)
        if not columns:
            yield from ({} for _ in range(len(table)))
        for cells in zip(*(table[column] for column in columns.values()), strict=True):
            yield dict(zip(columns, cells, strict=True))

    def values(self, row: Row) -> dict[str, Any]:
        """Raises BadCell, or UnicodeError for text that is not UTF-8.

        Half of a surrogate pair in JSON is returned as it is, and raises when it is encoded.
        """
        return {
            name: self._value(name, row[name], row.get(name + COMPANION)) for name in self.names
        }

    def _columns(self, available: list[str]) -> dict[str, str]:
        companions = {name + COMPANION: column + COMPANION for name, column in self.names.items()}
        return {n: column for n, column in companions.items() if column in available} | {
            **self.names
        }

    def _value(self, name: str, cell: pa.Scalar, companion: pa.Scalar | None) -> Any:
        if companion is not None and not (companion.is_valid and cell.is_valid):
            companion = None
        # A struct's padding comes from other rows, so it must not count against this one.
        self._check_size(name, cell if companion is None else companion)
        try:
            if self.edition == 1:
                return cell.as_py()
            shown = _decode(cell)
            value = shown if companion is None else own_value(shown, companion.as_py())
        except (UnicodeError, MemoryError):
            raise
        except Exception as error:  # Arrow passes on what datetime, zoneinfo and pandas raise.
            raise BadCell(f"column {name!r} holds a value that can't be read: {error}") from error
        if companion is not None and value is shown:
            self._check_size(name, cell)
        return value

    def _check_size(self, name: str, cell: pa.Scalar) -> None:
        if self.most_bytes < math.inf and cell_bytes(cell) > self.most_bytes:
            raise BadCell(f"column {name!r} holds over {self.most_bytes / 2**20:g} MiB, the limit")


def cell_bytes(cell: pa.Scalar) -> int:
    if not cell.is_valid:
        return 0
    if isinstance(cell, pa.BinaryScalar):
        return cell.as_buffer().size
    if isinstance(cell, pa.StructScalar):
        return sum(cell_bytes(cell[number]) for number in range(len(cell)))
    if isinstance(cell, pa.DictionaryScalar | pa.ExtensionScalar):
        return cell_bytes(cell.value)
    return cell.values.nbytes if isinstance(cell, pa.ListScalar) else 0


def is_json(kind: pa.DataType) -> bool:
    """Whether it is Arrow's JSON type, which `datasets` calls `Json()`."""
    return getattr(kind, "extension_name", None) == "arrow.json"


def _decode(cell: pa.Scalar) -> Any:
    value, decoder = cell.as_py(), _decoder(cell.type)
    if value is None or decoder is None:
        return value
    try:
        return decoder(value, dict)
    except _NullField:
        return decoder(value, Struct)


class _NullField(Exception):
    pass


@lru_cache(1024)
def _decoder(kind: pa.DataType) -> Decoder | None:
    """None if `as_py` is right as it is."""
    if is_json(kind):
        return lambda text, _: load(text)
    if pa.types.is_floating(kind):
        return lambda number, _: float(number) if math.isfinite(number) else None
    if pa.types.is_struct(kind):
        return _struct_decoder({field.name: _decoder(field.type) for field in kind})
    if pa.types.is_dictionary(kind):
        return _decoder(kind.value_type)
    if pa.types.is_map(kind):
        inner = _decoder(kind.item_type)
        return lambda pairs, cls: {
            k: v if v is None or not inner else inner(v, cls) for k, v in pairs
        }
    if isinstance(kind, pa.BaseExtensionType):
        # A tensor comes as lists, while other extension types have classes of their own.
        stored = _decoder(kind.storage_type)
        return stored and (lambda value, cls: stored(value, cls) if type(value) is list else value)
    if hasattr(kind, "value_type") and (each := _decoder(kind.value_type)):
        return lambda items, cls: [None if item is None else each(item, cls) for item in items]
    return None


def _struct_decoder(decoders: dict[str, Decoder | None]) -> Decoder:
    needed = [(name, decoder) for name, decoder in decoders.items() if decoder]

    def decode(fields: dict[str, Any], cls: type) -> Any:
        if cls is dict and None in fields.values():
            raise _NullField
        result = cls(fields)
        for name, decoder in needed:
            if fields[name] is not None:
                result[name] = decoder(fields[name], cls)
        return result

    return decode
