"""Limits the rate of a worker's file operations, so that large folders don't raise it."""

from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path

from batchgen.store.folder import names_in

# One call to the file system returns 32 KiB of a listing, which is 800 parts' names.
NAMES_PER_CALL = 800

# Work that is done a little at a time. It yields the number of file operations that it just made.
Errand = Iterator[int]


class Allowance:
    """A token bucket of file operations."""

    def __init__(self, rate: float, burst: float, clock: Callable[[], float]) -> None:
        self._rate, self._burst, self._clock = rate, burst, clock
        self._left, self._updated = burst, clock()

    @property
    def available(self) -> bool:
        now = self._clock()
        self._left = min(self._left + (now - self._updated) * self._rate, self._burst)
        self._updated = now
        return self._left > 0

    def spend(self, operations: int) -> None:
        self._left -= operations

    def refund(self, operations: int) -> None:
        self._left += operations


def list_slowly(folder: Path, take: Callable[[list[str]], object]) -> Errand:
    """Pass a folder's names to `take`, a call's worth at a time."""
    names = names_in(folder)
    while some := list(islice(names, NAMES_PER_CALL)):
        take(some)
        yield 1
    yield 2  # the open, and the call that finds the end
