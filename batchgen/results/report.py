"""`batchgen report`: one self-contained HTML page about a job."""

import heapq
import json
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from batchgen.inputs.cells import BadCell
from batchgen.inputs.json_values import without_surrogates
from batchgen.prompts.chats import BadPrompt
from batchgen.prompts.documents import truncate_middle
from batchgen.results.chats import Prompts
from batchgen.results.rendering import describe_settings, render
from batchgen.results.samples import Seen, read_samples
from batchgen.store.folder import OutputFolder
from batchgen.store.manifest import require_manifest
from batchgen.store.rounds import Written
from batchgen.store.status import Status, read_status

COLUMNS = (
    *("row_index", "sample_index", "completion", "finish_reason", "error", "seconds"),
    *("prompt_tokens", "completion_tokens", "draft_tokens", "accepted_tokens"),
)
SHOWN = {"stop": 20, "length": 5, "loop": 5, "error": 5}
ERROR_KINDS = 100
LOOP_TAIL, LOOP_REPEATS, LOOP_WINDOW = 60, 4, 4096
BINS, MOST_WORKERS = 30, 64
_truncate = partial(truncate_middle, most=6000)
TITLES = {"stop": "Finished", "length": "Cut at the limit", "loop": "Loops", "error": "Errors"}


def ends_in_loop(text: str) -> bool:
    return len(text) > LOOP_TAIL and text[-LOOP_WINDOW:].count(text[-LOOP_TAIL:]) >= LOOP_REPEATS


class Summary:
    """Gathers the report's counts, histograms and example samples in one pass over the parts."""

    def __init__(self, prompts: Prompts) -> None:
        self._prompts = prompts
        self.reasons: Counter[str] = Counter()
        self.errors: Counter[str] = Counter()
        self.duplicates = self.loops = 0
        # For each quantity, how often each rounded value occurs.
        self.values: dict[str, Counter[float]] = defaultdict(Counter)
        self._chosen: dict[str, list[tuple[float, Written]]] = defaultdict(list)
        self._seen, self._random = Seen(), np.random.default_rng(0)

    def chosen(self, reason: str) -> list[Written]:
        """Return a uniform random choice of the samples with this finish reason."""
        return sorted((s for _, s in self._chosen[reason]), key=lambda s: s["row_index"])

    def add(self, part: pa.Table) -> None:
        reasons = part["finish_reason"].to_numpy()
        self.reasons.update(reasons)
        for error in part["error"].drop_null().to_pylist():
            kind = re.sub(r"\b\d+ tokens", "too many tokens", error)[:300]
            listed = kind in self.errors or len(self.errors) < ERROR_KINDS
            self.errors[kind if listed else "others"] += 1

        texts = part["completion"].to_pylist()
        self.duplicates += int((~self._seen.add(t for t in texts if t is not None)).sum())
        looping = [
            r == "loop" or (r == "length" and ends_in_loop(t))
            for r, t in zip(reasons, texts, strict=True)
        ]
        self.loops += sum(looping)
        self._count(part.filter(reasons != "error"))
        self._choose(part, np.where(looping, "loop", reasons))

    def _count(self, part: pa.Table) -> None:
        names = ("prompt_tokens", "completion_tokens", "draft_tokens", "accepted_tokens", "seconds")
        prompt, tokens, drafts, accepted, seconds = (
            part[name].to_numpy().astype(float) for name in names
        )
        speeds = tokens[seconds > 0] / seconds[seconds > 0]
        quantities = {
            "prompt": prompt,
            "completion": tokens,
            "speed": 1.02 ** np.round(np.log(speeds[speeds > 0]) / np.log(1.02)),
            "acceptance": np.round(100 * accepted[drafts > 0] / drafts[drafts > 0]),
        }
        for name, values in quantities.items():
            distinct, counts = np.unique(values, return_counts=True)
            self.values[name].update(dict(zip(distinct.tolist(), counts.tolist(), strict=True)))

    def _choose(self, part: pa.Table, kinds: Any) -> None:
        """Reservoir sampling: give each sample a random key, and keep each kind's lowest."""
        keys = self._random.random(len(part))
        for kind, most in SHOWN.items():
            chosen = self._chosen[kind]
            indices = np.flatnonzero(
                (kinds == kind) & (keys < (chosen[-1][0] if len(chosen) == most else 1))
            )
            best = indices[np.argsort(keys[indices])[:most]]
            chosen += [(keys[index], _shown(part.slice(index, 1), self._prompts)) for index in best]
            self._chosen[kind] = heapq.nsmallest(most, chosen, key=lambda pair: pair[0])


class Plot(NamedTuple):
    title: str
    note: str
    bars: Sequence[tuple[str, float]]  # each one's label and value
    unit: str = "samples"


def render_report(folder: OutputFolder) -> str:
    manifest, status = require_manifest(folder), read_status(folder)
    prompts, reasoning = (
        Prompts(manifest.schema, manifest.recipe),
        ["reasoning"] * bool(manifest.recipe.reasoning_tags),
    )
    summary = Summary(prompts)
    for part in read_samples(folder, manifest, [*COLUMNS, *prompts.columns, *reasoning]):
        summary.add(part)
    plots = [
        Plot("Finish reasons", "", summary.reasons.most_common()),
        _histogram("Completion length", "tokens", summary.values["completion"]),
        _histogram("Prompt length", "tokens", summary.values["prompt"]),
        _histogram("Speed of a sample", "tokens/s", summary.values["speed"]),
        _histogram("Acceptance of a sample's drafts", "%", summary.values["acceptance"]),
        *_engine_plots(status),
    ]
    return render(
        "report.html.jinja",
        name=folder.root.resolve().name,
        status=status,
        summary=summary,
        plots=[plot for plot in plots if plot.bars],
        groups={title: summary.chosen(kind) for kind, title in TITLES.items()},
        settings=describe_settings(manifest),
    )


def _histogram(title: str, unit: str, counts: Counter[float]) -> Plot:
    if not counts:
        return Plot(title, "", [])
    values, weights = np.array(sorted(counts.items())).T
    median = values[weights.cumsum().searchsorted(weights.sum() / 2)]
    width = int(values[-1] // BINS) + 1
    heights = np.bincount((values // width).astype(int), weights)
    bars = [(f"{number * width:,}", height) for number, height in enumerate(heights)]
    return Plot(f"{title}, {unit}", f"Median {median:,.0f}, most {values[-1]:,.0f}", bars)


def _engine_plots(status: Status) -> Iterable[Plot]:
    speeds = sorted(report.tokens_per_second for report in status.reports if report.tokens)
    every = -(-len(speeds) // MOST_WORKERS) or 1
    bars = [(str(number + 1), speed) for number, speed in enumerate(speeds)][::every]
    yield Plot(
        "Speed of each worker", "One bar for each run of a worker, slowest first", bars, "tokens/s"
    )
    if drafting := status.speculation:
        shares = (100 * c["accepted_tokens"] / c["draft_tokens"] for c in drafting["by_position"])
        bars = [(str(position), share) for position, share in enumerate(shares, 1)]
        note = f"{drafting['tokens_per_step']:.2f} tokens a step"
        yield Plot("Acceptance by draft position", note, bars, "%")


def _shown(row: pa.Table, prompts: Prompts) -> Written:
    """A sample with its turns, shortened for the page."""
    own = [name for name in row.column_names if name not in prompts.cell_columns]
    sample, turns = row.select(own).to_pylist()[0], []
    with suppress(BadPrompt, BadCell, UnicodeError, RecursionError):
        if not prompts.lost:
            messages, tools = prompts.conversation(sample, next(prompts.rows(row)))
            turns += [("tools", tools)]
            for message in messages:
                turns += [
                    (message["role"], message["content"]),
                    ("calls", message.get("tool_calls")),
                ]
    turns += [(name, sample.pop(name, None)) for name in ("reasoning", "completion", "error")]
    texts = [(role, _truncate(_text(value))) for role, value in turns if value is not None]
    return sample | {"turns": without_surrogates(texts)}


def _text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
