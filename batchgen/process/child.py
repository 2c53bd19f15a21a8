"""A worker process: its assignment, its messages to the supervisor, and its entry point."""

import logging
import os
import sys
import traceback
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import chain
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NamedTuple, NoReturn, Self

from batchgen.cluster.gpus import Task
from batchgen.errors import EXIT_STOPPED, Failure, Refusal, file_errors
from batchgen.job.crash_recovery import InFlight
from batchgen.job.worker import Membership, WorkerContext
from batchgen.process.logs import logging_to_stderr
from batchgen.process.signals import StopSignal
from batchgen.process.spawning import import_entry
from batchgen.settings import Job

log = logging.getLogger(__name__)


class WorkerCount(NamedTuple):
    """How many workers the supervisor should start. It has no torch, so it can't count GPUs."""

    workers: int


class Crash(NamedTuple):
    """An unexpected error, after which the worker may be restarted. A Failure is final."""

    cause: str

    @classmethod
    def of(cls, error: Exception) -> Self:
        return cls(f"{type(error).__name__}: {error}".splitlines()[0])


class Idle:
    """The worker's job has ended, and it waits for another with its model loaded."""


# InFlight is sent before a step or a row's tokenizing, and None after it.
Message = WorkerCount | Membership | InFlight | None | Failure | Crash | Idle


@dataclass(frozen=True)
class Assignment:
    """What the supervisor asks a new worker process to run."""

    entry: str  # "module:function", called with this assignment and a Link
    job: Job
    task: Task
    index: int = 0  # among this supervisor's workers
    crashed_rows: frozenset[int] | None = None
    stays: bool = False  # whether the process waits for another assignment afterwards
    folder: Path = field(default_factory=Path.cwd)  # that the job's relative paths start from


@dataclass(frozen=True)
class Link:
    """A worker process's stop signal, and its pipe to the supervisor."""

    stop: StopSignal
    send: Callable[[Message], None]
    receive: Callable[[], Assignment] | None = None

    def serve(
        self, first: Assignment, work: Callable[[Assignment], None], has_model: Callable[[], bool]
    ) -> None:
        """Work on the assignment. If the process stays, also on later ones, until it is killed."""
        if not (first.stays and self.receive):
            work(first)
            return
        for assignment in chain([first], iter(self.receive, None)):
            try:
                work(assignment)
            except Refusal as refusal:
                if not has_model():
                    raise
                self.send(refusal)
            self.stop.defer()
            self.send(Idle())

    def worker_context(self, assignment: Assignment, gpus: int) -> WorkerContext:
        """Pick this worker's device, and tell the supervisor how many workers to start."""
        task, speed = assignment.task, assignment.job.speed
        devices = task.devices(speed.device, gpus, speed.tensor_parallel_size)
        if assignment.index == 0 and 0 < (idle := gpus % speed.tensor_parallel_size) < gpus:
            log.warning("-tp %d leaves %d of %d GPUs idle", speed.tensor_parallel_size, idle, gpus)
        self.send(WorkerCount(len(devices)))
        return WorkerContext(
            index=task.index * len(devices) + assignment.index,
            workers=task.tasks * len(devices),
            device=devices[assignment.index],
            should_stop=lambda: self.stop.received,
            announce=self.send,
            crashed_rows=assignment.crashed_rows,
            report=self.send,
        )

    def abandon(self, cause: Failure | Crash) -> NoReturn:
        """Report `cause` and end the process at once, from any thread."""
        self.send(cause)
        os._exit(1)


def main(connection: Connection) -> None:
    def receive() -> Assignment:
        assignment = connection.recv()
        stop.received = False  # An interrupt of a notebook reaches its idle workers too.
        os.chdir(assignment.folder)
        return assignment

    stop = StopSignal()
    with stop.installed(), logging_to_stderr():
        try:
            assignment = connection.recv()
            with file_errors():
                import_entry(assignment.entry)(assignment, Link(stop, connection.send, receive))
            code = EXIT_STOPPED if stop.received else 0
        except Failure as failure:
            connection.send(failure)
            code = failure.exit_code
        except Exception as error:
            traceback.print_exc()
            connection.send(Crash.of(error))
            code = 1
        # Skip Python's shutdown: nothing is left to save, and a broken GPU context can hang in it.
        sys.stderr.flush()
        os._exit(code)
