"""Reads a job's samples a few at a time, and finds exact duplicates."""

import math
from collections.abc import Iterable, Iterator
from contextlib import suppress
from hashlib import blake2b
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from batchgen.inputs.cells import BadCell, CellReader
from batchgen.inputs.json_values import COMPANION
from batchgen.settings import EDITION
from batchgen.store.folder import OutputFolder
from batchgen.store.manifest import Manifest
from batchgen.store.parts import iter_part


def read_samples(
    folder: OutputFolder, manifest: Manifest, columns: Iterable[str]
) -> Iterator[pa.Table]:
    """These columns of all parts so far, in order, as tables of a bounded size."""
    names = list(dict.fromkeys(columns))
    for chunk in sorted(folder.parts().intersection(range(manifest.chunks))):
        for batch in iter_part(folder.part(chunk), names, manifest.identity):
            yield pa.Table.from_batches([batch])


def take_rows(table: pa.Table, rows: list[int]) -> pa.Table:
    try:
        return table.take(rows)
    except pa.ArrowNotImplementedError:  # for string_view and similar types
        return pa.concat_tables(table.slice(row, 1) for row in rows).combine_chunks()


def column_values(table: pa.Table, column: str) -> list[Any]:
    """A column's own values, with JSON parsed."""
    kind = table.schema.field(column).type
    is_plain = pa.types.is_string(kind) or pa.types.is_integer(kind)
    if is_plain and column + COMPANION not in table.column_names:
        with suppress(UnicodeError):
            return table[column].to_pylist()
    reader, values = CellReader({column: column}, EDITION, math.inf), []
    for row in reader.rows(table):
        try:
            values.append(reader.values(row)[column])
        except (BadCell, UnicodeError):
            values.append(_nearest_value(row[column]))
    return values


def _nearest_value(cell: pa.Scalar) -> Any:
    """For a cell with no Python value, such as Latin-1 text or a date in the year 20000."""
    if not cell.is_valid:
        return None
    if isinstance(cell, pa.StringScalar):
        return cell.as_buffer().to_pybytes().decode(errors="replace")
    if isinstance(cell, pa.StructScalar):
        return {field.name: _nearest_value(cell[i]) for i, field in enumerate(cell.type)}
    if isinstance(cell, pa.ListScalar):
        return list(map(_nearest_value, cell.values))
    if isinstance(cell, pa.DictionaryScalar | pa.ExtensionScalar):
        return _nearest_value(cell.value)
    if pa.types.is_temporal(cell.type):
        return cell.cast(pa.string()).as_py()
    return cell.as_py()


class Seen:
    """A set of texts' hashes, held in sorted arrays, each over twice as long as the next."""

    def __init__(self) -> None:
        self._runs: list[NDArray[np.uint64]] = []

    def add(self, texts: Iterable[str]) -> NDArray[np.bool_]:
        """Add the texts, and return for each whether it was new."""
        digests = b"".join(blake2b(text.encode(), digest_size=8).digest() for text in texts)
        return self.add_hashes(np.frombuffer(digests, np.uint64))

    def add_hashes(self, given: NDArray[np.uint64]) -> NDArray[np.bool_]:
        hashes, indices = np.unique(given, return_index=True)
        for run in self._runs:
            new = run[np.minimum(run.searchsorted(hashes), len(run) - 1)] != hashes
            hashes, indices = hashes[new], indices[new]
        first = np.zeros(len(given), bool)
        first[indices] = True
        while self._runs and len(self._runs[-1]) <= 2 * len(hashes):
            hashes = np.concatenate([self._runs.pop(), hashes])
            hashes.sort()
        if len(hashes):
            self._runs.append(hashes)
        return first
