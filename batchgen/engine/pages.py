"""The KV cache manager: the pool of pages, prefix caching, and each slot's page tables."""

import hashlib
from array import array
from collections import OrderedDict
from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

from batchgen.engine.capacity import Capacity
from batchgen.engine.plan import SPARE_PAGE
from batchgen.engine.request import Tokens

Pages = list[list[int]]  # [logical pages][groups]: physical pages, or else the spare page


def page_hashes(tokens: Tokens, page_size: int, lookahead: int) -> list[bytes]:
    """Each full page's key: a hash of all tokens to its end, and `lookahead` more for EAGLE-3."""
    data, first, size = tokens.tobytes(), lookahead * tokens.itemsize, page_size * tokens.itemsize
    hasher, hashes = hashlib.blake2b(data[:first], digest_size=16), []
    for end in range(first + size, len(data) + 1, size):
        hasher.update(data[end - size : end])
        hashes.append(hasher.digest())
    return hashes


class PagePool:
    """The physical pages, like vLLM's BlockPool. Publishing a page puts it in the prefix cache.

    A published page counts its users. When it has none it is idle: it counts as free, but can be
    found until it is evicted. Any other page has one user, so nothing is recorded about it.
    """

    def __init__(self, pages: int) -> None:
        self._blank = array("i", range(pages - 1, SPARE_PAGE, -1))
        self._idle: OrderedDict[int, None] = OrderedDict()
        self._page_of: dict[bytes, int] = {}
        # Both are by page, and count only for published ones.
        self._key_of = [b""] * pages
        self._users = array("i", [0]) * pages

    @property
    def free(self) -> int:
        return len(self._blank) + len(self._idle)

    def find(self, key: bytes) -> int:
        """The page that was published under this key, or else the spare page."""
        return self._page_of.get(key, SPARE_PAGE)

    def count_idle(self, pages: Sequence[int]) -> int:
        """How many of these pages `free` includes."""
        return sum(page in self._idle for page in pages)

    def share(self, pages: Sequence[int]) -> None:
        for page in pages:
            self._idle.pop(page, None)
            self._users[page] += 1

    def take(self, count: int) -> NDArray[np.int32]:
        kept = max(len(self._blank) - count, 0)
        pages = self._blank[kept:][::-1]
        del self._blank[kept:]
        for _ in range(count - len(pages)):
            page, _ = self._idle.popitem(last=False)
            del self._page_of[self._key_of[page]]
            pages.append(page)
        return np.frombuffer(pages, np.int32)

    def publish(self, pages: Iterable[int], keys: Iterable[bytes]) -> None:
        """Add full pages to the prefix cache. Any pages past the last key stay private."""
        for page, key in zip(pages, keys, strict=False):
            if page != SPARE_PAGE and key not in self._page_of:
                self._page_of[key], self._key_of[page], self._users[page] = page, key, 1

    def release(self, pages: Sequence[int]) -> None:
        """Give up one use of each page. The spare page may be among them, and is ignored."""
        users, blank = self._users, []
        # A request's last pages are evicted first: they are useless without those before them.
        for page in reversed(pages):
            if users[page]:
                users[page] -= 1
                if not users[page]:
                    self._idle[page] = None
            elif page != SPARE_PAGE:
                blank.append(page)
        self._blank.fromlist(blank)


class PageTables:
    """Maps each slot's logical pages to physical ones: one for each group, all from one pool."""

    def __init__(self, capacity: Capacity) -> None:
        self.pool = PagePool(capacity.pages)
        self.reserved = np.zeros(capacity.slots, np.int32)  # positions with a logical page
        self._size, self._groups = capacity.page_size, capacity.groups
        self._group_count = capacity.groups.size
        self._table = np.zeros((capacity.slots, capacity.slot_pages, self._group_count), np.int32)
        self._passed = np.zeros_like(self.reserved)  # logical pages that left the window
        self._changes = [np.zeros((0, 2 + self._group_count), np.int32)]
        # A page's key in the pool is its hash, and as many zero bytes as its group's number.
        self._suffixes = [bytes(group) for group in range(self._group_count)]

    @property
    def free(self) -> int:
        """Free logical pages. Each takes one physical page for every group of layers."""
        return self.pool.free // self._group_count

    def free_after(self, shared: Pages) -> int:
        """What `free` will be once these pages from the prefix cache are in use."""
        return (self.pool.free - self.pool.count_idle(_held(shared))) // self._group_count

    def own(self, shared: NDArray[np.int32]) -> NDArray[np.int32]:
        """Each slot's unshared KV positions, less those slid out, averaged over the groups."""
        left = np.maximum(self._passed * self._size - shared, 0)
        return self.reserved - shared - left * self._groups.sliding // self._group_count

    def find(self, hashes: Sequence[bytes]) -> Pages:
        """The longest cached prefix. Of a sliding group, only the last window must be cached."""
        found = []
        for digest in hashes:
            row = [self.pool.find(digest + suffix) for suffix in self._suffixes]
            if SPARE_PAGE in row[: self._groups.full]:
                break
            found.append(row)
        return self._with_whole_window(found) if found and self._groups.sliding else found

    def admit(self, slot: int, shared: Pages, fresh: int) -> None:
        self.pool.share(_held(shared))
        pages = self._table[slot, : len(shared) + fresh]
        if shared:
            pages[: len(shared)] = shared
        pages[len(shared) :] = self._take(fresh)
        self.reserved[slot] = len(pages) * self._size
        self._note_changes(slot, np.arange(len(pages)), pages)

    def grow(self, slots: NDArray[np.int64], counts: NDArray[np.int32]) -> None:
        """Give each of these slots its count of further logical pages."""
        if not len(slots):
            return
        reserved, ends = self.reserved[slots], counts.cumsum()
        self.reserved[slots] = reserved + counts * self._size
        pages = self._take(int(ends[-1]))
        shifts = reserved // self._size - ends + counts
        owners, logical = slots.repeat(counts), shifts.repeat(counts) + np.arange(len(pages))
        self._table[owners, logical] = pages
        self._note_changes(owners, logical, pages)

    def reserve(self, slot: int, positions: int) -> int:
        """Grow one slot to this many positions if the pool allows. Return how many it has."""
        if (count := min(-((self.reserved[slot] - positions) // self._size), self.free)) > 0:
            self.grow(np.array([slot]), np.array([count], np.int32))
        return int(self.reserved[slot])

    def slide(self, next_fed: NDArray[np.int32]) -> None:
        """Give back the sliding groups' pages that lie before the window of `next_fed`."""
        first = self._first_read(next_fed)
        for slot in np.flatnonzero(first > self._passed).tolist():
            left = self._table[slot, self._passed[slot] : first[slot], self._groups.full :]
            self.pool.release(left.ravel().tolist())
            left[:], self._passed[slot] = SPARE_PAGE, first[slot]

    def publish(self, slot: int, logical: slice, hashes: Sequence[bytes]) -> None:
        """Put these pages in the prefix cache. `hashes` starts at page 0; later pages stay out."""
        keys = [digest + suffix for digest in hashes[logical] for suffix in self._suffixes]
        self.pool.publish(self._table[slot, logical].ravel().tolist(), keys)

    def release(self, slot: int) -> None:
        self.pool.release(self._table[slot, : self.reserved[slot] // self._size].ravel().tolist())
        self.reserved[slot] = self._passed[slot] = 0

    def take_changes(self) -> NDArray[np.int32]:
        """The logical pages that were added since the last call, as `Plan.new_pages`."""
        changes = np.concatenate(self._changes)
        del self._changes[1:]
        return changes

    def _first_read(self, positions: NDArray[np.int32]) -> NDArray[np.int32]:
        return np.maximum(positions - self._groups.window + 1, 0) // self._size

    def _take(self, logical: int) -> NDArray[np.int32]:  # [logical pages, groups]
        return self.pool.take(logical * self._group_count).reshape(logical, self._group_count)

    def _with_whole_window(self, found: Pages) -> Pages:
        """The longest prefix whose last window is cached, without the sliding pages before that."""
        pages = np.array(found, np.int32)
        gaps = np.append(0, (pages == SPARE_PAGE).any(1).cumsum())
        first = self._first_read(np.arange(len(gaps), dtype=np.int32) * self._size)
        logical = np.flatnonzero(gaps == gaps[first])[-1]
        pages[: first[logical], self._groups.full :] = SPARE_PAGE
        return pages[:logical].tolist()

    def _note_changes(
        self,
        slots: NDArray[np.int64] | int,
        logical: NDArray[np.int64],
        pages: NDArray[np.int32],  # [logical pages, groups]
    ) -> None:
        changes = np.empty((len(logical), 2 + self._group_count), np.int32)
        changes[:, 0], changes[:, 1], changes[:, 2:] = slots, logical, pages
        self._changes.append(changes)


def _held(pages: Pages) -> list[int]:
    return [page for row in pages for page in row if page != SPARE_PAGE]
