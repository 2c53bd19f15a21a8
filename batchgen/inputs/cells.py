"""Reads the cells of an input table, or of a part, as Python values."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

# A longer cell is an error row, whatever the settings.
MOST_CELL_BYTES = 2**23

Row = dict[str, pa.Scalar]  # not yet converted, so that a bad cell fails its own row alone


class Struct(dict[str, Any]):
    pass


class BadCell(Exception):
    """A cell has no value that a prompt could use."""


@dataclass(frozen=True)
class CellReader:
    """`names` maps each wanted value's name to its column, which a part may have renamed."""

    names: Mapping[str, str]
    edition: int

    def columns(self, available: list[str]) -> list[str]:
        """Which of a table's columns `rows` needs."""
        return list(self.names.values())

    def rows(self, table: pa.Table) -> Iterator[Row]:
        for cells in zip(*(table[column] for column in self.names.values()), strict=True):
            yield dict(zip(self.names, cells, strict=True))

    def values(self, row: Row) -> dict[str, Any]:
        """Raises BadCell, or UnicodeError for text that is not UTF-8."""
        for name, cell in row.items():
            if cell_bytes(cell) > MOST_CELL_BYTES:
                raise BadCell(f"column {name!r} holds over {MOST_CELL_BYTES >> 20} MiB, the limit")
        return {name: cell.as_py() for name, cell in row.items()}


def cell_bytes(cell: pa.Scalar) -> int:
    if not cell.is_valid:
        return 0
    if isinstance(cell, pa.BinaryScalar):
        return cell.as_buffer().size
    if isinstance(cell, pa.StructScalar):
        return sum(map(cell_bytes, cell.values()))
    if isinstance(cell, pa.DictionaryScalar | pa.ExtensionScalar):
        return cell_bytes(cell.value)
    return cell.values.nbytes if isinstance(cell, pa.ListScalar) else 0
