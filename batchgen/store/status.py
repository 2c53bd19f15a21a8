"""A job's state, from its files alone: parts, journals and the workers' reports."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tqdm import tqdm

from batchgen.engine.speculation.stats import DraftStats
from batchgen.store.folder import OutputFolder, RoundFolder
from batchgen.store.journal import peek, replay
from batchgen.store.manifest import Manifest, require_manifest, unless_reopened
from batchgen.store.parts import Footer, Totals, read_footer
from batchgen.store.presence import is_running
from batchgen.store.reports import WorkerReport, read_reports


def sum_chunks(folder: RoundFolder, manifest: Manifest) -> tuple[Totals, int]:
    """Sum the chunks from their parts' footers or their journals, and count the finished ones."""
    # Read the journals before listing the parts, so a chunk that finishes meanwhile is not missed.
    totals = {chunk: totals for chunk, totals, _ in _journals(folder, manifest)}
    parts, finished = sorted(folder.parts().intersection(range(manifest.chunks))), 0

    def footer_of(chunk: int) -> Footer:
        return read_footer(folder.part(chunk), folder.identity)

    # On a cluster's file system the time goes to waiting for each footer.
    with ThreadPoolExecutor(16) as pool:
        for chunk, footer in zip(parts, pool.map(footer_of, parts), strict=True):
            if chunk in folder.reopened and footer.round < folder.round:
                totals[chunk] = totals.get(chunk, Totals()) + manifest.reopening.kept[chunk]
            else:
                totals[chunk] = footer.totals
                finished += chunk not in folder.reopened or folder.looks_finished(chunk)
    return sum(totals.values(), Totals()), finished


def saved_work(folder: OutputFolder, manifest: Manifest) -> str:
    """Return a string that changes only when work is saved, for the batch script to compare."""
    folder = manifest.bind(folder)
    journals, parts = list(_journals(folder, manifest)), folder.finished()
    saved = sum(t.samples_done + tokens for chunk, t, tokens in journals if chunk not in parts)
    return f"{len(parts)}-{saved}"


def journal_totals(
    folder: RoundFolder, manifest: Manifest, chunk: int, attempts: list[int]
) -> tuple[Totals, int] | None:
    """A journal's totals, and the tokens of all its samples. None if the journal is gone."""
    if (seen := peek(folder.journal(chunk, attempts[0]))) is None:
        return None
    if seen.totals is not None:
        return seen.totals, seen.tokens
    samples = replay(folder, chunk, attempts)
    tokens = sum(len(sample.tokens) for sample in samples.values())
    return Totals.of(samples, manifest.first_sample(chunk)), tokens


def _journals(folder: RoundFolder, manifest: Manifest) -> Iterator[tuple[int, Totals, int]]:
    for chunk, attempts in folder.attempts().items():
        if chunk < manifest.chunks and (found := journal_totals(folder, manifest, chunk, attempts)):
            yield chunk, *found


@dataclass(frozen=True)
class Status:
    """What `batchgen status` shows."""

    samples_total: int
    parts_total: int
    parts_done: int
    totals: Totals
    reports: list[WorkerReport]
    running: bool  # whether a `run` has its mark in the folder

    @property
    def complete(self) -> bool:
        return 0 < self.parts_total == self.parts_done

    @property
    def starting(self) -> bool:
        return self.running and not (self.live or self.complete)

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

    @property
    def speculation(self) -> dict[str, Any] | None:
        """The workers also count drafts of work that was redone, so they only split the total."""
        measured = DraftStats.total(report.speculation for report in self.reports)
        if (summary := measured.summary()) is None:
            return None
        split = replace(measured, drafts=_split_drafts(self.totals, measured.drafts)).summary()
        return (split or summary) | {"tokens_per_step": summary["tokens_per_step"]}

    def to_record(self) -> dict[str, Any]:
        return {
            "complete": self.complete,
            "starting": self.starting,
            "samples_total": self.samples_total,
            **asdict(self.totals),
            "parts_total": self.parts_total,
            "parts_done": self.parts_done,
            "engine_seconds": self.engine_seconds,
            "preemptions": sum(report.preemptions for report in self.reports),
            "speculation": self.speculation,
            "error_share": self.totals.errors / (self.totals.samples_done or 1),
            "truncated_share": self.totals.truncated / (self.totals.samples_done or 1),
            "live_workers": len(self.live),
            "workers": [
                {
                    "host": report.owner.host,
                    "pid": report.owner.pid,
                    "device": report.device,
                    "tokens": report.tokens,
                    "tokens_per_second": report.tokens_per_second,
                }
                for report in self.live
            ],
            "tokens_per_second": self.tokens_per_second,
            "seconds_left": self.seconds_left,
        }

    def __str__(self) -> str:
        if not self.parts_total:
            return "Starting: reading the input and loading the model"
        totals, idle = self.totals, "Starting" if self.starting else "Not running"
        state = "Complete" if self.complete else "Running" if self.live else idle
        lines = [
            f"{state}: {totals.samples_done:,} of {self.samples_total:,} samples, "
            f"{self.parts_done:,} of {self.parts_total:,} parts",
            f"Errors: {_with_percent(totals.errors, totals.samples_done)}",
            f"Cut at the length limit: {_with_percent(totals.truncated, totals.samples_done)}",
            f"Prompt tokens: {totals.prompt_tokens:,}, "
            f"of which {_with_percent(totals.cached_tokens, totals.prompt_tokens)} were cached",
            f"Completion tokens: {totals.completion_tokens:,} "
            f"in {self.engine_seconds:,.1f} engine seconds",
        ]
        if totals.dropped:
            lines.insert(3, f"Dropped: {_with_percent(totals.dropped, totals.samples_done)}")
        if totals.loops:
            lines.insert(3, f"Ended in a loop: {_with_percent(totals.loops, totals.samples_done)}")
        if totals.draft_tokens:
            accepted = _with_percent(totals.accepted_tokens, totals.draft_tokens)
            lines.append(f"Drafts: {totals.draft_tokens:,}, of which {accepted} were accepted")
        if speculation := self.speculation:
            lines += _describe_speculation(speculation)
        if self.live and not self.complete:
            left = self.seconds_left
            lines.append(
                f"Live workers: {len(self.live)}, at {self.tokens_per_second:,.0f} tokens/s"
                + ("" if left is None else f", with {tqdm.format_interval(left)} left")
            )
            lines += [
                f"  {r.owner.host}, process {r.owner.pid}, {r.device}: "
                f"{r.tokens_per_second:,.0f} tokens/s for {tqdm.format_interval(r.engine_seconds)}"
                for r in self.live
            ]
        return "\n".join(lines)


def read_status(folder: OutputFolder) -> Status:
    if not folder.state.exists() and is_running(folder):
        return Status(0, 0, 0, Totals(), [], running=True)
    while True:
        with unless_reopened(folder, manifest := require_manifest(folder)):
            return read_status_of(folder, manifest)


def read_status_of(folder: OutputFolder, manifest: Manifest) -> Status:
    folder = manifest.bind(folder)
    totals, parts = sum_chunks(folder, manifest)
    reports = read_reports(folder)
    return Status(manifest.samples, manifest.chunks, parts, totals, reports, is_running(folder))


def _split_drafts(
    totals: Totals, measured: dict[str, list[list[int]]]
) -> dict[str, list[list[int]]]:
    """Divide the samples' drafts among drafters and positions, in the measured proportions."""
    pairs = [pair for positions in measured.values() for pair in positions]
    verified, accepted = np.array(pairs, np.int64).reshape(-1, 2).T
    if not verified.any():
        return measured
    kept = min(totals.accepted_tokens, totals.draft_tokens)
    good, bad = (
        _apportion(total, weights if weights.any() else verified)
        for total, weights in ((kept, accepted), (totals.draft_tokens - kept, verified - accepted))
    )
    split = iter(np.stack([good + bad, good], 1).tolist())
    return {name: [next(split) for _ in positions] for name, positions in measured.items()}


def _apportion(total: int, weights: NDArray[np.int64]) -> NDArray[np.int64]:
    """Whole numbers in proportion to `weights` that sum to `total`."""
    return np.diff(np.rint(weights.cumsum() / weights.sum() * total).astype(np.int64), prepend=0)


def _describe_speculation(summary: dict[str, Any]) -> list[str]:
    def accepted(counts: dict[str, int]) -> str:
        verified = counts["draft_tokens"]
        return (
            f"{counts['accepted_tokens'] / verified:.0%} of {verified:,}" if verified else "unused"
        )

    lines = [
        f"Speculation: {summary['tokens_per_step']:.2f} tokens a step, "
        f"for an estimated {summary['estimated_gain']:.2f} times the speed without it"
    ]
    if summary["by_position"]:
        drafters = (f"{name} {accepted(c)}" for name, c in summary["by_drafter"].items())
        rates = (c["accepted_tokens"] / c["draft_tokens"] for c in summary["by_position"])
        lines.append(f"  Accepted by drafter: {', '.join(drafters)}")
        lines.append(f"  Accepted by position: {' '.join(map('{:.0%}'.format, rates))}")
    return lines


def _with_percent(count: int, whole: int) -> str:
    return f"{count:,} ({count / whole:.1%})" if whole else "0"
