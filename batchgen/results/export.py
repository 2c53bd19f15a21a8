"""`export`: turns samples into a dataset's records, and writes its files and its card."""

import json
import shutil
import uuid
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import chain, compress, groupby, islice
from operator import attrgetter
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from batchgen import __version__
from batchgen.errors import Refusal
from batchgen.inputs.columns import PIECE_COLUMNS, require_columns
from batchgen.results.rendering import describe_settings, render
from batchgen.results.samples import Prompts, Seen, read_parts
from batchgen.store.columns import kept_names, sample_columns
from batchgen.store.folder import OutputFolder
from batchgen.store.manifest import Manifest, require_manifest
from batchgen.store.rounds import Written

BATCH_RECORDS = 1024
FLAWS = {"error": "errors", "length": "truncated", "loop": "loops"}

GROUP_BYTES = 2**25


@dataclass(frozen=True, kw_only=True)
class Selection:
    """The options of `batchgen export`."""

    form: str
    format: str
    keep_truncated: bool
    keep_duplicates: bool
    keep_columns: tuple[str, ...]
    max_shard_size: int
    partial: bool


@dataclass
class Counts:
    written: int = 0
    dropped: Counter[str] = field(default_factory=Counter)

    def describe_dropped(self) -> str:
        reasons = ", ".join(
            f"{reason} {count:,}" for reason, count in self.dropped.items() if count
        )
        return f"Left out: {reasons or 'nothing'}."


class Records:
    """Streams a job's samples as chat or text records, without flawed ones and duplicates."""

    def __init__(self, folder: OutputFolder, manifest: Manifest, selection: Selection) -> None:
        self.counts = Counts()
        self._folder, self._manifest, self._selection = folder, manifest, selection
        self._prompts, self._has_reasoning = Prompts(manifest), bool(manifest.recipe.reasoning_tags)
        if selection.form == "messages" and self._prompts.missing:
            raise Refusal(
                f"The job did not keep the column {self._prompts.missing[0]!r}, so its prompts "
                "can't be exported. Use --form text."
            )
        if selection.form in selection.keep_columns:
            raise Refusal(
                f"--keep-columns can't name {selection.form!r}, which is the record itself."
            )
        kept = kept_names(manifest.schema, manifest.recipe)
        fields = [manifest.schema.field(old).with_name(new) for old, new in kept.items()]
        known = pa.schema([*fields, *sample_columns(manifest.recipe).items()])
        require_columns(known, selection.keep_columns, "--keep-columns")
        keys = ("role", "content", *["reasoning_content"] * self._has_reasoning)
        chat = pa.list_(pa.struct([(key, pa.string()) for key in keys]))
        first = pa.field(selection.form, chat if selection.form == "messages" else pa.string())
        self.schema = pa.schema([first, *map(known.field, selection.keep_columns)])

    def batches(self) -> Iterator[list[dict[str, Any]]]:
        selection, seen = self._selection, Seen()
        contents = self._chats() if selection.form == "messages" else self._texts()
        while batch := list(islice(contents, BATCH_RECORDS)):
            if not selection.keep_duplicates:
                first = seen.add(json.dumps(content) for content, _ in batch)
                self.counts.dropped["duplicates"] += int((~first).sum())
                batch = list(compress(batch, first))
            self.counts.written += len(batch)
            yield [
                {selection.form: content} | {name: sample[name] for name in selection.keep_columns}
                for content, sample in batch
            ]

    def _samples(self, columns: Iterable[str]) -> Iterator[Written]:
        names = ("completion", "finish_reason", *columns, *self._selection.keep_columns)
        parts = read_parts(self._folder, self._manifest, names)
        batches = (batch for part in parts for batch in part.to_batches(BATCH_RECORDS))
        return chain.from_iterable(batch.to_pylist() for batch in batches)

    def _is_usable(self, samples: list[Written]) -> bool:
        """Whether to export the record made of `samples`. If not, its first flaw is counted."""
        for sample in samples:
            flaw = FLAWS.get(sample["finish_reason"])
            if flaw != "errors" and self._selection.keep_truncated:
                flaw = None
            if flaw or not sample["completion"].strip():
                self.counts.dropped[flaw or "empty"] += 1
                return False
        return True

    def _chats(self) -> Iterator[tuple[Any, Written]]:
        for sample in self._samples([*self._prompts.columns, *["reasoning"] * self._has_reasoning]):
            if self._is_usable([sample]):
                chat = [
                    {"role": m["role"], "content": m["content"]} for m in self._prompts.chat(sample)
                ]
                begun = chat.pop()["content"] if chat[-1]["role"] == "assistant" else ""
                answer = {"role": "assistant", "content": begun + sample["completion"]}
                if self._has_reasoning:
                    answer["reasoning_content"] = sample["reasoning"]
                yield [*chat, answer], sample

    def _texts(self) -> Iterator[tuple[Any, Written]]:
        if not self._manifest.recipe.split_tokens:
            yield from ((s["completion"], s) for s in self._samples(()) if self._is_usable([s]))
            return
        samples, n = self._samples(("row_index", *PIECE_COLUMNS)), self._manifest.recipe.n
        for _, group in groupby(
            samples, lambda sample: sample["row_index"] - sample["piece_index"]
        ):
            document = list(group)
            for pieces in (document[index::n] for index in range(n)):
                if len(pieces) < pieces[0]["piece_count"]:
                    self.counts.dropped["unfinished"] += 1
                elif self._is_usable(pieces):
                    yield "\n\n".join(piece["completion"].strip() for piece in pieces), pieces[0]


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
