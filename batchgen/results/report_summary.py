"""Gathers a report's figures and example samples in one pass over a job's parts."""

import heapq
import json
import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from batchgen.inputs.cells import BadCell, CellReader
from batchgen.inputs.json_values import COMPANION, as_text, load
from batchgen.prompts.chats import BadPrompt
from batchgen.prompts.documents import truncate_middle
from batchgen.results.chats import Prompts
from batchgen.results.report_fields import Reading, is_chat
from batchgen.results.samples import Seen
from batchgen.settings import EDITION
from batchgen.store.columns import SAMPLE_COLUMNS, kept_names, plain_columns, result_columns
from batchgen.store.manifest import Manifest
from batchgen.store.parts import Totals

COLUMNS = (
    *("row_index", "sample_index", "finish_reason", "error", "seconds", "reasoning", "tool_calls"),
    *("prompt_tokens", "completion_tokens", "draft_tokens", "accepted_tokens", "calls"),
)
SHOWN = {"stop": 20, "length": 5, "loop": 5, "dropped": 5, "error": 5}
SHOWN_CHARACTERS, SHOWN_TURNS, SHOWN_INPUTS = 6000, 40, 8
# How the names end of the columns in which an earlier stage describes its samples.
BOOKKEEPING = (
    COMPANION,
    "_completion_text",
    *(f"_{name}" for name in SAMPLE_COLUMNS if name != "completion"),
)
ERROR_KINDS = 100
LOOP_TAIL, LOOP_REPEATS, LOOP_WINDOW = 60, 4, 4096
# `Reading` gets about this many samples at most, and fewer if they would have more tokens.
READ_SAMPLES, READ_TOKENS = 20_000, 10_000_000
# A row's samples are read together, up to this many, since they are the likeliest to be alike.
READ_TOGETHER = 64
GOLDEN_RATIO = (1 + 5**0.5) / 2
UNREADABLE = (BadPrompt, BadCell, UnicodeError, RecursionError)

Turns = list[tuple[str, str]]  # each one's heading and text


class Example(NamedTuple):
    caption: str
    given: Turns
    written: Turns


def ends_in_loop(text: str) -> bool:
    return len(text) > LOOP_TAIL and text[-LOOP_WINDOW:].count(text[-LOOP_TAIL:]) >= LOOP_REPEATS


class Summary:
    """Counts cover every sample. `reading` covers an evenly spread share of a large job's."""

    def __init__(self, manifest: Manifest, totals: Totals) -> None:
        self._recipe = recipe = manifest.recipe
        self._names = {n: recipe.column(n) for n in COLUMNS if n in plain_columns(recipe)}
        self._prompts = None if recipe.rollout else Prompts(manifest.schema, recipe)
        # A rollout's prompts are not stored, so its row is shown instead.
        kept = kept_names(manifest.schema, recipe) if recipe.rollout else {}
        shown = [name for name in kept if not name.endswith(BOOKKEEPING)][:SHOWN_INPUTS]
        self._inputs = CellReader({name: kept[name] for name in shown}, recipe.edition)
        outputs = list(result_columns(recipe)) if recipe.rollout else [recipe.text_column]
        calls = [self._names["tool_calls"]] if "tool_calls" in self._names else []
        self._outputs = CellReader({n: n for n in outputs + calls}, EDITION, math.inf)
        given = self._prompts.columns if self._prompts else self._inputs.columns([*kept.values()])
        self.columns = [*self._names.values(), *outputs, *given]

        self.variants = list(json.loads(recipe.prompt_variants or "{}"))
        self.by_variant: dict[str, NDArray[Any]] = {}
        self.reasons: Counter[str] = Counter()
        self.errors: Counter[str] = Counter()
        self.duplicates = self.loops = 0
        # For each quantity, how often each rounded value occurs.
        self.values: dict[str, Counter[float]] = defaultdict(Counter)
        self.reading = Reading(recipe.column("completion"), bool(recipe.choice))
        self.read_share = min(
            READ_SAMPLES / (totals.samples_done or 1),
            READ_TOKENS / (totals.completion_tokens or 1),
            1,
        )
        self._chosen: dict[str, list[tuple[float, int, Example]]] = defaultdict(list)
        self._seen, self._random = Seen(), np.random.default_rng(0)

    def chosen(self, reason: str) -> list[Example]:
        """Return a uniform random choice of the samples with this finish reason."""
        return [example for *_, example in sorted(self._chosen[reason], key=lambda c: c[1])]

    def add(self, part: pa.Table) -> None:
        own = pa.table({name: part[stored] for name, stored in self._names.items()})
        reasons = own["finish_reason"].to_numpy()
        self.reasons.update(reasons)
        for error in own["error"].drop_null().to_pylist():
            # A rollout's traceback follows on further lines.
            kind = re.sub(r"\b\d+ tokens", "too many tokens", error.partition("\n")[0])[:300]
            listed = kind in self.errors or len(self.errors) < ERROR_KINDS
            self.errors[kind if listed else "others"] += 1

        texts, answered = self._texts(part), ~np.isin(reasons, ("error", "dropped"))
        repeats = np.zeros(len(part), bool)
        repeats[answered] = ~self._seen.add(texts[index] for index in np.flatnonzero(answered))
        looping = [
            r == "loop" or (r == "length" and ends_in_loop(t))
            for r, t in zip(reasons, texts, strict=True)
        ]
        self.duplicates += int(repeats.sum())
        self.loops += sum(looping)
        self._count(own.filter(reasons != "error"))

        rows = own["row_index"].to_numpy()
        # A row's variants are adjacent rows of the job.
        variants = rows % (len(self.variants) or 1)
        flaws = {"errors": reasons == "error", "cut": reasons == "length", "duplicates": repeats}
        sums = {"samples": None, "tokens": own["completion_tokens"].to_numpy()} | flaws
        for name, weights in sums.items():
            found = np.bincount(variants, weights, len(self.variants))
            self.by_variant[name] = self.by_variant.get(name, 0) + found

        positions = rows * self._recipe.n + own["sample_index"].to_numpy()
        self._choose(part, np.where(looping, "loop", reasons), positions)
        # Multiples of the golden ratio spread evenly, whatever period the rows may have.
        keys = positions // min(self._recipe.n, READ_TOGETHER) * GOLDEN_RATIO % 1
        read = np.flatnonzero(answered & (keys < self.read_share)).tolist()
        self.reading.add([(*self._answer(part, i, reasons[i]), variants[i]) for i in read])

    def _texts(self, part: pa.Table) -> list[str]:
        """What tells the samples' answers apart."""
        if not self._recipe.rollout:
            return part[self._recipe.text_column].to_pylist()
        return list(map(ascii, part.select(list(self._outputs.names)).to_pylist()))

    def _output(self, part: pa.Table, index: int) -> dict[str, Any]:
        """The cells of a sample's answer, by their columns."""
        with suppress(*UNREADABLE):
            return self._outputs.values({name: part[name][index] for name in self._outputs.names})
        return {}

    def _answer(self, part: pa.Table, index: int, reason: str) -> tuple[str | None, Any]:
        """A sample's free text and its JSON value, either of which may be None."""
        recipe, output = self._recipe, self._output(part, index)
        if recipe.rollout:
            result = output.get(recipe.column("completion"), output) if len(output) == 1 else output
            return (result, None) if isinstance(result, str) else (None, result)
        text = output.pop(recipe.text_column, "")
        if recipe.choice:
            return None, text if reason == "stop" else None
        if recipe.json_schema or recipe.json_schema_column:
            with suppress(ValueError):
                return None, load(text) if reason == "stop" else None
        return text, {name: calls or [] for name, calls in output.items()} or None

    def _count(self, own: pa.Table) -> None:
        names = ("prompt_tokens", "completion_tokens", "draft_tokens", "accepted_tokens", "seconds")
        prompt, tokens, drafts, accepted, seconds = (
            own[name].to_numpy().astype(float) for name in names
        )
        speeds = tokens[seconds > 0] / seconds[seconds > 0]
        quantities = {
            "prompt": prompt,
            "completion": tokens,
            "speed": 1.02 ** np.round(np.log(speeds[speeds > 0]) / np.log(1.02)),
            "acceptance": np.round(100 * accepted[drafts > 0] / drafts[drafts > 0]),
            "calls": own["calls"].to_numpy() if "calls" in self._names else [],
        }
        for name, values in quantities.items():
            distinct, counts = np.unique(values, return_counts=True)
            self.values[name].update(dict(zip(distinct.tolist(), counts.tolist(), strict=True)))

    def _choose(self, part: pa.Table, kinds: Any, positions: NDArray[np.int64]) -> None:
        """Reservoir sampling: give each sample a random key, and keep each kind's lowest."""
        keys = self._random.random(len(part))
        for kind, most in SHOWN.items():
            chosen = self._chosen[kind]
            indices = np.flatnonzero(
                (kinds == kind) & (keys < (chosen[-1][0] if len(chosen) == most else 1))
            )
            best = indices[np.argsort(keys[indices])[:most]]
            chosen += [(keys[i], positions[i], self._example(part.slice(i, 1))) for i in best]
            self._chosen[kind] = heapq.nsmallest(most, chosen)

    def _example(self, row: pa.Table) -> Example:
        recipe, output = self._recipe, self._output(row, 0)
        sample = {name: row[stored][0].as_py() for name, stored in self._names.items()}
        facts = [f"Row {sample['row_index']}, sample {sample['sample_index']}"]
        if self.variants:
            facts.append(f"variant {self.variants[sample['row_index'] % len(self.variants)]}")
        facts += [f"calls {sample['calls']:,}"] if recipe.rollout else []
        facts.append(f"tokens {sample['completion_tokens']:,}")
        if not recipe.rollout:
            text = output.pop(recipe.text_column, None)
            output = {recipe.column("completion"): text} | output
        written = [("reasoning", sample.get("reasoning")), *output.items()]
        written.append(("error", sample["error"]))
        given: list[tuple[str, Any]] = []
        with suppress(*UNREADABLE):
            given = self._given(row)
        return Example(" · ".join(facts), _turns(given), _turns(written))

    def _given(self, row: pa.Table) -> list[tuple[str, Any]]:
        if (prompts := self._prompts) is None:
            return list(self._inputs.values(next(self._inputs.rows(row), {})).items())
        if prompts.lost:
            return []
        sample = row.select(prompts.own_columns)
        messages, tools = prompts.conversation(sample.to_pylist()[0], next(prompts.rows(row), {}))
        return [("tools", tools), ("", messages)]


def _turns(values: list[tuple[str, Any]]) -> Turns:
    """Values under their names, shortened for the page."""
    turns = [turn for name, value in values for turn in _split(name, value) if turn[1] is not None]
    if (hidden := len(turns) - SHOWN_TURNS) > 1:
        turns[SHOWN_TURNS // 2 : -SHOWN_TURNS // 2] = [("…", f"{hidden:,} more turns")]
    return [(_text(heading)[:100], _text(value)) for heading, value in turns]


def _split(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    """A chat is shown as its turns, and so is one in an object."""
    if is_chat(value):
        for turn in value:
            role = " · ".join(filter(None, [name, turn["role"]]))
            yield f"{role} · reasoning", turn.get("reasoning_content")
            calls = turn.get("tool_calls") or None
            yield role, turn["content"] or (None if calls else "")
            yield f"{role} · tool calls", calls
    elif isinstance(value, dict) and any(map(is_chat, value.values())):
        for key, item in value.items():
            yield from _split(f"{name}.{key}", item)
    else:
        yield name, value


def _text(value: Any) -> str:
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
    return as_text(truncate_middle(text, SHOWN_CHARACTERS)) or ""
