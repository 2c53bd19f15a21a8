"""The input's Parquet shards: describing them, recognising them again, and reading their rows."""

import errno
import hashlib
import os
import random
import re
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import accumulate
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from batchgen.errors import Refusal
from batchgen.inputs.checksums import CheckedFile, checksums_of
from batchgen.inputs.widening import widen_batch, widening
from batchgen.settings import EDITION
from batchgen.store.folder import STAGING

BLOCK_BYTES = 16384
BLOCKS = 64
SOURCE_KEY = b"batchgen-source"  # in the footer of a file that was converted
# On resuming, this many shards are hashed at once. The others are hashed when they are opened.
CHECKED_AT_START = 64
# Of files that were touched or copied, this many blocks are checked at once, the rest when read.
RECHECKED_BLOCKS = 256
BATCH_ROWS = 256
# Decoding this many rows to skip them is cheaper than opening the file again.
NEAR_ROWS = 2**16

Partition = dict[str, str | None]  # the keys and values in a file's Hive folder names


def fingerprint(path: Path, tail_bytes: int = BLOCK_BYTES) -> str:
    """Hash a file by its size, evenly spaced blocks and its tail, without reading all of it."""
    with path.open("rb") as file:
        return _fingerprint(file.fileno(), tail_bytes)


def _fingerprint(descriptor: int, tail_bytes: int) -> str:
    size = os.fstat(descriptor).st_size
    hasher = hashlib.blake2b(str(size).encode(), digest_size=16)
    with open(descriptor, "rb", closefd=False) as file:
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
    checksums: str = ""  # of the blocks that hold the job's rows. See `pin_content`
    ctime_ns: int = 0  # the file's when those were computed

    def matches(self, other: "Shard") -> bool:
        shorter, longer = sorted((self.checksums, other.checksums), key=len)
        return self.fingerprint == other.fingerprint and longer.startswith(shorter)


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
    """The file is closed once the result is dropped."""
    with reading(path):
        return _describe(path, CheckedFile(path, "", partial(_rewritten, path)))


def _describe(path: Path, source: CheckedFile) -> tuple[pq.ParquetFile, Shard]:
    # Given a path, Arrow would read `s3:x` as a URI and `~` as the home folder. A buffer makes it
    # stream a row group, rather than load each column of it whole.
    file = pq.ParquetFile(source, pre_buffer=False, buffer_size=2**20)
    metadata = file.metadata
    if path.parent.name == STAGING:
        # Use the source's key, as another Arrow version may write other bytes for these rows.
        digest = metadata.metadata[SOURCE_KEY].decode()
    else:
        digest = _fingerprint(source.fileno(), metadata.serialized_size + 8)
    # Arrow reads the row groups, whatever the footer gives as their sum.
    rows = sum(metadata.row_group(group).num_rows for group in range(metadata.num_row_groups))
    return file, Shard(path.name, source.stat.st_size, rows, digest)


@contextmanager
def _opened(
    path: Path, expected: Shard | None = None
) -> Iterator[tuple[CheckedFile, pq.ParquetFile, Shard]]:
    """Open a shard, and refuse it unless it is the `expected` one."""
    checksums = expected.checksums if expected else ""
    changed, converted = partial(_rewritten, path), path.parent.name == STAGING
    with reading(path), CheckedFile(path, checksums, changed, trusted=converted) as source:
        file, shard = _describe(path, source)
        if expected and shard.fingerprint != expected.fingerprint:
            raise changed_input(
                f"{path} ({shard.rows:,} rows, {shard.size:,} bytes) has other content than "
                f"{expected.name} had ({expected.rows:,} rows, {expected.size:,} bytes)"
            )
        if expected and shard.rows != expected.rows:
            raise Refusal(
                f"The footer of {path} says {expected.rows:,} rows, but its row groups hold "
                f"{shard.rows:,}. This job was begun with the wrong number. Choose a new --output."
            )
        yield source, file, shard


def _check_row_counts(path: Path, metadata: pq.FileMetaData) -> None:
    """Compare each row group's count with a column's, which in a flat column is a value a row."""
    columns = range(metadata.num_columns)
    flat = next((c for c in columns if not metadata.schema.column(c).max_repetition_level), None)
    groups = [metadata.row_group(group) for group in range(metadata.num_row_groups)]
    for number, group in enumerate(groups if columns else ()):
        values = group.column(flat or 0).num_values
        if values < group.num_rows or (values > group.num_rows and flat is not None):
            raise _wrong_count(path, number, group.num_rows, f"{values:,}")
    if flat is None and (rows := sum(group.num_rows for group in groups)) < metadata.num_rows:
        raise Refusal(
            f"{path} is damaged: its footer says {metadata.num_rows:,} rows, but its row groups "
            f"say {rows:,}. Write the file again."
        )


def _wrong_count(path: Path, group: int, claimed: int, found: str) -> Refusal:
    return Refusal(
        f"{path} is damaged: its footer says that row group {group} has {claimed:,} rows, but it "
        f"holds {found}. Write the file again."
    )


def scan(
    paths: Sequence[Path], partitions: Sequence[Partition] = (), edition: int = EDITION
) -> tuple[list[Shard], pa.Schema]:
    """Describe each file, and find one schema that holds the rows of all."""
    shards, schema, widen = [], pa.schema([]), widening(paths, edition)
    for path, partition in zip(paths, partitions or [{}] * len(paths), strict=True):
        with _opened(path) as (_, file, shard):
            shards.append(replace(shard, partition=partition))
            _check_row_counts(path, file.metadata)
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


def pin_content(paths: Sequence[Path], shards: Sequence[Shard], rows: int) -> list[Shard]:
    """Add checksums for the bytes of the first `rows` rows, which reads those once.

    A converted shard gets none: it is batchgen's own file, and may be made again with other bytes.
    """

    def pin(path: Path, shard: Shard, first: int) -> Shard:
        if first >= rows or path.parent.name == STAGING:
            return shard
        with _opened(path, shard) as (source, file, _):
            end = shard.size if first + shard.rows <= rows else _end_of(file.metadata, rows - first)
            checksums = checksums_of(source.fileno(), end)
        pinned = replace(shard, checksums=checksums, ctime_ns=source.stat.st_ctime_ns)
        if not pinned.matches(shard):
            raise _rewritten(path)
        return pinned

    with ThreadPoolExecutor(8) as pool:
        return list(pool.map(pin, paths, shards, accumulate((s.rows for s in shards), initial=0)))


def _end_of(metadata: pq.FileMetaData, rows: int) -> int:
    """An offset that is past the row groups with the first `rows` rows."""
    end = 0
    for group in map(metadata.row_group, range(metadata.num_row_groups)):
        for column in map(group.column, range(group.num_columns)):
            end = max(end, column.data_page_offset + column.total_compressed_size)
        if (rows := rows - group.num_rows) <= 0:
            break
    return end


def _recheck(path: Path, shard: Shard, most_blocks: int) -> int:
    """Check a file's fingerprint and random blocks of it. Returns the number of blocks."""
    with _opened(path, shard) as (source, _, _):
        count = min(source.checked_blocks, most_blocks)
        source.check(sorted(random.sample(range(source.checked_blocks), count)))
    return count


def check_unchanged(paths: Sequence[Path], shards: Sequence[Shard]) -> None:
    """Refuse `paths` unless they begin with the job's `shards`. Added files may follow."""
    first = [path.name for path in paths[: len(shards)]]
    if len(paths) < len(shards) or (len(paths) > len(shards) and _displaced(first, shards)):
        names = sorted({path.name for path in paths} ^ {shard.name for shard in shards})
        detail = f", and they differ in {', '.join(names[:3])}" if names else ""
        raise changed_input(f"it had {len(shards)} files and now has {len(paths)}{detail}")
    every = -(-len(paths) // CHECKED_AT_START)
    touched = []
    for number, (path, shard) in enumerate(zip(paths, shards, strict=False)):
        found = path.stat()
        if number % every == 0 or found.st_size != shard.size:
            _recheck(path, shard, 0)
        if shard.checksums and found.st_ctime_ns != shard.ctime_ns:
            touched.append((path, shard))
    left = RECHECKED_BLOCKS
    for path, shard in random.sample(touched, min(len(touched), CHECKED_AT_START)):
        left -= _recheck(path, shard, left) if left else 0


def _displaced(names: list[str], shards: Sequence[Shard]) -> bool:
    """Whether a new file sorts among the earlier ones, rather than all having been renamed."""
    earlier = [shard.name for shard in shards]
    return names != earlier and not set(names).isdisjoint(earlier)


def changed_input(how: str) -> Refusal:
    return Refusal(
        f"The input has changed since this job began: {how}. Restore it, or choose a new --output."
    )


def _rewritten(path: Path) -> Refusal:
    return changed_input(f"{path} has other content than it had")


class RowReader:
    """Reads ranges of input rows. A range just after the last one continues the same stream."""

    def __init__(self, paths: Sequence[Path], shards: Sequence[Shard], schema: pa.Schema) -> None:
        self._paths, self._shards, self._schema = paths, shards, schema
        self._shard_starts = [0, *accumulate(shard.rows for shard in shards)]
        self._stream: Iterator[tuple[int, pa.Table]] = iter(())
        self._current: tuple[int, pa.Table] | None = None
        self._open: int | None = None  # the shard that the stream is in
        self._seen: dict[int, os.stat_result] = {}  # each shard's file, when it was last checked

    def read(self, rows: range) -> pa.Table:
        """Raises Refusal, rather than return a row that has changed since the job began."""
        if self._open is not None:
            # An open file can still be read if it is moved or deleted.
            with suppress(FileNotFoundError):
                self._notice(self._open, self._paths[self._open].stat())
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
            with _opened(path, self._shards[number]) as (source, file, _):
                self._open = number
                self._notice(number, source.stat)
                for group in range(file.num_row_groups):
                    size = file.metadata.row_group(group).num_rows
                    if first + size <= row:
                        first += size
                        continue
                    start = first
                    for batch in file.iter_batches(BATCH_ROWS, [group], use_threads=False):
                        if first + len(batch) > start + size:
                            raise _wrong_count(path, group, size, "more")
                        yield first, self._conform(batch, self._shards[number].partition)
                        first += len(batch)
                    if first < start + size:
                        raise _wrong_count(path, group, size, f"{first - start:,}")

    def _notice(self, number: int, now: os.stat_result) -> None:
        """Stop if a file has changed since it was last seen, even in rows that are already read."""
        path, shard = self._paths[number], self._shards[number]
        before, self._seen[number] = self._seen.get(number, now), now
        if shard.checksums:
            if (before.st_ino, before.st_ctime_ns) != (now.st_ino, now.st_ctime_ns):
                _recheck(path, shard, RECHECKED_BLOCKS)
        elif path.parent.name != STAGING and before.st_mtime_ns != now.st_mtime_ns:
            raise _rewritten(path)

    def _conform(self, batch: pa.RecordBatch, partition: Partition) -> pa.Table:
        def missing(field: pa.Field) -> pa.Array:
            if (value := partition.get(field.name)) is None:
                return pa.nulls(len(batch), field.type)
            return pa.repeat(value, len(batch)).cast(field.type)

        batch = widen_batch(batch, self._schema)
        names = set(batch.schema.names)
        columns = [batch[f.name] if f.name in names else missing(f) for f in self._schema]
        return pa.Table.from_arrays(columns, schema=self._schema)
