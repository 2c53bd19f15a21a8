"""A worker's progress: a bar on a terminal, a line now and then in a log, and its report file."""

import logging
import math
import sys
import time
import uuid
from collections.abc import Callable

from tqdm import tqdm

from batchgen.engine.engine import Engine
from batchgen.store.folder import OutputFolder
from batchgen.store.journal import Owner
from batchgen.store.status import WorkerReport, read_reports

log = logging.getLogger(__name__)

BAR_SECONDS = 0.5
REPORT_SECONDS = 3.0
LOG_SECONDS = 30.0


class Progress:
    """Writes this worker's report file. With `show`, it also displays the whole job's progress."""

    def __init__(
        self,
        folder: OutputFolder,
        samples: int,
        engine: Engine,
        owner: Owner,
        device: str,
        show: bool,
    ) -> None:
        self._folder, self._samples, self._engine, self._owner = folder, samples, engine, owner
        self._device, self._show = device, show
        self._path = folder.workers / f"{owner.host}-{owner.pid}-{uuid.uuid4().hex[:8]}"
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
        self._skipped_reports = {self._path.name}

    def inherit(self, samples: int) -> None:
        """Leave `samples` that were finished earlier out of the estimate of the time left."""
        self._done_before += samples

    def update(self, count_done: Callable[[], int]) -> None:
        now = time.monotonic()
        if now - self._reported >= REPORT_SECONDS:
            self._reported = now
            self._report(running=True)
        if not self._show:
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
        others = read_reports(self._folder, skip=self._skipped_reports)
        self._skipped_reports.update(name for name, report in others.items() if not report.running)
        speed = counts.tokens / seconds + sum(
            r.tokens_per_second for r in others.values() if r.live
        )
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
        report.write(self._path)
        return report
