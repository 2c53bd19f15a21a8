"""Prefix caching for recurrent layers, whose state at a prefix's end can't be read from pages.

A batch job knows where its prompts part: after the shared instructions, and before a row's samples.
The first request to reach such a *border* stops there for a step, and its state is copied to a
snapshot. The others start from a copy of that. Borders are counted in whole pages.

A dialogue's call also has a border near its prompt's end, its *turn*. That snapshot is held while
the call runs, and is the first to go once the next call has started from it.
"""

from collections import Counter, OrderedDict, deque
from collections.abc import Sequence


class Snapshots:
    """On the device, the snapshots are rows of the state tensors that follow the slots' own.

    `hashes` are always those of the pages that a request could take from the cache.
    """

    def __init__(self, slots: int, count: int) -> None:
        self._rows = range(slots, slots + count)
        self._wanted: Counter[bytes] = Counter()  # how many waiting requests have each page
        self.forget()

    def forget(self) -> None:
        """Drop every snapshot, but not what the waiting requests want."""
        self._free = list(self._rows)
        self._row_of: OrderedDict[bytes, int] = OrderedDict()  # the least recently used first
        self._borders: dict[int, deque[tuple[int, bytes]]] = {}  # ahead of each slot
        self._coming: set[bytes] = set()
        self._held: dict[int, bytes] = {}  # each slot's turn
        self._turns: set[bytes] = set()  # the snapshots that were taken only as turns
        self._copies: list[tuple[int, int]] = []

    def add_waiting(self, hashes: Sequence[bytes]) -> None:
        self._wanted.update(hashes)

    def remove_waiting(self, hashes: Sequence[bytes]) -> None:
        for digest in hashes:
            if (others := self._wanted.pop(digest) - 1) > 0:
                self._wanted[digest] = others

    def longest(self, hashes: Sequence[bytes]) -> int:
        """The pages of the longest prefix that has a snapshot."""
        return next((n for n in range(len(hashes), 0, -1) if hashes[n - 1] in self._row_of), 0)

    def is_coming(self, hashes: Sequence[bytes]) -> bool:
        """Whether a running request is about to save its state at any of these pages."""
        return not self._coming.isdisjoint(hashes)

    def choose_borders(
        self, hashes: Sequence[bytes], start: int, cached: int, turn: int
    ) -> list[int] | None:
        """Where a waiting request would save its state, or None if it must wait for room.

        It would begin after `start` pages. If more are `cached`, an earlier request came this way
        too, so a later one probably will, unless that was its own dialogue's last call.
        """
        cached = 0 if start and hashes[start - 1] in self._turns else cached
        others = [*(self._wanted[digest] - 1 for digest in hashes[start:]), 0]
        borders = [
            pages
            for pages, here, beyond in zip(
                range(start + 1, 2**31), others, others[1:], strict=False
            )
            if (here > beyond or pages in (cached, turn)) and hashes[pages - 1] not in self._row_of
        ]
        if not (borders and self._coming):
            return borders[: len(self._rows)]
        # Those that waiting requests want are kept, as long as they leave a quarter of the rows.
        wanted = sum(digest in self._wanted for digest in self._row_of)
        room = max(len(self._rows) - wanted, len(self._rows) // 4) - len(self._coming)
        return borders if len(borders) <= room else None

    def admit(
        self, slot: int, hashes: Sequence[bytes], start: int, borders: list[int], turn: int
    ) -> None:
        if turn:
            self._held[slot] = hashes[turn - 1]
        if start:
            spent = turn > start and hashes[start - 1] in self._turns
            self._row_of.move_to_end(hashes[start - 1], last=not spent)
            self._copies.append((self._row_of[hashes[start - 1]], slot))
        if borders:
            self._borders[slot] = deque((pages, hashes[pages - 1]) for pages in borders)
            self._coming.update(hashes[pages - 1] for pages in borders)

    def next_border(self, slot: int) -> int | None:
        return self._borders[slot][0][0] if self._borders.get(slot) else None

    def save(self, slot: int) -> None:
        """Take a snapshot of a slot that the last step brought to its next border."""
        _, digest = self._borders[slot].popleft()
        self._coming.remove(digest)
        if not self._free:
            held = set(self._held.values())
            unwanted = (old for old in self._row_of if old not in self._wanted and old not in held)
            self._free.append(self._row_of.pop(old := next(unwanted, next(iter(self._row_of)))))
            self._turns.discard(old)
        if digest == self._held.get(slot) and digest not in self._wanted:
            self._turns.add(digest)
        self._row_of[digest] = self._free.pop()
        self._copies.append((slot, self._row_of[digest]))

    def release(self, slot: int) -> None:
        if (turn := self._held.pop(slot, b"")) in self._row_of:
            self._row_of.move_to_end(turn)
        self._coming.difference_update(digest for _, digest in self._borders.pop(slot, ()))

    def take_copies(self) -> list[tuple[int, int]]:
        """The copies since the last call, as `Plan.state_copies`."""
        copies, self._copies = self._copies, []
        return copies
