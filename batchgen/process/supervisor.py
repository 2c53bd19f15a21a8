"""Starts an engine for each GPU, passes signals on, and restarts engines that crash or hang."""

import logging
import time
from collections import Counter
from dataclasses import replace

from batchgen.errors import Failure
from batchgen.job.crashes import record_crash
from batchgen.job.folder import OutputFolder
from batchgen.process.child import Assignment
from batchgen.process.engine_process import EngineProcess
from batchgen.process.signals import StopSignal

log = logging.getLogger(__name__)

TICK_SECONDS = 0.05
SAVE_DEADLINE_SECONDS = 8.0
# When a whole job is killed, the engine may die a moment before its parent. That is no crash.
GRACE_SECONDS = 1.0
MOST_FRUITLESS_CRASHES = 5
FRUITFUL_SECONDS = 60.0


class Supervisor:
    def __init__(self, first: Assignment, stop: StopSignal) -> None:
        self._first = first
        self._stop = stop
        self._engines: list[EngineProcess] = []
        self._started = 0
        self._fruitless: Counter[int] = Counter()
        self._failures: list[Failure] = []

    def run(self) -> list[Failure]:
        """Return when every engine has ended, with the failures of those that gave up."""
        self._stop.defer()
        try:
            self._start_engines(1)
            while self._engines and not self._stop.received:
                # Time is counted in ticks, so that a suspended job is not taken for a hung one.
                time.sleep(TICK_SECONDS)
                for engine in list(self._engines):
                    self._look_after(engine)
        finally:
            self._stop_engines()
        return self._failures

    def _start_engines(self, count: int) -> None:
        while self._started < count:
            self._engines.append(EngineProcess(replace(self._first, index=self._started)))
            self._started += 1

    def _look_after(self, engine: EngineProcess) -> None:
        ended = engine.process.poll() is not None
        engine.listen(TICK_SECONDS)
        if not ended:
            self._start_engines(engine.devices)
            return
        self._engines.remove(engine)
        engine.connection.close()
        if engine.failure is not None:
            self._give_up(engine.failure)
        elif (cause := engine.crash) is not None:
            time.sleep(GRACE_SECONDS)
            if not self._stop.received:
                self._restart(engine, cause)

    def _restart(self, engine: EngineProcess, cause: str) -> None:
        assignment, step = engine.assignment, engine.step
        if engine.working_since is None:
            self._give_up(Failure(f"The engine crashed while starting: {cause}."))
            return
        if step is not None and step.rows and step.proven:
            _blame(OutputFolder(assignment.job.output), step.rows, cause)
            self._fruitless[assignment.index] = 0
        elif step is None and time.monotonic() - engine.working_since > FRUITFUL_SECONDS:
            self._fruitless[assignment.index] = 1
        else:
            self._fruitless[assignment.index] += 1
        if self._fruitless[assignment.index] == MOST_FRUITLESS_CRASHES:
            self._give_up(
                Failure(
                    f"The engine crashed {MOST_FRUITLESS_CRASHES} times in a row, and no row is to "
                    f"blame. The last time: {cause}. Progress is kept. Try another node or a lower "
                    "--gpu-memory-utilization."
                )
            )
            return
        rows = step.rows if step is not None else []
        log.warning("The engine crashed with %d rows in flight: %s. Restarting", len(rows), cause)
        alone = (assignment.crashed_rows or frozenset()).union(rows if len(rows) == 1 else ())
        self._engines.append(EngineProcess(replace(assignment, crashed_rows=alone)))

    def _give_up(self, failure: Failure) -> None:
        if self._engines and str(failure) not in map(str, self._failures):
            log.warning("One engine has stopped: %s", failure)
        self._failures.append(failure)

    def _stop_engines(self) -> None:
        """An engine that is still in a step at the deadline loses only its unsaved seconds."""
        for engine in self._engines:
            engine.process.terminate()
        deadline = time.monotonic() + SAVE_DEADLINE_SECONDS
        while time.monotonic() < deadline and any(e.process.poll() is None for e in self._engines):
            time.sleep(TICK_SECONDS)
            for engine in self._engines:
                engine.listen(0)
        for engine in self._engines:
            engine.process.kill()
            engine.connection.close()


def _blame(folder: OutputFolder, rows: list[int], cause: str) -> None:
    # The manifest needs pyarrow, which a parent has no other reason to import this early.
    from batchgen.job.manifest import require_manifest

    record_crash(folder, require_manifest(folder).rows_per_part, rows, cause)
