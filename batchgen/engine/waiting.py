"""The requests that wait for a slot, ordered so that those with a common prefix run together."""

from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from batchgen.engine.request import Request, Tokens


@dataclass(eq=False)
class Entry:
    """A request with its known tokens hashed, so that a failed admission costs little."""

    request: Request
    tokens: Tokens
    hashes: list[bytes]

    @cached_property
    def landmarks(self) -> list[bytes]:
        """Each of the first pages, then ever fewer, so a long prompt costs few index entries."""
        landmarks, place = [], 0
        while place < len(self.hashes):
            landmarks.append(self.hashes[place])
            place += 1 + place // 4
        return landmarks


class Waiting:
    """Next is the request that shares the most pages with the last one taken, else the oldest.

    The oldest goes first anyway once `patience` others have been taken since it came.
    """

    def __init__(self, patience: int) -> None:
        self._patience = patience
        self._due: OrderedDict[Entry, int] = OrderedDict()
        self._holders: dict[bytes, OrderedDict[Entry, None]] = {}
        self._last_hashes: list[bytes] = []
        self._taken = 0

    def __len__(self) -> int:
        return len(self._due)

    def __iter__(self) -> Iterator[Entry]:
        return iter(self._due)

    def add(self, entry: Entry) -> None:
        self._due[entry] = self._taken + len(self._due) + self._patience
        for digest in entry.landmarks:
            self._holders.setdefault(digest, OrderedDict())[entry] = None

    def put_back(self, entry: Entry) -> None:
        """A preempted request goes first, while its pages may still be there."""
        self.add(entry)
        self._due[entry] = 0
        self._due.move_to_end(entry, last=False)

    def peek(self) -> Entry:
        oldest, due = next(iter(self._due.items()))
        if self._taken < due:
            for digest in reversed(self._last_hashes):
                if digest in self._holders:
                    return next(iter(self._holders[digest]))
        return oldest

    def take(self, entry: Entry) -> None:
        self.remove(entry)
        self._last_hashes = entry.landmarks
        self._taken += 1

    def remove(self, entry: Entry) -> None:
        del self._due[entry]
        for digest in entry.landmarks:
            del self._holders[digest][entry]
            if not self._holders[digest]:
                del self._holders[digest]
