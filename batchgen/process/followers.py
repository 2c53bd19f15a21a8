"""The processes of an engine's other ranks. They never see a signal, and end with rank 0."""

import os
import threading
import traceback
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from typing import Any, Self

from batchgen.errors import Failure, file_errors
from batchgen.process.child import Crash
from batchgen.process.spawning import describe_exit, import_entry, spawn

Loss = Failure | Crash


class Followers:
    """`entry` is called with a rank and its line. When one ends, a thread calls `on_loss`.

    That takes a thread, since rank 0 may be waiting on a GPU for the rank that is gone.
    """

    def __init__(self, entry: str, count: int, on_loss: Callable[[Loss], None]) -> None:
        self._processes, self._lines = zip(*(spawn(__name__) for _ in range(count)), strict=True)
        for rank, line in enumerate(self._lines, 1):
            line.send((entry, rank))
        self._closing = False
        self._watcher = threading.Thread(target=self._watch, args=[on_loss], daemon=True)
        self._watcher.start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        if isinstance(error, RuntimeError | ConnectionError):
            # If a rank's end caused this, the watcher knows more about it.
            self._watcher.join(1)
        self._closing = True
        for process in self._processes:
            process.kill()

    def tell(self, *order: Any) -> None:
        for line in self._lines:
            line.send(order)

    def _watch(self, on_loss: Callable[[Loss], None]) -> None:
        number = self._lines.index(wait(self._lines)[0])
        try:
            loss = self._lines[number].recv()
        except (EOFError, OSError):
            loss = Crash(describe_exit(self._processes[number].wait()))
        if not self._closing:
            on_loss(
                Crash(f"on rank {number + 1}, {loss.cause}") if isinstance(loss, Crash) else loss
            )


def main(line: Connection) -> None:
    # These two mean that rank 0 has ended.
    with suppress(EOFError, BrokenPipeError):
        entry, rank = line.recv()
        try:
            with file_errors():
                import_entry(entry)(rank, line)
        except Failure as failure:
            line.send(failure)
        except EOFError:
            pass
        except Exception as error:
            traceback.print_exc()
            line.send(Crash.of(error))
    os._exit(1)
