"""`batchgen export`: writes a dataset's files and card into a folder that appears atomically."""

import json
import shutil
import uuid
from collections.abc import Callable, Iterator
from itertools import groupby
from operator import attrgetter
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from batchgen import __version__
from batchgen.errors import Refusal
from batchgen.results.records import Counts, Records, Selection
from batchgen.results.rendering import describe_settings, render
from batchgen.store.folder import OutputFolder
from batchgen.store.manifest import require_manifest

GROUP_BYTES = 2**25


def export_dataset(folder: OutputFolder, destination: Path, selection: Selection) -> Counts:
    manifest, destination = require_manifest(folder), destination.resolve()
    complete = manifest.is_complete(folder)
    if not (complete or selection.partial):
        raise Refusal(f"{folder.root} is unfinished. Run the job to its end, or use --partial.")
    if destination.is_relative_to(folder.root.resolve()):
        raise Refusal(f"{destination} is inside the job's output. Name a folder outside it.")
    if destination.exists() and any(destination.iterdir()):
        raise Refusal(f"{destination} holds other files. Name a new or empty folder.")

    records = Records(folder, manifest, selection)
    temporary = destination.with_name(f".{destination.name}-{uuid.uuid4().hex}")
    (temporary / "data").mkdir(parents=True)
    try:
        write = _write_parquet if selection.format == "parquet" else _write_jsonl
        write(records, temporary, selection)
        if not records.counts.written:
            raise Refusal(f"No record is left to export. {records.counts.describe_dropped()}")
        card = render(
            "card.md.jinja",
            version=__version__,
            manifest=manifest,
            complete=complete,
            selection=selection,
            counts=records.counts,
            settings=json.dumps(describe_settings(manifest), indent=1, ensure_ascii=False),
        )
        (temporary / "README.md").write_text(card, encoding="utf-8")
        temporary.rename(destination)
    finally:
        shutil.rmtree(temporary, ignore_errors=True)
    return records.counts


def _group_by_size(
    items: Iterator[Any], size_of: Callable[[Any], int], most: int
) -> Iterator[tuple[int, Iterator[Any]]]:
    """Yield numbered groups, each ending with the item that brings its size to `most`."""
    number = filled = 0

    def group_number(item: Any) -> int:
        nonlocal number, filled
        if filled >= most:
            number, filled = number + 1, 0
        filled += size_of(item)
        return number

    return groupby(items, group_number)


def _write_parquet(records: Records, temporary: Path, selection: Selection) -> None:
    tables = (pa.Table.from_pylist(batch, records.schema) for batch in records.batches() if batch)
    size_of = attrgetter("nbytes")
    for number, shard in _group_by_size(tables, size_of, selection.max_shard_size):
        path = temporary / "data" / f"train-{number:05d}.parquet"
        with pq.ParquetWriter(path, records.schema, compression="zstd") as writer:
            for _, group in _group_by_size(shard, size_of, GROUP_BYTES):
                writer.write_table(pa.concat_tables(group))


def _write_jsonl(records: Records, temporary: Path, selection: Selection) -> None:
    lines = (
        json.dumps(record, ensure_ascii=False, default=str).encode() + b"\n"
        for batch in records.batches()
        for record in batch
    )
    for number, shard in _group_by_size(lines, len, selection.max_shard_size):
        with (temporary / "data" / f"train-{number:05d}.jsonl").open("wb") as file:
            file.writelines(shard)
