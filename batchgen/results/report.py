"""One self-contained HTML page about a job."""

from collections import Counter
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from batchgen.prompts.chats import BadPrompt
from batchgen.prompts.documents import truncate_middle
from batchgen.results.pages import describe_settings, render
from batchgen.results.samples import Prompts, read_parts
from batchgen.results.summary import COLUMNS, Summary
from batchgen.store.folder import OutputFolder
from batchgen.store.manifest import require_manifest
from batchgen.store.rounds import Written
from batchgen.store.status import Status, read_status

BINS, MOST_WORKERS = 30, 64
_truncate = partial(truncate_middle, most=6000)
TITLES = {"stop": "Finished", "length": "Cut at the limit", "loop": "Loops", "error": "Errors"}


class Plot(NamedTuple):
    title: str
    note: str
    bars: Sequence[tuple[str, float]]  # each one's label and value
    unit: str = "samples"


def render_report(folder: OutputFolder) -> str:
    manifest, status, summary = require_manifest(folder), read_status(folder), Summary()
    prompts, reasoning = Prompts(manifest), ["reasoning"] * bool(manifest.recipe.reasoning_tags)
    for part in read_parts(folder, manifest, [*COLUMNS, *prompts.columns, *reasoning]):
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
        groups={
            title: [_shown(s, prompts) for s in summary.chosen(k)] for k, title in TITLES.items()
        },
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


def _shown(sample: Written, prompts: Prompts) -> dict[str, Any]:
    try:
        turns = [] if prompts.missing else [(m["role"], m["content"]) for m in prompts.chat(sample)]
    except (BadPrompt, UnicodeError):
        turns = []
    turns += [(name, sample.get(name)) for name in ("reasoning", "completion", "error")]
    return sample | {"turns": [(role, _truncate(text)) for role, text in turns if text is not None]}
