"""Starts a worker for each GPU, passes signals on, and restarts those that crash or hang."""

import logging
import time
from collections import Counter
from contextlib import suppress
from dataclasses import replace
from multiprocessing.connection import wait
from typing import TYPE_CHECKING

from batchgen.errors import EXIT_STOPPED, Failure
from batchgen.job.crash_recovery import Step, record_crash
from batchgen.process.child import Assignment, Crash, Devices
from batchgen.process.signals import StopSignal
from batchgen.process.spawning import describe_exit, spawn
from batchgen.store.folder import OutputFolder

log = logging.getLogger(__name__)

STUCK_SECONDS = 30.0

if TYPE_CHECKING:
    from batchgen.store.manifest import Manifest


TICK_SECONDS = 0.05
SAVE_DEADLINE_SECONDS = 8.0
# When a whole job is killed, the engine may die a moment before its parent. That is no crash.
GRACE_SECONDS = 1.0
FIRST_LOOK_SECONDS, LOOK_SECONDS = 10.0, 60.0
MOST_FRUITLESS_CRASHES = 5
FRUITFUL_SECONDS = 60.0


class EngineProcess:
    def __init__(self, assignment: Assignment) -> None:
        self.assignment = assignment
        self.process, self.connection = spawn("batchgen.process.child")
        self.connection.send(assignment)
        self.devices = 1
        self.working_since: float | None = None
        self.step: Step | None = None
        self.failure: Failure | None = None
        self._step_seconds = 0.0
        self._cause: str | None = None

    def listen(self, seconds: float) -> None:
        """Take in its messages, `seconds` after the last time, and kill it if its step hangs."""
        self._step_seconds += seconds
        try:
            while self.connection.poll():
                self._handle(self.connection.recv())
        except (EOFError, OSError):
            self.connection.close()
        timeout = self.assignment.job.safeguards.step_timeout
        if self.step is not None and self._step_seconds > timeout and self._cause is None:
            self._cause = f"a step took over {timeout:g} s (--step-timeout)"
            self.process.kill()

    @property
    def ended(self) -> bool:
        """A killed process that is stuck in a GPU's driver may never exit."""
        limit = self.assignment.job.safeguards.step_timeout + STUCK_SECONDS
        return self.process.poll() is not None or (
            self.step is not None and self._step_seconds > limit
        )

    @property
    def crash(self) -> str | None:
        """Why it ended, unless it was done, was stopped, or gave a message of its own."""
        code = self.process.returncode
        if code in (0, EXIT_STOPPED) or self.failure is not None:
            return None
        return self._cause or describe_exit(code)

    def _handle(self, message: object) -> None:
        if isinstance(message, Devices):
            self.devices = message.engines
        elif isinstance(message, Failure):
            self.failure = message
        elif isinstance(message, Crash):
            self._cause = message.cause
        else:
            self.step = message if isinstance(message, Step) else None
            self._step_seconds = 0.0
            self.working_since = self.working_since or time.monotonic()


class Supervisor:
    def __init__(self, first: Assignment, stop: StopSignal) -> None:
        self._first = first
        self._stop = stop
        self._engines: list[EngineProcess] = []
        self._started = 0
        self._fruitless: Counter[int] = Counter()
        self._failures: list[Failure] = []
        self._woke = time.monotonic()
        self._next_look = self._woke + FIRST_LOOK_SECONDS
        self._saw_work = False

    def run(self) -> list[Failure]:
        """Return when every engine has ended, with the failures of those that gave up."""
        self._stop.defer()
        try:
            self._start_engines(1)
            while self._engines and not (self._stop.received or self._overdue()):
                seconds = self._wait()
                for engine in list(self._engines):
                    self._look_after(engine, seconds)
        finally:
            self._stop_engines()
        return self._failures

    def _wait(self) -> float:
        """The seconds that count as passed. A suspended job must not be taken for a hung one."""
        wait([e.connection for e in self._engines if not e.connection.closed], TICK_SECONDS)
        before, self._woke = self._woke, time.monotonic()
        return min(self._woke - before, 10 * TICK_SECONDS)

    def _overdue(self) -> bool:
        """Whether others have finished the job while an engine here is stuck, say in loading."""
        if time.monotonic() < self._next_look:
            return False
        self._next_look = time.monotonic() + LOOK_SECONDS
        folder = OutputFolder(self._first.job.output)
        with suppress(OSError):
            complete = folder.state.exists() and _manifest(folder).is_complete(folder)
            # A job that was complete from the start is the engine's to check, and maybe to refuse.
            self._saw_work |= not complete
            return complete and self._saw_work
        return False

    def _start_engines(self, count: int) -> None:
        while self._started < count:
            self._engines.append(EngineProcess(replace(self._first, index=self._started)))
            self._started += 1

    def _look_after(self, engine: EngineProcess, seconds: float) -> None:
        ended = engine.ended
        engine.listen(seconds)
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
            folder = OutputFolder(assignment.job.output)
            manifest = _manifest(folder)
            record_crash(manifest.bind(folder), manifest.rows_per_part, step.rows, cause)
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
            self._wait()
            for engine in self._engines:
                engine.listen(0)
        for engine in self._engines:
            engine.process.kill()
            engine.listen(0)
            engine.connection.close()
            if engine.failure is not None:
                self._failures.append(engine.failure)


def _manifest(folder: OutputFolder) -> "Manifest":
    # It needs pyarrow, whose import would slow down `--help`.
    from batchgen.store.manifest import require_manifest

    return require_manifest(folder)
