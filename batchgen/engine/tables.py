"""Each slot's page tables, one for each group of layers."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from batchgen.engine.capacity import Capacity
from batchgen.engine.pages import PagePool
from batchgen.engine.plan import SPARE_PAGE

Pages = NDArray[np.int32]  # [places, groups], with the spare page where a group holds none


class PageTables:
    """A place is one page's positions. It takes a page for each group, all from one pool."""

    def __init__(self, capacity: Capacity) -> None:
        self.pool = PagePool(capacity.pages)
        self.reserved = np.zeros(capacity.slots, np.int32)  # positions that have had a place
        self._size, self._groups = capacity.page_size, capacity.groups
        self._table = np.zeros((capacity.slots, capacity.slot_pages, self._groups.size), np.int32)
        self._passed = np.zeros_like(self.reserved)  # places that the sliding groups have left
        self._changes = [np.zeros((0, 2 + self._groups.size), np.int32)]

    @property
    def free(self) -> int:
        """In places."""
        return self.pool.free // self._groups.size

    def free_after(self, shared: Pages) -> int:
        return (self.pool.free - self.pool.count_idle(_held(shared))) // self._groups.size

    def own(self, shared: NDArray[np.int32]) -> NDArray[np.int32]:
        """The positions that each slot holds past its `shared` ones, as a mean over the groups."""
        left = np.maximum(self._passed * self._size - shared, 0)
        return self.reserved - shared - left * self._groups.sliding // self._groups.size

    def find(self, hashes: Sequence[bytes]) -> Pages:
        """The longest prefix that can be continued. A sliding group needs only its last pages."""
        groups, rows = self._groups, []
        for digest in hashes:
            row = [self.pool.find((digest, group)) for group in range(groups.size)]
            if SPARE_PAGE in row[: groups.full]:
                break
            rows.append(row)
        found = np.array(rows, np.int32).reshape(-1, groups.size)
        if not groups.sliding:
            return found
        gaps = np.append(0, (found == SPARE_PAGE).any(1).cumsum())
        first = self._first_read(np.arange(len(gaps), dtype=np.int32) * self._size)
        places = np.flatnonzero(gaps == gaps[first])[-1]
        found[: first[places], groups.full :] = SPARE_PAGE
        return found[:places]

    def admit(self, slot: int, shared: Pages, fresh: int) -> None:
        self.pool.share(_held(shared))
        pages = np.concatenate([shared, self._take(fresh)])
        self._append(np.array([slot]), np.array([len(pages)]), pages)

    def grow(self, missing: NDArray[np.int32]) -> None:
        """Give each slot this many more places."""
        short = np.flatnonzero(missing)
        self._append(short, missing[short], self._take(int(missing.sum())))

    def slide(self, next_fed: NDArray[np.int32]) -> None:
        """Give back the sliding groups' pages that no token from these positions on will read."""
        first = self._first_read(next_fed)
        for slot in np.flatnonzero(first > self._passed).tolist():
            left = self._table[slot, self._passed[slot] : first[slot], self._groups.full :]
            self.pool.release(_held(left))
            left[:], self._passed[slot] = SPARE_PAGE, first[slot]

    def publish(self, slot: int, places: slice, hashes: Sequence[bytes]) -> None:
        """`hashes` begins at the slot's first place, and may end before `places` does."""
        for digest, row in zip(hashes[places], self._table[slot, places].tolist(), strict=False):
            for group, page in enumerate(row):
                self.pool.publish(page, (digest, group))

    def release(self, slot: int) -> None:
        self.pool.release(_held(self._table[slot, : self.reserved[slot] // self._size]))
        self.reserved[slot] = self._passed[slot] = 0

    def take_changes(self) -> NDArray[np.int32]:
        """The new places since the last call, as a plan lists them."""
        changes = np.concatenate(self._changes)
        del self._changes[1:]
        return changes

    def _first_read(self, positions: NDArray[np.int32]) -> NDArray[np.int32]:
        return np.maximum(positions - self._groups.window + 1, 0) // self._size

    def _take(self, places: int) -> Pages:
        groups = self._groups.size
        return np.array(self.pool.take(places * groups), np.int32).reshape(-1, groups)

    def _append(self, slots: NDArray[np.int64], counts: NDArray[np.int32], pages: Pages) -> None:
        shifts = self.reserved[slots] // self._size - counts.cumsum() + counts
        owners, places = slots.repeat(counts), shifts.repeat(counts) + np.arange(len(pages))
        self._table[owners, places] = pages
        self.reserved[slots] += counts * self._size
        self._changes.append(np.column_stack([owners, places, pages]).astype(np.int32))


def _held(pages: Pages) -> list[int]:
    return pages[pages != SPARE_PAGE].tolist()
