"""Converts sources to Parquet once, a shard at a time, so that a killed run goes on from there."""

import hashlib
import json
import logging
import os
import random
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

import pyarrow as pa

from batchgen.errors import Refusal
from batchgen.inputs.shards import SOURCE_KEY, Partition, open_shard
from batchgen.store.folder import sync
from batchgen.store.parts import open_writer

log = logging.getLogger(__name__)

# Changing these moves the borders of converted shards, so existing jobs could not resume.
SHARD_BYTES, SHARD_ROWS = 2**26, 2**17
GROUP_ROWS = 2**13

Item = TypeVar("Item")
# Builds the table of one shard. It is not called if that shard already exists.
Block = Callable[[], pa.Table]


@dataclass(frozen=True)
class Source:
    """An input that must be converted to Parquet, such as a CSV file or a batch of documents."""

    name: str
    identify: Callable[[], Any]  # returns all that decides its rows, but not its location
    blocks: Callable[[], Iterator[Block]]
    partition: Partition = field(default_factory=dict)
    quiet: bool = False  # whether to leave its conversion out of the log

    @cached_property
    def key(self) -> str:
        return digest(self.identify())


def digest(value: Any) -> str:
    return hashlib.blake2b(json.dumps(value).encode(), digest_size=12).hexdigest()


def in_blocks(
    items: Iterable[Item], size_of: Callable[[Item], int], convert: Callable[[list[Item]], pa.Table]
) -> Iterator[Block]:
    """Group `items` into shard-sized blocks, each of which is converted only when called."""
    block, size = [], 0
    for item in items:
        block.append(item)
        size += size_of(item)
        if size >= SHARD_BYTES or len(block) == SHARD_ROWS:
            yield partial(convert, block)
            block, size = [], 0
    if block:
        yield partial(convert, block)


def stage(
    sources: Sequence[Source | tuple[Path, Partition]], folder: Path, most_rows: int | None
) -> list[tuple[Path, Partition]]:
    """Convert the sources, or only enough for `most_rows`, and return the shards in order."""
    if most_rows is None:
        # In random order, workers that start together mostly convert different sources.
        for source in random.sample(sources, len(sources)):
            if isinstance(source, Source):
                list(_shards_of(source, folder))
    counted = most_rows is not None and any(isinstance(source, Source) for source in sources)
    shards, rows = [], 0
    for source in sources:
        paths = _shards_of(source, folder) if isinstance(source, Source) else [source[0]]
        for path in paths:
            shards.append((path, source.partition if isinstance(source, Source) else source[1]))
            rows += open_shard(path)[1].rows if counted else 0
            if most_rows is not None and rows >= most_rows:
                return shards
    return shards


def _shards_of(source: Source, folder: Path) -> Iterator[Path]:
    name = source.name[:40].encode(errors="replace").decode()  # Arrow takes only names in UTF-8.

    def shard(number: int) -> Path:
        return folder / f"{name}.{source.key}.{number:05d}.parquet"

    count, number = shard(0).with_suffix(".count"), 0
    while shard(number).exists():
        yield shard(number)
        number += 1
    if count.exists() and int(count.read_bytes()) == number:
        return
    log.log(logging.DEBUG if source.quiet else logging.INFO, "Converting %s", source.name)
    total = 0
    for total, block in enumerate(source.blocks(), 1):
        if total > number:
            if not (path := shard(total - 1)).exists():
                key, table = f"{source.key}.{total - 1}", block()
                if digest(source.identify()) != source.key:
                    raise Refusal(f"{source.name} changed while it was read. Run the job again.")
                write_once(path, partial(_write, table=table, key=key, name=source.name))
            yield path
    if total:
        write_once(count, lambda file: file.write(b"%d" % total))


def _write(file: BinaryIO, table: pa.Table, key: str, name: str) -> None:
    table = table.replace_schema_metadata()
    try:
        with open_writer(file, table) as writer:
            writer.write_table(table, GROUP_ROWS)
            writer.add_key_value_metadata({SOURCE_KEY: key})
    except pa.ArrowNotImplementedError as error:
        raise Refusal(f"{name} has a column that Parquet can't hold: {error}") from error


def write_once(path: Path, write: Callable[[BinaryIO], object]) -> None:
    """Create a file atomically. If several processes do so, the first wins."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f"{uuid.uuid4().hex}.tmp")
    try:
        with temporary.open("xb") as file:
            write(file)
            sync(file)
        try:
            os.link(temporary, path)
        except OSError:
            # Another writer was first, or NFS reports a failure for a link that it made.
            if not path.exists():
                raise
    finally:
        temporary.unlink(missing_ok=True)
