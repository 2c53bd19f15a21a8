"""Turns samples into the records of a dataset, and counts those that it leaves out."""

import json
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import chain, compress, groupby, islice
from typing import Any

import pyarrow as pa

from batchgen.errors import Refusal
from batchgen.inputs.columns import PIECE_COLUMNS, require_columns
from batchgen.results.samples import Prompts, read_parts
from batchgen.results.seen import Seen
from batchgen.store.folder import OutputFolder
from batchgen.store.manifest import Manifest
from batchgen.store.parts import kept_names, sample_columns
from batchgen.store.rounds import Written

BATCH_RECORDS = 1024
FLAWS = {"error": "errors", "length": "truncated", "loop": "loops"}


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
