"""The parent's handle on one engine process."""

import time

from batchgen.errors import EXIT_STOPPED, Failure
from batchgen.job.seat import Step
from batchgen.process.child import Assignment, Crash, Devices
from batchgen.process.spawning import describe_exit, spawn

STUCK_SECONDS = 30.0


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
