"""Turns a job's samples into a dataset's records, without flawed ones and duplicates."""

import json
import logging
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import compress, groupby, repeat
from typing import Any, NamedTuple

import pyarrow as pa

from batchgen.errors import Refusal
from batchgen.inputs.cells import Row
from batchgen.inputs.columns import PIECE_COLUMNS, require_columns
from batchgen.inputs.json_values import with_companions, without_companions
from batchgen.prompts.builder import Conversation
from batchgen.results.chats import Answers, Prompts
from batchgen.results.samples import Seen, read_samples
from batchgen.settings.export import ExportSettings
from batchgen.store.columns import kept_names, sample_columns
from batchgen.store.folder import OutputFolder
from batchgen.store.manifest import Manifest
from batchgen.store.rounds import Written

log = logging.getLogger(__name__)

BATCH_RECORDS, BATCH_BYTES = 1024, 2**23
FLAWS = {"error": "errors", "length": "truncated", "loop": "loops"}
# TRL takes a dataset with one of these columns for another kind of dataset.
TRL_COLUMNS = {
    *("prompt", "completion", "chosen", "rejected", "messages", "conversations", "tools"),
    *("chat_template_kwargs", "input_ids", "labels", "image", "images"),
}


Selection = ExportSettings


@dataclass
class Counts:
    written: int = 0
    dropped: Counter[str] = field(default_factory=Counter)

    def describe_dropped(self) -> str:
        reasons = ", ".join(
            f"{reason} {count:,}" for reason, count in self.dropped.items() if count
        )
        return f"Left out: {reasons or 'nothing'}."


class Source(NamedTuple):
    """A sample as it was read from its part."""

    sample: Written
    cells: Row  # those that made its prompt
    table: pa.Table
    offset: int  # in the table


class Batch(NamedTuple):
    records: list[dict[str, Any]]  # without the carried columns
    carried: pa.Table  # a row for each record, with the parts' own names and companions


class Records:
    """Streams the records. `carried` maps each column of `--keep-columns` to its exported name."""

    def __init__(self, folder: OutputFolder, manifest: Manifest, selection: Selection) -> None:
        self.counts, self.selection = Counts(), selection
        self._folder, self._manifest, recipe = folder, manifest, manifest.recipe
        self._prompts, self.answers = Prompts(manifest), Answers(recipe, selection.inline_thinking)
        self._is_chat = selection.form == "messages"
        if self._is_chat and self._prompts.lost:
            raise Refusal(
                f"The job {self._prompts.lost}, so its prompts can't be exported. Use --form text."
            )
        if selection.form in selection.kept_columns:
            raise Refusal(
                f"--keep-columns can't name {selection.form!r}, which is the record itself."
            )
        if self._is_chat and not self.answers.thinking_is_shown:
            log.warning(
                "The model's chat template reads no field for the thinking, so training with it "
                "would leave that out. --inline-thinking puts it into the answer's content"
            )
        kept = kept_names(manifest.schema, recipe)
        fields = [manifest.schema.field(old).with_name(new) for old, new in kept.items()]
        known = pa.schema([*fields, *sample_columns(recipe).items()])
        own = pa.schema(map(known.field, without_companions(known.names)))
        require_columns(own, selection.kept_columns, "--keep-columns")
        self.carried = _exported_names(selection.kept_columns)
        stored = with_companions({name: name for name in self.carried}, known.names)
        self.carried_schema = pa.schema(map(known.field, stored))
        self.template_kwargs = json.loads(recipe.chat_template_kwargs or "{}")
        self.template_kwargs.pop("tools", None)

    def conversations(self) -> Iterator[Conversation]:
        """Each row's, in a pass of its own, to learn their fields before any is written."""
        recipe = self._manifest.recipe
        for _, of_row in groupby(self._sources(self._prompts.columns), _row_index):
            if source := next((s for s in of_row if s.sample["finish_reason"] != "error"), None):
                yield self._prompts.conversation(source.sample, source.cells)
                if recipe.prompt_template is not None and not recipe.tools_column:
                    return  # All have the same fields.

    def batches(self) -> Iterator[Batch]:
        seen, columns = Seen(), self.carried_schema.names
        for batch in _in_batches(self._chats() if self._is_chat else self._texts()):
            if not self.selection.keep_duplicates:
                first = seen.add(text for text, _, _ in batch)
                self.counts.dropped["duplicates"] += int((~first).sum())
                batch = list(compress(batch, first))
            if not batch:
                continue
            self.counts.written += len(batch)
            # `take` has no kernel for string_view and similar types, while slices work for all.
            rows = [s.table.select(columns).slice(s.offset, 1) for _, _, s in batch if columns]
            carried = pa.concat_tables(rows).combine_chunks() if rows else pa.table({})
            yield Batch([record for _, record, _ in batch], carried)

    def _sources(self, columns: Iterable[str]) -> Iterator[Source]:
        names, prompts = {"finish_reason", *columns}, self._prompts
        # The input's cells stay in Arrow, since some have no Python value.
        recipe = self._manifest.recipe
        plain = list(names & {*sample_columns(recipe), *PIECE_COLUMNS * bool(recipe.split_tokens)})
        for table in read_samples(self._folder, self._manifest, names):
            cells = prompts.rows(table) if self._is_chat else repeat({})
            for index, sample in enumerate(table.select(plain).to_pylist()):
                yield Source(sample, next(cells), table, index)

    def _is_usable(self, sources: list[Source]) -> bool:
        """Whether to export the record made of these samples. If not, its first flaw is counted."""
        for source in sources:
            flaw = FLAWS.get(source.sample["finish_reason"])
            if flaw != "errors" and self.selection.keep_truncated:
                flaw = None
            if flaw or not source.sample["completion"].strip():
                self.counts.dropped[flaw or "empty"] += 1
                return False
        return True

    def _chats(self) -> Iterator[tuple[dict[str, Any], Source]]:
        columns = ["completion", *self._prompts.columns, *self.carried_schema.names]
        columns += ["reasoning"] * bool(self._manifest.recipe.reasoning_tags)
        for _, of_row in groupby(self._sources(columns), _row_index):
            asked = None
            for source in (source for source in of_row if self._is_usable([source])):
                asked = asked or self._prompts.conversation(source.sample, source.cells)
                chat = self.answers.chat(asked.messages, source.sample)
                yield {"messages": chat, "tools": asked.tools}, source

    def _texts(self) -> Iterator[tuple[dict[str, Any], Source]]:
        columns, n = ["completion", *self.carried_schema.names], self._manifest.recipe.n
        if not self._manifest.recipe.split_tokens:
            usable = (source for source in self._sources(columns) if self._is_usable([source]))
            yield from (({"text": source.sample["completion"]}, source) for source in usable)
            return
        sources = self._sources([*columns, "row_index", *PIECE_COLUMNS])
        for _, group in groupby(sources, lambda s: _row_index(s) - s.sample["piece_index"]):
            document = list(group)
            for pieces in (document[index::n] for index in range(n)):
                if len(pieces) < pieces[0].sample["piece_count"]:
                    self.counts.dropped["unfinished"] += 1
                elif self._is_usable(pieces):
                    texts = (piece.sample["completion"].strip() for piece in pieces)
                    yield {"text": "\n\n".join(texts)}, pieces[0]


def _row_index(source: Source) -> int:
    return source.sample["row_index"]


def _in_batches(
    records: Iterator[tuple[dict[str, Any], Source]],
) -> Iterator[list[tuple[str, dict[str, Any], Source]]]:
    """Add each record's JSON. A batch is limited by that, and by the tables that it keeps alive."""
    batch: list[tuple[str, dict[str, Any], Source]] = []
    size = 0
    for record, source in records:
        if batch and source.table is not batch[-1][2].table:
            size += batch[-1][2].table.get_total_buffer_size()
        batch.append((text := json.dumps(record, default=str), record, source))
        size += len(text)
        if len(batch) == BATCH_RECORDS or size >= BATCH_BYTES:
            yield batch
            batch, size = [], 0
    yield batch


def _exported_names(columns: tuple[str, ...]) -> dict[str, str]:
    names: dict[str, str] = {}
    for column in columns:
        name = column
        while name in TRL_COLUMNS or (name != column and name in (*columns, *names.values())):
            name = f"kept_{name}"
        if name != column:
            log.warning("Column %r is exported as %r, since TRL would misread it", column, name)
        names[column] = name
    return names
