"""An engine's own process: what it is asked, what it tells its parent, and its entry point."""

import logging
import os
import sys
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import NamedTuple, NoReturn, Self

from batchgen.cluster.placement import Task
from batchgen.errors import EXIT_STOPPED, Failure, file_errors
from batchgen.job.crash_recovery import Step, WorkerContext
from batchgen.process.logs import logging_to_stderr
from batchgen.process.signals import StopSignal
from batchgen.process.spawning import import_entry
from batchgen.settings import Job

log = logging.getLogger(__name__)


class Devices(NamedTuple):
    """How many engines this `run` should have. Only a process with torch can count the GPUs."""

    engines: int


class Crash(NamedTuple):
    cause: str

    @classmethod
    def of(cls, error: Exception) -> Self:
        return cls(f"{type(error).__name__}: {error}".splitlines()[0])


# A Step begins and None ends one.
Message = Devices | Step | None | Failure | Crash


@dataclass(frozen=True)
class Assignment:
    entry: str  # "module:function", called with this assignment and a Link
    job: Job
    task: Task
    index: int = 0  # among this `run`'s engines
    crashed_rows: frozenset[int] | None = None


@dataclass(frozen=True)
class Link:
    stop: StopSignal
    send: Callable[[Message], None]

    def take_seat(self, assignment: Assignment, gpus: int) -> WorkerContext:
        task, speed = assignment.task, assignment.job.speed
        devices = task.devices(speed.device, gpus, speed.tensor_parallel_size)
        if assignment.index == 0 and 0 < (idle := gpus % speed.tensor_parallel_size) < gpus:
            log.warning("-tp %d leaves %d of %d GPUs idle", speed.tensor_parallel_size, idle, gpus)
        self.send(Devices(len(devices)))
        return WorkerContext(
            rank=task.rank * len(devices) + assignment.index,
            workers=task.tasks * len(devices),
            device=devices[assignment.index],
            should_stop=lambda: self.stop.received,
            announce=self.send,
            crashed_rows=assignment.crashed_rows,
        )

    def abandon(self, cause: Failure | Crash) -> NoReturn:
        """End the process at once, from any thread."""
        self.send(cause)
        os._exit(1)


def main(connection: Connection) -> None:
    stop = StopSignal()
    with stop.installed(), logging_to_stderr():
        try:
            assignment = connection.recv()
            with file_errors():
                import_entry(assignment.entry)(assignment, Link(stop, connection.send))
            code = EXIT_STOPPED if stop.received else 0
        except Failure as failure:
            connection.send(failure)
            code = failure.exit_code
        except Exception as error:
            traceback.print_exc()
            connection.send(Crash.of(error))
            code = 1
        # All is saved, and tearing down a broken GPU context can hang.
        sys.stderr.flush()
        os._exit(code)
