"""`export`: writes a dataset's files and its card."""

import json
import logging
import re
import shutil
import uuid
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from itertools import groupby
from operator import attrgetter
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from batchgen import __version__
from batchgen.errors import Refusal
from batchgen.inputs.staging import digest
from batchgen.pipeline.status import StageStatus, read_stages
from batchgen.results.formats import Encoder, chat_columns
from batchgen.results.hub import SHARDS, push
from batchgen.results.layout import Layout
from batchgen.results.records import Counts, Records
from batchgen.results.rendering import describe_settings, render
from batchgen.settings import Recipe
from batchgen.settings.export import ExportSettings
from batchgen.store.folder import OutputFolder, unless_gone
from batchgen.store.json_types import JSON
from batchgen.store.manifest import require_manifest
from batchgen.store.rounds import confirm_replaced

log = logging.getLogger(__name__)

GROUP_BYTES = 2**25
# In a dataset's folder: what it was made from, so that a push can be repeated alone.
RECEIPT = ".batchgen-export"
CHAT_COLUMNS = {"messages": ["messages"], "preference": ["prompt", "chosen", "rejected"]}


def check_export(
    input_schema: pa.Schema,
    recipe: Recipe,
    settings: ExportSettings,
    earlier: Mapping[str, Recipe] | None = None,
) -> None:
    """Refuse all that can be refused before the job has any samples."""
    Layout(input_schema, recipe, settings, earlier)


def export_dataset(folder: OutputFolder, destination: Path, settings: ExportSettings) -> Counts:
    """Write the dataset, and push it if asked. If it is there already, it is only pushed."""
    manifest, destination = require_manifest(folder), destination.resolve()
    stages = _earlier_stages(folder)
    earlier = {stage.name: require_manifest(OutputFolder(stage.folder)) for stage in stages}
    recipes = {name: stage.recipe for name, stage in earlier.items()}
    layout = Layout(manifest.schema, manifest.recipe, settings, recipes)
    complete = manifest.is_complete(folder)
    if not (complete or settings.partial):
        raise Refusal(f"{folder.root} is unfinished. Run the job to its end, or use --partial.")
    if complete:
        confirm_replaced(manifest.bind(folder))
    if destination.is_relative_to(folder.root.resolve()):
        raise Refusal(f"{destination} is inside the job's output. Name a folder outside it.")

    local = replace(settings, push_to_hub=None, public=False)
    origin = [manifest.identity.job, *manifest.identity.rounds, complete, vars(local)]
    if settings.push_to_hub and (counts := _counts_if_exported(destination, origin)):
        log.info("%s holds this export already, so it is only pushed", destination)
    elif destination.exists() and any(destination.iterdir()):
        raise Refusal(f"{destination} holds other files. Name a new or empty folder.")
    else:
        records = Records(folder, manifest, layout)
        with _appearing_whole(destination) as temporary:
            features = _write_shards(temporary / "data", records, layout)
            counts = records.counts
            card = render(
                "card.md.jinja",
                version=__version__,
                # `datasets` caches a folder by its name and its card's header, not by its data.
                fingerprint=digest([__version__, origin, counts.written, _shards(temporary)]),
                manifest=manifest,
                complete=complete,
                layout=layout,
                settings=settings,
                counts=counts,
                features=features,
                stages=stages,
                jobs=[
                    (job.recipe, json.dumps(describe_settings(job), indent=1, ensure_ascii=False))
                    for job in (*earlier.values(), manifest)
                ],
            )
            (temporary / "README.md").write_text(card, encoding="utf-8")
            receipt = {"origin": origin, "shards": _shards(temporary), **vars(counts)}
            (temporary / RECEIPT).write_text(json.dumps(receipt))
    if settings.push_to_hub:
        push(destination, settings.push_to_hub, settings.public)
    return counts


def _earlier_stages(folder: OutputFolder) -> list[StageStatus]:
    """If the job is a stage of a pipeline, those that come before it."""
    root = folder.root.resolve()
    stages = read_stages(root.parent) or []
    names = [stage.name for stage in stages]
    return [s for s in stages[: names.index(root.name)] if s.status] if root.name in names else []


def _shards(dataset: Path) -> dict[str, int]:
    return {path.name: path.stat().st_size for path in dataset.glob(SHARDS)}


def _counts_if_exported(destination: Path, origin: list[Any]) -> Counts | None:
    with suppress(OSError, ValueError, LookupError, TypeError):
        receipt = json.loads((destination / RECEIPT).read_bytes())
        if (receipt["origin"], receipt["shards"]) == (origin, _shards(destination)):
            return Counts(receipt["written"], Counter(receipt["dropped"]))
    return None


def _write_shards(folder: Path, records: Records, layout: Layout) -> list[dict[str, Any]] | None:
    """Return the features that the card must list, if any."""
    settings, examples = layout.settings, records.examples
    own, constants = {"text": pa.string()} if layout.form == "text" else {}, {}
    if layout.is_chat:
        own = chat_columns(CHAT_COLUMNS[layout.form], records.survey(), examples.answer_fields)
        if examples.template_kwargs:
            own["chat_template_kwargs"] = JSON
            constants["chat_template_kwargs"] = examples.template_kwargs
    encoder = Encoder(own, constants, layout.carried, records.carried_schema)
    write = _write_parquet if settings.format == "parquet" else _write_jsonl
    write(records, encoder, folder, settings.max_shard_size)
    if not records.counts.written:
        hint = " --keep-truncated keeps the truncated." * bool(records.counts.dropped["truncated"])
        raise Refusal(f"No record is left to export. {records.counts.describe_dropped()}{hint}")
    return encoder.jsonl_features() if settings.format == "jsonl" else None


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


def _write_parquet(records: Records, encoder: Encoder, folder: Path, shard_size: int) -> None:
    tables, size_of = map(encoder.table, records.batches()), attrgetter("nbytes")
    for number, shard in _group_by_size(tables, size_of, shard_size):
        with (
            (folder / f"train-{number:05d}.parquet").open("wb") as file,
            pq.ParquetWriter(file, encoder.schema, compression="zstd") as writer,
        ):
            for _, group in _group_by_size(shard, size_of, GROUP_BYTES):
                writer.write_table(pa.concat_tables(group))


def _write_jsonl(records: Records, encoder: Encoder, folder: Path, shard_size: int) -> None:
    lines = (line for batch in records.batches() for line in encoder.lines(batch))
    for number, shard in _group_by_size(lines, len, shard_size):
        with (folder / f"train-{number:05d}.jsonl").open("wb") as file:
            file.writelines(shard)
