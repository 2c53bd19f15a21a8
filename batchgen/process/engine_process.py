"""The parent's handle on one engine process."""

import os
import resource
import signal
import subprocess
import sys
import time
from multiprocessing import Pipe

from batchgen.errors import EXIT_STOPPED, Failure
from batchgen.job.seat import Step
from batchgen.process.child import Assignment, Crash, Devices
from batchgen.process.signals import signals_held

STUCK_SECONDS = 30.0
# For a limited address space, of which the usual allocators reserve gigabytes.
FRUGAL_ALLOCATORS = {"ARROW_DEFAULT_MEMORY_POOL": "system", "MALLOC_ARENA_MAX": "2"}

# Not multiprocessing's spawn, whose helper process would be killed by Slurm's signals.
BOOTSTRAP = (
    "import sys; sys.path[:] = sys.argv[3:]; from batchgen.process.child import main; "
    "main(int(sys.argv[1]), int(sys.argv[2]))"
)


class EngineProcess:
    def __init__(self, assignment: Assignment) -> None:
        self.assignment = assignment
        self.connection, theirs = Pipe()
        arguments = [str(theirs.fileno()), str(os.getpid()), *sys.path]
        limited = resource.getrlimit(resource.RLIMIT_AS)[0] != resource.RLIM_INFINITY
        with theirs, signals_held():
            self.process = subprocess.Popen(
                [sys.executable, "-c", BOOTSTRAP, *arguments],
                stdin=subprocess.DEVNULL,
                env=(FRUGAL_ALLOCATORS if limited else {}) | dict(os.environ),
                pass_fds=[theirs.fileno()],
            )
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
        if self._cause is not None:
            return self._cause
        if code == -signal.SIGKILL:
            return "it was killed, perhaps for lack of memory"
        return (
            f"it got a signal: {signal.strsignal(-code)}" if code < 0 else f"it exited with {code}"
        )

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
