"""`batchgen report`: one self-contained HTML page about a job or a pipeline."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from batchgen.pipeline.folder import PipelineFolder
from batchgen.pipeline.status import WORDS, read_pipeline_status
from batchgen.results.rendering import describe_settings, render
from batchgen.results.report_fields import OPENING_WORDS, SIMILARITY, Spread, repeated, title_of
from batchgen.results.report_summary import Summary
from batchgen.results.samples import read_samples
from batchgen.store.folder import OutputFolder
from batchgen.store.manifest import require_manifest
from batchgen.store.status import Status, read_status

BINS, MOST_WORKERS, VARIANT_FIELDS = 30, 64, 4
FLAWED = {"length": "Cut at the limit", "loop": "Loops", "dropped": "Dropped"}


class Plot(NamedTuple):
    title: str
    note: str
    bars: Sequence[tuple[str, float]]  # each one's label and value
    unit: str = "samples"


class Section(NamedTuple):
    """What the page says of one job."""

    stage: str  # empty outside a pipeline
    status: Status
    summary: Summary
    openings: Spread
    variants: list[list[str]]  # a table, with its header
    plots: list[Plot]
    settings: dict[str, Any]


def render_report(folder: OutputFolder) -> str:
    outline = (stages := PipelineFolder(folder.root)).read()
    pipeline = read_pipeline_status(stages, outline) if outline else None
    if pipeline is None:
        sections = [_read_section(folder, "")]
    else:
        begun = (stage for stage in pipeline.stages if stage.status)
        sections = [_read_section(OutputFolder(stage.folder), stage.name) for stage in begun]
    name = folder.root.resolve().name
    values = {"pipeline": pipeline, "sections": sections, "flawed": FLAWED, "reasons": WORDS}
    return render("report.html.jinja", name=name, similarity=SIMILARITY, **values)


def _read_section(folder: OutputFolder, stage: str) -> Section:
    manifest, status = require_manifest(folder), read_status(folder)
    summary = Summary(manifest, status.totals)
    for part in read_samples(folder, manifest, summary.columns):
        summary.add(part)
    plots = [
        Plot("Finish reasons", "", summary.reasons.most_common()),
        _histogram("Completion length", "tokens", summary.values["completion"]),
        _histogram("Prompt length", "tokens", summary.values["prompt"]),
        _histogram("Length of a rollout", "calls", summary.values["calls"]),
        _histogram("Speed of a sample", "tokens/s", summary.values["speed"]),
        _histogram("Acceptance of a sample's drafts", "%", summary.values["acceptance"]),
        *_engine_plots(status),
    ]
    counts = summary.reading.openings
    note = f"{len(counts):,} different among {counts.total():,} texts"
    openings = Spread(f"The first {OPENING_WORDS} words", note, repeated(counts), counts.total())
    plots, settings = [plot for plot in plots if plot.bars], describe_settings(manifest)
    return Section(stage, status, summary, openings, _compare_variants(summary), plots, settings)


def _compare_variants(summary: Summary) -> list[list[str]]:
    if not (summary.variants and summary.by_variant):
        return []
    sums, values = summary.by_variant, summary.reading.by_variant
    fields = list(dict.fromkeys(path for own in values.values() for path in own))[:VARIANT_FIELDS]
    header = ["Variant", "Samples", "Errors", "Cut at the limit", "Duplicates", "Mean tokens"]
    table = [header + [f"Mean {title_of(path)}" for path in fields]]
    for number, name in enumerate(summary.variants):
        samples, errors, cut, repeats, tokens = (
            sums[key][number] for key in ("samples", "errors", "cut", "duplicates", "tokens")
        )
        shares = [f"{count / (samples or 1):.1%}" for count in (errors, cut, repeats)]
        means = [f"{np.mean(own):,.4g}" if (own := values[number][f]) else "" for f in fields]
        length = f"{tokens / (samples - errors or 1):,.0f}"
        table.append([name, f"{samples:,.0f}", *shares, length, *means])
    return table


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
