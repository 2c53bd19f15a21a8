"""Starts a worker for each GPU, passes signals on, and restarts those that crash or hang."""

import logging
import time
from collections import Counter
from contextlib import suppress
from dataclasses import replace
from multiprocessing.connection import Connection, wait
from subprocess import Popen

from batchgen.errors import EXIT_STOPPED, Failure
from batchgen.job.crash_recovery import InFlight, record_crash
from batchgen.job.worker import Membership
from batchgen.process.child import Assignment, Crash, Idle, WorkerCount
from batchgen.process.signals import StopSignal
from batchgen.process.spawning import describe_exit, spawn
from batchgen.store.folder import OutputFolder
from batchgen.store.manifest import read_manifest, require_same_job

log = logging.getLogger(__name__)

STUCK_SECONDS = 30.0  # how long to wait for a hung worker to exit after it is killed
TICK_SECONDS = 0.05
SAVE_DEADLINE_SECONDS = 8.0
# When a whole job is killed, a worker may die just before the supervisor. That is no crash.
GRACE_SECONDS = 1.0
FIRST_POLL_SECONDS, POLL_SECONDS = 10.0, 60.0  # between checks that the job is unfinished
MOST_UNEXPLAINED = 5  # consecutive crashes that blame no row, before a worker is given up
HEALTHY_SECONDS = 60.0  # a crash outside a step, after working this long, restarts that count


class WorkerProcess:
    """The supervisor's handle on one worker process."""

    def __init__(self, assignment: Assignment, earlier: "WorkerProcess | None" = None) -> None:
        """It takes over the process of an `earlier` worker that is idle, if that is still alive."""
        self.assignment, self.idle = assignment, False
        self.process: Popen[bytes]
        self.connection: Connection
        if earlier is None or earlier.process.poll() is not None:
            self.process, self.connection = spawn("batchgen.process.child")
        else:
            self.process, self.connection = earlier.process, earlier.connection
        self.connection.send(assignment)
        self.worker_count = 1
        self.working_since: float | None = None
        self.in_flight: InFlight | None = None
        self.failure: Failure | None = None
        self.membership: Membership | None = None
        self._step_seconds = 0.0
        self._cause: str | None = None

    def listen(self, seconds: float) -> None:
        """Read the worker's messages, and kill it if a step hangs. `seconds` have just passed."""
        self._step_seconds += seconds
        try:
            while self.connection.poll():
                self._handle(self.connection.recv())
        except (EOFError, OSError):
            self.connection.close()
        timeout = self.assignment.job.safeguards.step_timeout
        if self.in_flight is not None and self._step_seconds > timeout and self._cause is None:
            self._cause = f"a step took over {timeout:g} s (--step-timeout)"
            self.process.kill()

    @property
    def ended(self) -> bool:
        """Whether it is done, or was killed but is stuck, as can happen in a GPU driver."""
        limit = self.assignment.job.safeguards.step_timeout + STUCK_SECONDS
        return self.done or (self.in_flight is not None and self._step_seconds > limit)

    @property
    def done(self) -> bool:
        return self.idle or self.process.poll() is not None

    @property
    def quiet(self) -> bool:
        """Whether it is still loading, or has been silent for long."""
        return self.working_since is None or self._step_seconds > FIRST_POLL_SECONDS

    @property
    def crash(self) -> str | None:
        """Why it crashed. None if it finished, was stopped, or reported a Failure."""
        code = self.process.returncode
        if self.idle or code in (0, EXIT_STOPPED) or self.failure is not None:
            return None
        return self._cause or describe_exit(code)

    def _handle(self, message: object) -> None:
        if isinstance(message, WorkerCount):
            self.worker_count = message.workers
        elif isinstance(message, Membership):
            self.membership = message
        elif isinstance(message, Failure):
            self.failure = message
        elif isinstance(message, Idle):
            self.idle = True
        elif isinstance(message, Crash):
            self._cause = message.cause
        else:
            self.in_flight = message if isinstance(message, InFlight) else None
            self._step_seconds = 0.0
            self.working_since = self.working_since or time.monotonic()


class IdleWorkers(dict[int, WorkerProcess]):
    """By index: the workers that wait between jobs with their model loaded."""

    def close(self) -> None:
        while self:
            _, worker = self.popitem()
            worker.process.kill()
            worker.process.wait()
            worker.connection.close()


class Supervisor:
    """The parent process. It starts one worker, which then tells it how many more to start."""

    def __init__(
        self, first: Assignment, stop: StopSignal, idle: IdleWorkers | None = None
    ) -> None:
        """With `idle`, workers are taken from there, and stay there afterwards."""
        self._first = replace(first, stays=idle is not None)
        self._idle = IdleWorkers() if idle is None else idle
        self._stop = stop
        self._workers: list[WorkerProcess] = []
        self._started = 0
        self._unexplained: Counter[int] = Counter()
        self._failures: list[Failure] = []
        self._memberships: set[Membership] = set()
        self._woke = time.monotonic()
        self._next_poll = self._woke + FIRST_POLL_SECONDS
        self._saw_unfinished = False

    def run(self) -> list[Failure | Membership]:
        """Return when every worker has ended, with the jobs that they joined and their failures."""
        self._stop.defer()
        try:
            self._start_workers(1)
            while self._workers and not (self._stop.received or self._finished_elsewhere()):
                seconds = self._wait()
                for worker in list(self._workers):
                    self._monitor(worker, seconds)
        finally:
            self._stop_workers()
        return [*self._failures, *self._memberships]

    def _wait(self) -> float:
        """Wait a tick. The seconds returned are capped, so a suspension isn't seen as a hang."""
        wait([w.connection for w in self._workers if not w.connection.closed], TICK_SECONDS)
        before, self._woke = self._woke, time.monotonic()
        return min(self._woke - before, 10 * TICK_SECONDS)

    def _finished_elsewhere(self) -> bool:
        """Whether the job has become complete while a worker here runs on, say stuck loading."""
        if time.monotonic() < self._next_poll:
            return False
        self._next_poll = time.monotonic() + POLL_SECONDS
        folder = OutputFolder(self._first.job.output)
        self._saw_unfinished |= any(worker.membership for worker in self._workers)
        if not any(worker.quiet for worker in self._workers):
            return False
        with suppress(OSError, Failure):
            complete = (manifest := read_manifest(folder)) is not None and manifest.is_complete(
                folder
            )
            # A job that was complete from the start is left to the worker to check, grow or refuse.
            self._saw_unfinished |= not complete
            return complete and self._saw_unfinished
        return False

    def _start_workers(self, count: int) -> None:
        while self._started < count:
            assignment = replace(self._first, index=self._started)
            self._workers.append(WorkerProcess(assignment, self._idle.pop(self._started, None)))
            self._started += 1

    def _monitor(self, worker: WorkerProcess, seconds: float) -> None:
        ended = worker.ended
        worker.listen(seconds)
        if not ended:
            self._start_workers(worker.worker_count)
            return
        self._workers.remove(worker)
        self._let_go(worker)
        if worker.failure is not None:
            self._give_up(worker.failure)
        elif (cause := worker.crash) is not None:
            time.sleep(GRACE_SECONDS)
            if not self._stop.received:
                self._restart(worker, cause)

    def _let_go(self, worker: WorkerProcess) -> None:
        self._memberships.update(filter(None, [worker.membership]))
        if worker.idle:
            self._idle[worker.assignment.index] = worker
        else:
            worker.connection.close()

    def _restart(self, worker: WorkerProcess, cause: str) -> None:
        assignment, in_flight = worker.assignment, worker.in_flight
        if worker.working_since is None or worker.membership is None:
            self._give_up(Failure(f"The engine crashed while starting: {cause}."))
            return
        folder, identity = OutputFolder(assignment.job.output), worker.membership.identity
        try:
            manifest = require_same_job(folder, identity)
        except Failure as failure:
            self._give_up(failure)
            return
        if in_flight is not None and in_flight.rows and in_flight.proven:
            if manifest.identity == identity:
                record_crash(folder, manifest, in_flight.rows, cause)
            self._unexplained[assignment.index] = 0
        elif in_flight is None and time.monotonic() - worker.working_since > HEALTHY_SECONDS:
            self._unexplained[assignment.index] = 1
        else:
            self._unexplained[assignment.index] += 1
        if self._unexplained[assignment.index] == MOST_UNEXPLAINED:
            self._give_up(
                Failure(
                    f"The engine crashed {MOST_UNEXPLAINED} times in a row, and no row is to "
                    f"blame. The last time: {cause}. Progress is kept. Try another node or a lower "
                    "--gpu-memory-utilization."
                )
            )
            return
        rows = in_flight.rows if in_flight is not None else []
        log.warning("The engine crashed with %d rows in flight: %s. Restarting", len(rows), cause)
        alone = (assignment.crashed_rows or frozenset()).union(rows if len(rows) == 1 else ())
        self._workers.append(WorkerProcess(replace(assignment, crashed_rows=alone)))

    def _give_up(self, failure: Failure) -> None:
        if self._workers and str(failure) not in map(str, self._failures):
            log.warning("One engine has stopped: %s", failure)
        self._failures.append(failure)

    def _stop_workers(self) -> None:
        """Ask the workers to save and exit, and kill those still running at the deadline."""
        for worker in self._workers:
            worker.process.terminate()
        deadline = time.monotonic() + SAVE_DEADLINE_SECONDS
        while time.monotonic() < deadline and not all(worker.done for worker in self._workers):
            self._wait()
            for worker in self._workers:
                worker.listen(0)
        for worker in self._workers:
            if not worker.idle:
                worker.process.kill()
            worker.listen(0)
            self._let_go(worker)
            if worker.failure is not None:
                self._failures.append(worker.failure)
