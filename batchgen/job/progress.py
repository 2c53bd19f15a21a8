"""A worker's progress: a bar on a terminal, a line now and then in a log, and its report file."""

import logging
import math
import random
import sys
import time
from collections.abc import Callable

from tqdm import tqdm

from batchgen.engine.engine import Engine
from batchgen.store.folder import RoundFolder
from batchgen.store.journal import Owner
from batchgen.store.reports import WorkerReport, new_report_name, read_report, report_names

log = logging.getLogger(__name__)

BAR_SECONDS = 0.5
REPORT_SECONDS = 3.0
LOG_SECONDS = 30.0
LIST_SECONDS = 10.0  # between listings of the other workers' reports
REPORTS_AT_ONCE = 4


class OtherWorkers:
    """Estimates the other workers' speed from a few of their reports at a time."""

    def __init__(self, folder: RoundFolder, own_name: str) -> None:
        self._folder = folder
        self._ignored = {own_name}  # and those of workers that have ended
        self._names: set[str] = set()
        self._speeds: dict[str, float] = {}  # the next to be read again first
        self._listed = -math.inf

    @property
    def tokens_per_second(self) -> float:
        return sum(self._speeds.values()) * len(self._names) / (len(self._speeds) or 1)

    def read_some(self, now: float) -> None:
        if now - self._listed >= LIST_SECONDS:
            self._listed, self._names = now, set(report_names(self._folder))
            self._speeds = {name: v for name, v in self._speeds.items() if name in self._names}
        unread = list(self._names - self._speeds.keys() - self._ignored)
        random.shuffle(unread)
        again = [name for name in self._speeds if name not in self._ignored]
        self._speeds |= dict.fromkeys(self._names & self._ignored, 0.0)
        for name in (unread + again)[:REPORTS_AT_ONCE]:
            report = read_report(self._folder, name)
            self._speeds.pop(name, None)
            self._speeds[name] = report.tokens_per_second if report and report.live else 0.0
            if report and not report.running:
                self._ignored.add(name)


class Progress:
    """Writes this worker's report file. With `show`, it also displays the whole job's progress."""

    def __init__(
        self,
        folder: RoundFolder,
        samples: int,
        engine: Engine,
        owner: Owner,
        device: str,
        show: bool,
    ) -> None:
        self._folder, self._samples, self._engine, self._owner = folder, samples, engine, owner
        self._device, self._show = device, show
        self._name = new_report_name(folder, owner)
        self._bar = tqdm(
            total=samples,
            disable=not (show and sys.stderr.isatty()),
            leave=False,
            dynamic_ncols=True,
            bar_format="{percentage:3.0f}%|{bar}| {desc}",
        )
        self._started = self._logged = time.monotonic()
        self._shown = self._reported = -math.inf
        self._done_before = 0
        self._others = OtherWorkers(folder, self._name)

    def inherit(self, samples: int) -> None:
        """Leave `samples` that were finished earlier out of the estimate of the time left."""
        self._done_before += samples

    def update(self, count_done: Callable[[], int] | None) -> None:
        """`count_done` is None while the finished samples have not been counted yet."""
        now = time.monotonic()
        if now - self._reported >= REPORT_SECONDS:
            self._reported = now
            self._report(running=True)
            if self._show:
                self._others.read_some(now)
        if not self._show or count_done is None:
            return
        if not self._bar.disable:
            if now - self._shown >= BAR_SECONDS:
                self._shown, self._bar.n = now, count_done()
                self._bar.set_description_str(self._describe(self._bar.n, now))
        elif now - self._logged >= LOG_SECONDS:
            self._logged = now
            log.info("%s", self._describe(count_done(), now))

    def close(self) -> None:
        self._bar.close()
        report = self._report(running=False)
        log.info(
            "This run: %s tokens in %.1f s, %s tokens/s, %d preemptions",
            f"{report.tokens:,}",
            report.engine_seconds,
            f"{report.tokens_per_second:,.0f}",
            report.preemptions,
        )

    def _describe(self, done: int, now: float) -> str:
        counts, seconds = self._engine.counts, max(now - self._started, 1e-9)
        speed = counts.tokens / seconds + self._others.tokens_per_second
        items = [f"{done:,}/{self._samples:,} samples", f"{speed:,.0f} tokens/s"]
        if counts.drafts:
            items.append(f"{counts.accepted / counts.drafts:.0%} of drafts accepted")
        if (new := done - self._done_before) > 0:
            items.append(f"{tqdm.format_interval((self._samples - done) * seconds / new)} left")
        return ", ".join(items)

    def _report(self, running: bool) -> WorkerReport:
        report = WorkerReport(
            owner=self._owner,
            device=self._device,
            updated=time.time(),
            running=running,
            engine_seconds=time.monotonic() - self._started,
            tokens=self._engine.counts.tokens,
            preemptions=self._engine.preemptions,
            speculation=self._engine.draft_stats,
        )
        report.write(self._folder, self._name)
        return report
