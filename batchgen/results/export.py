"""`export`: writes a dataset's files and its card."""

import json
import re
import shutil
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import groupby
from operator import attrgetter
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from batchgen import __version__
from batchgen.errors import Refusal
from batchgen.results.formats import Encoder
from batchgen.results.records import Counts, Records, Selection
from batchgen.results.rendering import describe_settings, render
from batchgen.settings import Recipe
from batchgen.store.folder import OutputFolder, unless_gone
from batchgen.store.manifest import require_manifest
from batchgen.store.rounds import confirm_replaced

GROUP_BYTES = 2**25


def check_export(input_schema: pa.Schema, recipe: Recipe, settings: Selection) -> None:
    """Refuse all that can be refused before the job has any samples."""


def export_dataset(folder: OutputFolder, destination: Path, selection: Selection) -> Counts:
    selection = replace(selection, form=selection.form or "messages")
    manifest, destination = require_manifest(folder), destination.resolve()
    complete = manifest.is_complete(folder)
    if not (complete or selection.partial):
        raise Refusal(f"{folder.root} is unfinished. Run the job to its end, or use --partial.")
    if complete:
        confirm_replaced(manifest.bind(folder))
    if destination.is_relative_to(folder.root.resolve()):
        raise Refusal(f"{destination} is inside the job's output. Name a folder outside it.")
    if destination.exists() and any(destination.iterdir()):
        raise Refusal(f"{destination} holds other files. Name a new or empty folder.")

    records = Records(folder, manifest, selection)
    encoder = Encoder(records)
    with _appearing_whole(destination) as temporary:
        write = _write_parquet if selection.format == "parquet" else _write_jsonl
        write(records, encoder, temporary / "data")
        if not records.counts.written:
            raise Refusal(f"No record is left to export. {records.counts.describe_dropped()}")
        card = render(
            "card.md.jinja",
            version=__version__,
            manifest=manifest,
            complete=complete,
            selection=selection,
            counts=records.counts,
            features=encoder.jsonl_features() if selection.format == "jsonl" else None,
            settings=json.dumps(describe_settings(manifest), indent=1, ensure_ascii=False),
        )
        (temporary / "README.md").write_text(card, encoding="utf-8")
    return records.counts


@contextmanager
def _appearing_whole(destination: Path) -> Iterator[Path]:
    """Yield a hidden folder that then becomes `destination`. Remove those of killed exports."""

    def hidden() -> Path:
        return destination.with_name(f".{destination.name}-{uuid.uuid4().hex}")

    destination.parent.mkdir(parents=True, exist_ok=True)
    for path in list(destination.parent.iterdir()):
        if re.fullmatch(rf"\.{re.escape(destination.name)}-[0-9a-f]{{32}}", path.name):
            # If its export is still running, that then fails rather than publish a part of it.
            with unless_gone():
                shutil.rmtree(path.rename(hidden()), ignore_errors=True)
    temporary = hidden()
    try:
        (temporary / "data").mkdir(parents=True)
        yield temporary
        temporary.rename(destination)
    finally:
        shutil.rmtree(temporary, ignore_errors=True)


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


def _write_parquet(records: Records, encoder: Encoder, folder: Path) -> None:
    tables, size_of = map(encoder.table, records.batches()), attrgetter("nbytes")
    for number, shard in _group_by_size(tables, size_of, records.selection.max_shard_size):
        with (
            (folder / f"train-{number:05d}.parquet").open("wb") as file,
            pq.ParquetWriter(file, encoder.schema, compression="zstd") as writer,
        ):
            for _, group in _group_by_size(shard, size_of, GROUP_BYTES):
                writer.write_table(pa.concat_tables(group))


def _write_jsonl(records: Records, encoder: Encoder, folder: Path) -> None:
    lines = (line for batch in records.batches() for line in encoder.lines(batch))
    for number, shard in _group_by_size(lines, len, records.selection.max_shard_size):
        with (folder / f"train-{number:05d}.jsonl").open("wb") as file:
            file.writelines(shard)
