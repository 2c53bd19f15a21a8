"""Rewrites an input's shards before a job reads them: `--where`, `--rows`, `--prompt-variants`.

Each shard is rewritten alone, so the earlier ones stay as they are when an input gains files.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, count
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from batchgen.inputs.columns import PLACEHOLDER, own_fields
from batchgen.inputs.listing import cached_fingerprints
from batchgen.inputs.shards import BATCH_ROWS, Partition, RowReader, Shard
from batchgen.inputs.sql import Condition
from batchgen.inputs.staging import Block, Source, in_blocks, stage

EMPTY_ROWS = pa.schema([(PLACEHOLDER, pa.null())])
MOST_EMPTY_ROWS = 2**20  # in a shard
ANNOUNCED_EVERY = 100  # shards
ROW_BYTES = 64  # about what a row takes besides its cells, while it is rewritten


class Input(NamedTuple):
    paths: list[Path]
    shards: list[Shard]
    schema: pa.Schema


class Batch(NamedTuple):
    first_row: int  # counted over the whole input
    table: pa.Table


def empty_rows() -> Source:
    """Rows without end. The shards double in size, so a small job makes few that it won't use."""

    def blocks() -> Iterator[Block]:
        for number in count():
            rows = min(BATCH_ROWS << min(number, 32), MOST_EMPTY_ROWS)
            yield partial(pa.table, [pa.nulls(rows)], schema=EMPTY_ROWS)

    return Source("rows", lambda: "rows", blocks, quiet=True)


def take_rows(table: pa.Table, rows: NDArray[np.intp]) -> pa.Table:
    try:
        return table.take(rows)
    except pa.ArrowNotImplementedError:  # for string_view and similar types
        slices = [table.slice(0, 0), *(table.slice(row, 1) for row in rows)]
        return pa.concat_tables(slices).combine_chunks()


class Rewrite(ABC):
    """One step from shards to shards."""

    name: str
    batch_rows = BATCH_ROWS

    @abstractmethod
    def identify(self, first_row: int) -> object:
        """What decides the result for a shard that begins at this row, besides its content."""

    @abstractmethod
    def rewrite(self, batches: list[Batch]) -> pa.Table: ...

    def bytes_for(self, rows: int, size: int) -> int:
        """About how much memory the result takes, for this many rows of this size."""
        return size

    def apply(
        self, found: Input, staging: Path, edition: int, most_rows: int | None
    ) -> list[tuple[Path, Partition]]:
        """Rewrite the shards, or only enough of them to give `most_rows`."""
        columns = [(field.name, str(field.type)) for field in own_fields(found.schema)]

        def identify(path: Path, shard: Shard, first_row: int) -> list[object]:
            # A converted shard's fingerprint already covers all of its source.
            whole = [] if path.parent == staging else cached_fingerprints([path], staging, edition)
            own = self.identify(first_row)
            return [self.name, own, shard.fingerprint, shard.partition, columns, whole]

        starts = accumulate((shard.rows for shard in found.shards), initial=0)
        sources = [
            Source(
                f"{path.name.split('.')[0]}-{self.name}",
                partial(identify, path, shard, start),
                partial(self._blocks, Input([path], [shard], found.schema), start),
                quiet=number % ANNOUNCED_EVERY > 0,
            )
            for number, (path, shard, start) in enumerate(zip(*found[:2], starts, strict=False))
            if shard.rows
        ]
        return stage(sources, staging, most_rows)

    def _blocks(self, one: Input, first_row: int) -> Iterator[Block]:
        reader, rows = RowReader(*one), range(one.shards[0].rows)
        own = [field.name for field in own_fields(one.schema)]

        def size_of(batch: Batch) -> int:
            # Companions don't count, since a job that grows may gain some.
            size = sum(batch.table[name].nbytes for name in own) + ROW_BYTES * len(batch.table)
            return self.bytes_for(len(batch.table), size)

        step = self.batch_rows
        batches = (Batch(first_row + i, reader.read(rows[i : i + step])) for i in rows[::step])
        return in_blocks(batches, size_of, self.rewrite)


@dataclass
class Filter(Rewrite):
    condition: Condition
    name = "where"

    def identify(self, first_row: int) -> object:
        return self.condition.sql

    def rewrite(self, batches: list[Batch]) -> pa.Table:
        table = pa.concat_tables(batch.table for batch in batches)
        return take_rows(table, np.flatnonzero(self.condition.mask(table)))


@dataclass
class Variants(Rewrite):
    """Repeats each row for each name."""

    column: str
    names: Sequence[str]
    name = "variants"

    def __post_init__(self) -> None:
        self.batch_rows = max(BATCH_ROWS // len(self.names), 1)

    def identify(self, first_row: int) -> object:
        return [self.column, self.names]

    def bytes_for(self, rows: int, size: int) -> int:
        return size * len(self.names)

    def rewrite(self, batches: list[Batch]) -> pa.Table:
        times = len(self.names)
        table = pa.concat_tables(take_rows(t, np.arange(len(t)).repeat(times)) for _, t in batches)
        names = pa.array(self.names).take(np.arange(len(table)) % times)
        return table.append_column(self.column, names)
