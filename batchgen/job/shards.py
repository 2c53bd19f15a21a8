"""Finds the input's Parquet files, and recognises them again."""

import errno
import glob
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from batchgen.errors import Refusal
from batchgen.job.fingerprint import fingerprint

SUFFIXES = (".parquet", ".parq", ".pq")
# On resuming, this many shards are hashed at once. The others are hashed when they are opened.
CHECKED_AT_START = 64


@dataclass(frozen=True)
class Shard:
    name: str  # only for messages: a shard may move
    size: int
    rows: int
    fingerprint: str


def find_files(patterns: Sequence[str], output: Path) -> list[Path]:
    """Every file that the patterns name, once each, in sorted order."""
    files: set[Path] = set()
    for pattern in patterns:
        # Path.glob takes no absolute pattern.
        names = [pattern] if Path(pattern).exists() else glob.glob(pattern, recursive=True)  # noqa: PTH207
        if not names:
            raise Refusal(f"--input {pattern}: no such file or folder, and it matches nothing.")
        found: list[Path] = []
        for path in (Path(os.path.abspath(name)) for name in names):  # noqa: PTH100
            if path.is_dir():
                found += _files_under(path)
            elif names == [pattern] or not path.name.startswith(("_", ".")):
                found.append(path)
        found = [path for path in found if path.parent.resolve() != output.resolve()]
        if not found:
            raise Refusal(f"--input {pattern} holds no Parquet file outside the output folder.")
        files.update(found)
    return sorted(files)


def _files_under(folder: Path) -> Iterator[Path]:
    """As Arrow does, pass over names that start with _ or a dot, such as _SUCCESS."""
    for path in folder.iterdir():
        if path.name.startswith(("_", ".")):
            continue
        if path.is_dir():
            yield from _files_under(path)
        elif path.suffix.lower() in SUFFIXES:
            yield path


@contextmanager
def reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, pa.ArrowException) as error:
        # A file system's passing fault says nothing about the input.
        if getattr(error, "errno", None) not in (None, errno.ENOENT, errno.EACCES):
            raise
        raise Refusal(f"Can't read {path} as Parquet: {error}") from error


def open_shard(path: Path) -> tuple[pq.ParquetFile, Shard]:
    with reading(path):
        # A buffer makes Arrow stream a row group, rather than load each column of it whole.
        file = pq.ParquetFile(path, pre_buffer=False, buffer_size=2**20)
        digest = fingerprint(path, file.metadata.serialized_size + 8)
        return file, Shard(path.name, path.stat().st_size, file.metadata.num_rows, digest)


def scan(paths: Sequence[Path]) -> tuple[list[Shard], pa.Schema]:
    """Describe each file, and find one schema that holds the rows of all."""
    shards, schema = [], pa.schema([])
    for path in paths:
        file, shard = open_shard(path)
        shards.append(shard)
        with file:
            if not shard.rows:
                continue
            # Metadata from pandas or datasets would describe the input's columns, not ours.
            fields = pa.schema([field.with_nullable(True) for field in file.schema_arrow])
        try:
            schema = pa.unify_schemas([schema, fields], promote_options="permissive")
        except pa.ArrowException as error:
            raise Refusal(
                f"The columns of {path} repeat a name or clash with the files before it: {error}"
            ) from error
    if not any(shard.rows for shard in shards):
        raise Refusal(f"The input has no rows: {paths[0]}")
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
    if len(paths) != len(shards):
        names = sorted({path.name for path in paths} ^ {shard.name for shard in shards})
        detail = f", and they differ in {', '.join(names[:3])}" if names else ""
        raise changed_input(f"it had {len(shards)} files and now has {len(paths)}{detail}")
    every = -(-len(paths) // CHECKED_AT_START)
    for number, (path, shard) in enumerate(zip(paths, shards, strict=True)):
        if number % every == 0 or path.stat().st_size != shard.size:
            open_unchanged(path, shard).close()


def changed_input(how: str) -> Refusal:
    return Refusal(
        f"The input has changed since this job began: {how}. Restore it, or choose a new --output."
    )
