"""Streams an export's records: filters the samples, chooses among them, and drops duplicates."""

import json
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import compress, groupby
from typing import Any

import numpy as np
import pyarrow as pa

from batchgen.errors import Refusal
from batchgen.inputs.json_values import with_companions
from batchgen.inputs.sql import Expression
from batchgen.prompts.chats import BadPrompt
from batchgen.results.examples import Example, Examples, LeftOut, Source, split_pair, value_of
from batchgen.results.formats import Batch
from batchgen.results.layout import Layout
from batchgen.results.near_duplicates import NearDuplicates
from batchgen.results.samples import Seen, column_values, read_samples, take_rows
from batchgen.store.folder import OutputFolder
from batchgen.store.manifest import Manifest

BATCH_RECORDS, BATCH_BYTES = 1024, 2**23
FLAWS = {"error": "errors", "dropped": "dropped", "length": "truncated", "loop": "loops"}


@dataclass
class Counts:
    """`dropped` counts samples by the first reason that applies, or joined documents."""

    written: int = 0
    dropped: Counter[str] = field(default_factory=Counter)

    def describe_dropped(self) -> str:
        reasons = ", ".join(
            f"{reason} {count:,}" for reason, count in self.dropped.items() if count
        )
        return f"Left out: {reasons or 'nothing'}."


class Records:
    def __init__(self, folder: OutputFolder, manifest: Manifest, layout: Layout) -> None:
        self.counts, self.examples = Counts(), Examples(layout)
        self._folder, self._manifest, self._layout = folder, manifest, layout
        self.carried_schema = pa.schema(map(layout.schema.field, self._stored(layout.carried)))
        # A job that only scores its prompts ends every sample at the limit.
        keeps_cut = layout.settings.keep_truncated or not layout.recipe.max_tokens
        self._flaws = {
            k: v for k, v in FLAWS.items() if not (keeps_cut and k in ("length", "loop"))
        }
        stages = [layout.own, *(field.stage for field in layout.fields.values() if field.stage)]
        self._reasons = list(dict.fromkeys(f"{stage.prefix}finish_reason" for stage in stages))

    def survey(self) -> Iterator[dict[str, Any]]:
        """A pass of its own, to learn the chats' fields before any is written."""
        return self.examples.survey(self._sources())

    def batches(self) -> Iterator[Batch]:
        layout, settings, seen = self._layout, self._layout.settings, Seen()
        near = NearDuplicates(settings.near_duplicates) if settings.near_duplicates else None
        for batch in _in_batches(self._chosen()):
            # A table's rows differ in their indices, if in nothing else.
            if not settings.keep_duplicates and layout.form != "table":
                batch = self._keep(batch, seen.add(text for text, _ in batch), "duplicates")
            if near:
                new = near.add(example.text for _, example in batch)
                batch = self._keep(batch, new, "near-duplicates")
            if batch:
                self.counts.written += len(batch)
                examples = [example for _, example in batch]
                yield Batch([example.record for example in examples], self._carried(examples))

    def _keep(self, batch: list[Any], wanted: Iterable[bool], reason: str) -> list[Any]:
        kept = list(compress(batch, wanted))
        self.counts.dropped[reason] += (len(batch) - len(kept)) * (1 + self._layout.pairs_samples)
        return kept

    def _carried(self, examples: list[Example]) -> pa.Table:
        if not (names := self.carried_schema.names):
            return pa.table({})
        runs = (list(run) for _, run in groupby(examples, lambda e: id(e.source.table)))
        return pa.concat_tables(
            take_rows(run[0].source.table.select(names), [e.source.offset for e in run])
            for run in runs
        ).combine_chunks()

    def _stored(self, columns: Iterable[str]) -> list[str]:
        return list(with_companions({name: name for name in columns}, self._layout.schema.names))

    def _sources(self, valued: Iterable[str] = (), others: Iterable[str] = ()) -> Iterator[Source]:
        """Each sample, with the values of `valued`. Its table has the columns `others` too."""
        layout, valued = self._layout, list(dict.fromkeys([*valued, *self.examples.columns]))
        names = [*self._reasons, *self._stored(valued), *others]
        for reader in (layout.prompts, layout.where, layout.best_by):
            names += reader.columns if reader else []
        for table in read_samples(self._folder, self._manifest, names):
            flaws = self._flaws_in(table)
            scores, cells = self._scores(table, flaws), self.examples.cells(table)
            columns = {name: column_values(table, name) for name in valued}
            for index, (flaw, score) in enumerate(zip(flaws, scores, strict=True)):
                sample = {name: values[index] for name, values in columns.items()}
                yield Source(sample, next(cells), table, index, flaw, score)

    def _flaws_in(self, table: pa.Table) -> list[str | None]:
        flaws: list[str | None] = [None] * len(table)
        for name in self._reasons:
            found = map(self._flaws.get, table[name].to_pylist())
            flaws = [flaw or other for flaw, other in zip(flaws, found, strict=True)]
        # SQL sees only the samples that are still in, so that one left out can't make it fail.
        if (where := self._layout.where) and (rows := _unflawed(flaws)):
            holds = where.mask(self._read_by(where, table, rows))
            for row in np.array(rows)[~holds]:
                flaws[row] = "not matching --where"
        return flaws

    def _scores(self, table: pa.Table, flaws: list[str | None]) -> list[Any]:
        """Tuples, or None where any part of the value is null or NaN."""
        scores: list[Any] = [None] * len(table)
        if (best_by := self._layout.best_by) and (rows := _unflawed(flaws)):
            values = best_by.evaluate(self._read_by(best_by, table, rows))
            parts = values.flatten() if pa.types.is_struct(values.type) else [values]
            for row, *score in zip(rows, *(part.to_pylist() for part in parts), strict=True):
                if all(value is not None and value == value for value in score):
                    scores[row] = tuple(score)
        return scores

    def _read_by(self, expression: Expression, table: pa.Table, rows: list[int]) -> pa.Table:
        return take_rows(table.select(expression.columns or self._reasons), rows)

    def _readable(self, sources: Iterable[Source]) -> Iterator[Example]:
        for source in sources:
            try:
                yield self.examples.read(source)
            except LeftOut as reason:
                self.counts.dropped[str(reason)] += 1

    def _chosen(self) -> Iterator[Example]:
        layout, carried = self._layout, self.carried_schema.names
        if layout.joins_pieces:
            return self._documents(carried)
        valued = [layout.group.column] if layout.group else []
        examples = self._readable(self._sources(valued, carried))
        if layout.group is None:
            return examples
        choose = self._pair if layout.pairs_samples else self._best
        return filter(None, map(choose, self._groups(examples)))

    def _groups(self, examples: Iterator[Example]) -> Iterator[Iterator[Example]]:
        """The examples that compete. They must be adjacent, so that memory holds one group."""
        layout, seen, keys = self._layout, Seen(), list[str]()
        group = layout.group
        assert group is not None
        is_ordered = group.name == layout.recipe.column("row_index")

        def ranked() -> Iterator[tuple[Any, Example]]:
            for example in examples:
                try:
                    key = value_of(group, example.source)
                except BadPrompt:
                    key = None
                if example.source.score is None or key is None:
                    self.counts.dropped["without a " + ("group" if key is None else "score")] += 1
                else:
                    yield key, example

        def check_keys() -> None:
            for key in compress(keys, ~seen.add(keys)):
                raise Refusal(
                    f"--best-by compares adjacent samples, and those whose {group.name} is {key} "
                    "are apart. Name a column with --group-by that the input is sorted by."
                )
            keys.clear()

        for key, members in groupby(ranked(), lambda pair: pair[0]):
            keys += [] if is_ordered else [ascii(key)]
            if len(keys) == BATCH_RECORDS:
                check_keys()
            yield (example for _, example in members)
        check_keys()

    def _best(self, examples: Iterator[Example]) -> Example:
        """The first of those with the highest score."""
        best = next(examples)
        for example in examples:
            best = max(best, example, key=_score)
            self.counts.dropped["not the best"] += 1
        return best

    def _pair(self, examples: Iterator[Example]) -> Example | None:
        """The best, and the worst that gives another answer to the same prompt."""
        group = list(examples)
        best, reason = max(group, key=_score), "tied" if len(group) > 1 else "without a partner"
        for worse in sorted((e for e in group if _score(e) < _score(best)), key=_score):
            try:
                if worse.record["tools"] != best.record["tools"]:
                    raise LeftOut("different prompts")
                pair = split_pair(best.record["messages"], worse.record["messages"])
            except LeftOut as left_out:
                reason = str(left_out)
                continue
            self.counts.dropped["neither best nor worst"] += len(group) - 2
            return best._replace(record=pair | {"tools": best.record["tools"]})
        self.counts.dropped[reason] += len(group)
        return None

    def _documents(self, carried: list[str]) -> Iterator[Example]:
        """Join the pieces of each document, for each prompt variant and sample."""
        stages = [
            (f"{p}row_index", len(json.loads(r.prompt_variants or "{}")) or 1, f"{p}sample_index")
            for p, r in self._layout.piece_stages
        ]
        row, variants, _ = stages[0]
        sources = self._sources(self._layout.piece_columns, carried)
        for _, group in groupby(
            sources, lambda s: s.sample[row] // variants - s.sample["piece_index"]
        ):
            versions: dict[tuple[Any, ...], list[Source]] = {}
            for source in group:
                version = tuple((source.sample[r] % v, source.sample[s]) for r, v, s in stages)
                versions.setdefault(version, []).append(source)
            for pieces in versions.values():
                try:
                    if len(pieces) < pieces[0].sample["piece_count"]:
                        raise LeftOut("unfinished" if len(stages) == 1 else "missing a piece")
                    examples = list(map(self.examples.read, pieces))
                except LeftOut as reason:
                    self.counts.dropped[str(reason)] += 1
                    continue
                text = "\n\n".join(example.record["text"].strip() for example in examples)
                written = [example.text for example in examples]
                yield Example({"text": text}, written, pieces[0])


def _score(example: Example) -> tuple[Any, ...]:
    return example.source.score or ()


def _unflawed(flaws: list[str | None]) -> list[int]:
    return [row for row, flaw in enumerate(flaws) if flaw is None]


def _in_batches(examples: Iterator[Example]) -> Iterator[list[tuple[str, Example]]]:
    """Add each record's JSON. A batch is limited by that, and by the tables that it keeps alive."""
    batch: list[tuple[str, Example]] = []
    size = 0
    for example in examples:
        if batch and example.source.table is not (before := batch[-1][1].source.table):
            size += before.get_total_buffer_size()
        batch.append((text := json.dumps(example.record, default=str), example))
        size += len(text)
        if len(batch) == BATCH_RECORDS or size >= BATCH_BYTES:
            yield batch
            batch, size = [], 0
    yield batch
