"""The input's Parquet shards: describing them, recognising them again, and reading their rows."""

import errno
import hashlib
import re
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from itertools import accumulate
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from batchgen.errors import Refusal
from batchgen.inputs.widening import widen_batch, widening
from batchgen.settings import EDITION
from batchgen.store.folder import STAGING

BLOCK_BYTES = 16384
BLOCKS = 64
SOURCE_KEY = b"batchgen-source"  # in the footer of a file that was converted
# On resuming, this many shards are hashed at once. The others are hashed when they are opened.
CHECKED_AT_START = 64
BATCH_ROWS = 256
# Decoding this many rows to skip them is cheaper than opening the file again.
NEAR_ROWS = 2**16

Partition = dict[str, str | None]  # the keys and values in a file's Hive folder names


def fingerprint(path: Path, tail_bytes: int = BLOCK_BYTES) -> str:
    """Hash a file by its size, evenly spaced blocks and its tail, without reading all of it."""
    size = path.stat().st_size
    hasher = hashlib.blake2b(str(size).encode(), digest_size=16)
    with path.open("rb") as file:
        for start in range(0, size, max(BLOCK_BYTES, -(-size // BLOCKS))):
            file.seek(start)
            hasher.update(file.read(BLOCK_BYTES))
        file.seek(max(size - tail_bytes, 0))
        hasher.update(file.read())
    return hasher.hexdigest()


def fingerprint_all(paths: Iterable[Path], tail_bytes: int = BLOCK_BYTES) -> str:
    joined = "".join(fingerprint(path, tail_bytes) for path in paths)
    return hashlib.blake2b(joined.encode(), digest_size=16).hexdigest()


@dataclass(frozen=True)
class Shard:
    """One Parquet file of the input, as the manifest records it."""

    name: str  # only for messages: a shard may move
    size: int
    rows: int
    fingerprint: str
    partition: Partition = field(default_factory=dict)


@contextmanager
def reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, pa.ArrowException) as error:
        # A transient file system error is no reason to refuse the input.
        if getattr(error, "errno", None) not in (None, errno.ENOENT, errno.EACCES):
            raise
        raise Refusal(f"Can't read {path} as Parquet: {error}") from error


def open_shard(path: Path) -> tuple[pq.ParquetFile, Shard]:
    with reading(path):
        # A buffer makes Arrow stream a row group, rather than load each column of it whole.
        file = pq.ParquetFile(path, pre_buffer=False, buffer_size=2**20)
        if path.parent.name == STAGING:
            # Use the source's key, as another Arrow version may write other bytes for these rows.
            digest = file.metadata.metadata[SOURCE_KEY].decode()
        else:
            digest = fingerprint(path, file.metadata.serialized_size + 8)
        return file, Shard(path.name, path.stat().st_size, file.metadata.num_rows, digest)


def scan(
    paths: Sequence[Path], partitions: Sequence[Partition] = (), edition: int = EDITION
) -> tuple[list[Shard], pa.Schema]:
    """Describe each file, and find one schema that holds the rows of all."""
    shards, schema, widen = [], pa.schema([]), widening(paths, edition)
    for path, partition in zip(paths, partitions or [{}] * len(paths), strict=True):
        file, shard = open_shard(path)
        shards.append(replace(shard, partition=partition))
        with file:
            if not shard.rows:
                continue
            # Metadata from pandas or datasets would describe the input's columns, not ours.
            fields = pa.schema([field.with_nullable(True) for field in file.schema_arrow])
        try:
            schema = widen(schema, fields)
        except pa.ArrowException as error:
            raise Refusal(
                f"The columns of {path} repeat a name or clash with the files before it: {error}"
            ) from error
    if not any(shard.rows for shard in shards):
        raise Refusal(f"The input has no rows: {paths[0]}")
    for key in dict.fromkeys(key for partition in partitions for key in partition):
        if key not in schema.names:
            values = {partition.get(key) or "0" for partition in partitions}
            whole = all(re.fullmatch(r"0|-?[1-9][0-9]{0,17}", value) for value in values)
            schema = schema.append(pa.field(key, pa.int64() if whole else pa.string()))
    return shards, schema


def open_unchanged(path: Path, expected: Shard) -> pq.ParquetFile:
    file, shard = open_shard(path)
    if shard.fingerprint != expected.fingerprint:
        file.close()
        raise changed_input(
            f"{path} ({shard.rows:,} rows, {shard.size:,} bytes) has other content than "
            f"{expected.name} had ({expected.rows:,} rows, {expected.size:,} bytes)"
        )
    return file


def check_unchanged(paths: Sequence[Path], shards: Sequence[Shard]) -> None:
    """Refuse `paths` unless they begin with the job's `shards`. Added files may follow."""
    first = [path.name for path in paths[: len(shards)]]
    if len(paths) < len(shards) or (len(paths) > len(shards) and _displaced(first, shards)):
        names = sorted({path.name for path in paths} ^ {shard.name for shard in shards})
        detail = f", and they differ in {', '.join(names[:3])}" if names else ""
        raise changed_input(f"it had {len(shards)} files and now has {len(paths)}{detail}")
    every = -(-len(paths) // CHECKED_AT_START)
    for number, (path, shard) in enumerate(zip(paths, shards, strict=False)):
        if number % every == 0 or path.stat().st_size != shard.size:
            open_unchanged(path, shard).close()


def _displaced(names: list[str], shards: Sequence[Shard]) -> bool:
    """Whether a new file sorts among the earlier ones, rather than all having been renamed."""
    earlier = [shard.name for shard in shards]
    return names != earlier and not set(names).isdisjoint(earlier)


def changed_input(how: str) -> Refusal:
    return Refusal(
        f"The input has changed since this job began: {how}. Restore it, or choose a new --output."
    )


class RowReader:
    """Reads ranges of input rows. A range just after the last one continues the same stream."""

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

        batch = widen_batch(batch, self._schema)
        names = set(batch.schema.names)
        columns = [batch[f.name] if f.name in names else missing(f) for f in self._schema]
        return pa.Table.from_arrays(columns, schema=self._schema)
