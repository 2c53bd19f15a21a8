"""A pipeline's state, from its files alone: what each stage kept, and why it lost the rest."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pyarrow as pa

from batchgen.errors import Refusal
from batchgen.job.early_stop import check_early_samples
from batchgen.pipeline.folder import DATASET, LOST, Outline, PipelineFolder, StageOutline
from batchgen.settings import Safeguards
from batchgen.store.columns import part_schema
from batchgen.store.folder import OutputFolder, printable
from batchgen.store.manifest import Manifest
from batchgen.store.parts import Totals, iter_part
from batchgen.store.presence import is_running
from batchgen.store.status import Status, read_status, saved_work
from batchgen.store.verify import confirm_complete

WORDS = {"errors": "failed", "truncated": "cut off", "loops": "looped", "where": "filtered out"}


@dataclass(frozen=True)
class StageStatus:
    """`lost` counts samples by reason: errors, truncated, loops, dropped, and `where`.

    That last is the next stage's `where` and `max-examples`. The export's reasons are its own.
    """

    name: str
    folder: Path
    model: str
    status: Status | None = None  # None until it begins
    rows: int = 0  # of its input
    lost: dict[str, int] = field(default_factory=dict)
    stale: bool = False  # whether an earlier stage has changed since it began

    @property
    def kept(self) -> int:
        """The samples so far that flow on."""
        return self.status.totals.samples_done - sum(self.lost.values()) if self.status else 0

    @property
    def state(self) -> str:
        if self.status is None:
            return "waiting"
        if self.stale or self.status.complete:
            return "stale" if self.stale else "complete"
        return "running" if self.status.live else "unfinished"

    def describe_lost(self) -> str:
        return _describe(self.lost)

    def to_record(self) -> dict[str, Any]:
        record = {"name": self.name, "model": self.model, "state": self.state, "rows": self.rows}
        job = self.status and self.status.to_record()
        return record | {"kept": self.kept, "lost": self.lost, "job": job}


@dataclass(frozen=True)
class DatasetStatus:
    state: str  # waiting, stale or complete
    kept: int = 0
    lost: dict[str, int] = field(default_factory=dict)


@dataclass(frozen=True)
class PipelineStatus:
    stages: list[StageStatus]
    dataset: DatasetStatus | None  # None without an `export`
    running: bool
    problem: str | None  # why a stage is stale, and the remedy

    @property
    def current(self) -> StageStatus:
        """The first stage that is not complete, or else the last."""
        return next((stage for stage in self.stages if stage.state != "complete"), self.stages[-1])

    @property
    def complete(self) -> bool:
        exported = self.dataset is None or self.dataset.state == "complete"
        return exported and self.current.state == "complete"

    def to_record(self) -> dict[str, Any]:
        """A job's keys, for the current stage, and then the pipeline's own."""
        job = self.current.status or Status(0, 0, 0, Totals(), [], self.running)
        return job.to_record() | {
            "complete": self.complete,
            "stage": self.current.name,
            "stages": [stage.to_record() for stage in self.stages],
            "dataset": self.dataset and vars(self.dataset),
        }

    def __str__(self) -> str:
        current, count = self.current, len(self.stages)
        at = f"stage {self.stages.index(current) + 1} of {count}"
        at = "the export is left" if current.state == "complete" else at
        state = "Running" if self.running or current.state == "running" else "Not running"
        rows = [["Stage", "State", "Rows", "Samples", "Kept", "Lost"]]
        for s in self.stages:
            numbers = (s.rows, s.status.totals.samples_done, s.kept) if s.status else ()
            rows.append([s.name, s.state, *(f"{n:,}" for n in numbers), s.describe_lost()])
        if (dataset := self.dataset) is not None:
            counts = ["", "", f"{dataset.kept:,}", _describe(dataset.lost)]
            rows.append([DATASET, dataset.state, *(counts if dataset.state == "complete" else ())])
        lines = ["Complete" if self.complete else f"{state}: {at}", *_table(rows)]
        if self.problem:
            lines += ["", printable(self.problem)]
        elif current.status is not None and not current.status.complete:
            lines += ["", f"Stage `{current.name}`", str(current.status)]
        return "\n".join(lines)


def _describe(lost: dict[str, int]) -> str:
    return ", ".join(f"{count:,} {WORDS.get(reason, reason)}" for reason, count in lost.items())


def _table(rows: list[list[str]]) -> list[str]:
    """Two columns of words, three of numbers, and one of words."""
    rows = [row + [""] * (6 - len(row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    forms = [f"{{:{side}{width}}}" for side, width in zip("<<>>><", widths, strict=True)]
    return ["  ".join(forms).format(*row).rstrip() for row in rows]


def status_of(output: Path) -> Status | PipelineStatus:
    outline = (folder := PipelineFolder(output)).read()
    return read_pipeline_status(folder, outline) if outline else read_status(OutputFolder(output))


def read_stages(output: Path) -> list[StageStatus] | None:
    """None for a plain job. `status_of` has the dataset's counts too."""
    outline = (folder := PipelineFolder(output)).read()
    return read_pipeline_status(folder, outline).stages if outline else None


def read_pipeline_status(folder: PipelineFolder, outline: Outline) -> PipelineStatus:
    manifests, stages = folder.manifests(names := outline.names), []
    stale = folder.first_stale(names, manifests)
    for index, (stage, manifest) in enumerate(zip(outline.stages, manifests, strict=True)):
        job = folder.stage(stage.name)
        if manifest is None:
            stages.append(StageStatus(stage.name, job.root, stage.model))
            continue
        status, after = read_status(job), next(iter(outline.stages[index + 1 :]), None)
        reasons = [name for key, name in LOST.items() if not (after and key in after.accept)]
        lost = {reason: getattr(status.totals, reason) for reason in reasons}
        if after and status.complete and (stale is None or stale > index + 1):
            passing = manifest.samples - sum(lost.values())
            taken = _taken(job, manifest, after, manifests[index + 1])
            lost["where"] = 0 if taken is None else passing - taken
        lost = {reason: count for reason, count in lost.items() if count}
        is_stale = stale is not None and index >= stale
        stages.append(
            StageStatus(stage.name, job.root, stage.model, status, manifest.rows, lost, is_stale)
        )
    dataset = None
    if outline.export is not None:
        dataset = DatasetStatus("stale" if folder.dataset.exists() else "waiting")
        record = folder.exported(outline.export, manifests[-1])
        if record and stages[-1].state == "complete":
            dataset = DatasetStatus("complete", record["written"], record["dropped"])
    problem = None if stale is None else folder.describe_stale(names, stale)
    return PipelineStatus(stages, dataset, is_running(OutputFolder(folder.root)), problem)


def _taken(
    job: OutputFolder, manifest: Manifest, after: StageOutline, begun: Manifest | None
) -> int | None:
    """How many samples the next stage takes. None if it takes all that were not lost."""
    if begun is not None and not begun.recipe.split_tokens:
        return -(-begun.rows // (len(json.loads(begun.recipe.prompt_variants or "{}")) or 1))
    if after.where is None:
        return None
    from batchgen.inputs.sql import Condition

    try:
        where = Condition(after.where, part_schema(manifest.schema, manifest.recipe), "where")
        parts = map(job.part, range(manifest.chunks))
        batches = (b for part in parts for b in iter_part(part, where.columns, manifest.identity))
        return sum(int(where.mask(pa.Table.from_batches([batch])).sum()) for batch in batches)
    except Refusal:  # It fails on a row, which `run` reports.
        return None


def pipeline_progress(folder: PipelineFolder, outline: Outline, chain: str | None) -> str:
    """For the batch script: `complete`, or a word that changes as work is done.

    Raises MostlyFailing. The outline of another chain or run may lack this chain's last stage.
    """
    manifests = folder.manifests(names := outline.names)
    if not any(manifests) or folder.first_stale(names, manifests) is not None:
        return "0-0"
    *done, manifest = filter(None, manifests)
    stage, job = outline.stages[len(done)], folder.stage(names[len(done)])
    is_own = chain in (None, outline.chain)
    if is_own:
        check_early_samples(job, manifest, Safeguards.select(vars(stage)))
    if is_own and stage is outline.stages[-1] and manifest.is_complete(job):
        confirm_complete(job, manifest)
        if outline.export is None or folder.exported(outline.export, manifest):
            return "complete"
    return f"{len(done)}-{saved_work(job, manifest)}"
