"""The pool of KV pages, and sharing of full pages by content."""

import hashlib
from array import array
from collections import OrderedDict
from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

from batchgen.engine.plan import SPARE_PAGE
from batchgen.engine.request import Tokens


def page_hashes(tokens: Tokens, page_size: int, peek: int) -> list[bytes]:
    """For each full page, a hash of all the tokens up to its end, and `peek` more."""
    data, first, size = tokens.tobytes(), peek * tokens.itemsize, page_size * tokens.itemsize
    hasher, hashes = hashlib.blake2b(data[:first], digest_size=16), []
    for end in range(first + size, len(data) + 1, size):
        hasher.update(data[end - size : end])
        hashes.append(hasher.digest())
    return hashes


class PagePool:
    """A published page can have many users, and without any it stays findable until it's needed.

    Most pages are never published. They have one user, so nothing is recorded about them.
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
        """Offer pages that will not be written again. Those past the last key stay private."""
        for page, key in zip(pages, keys, strict=False):
            if page != SPARE_PAGE and key not in self._page_of:
                self._page_of[key], self._key_of[page], self._users[page] = page, key, 1

    def release(self, pages: Sequence[int]) -> None:
        """The spare page may be among them, and is passed over."""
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
