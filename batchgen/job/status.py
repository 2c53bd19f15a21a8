"""A job's state, from its files alone."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass
from typing import Any

from tqdm import tqdm

from batchgen.errors import Refusal
from batchgen.job.folder import OutputFolder
from batchgen.job.journal import glance, replay
from batchgen.job.manifest import read_manifest
from batchgen.job.parts import read_totals
from batchgen.job.reports import WorkerReport, read_reports
from batchgen.job.totals import Totals


@dataclass(frozen=True)
class Status:
    samples_total: int
    parts_total: int
    parts_done: int
    totals: Totals
    reports: list[WorkerReport]

    @property
    def complete(self) -> bool:
        return self.parts_done == self.parts_total

    @property
    def engine_seconds(self) -> float:
        return sum(report.engine_seconds for report in self.reports)

    @property
    def live(self) -> list[WorkerReport]:
        return [report for report in self.reports if report.live]

    @property
    def tokens_per_second(self) -> float:
        """The speed of the live workers together."""
        return sum(report.tokens_per_second for report in self.live)

    @property
    def seconds_left(self) -> float | None:
        done, speed = self.totals.samples_done, self.tokens_per_second
        if self.complete:
            return 0.0
        if not (done and speed):
            return None
        return (self.samples_total - done) * self.totals.completion_tokens / done / speed

    def to_record(self) -> dict[str, Any]:
        return {
            "complete": self.complete,
            "samples_total": self.samples_total,
            **asdict(self.totals),
            "parts_total": self.parts_total,
            "parts_done": self.parts_done,
            "engine_seconds": self.engine_seconds,
            "preemptions": sum(report.preemptions for report in self.reports),
            "live_workers": len(self.live),
            "tokens_per_second": self.tokens_per_second,
            "seconds_left": self.seconds_left,
        }

    def __str__(self) -> str:
        totals = self.totals
        state = "Complete" if self.complete else "Running" if self.live else "Stopped"
        lines = [
            f"{state}: {totals.samples_done:,} of {self.samples_total:,} samples, "
            f"{self.parts_done:,} of {self.parts_total:,} parts",
            f"Errors: {_share(totals.errors, totals.samples_done)}",
            f"Cut at the length limit: {_share(totals.truncated, totals.samples_done)}",
            f"Prompt tokens: {totals.prompt_tokens:,}, "
            f"of which {_share(totals.cached_tokens, totals.prompt_tokens)} were cached",
            f"Completion tokens: {totals.completion_tokens:,} "
            f"in {self.engine_seconds:,.1f} engine seconds",
        ]
        if totals.draft_tokens:
            accepted = _share(totals.accepted_tokens, totals.draft_tokens)
            lines.append(f"Drafts: {totals.draft_tokens:,}, of which {accepted} were accepted")
        if self.live and not self.complete:
            left = self.seconds_left
            lines.append(
                f"Live workers: {len(self.live)}, at {self.tokens_per_second:,.0f} tokens/s"
                + ("" if left is None else f", with {tqdm.format_interval(left)} left")
            )
        return "\n".join(lines)


def read_status(folder: OutputFolder) -> Status:
    manifest = read_manifest(folder)
    if manifest is None:
        raise Refusal(f"No job has begun in {folder.root}. Name the --output folder of a run.")
    # Journals go first: one that is deleted meanwhile then has its part in the listing.
    unfinished = {c: _journal_totals(folder, c, a) for c, a in folder.attempts().items()}
    parts = {chunk for chunk in folder.parts() if chunk < manifest.chunks}
    # On a cluster's file system the time goes to waiting for each footer.
    with ThreadPoolExecutor(16) as pool:
        totals = sum(pool.map(read_totals, map(folder.part, sorted(parts))), Totals())
    totals = sum((t for chunk, t in unfinished.items() if chunk not in parts), totals)
    return Status(manifest.samples, manifest.chunks, len(parts), totals, read_reports(folder))


def _journal_totals(folder: OutputFolder, chunk: int, attempts: list[int]) -> Totals:
    try:
        marked = glance(folder.journal(chunk, attempts[0])).totals
    except FileNotFoundError:
        return Totals()
    if marked is not None:
        return marked
    return Totals.of([s for s in replay(folder, chunk, attempts).values() if s.finish_reason])


def _share(count: int, whole: int) -> str:
    return f"{count:,} ({count / whole:.1%})" if whole else "0"
