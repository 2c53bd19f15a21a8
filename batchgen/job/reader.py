"""Reads ranges of input rows, holding no more than one small batch between calls."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import accumulate
from pathlib import Path

import pyarrow as pa

from batchgen.job.shards import Partition, Shard, open_unchanged, reading

BATCH_ROWS = 256
# Decoding this many rows to skip them is cheaper than opening the file again.
NEAR_ROWS = 2**16


class RowReader:
    """A range that starts where the last one ended, or soon after, continues the same stream."""

    def __init__(self, paths: Sequence[Path], shards: Sequence[Shard], schema: pa.Schema) -> None:
        self._paths, self._shards, self._schema = paths, shards, schema
        self._shard_starts = [0, *accumulate(shard.rows for shard in shards)]
        self._stream: Iterator[tuple[int, pa.Table]] = iter(())
        self._current: tuple[int, pa.Table] | None = None

    def read(self, rows: range) -> pa.Table:
        if self._current is None or not 0 <= rows.start - self._current[0] <= NEAR_ROWS:
            self._stream = self._batches(rows.start)
            self._current = next(self._stream)
        pieces = []
        while True:
            first, batch = self._current
            start = max(rows.start - first, 0)
            if start < len(batch):
                pieces.append(batch.slice(start, rows.stop - first - start))
            if first + len(batch) >= rows.stop:
                return pa.concat_tables(pieces)
            self._current = next(self._stream)

    def _batches(self, row: int) -> Iterator[tuple[int, pa.Table]]:
        """Each batch and its first row, from the row group that holds `row` to the input's end."""
        for number in range(bisect_right(self._shard_starts, row) - 1, len(self._shards)):
            path, first = self._paths[number], self._shard_starts[number]
            with open_unchanged(path, self._shards[number]) as file, reading(path):
                for group in range(file.num_row_groups):
                    size = file.metadata.row_group(group).num_rows
                    if first + size <= row:
                        first += size
                        continue
                    for batch in file.iter_batches(BATCH_ROWS, [group], use_threads=False):
                        yield first, self._conform(batch, self._shards[number].partition)
                        first += len(batch)

    def _conform(self, batch: pa.RecordBatch, partition: Partition) -> pa.Table:
        def missing(field: pa.Field) -> pa.Array:
            if (value := partition.get(field.name)) is None:
                return pa.nulls(len(batch), field.type)
            return pa.repeat(value, len(batch)).cast(field.type)

        names = set(batch.schema.names)
        columns = [batch[f.name] if f.name in names else missing(f) for f in self._schema]
        return pa.Table.from_arrays(columns, schema=self._schema)
