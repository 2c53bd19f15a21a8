"""The processes of tensor-parallel ranks 1 and up. They block stop signals and end with rank 0."""

import os
import threading
import traceback
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from typing import Self

from batchgen.errors import Failure, file_errors
from batchgen.process.child import Crash
from batchgen.process.spawning import describe_exit, import_entry, spawn

Loss = Failure | Crash


class Followers:
    """Starts `count` ranks, each of which calls `entry` with its rank and its pipe to rank 0.

    If one ends, a thread calls `on_loss`, since rank 0's main thread may be stuck in a collective.
    """

    def __init__(self, entry: str, count: int, on_loss: Callable[[Loss], None]) -> None:
        self._processes, self._pipes = zip(*(spawn(__name__) for _ in range(count)), strict=True)
        for rank, pipe in enumerate(self._pipes, 1):
            pipe.send((entry, rank))
        self._closing = False
        self._watcher = threading.Thread(target=self._watch, args=[on_loss], daemon=True)
        self._watcher.start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        if isinstance(error, RuntimeError | ConnectionError):
            # A rank that died may have caused this error. Give the watcher time to report why.
            self._watcher.join(1)
        self._closing = True
        for process in self._processes:
            process.kill()

    def send(self, order: object) -> None:
        for pipe in self._pipes:
            pipe.send(order)

    def _watch(self, on_loss: Callable[[Loss], None]) -> None:
        number = self._pipes.index(wait(self._pipes)[0])
        try:
            loss = self._pipes[number].recv()
        except (EOFError, OSError):
            loss = Crash(describe_exit(self._processes[number].wait()))
        if not self._closing:
            on_loss(
                Crash(f"on rank {number + 1}, {loss.cause}") if isinstance(loss, Crash) else loss
            )


def main(pipe: Connection) -> None:
    # Either error means that rank 0 has ended.
    with suppress(EOFError, BrokenPipeError):
        entry, rank = pipe.recv()
        try:
            with file_errors():
                import_entry(entry)(rank, pipe)
        except Failure as failure:
            pipe.send(failure)
        except EOFError:
            pass
        except Exception as error:
            traceback.print_exc()
            pipe.send(Crash.of(error))
    os._exit(1)
