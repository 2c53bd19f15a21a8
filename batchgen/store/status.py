"""A job's state, from its files alone: parts, journals and the workers' reports."""

import json
import time
from collections.abc import Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from tqdm import tqdm

from batchgen.engine.speculation.stats import DraftStats
from batchgen.store.claims import STALL_SECONDS
from batchgen.store.folder import OutputFolder, unless_gone
from batchgen.store.journal import Owner, peek, replay
from batchgen.store.manifest import Manifest, require_manifest
from batchgen.store.parts import Totals, read_totals


@dataclass(frozen=True)
class WorkerReport:
    """A worker's running totals, which it keeps in a file of its own for `status` to read."""

    owner: Owner
    device: str
    updated: float  # Unix time
    running: bool
    engine_seconds: float
    tokens: int
    preemptions: int
    speculation: DraftStats = field(default_factory=DraftStats)

    @property
    def live(self) -> bool:
        recent = time.time() - self.updated < STALL_SECONDS
        return self.running and recent and not self.owner.known_dead

    @property
    def tokens_per_second(self) -> float:
        return self.tokens / self.engine_seconds if self.engine_seconds else 0.0

    def write(self, path: Path) -> None:
        temporary = path.with_name(f".{path.name}")
        temporary.write_text(json.dumps(asdict(self)))
        temporary.replace(path)


def read_reports(folder: OutputFolder, skip: Collection[str] = ()) -> dict[str, WorkerReport]:
    """Read the workers' reports, keyed by file name."""
    reports = {}
    for path in sorted(folder.workers.glob("[!.]*")):
        if path.name not in skip:
            # Reports are not synced, so a node's crash can leave an empty one.
            with unless_gone(), suppress(ValueError):
                record = json.loads(path.read_bytes())
                record["owner"] = Owner(**record["owner"])
                record["speculation"] = DraftStats(**record.get("speculation", {}))
                reports[path.name] = WorkerReport(**record)
    return reports


def sum_chunks(folder: OutputFolder, manifest: Manifest, chunks: range) -> tuple[Totals, int]:
    """Sum `chunks` from their parts' footers or their journals, and count the finished ones."""
    folder = manifest.bind(folder)
    # Read the journals before listing the parts, so a chunk that finishes meanwhile is not missed.
    unfinished = {chunk: totals for chunk, totals, _ in _journals(folder, manifest, chunks)}
    parts = {chunk for chunk in folder.finished() if chunk in chunks}
    for chunk in folder.reopened.intersection(folder.parts() if folder.reopened else (), chunks):
        unfinished[chunk] = unfinished.get(chunk, Totals()) + manifest.reopening.kept[chunk]
    # On a cluster's file system the time goes to waiting for each footer.
    with ThreadPoolExecutor(16) as pool:
        totals = sum(pool.map(read_totals, map(folder.part, sorted(parts))), Totals())
    return sum((t for chunk, t in unfinished.items() if chunk not in parts), totals), len(parts)


def saved_work(folder: OutputFolder, manifest: Manifest) -> str:
    """Return a string that changes only when work is saved, for the batch script to compare."""
    folder = manifest.bind(folder)
    journals, parts = list(_journals(folder, manifest, range(manifest.chunks))), folder.finished()
    saved = sum(t.samples_done + tokens for chunk, t, tokens in journals if chunk not in parts)
    return f"{len(parts)}-{saved}"


def _journals(
    folder: OutputFolder, manifest: Manifest, chunks: range
) -> Iterator[tuple[int, Totals, int]]:
    """Each chunk with a journal, its totals, and the tokens of all its samples."""
    for chunk, attempts in folder.attempts().items():
        if chunk not in chunks or (seen := peek(folder.journal(chunk, attempts[0]))) is None:
            continue
        if seen.totals is not None:
            yield chunk, seen.totals, seen.tokens
        else:
            samples = replay(folder, chunk, attempts)
            tokens = sum(len(sample.tokens) for sample in samples.values())
            yield chunk, Totals.of(samples, manifest.first_sample(chunk)), tokens


@dataclass(frozen=True)
class Status:
    """What `batchgen status` shows."""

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

    @property
    def speculation(self) -> dict[str, Any] | None:
        return DraftStats.total(report.speculation for report in self.reports).summary()

    def to_record(self) -> dict[str, Any]:
        return {
            "complete": self.complete,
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
        totals = self.totals
        state = "Complete" if self.complete else "Running" if self.live else "Not running"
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
    manifest = require_manifest(folder)
    totals, parts = sum_chunks(folder, manifest, range(manifest.chunks))
    reports = list(read_reports(folder).values())
    return Status(manifest.samples, manifest.chunks, parts, totals, reports)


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
