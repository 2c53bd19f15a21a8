"""Turns Ctrl-C, SIGTERM and SIGUSR1 into a request to save and stop."""

import os
import signal
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

from batchgen.errors import EXIT_STOPPED

SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)


class StopSignal:
    """Handles the stop signals. Until `defer` is called, one ends the process at once."""

    def __init__(self) -> None:
        self.received = False
        self._deferred = False

    def defer(self) -> None:
        """From now on only set `received`, even on a second signal: Slurm sends SIGTERM twice."""
        self._deferred = True

    @contextmanager
    def installed(self) -> Iterator[None]:
        earlier = {number: signal.signal(number, self._handle) for number in SIGNALS}
        signal.pthread_sigmask(signal.SIG_UNBLOCK, SIGNALS)
        try:
            yield
        finally:
            # After one signal the process is exiting, and another must not change its exit code.
            for number, handler in earlier.items():
                signal.signal(number, signal.SIG_IGN if self.received else handler)

    def _handle(self, number: int, frame: FrameType | None) -> None:
        self.received = True
        if not self._deferred:
            # An exception raised here could be swallowed by the import or download under way.
            os._exit(EXIT_STOPPED)


@contextmanager
def signals_held() -> Iterator[None]:
    """Block the stop signals. A child started in here inherits the block until it lifts it."""
    earlier = signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, earlier)
