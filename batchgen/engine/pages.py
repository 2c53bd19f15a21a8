"""The pool of KV pages, and sharing of full pages by content."""

import hashlib
from collections import OrderedDict
from collections.abc import Sequence

from batchgen.engine.plan import SPARE_PAGE
from batchgen.engine.request import Tokens

Key = tuple[bytes, int]  # a page's hash and its group


def page_hashes(tokens: Tokens, page_size: int, peek: int) -> list[bytes]:
    """For each full page, a hash of all the tokens up to its end, and `peek` more."""
    hasher = hashlib.blake2b(tokens[:peek].tobytes(), digest_size=16)
    hashes = []
    for end in range(page_size + peek, len(tokens) + 1, page_size):
        hasher.update(tokens[end - page_size : end].tobytes())
        hashes.append(hasher.digest())
    return hashes


class PagePool:
    """Counts each page's users. A published page without users stays findable until it's needed."""

    def __init__(self, pages: int) -> None:
        self._users = [0] * pages
        self._blank = list(range(pages - 1, SPARE_PAGE, -1))
        self._idle: OrderedDict[int, None] = OrderedDict()
        self._page_of: dict[Key, int] = {}
        self._key_of: dict[int, Key] = {}

    @property
    def free(self) -> int:
        return len(self._blank) + len(self._idle)

    def find(self, key: Key) -> int:
        """The page that was published under this key, or else the spare page."""
        return self._page_of.get(key, SPARE_PAGE)

    def count_idle(self, pages: Sequence[int]) -> int:
        """How many of these pages `free` includes."""
        return sum(page in self._idle for page in pages)

    def share(self, pages: Sequence[int]) -> None:
        for page in pages:
            self._idle.pop(page, None)
            self._users[page] += 1

    def take(self, count: int) -> list[int]:
        kept = max(len(self._blank) - count, 0)
        pages = self._blank[kept:][::-1]
        del self._blank[kept:]
        while len(pages) < count:
            page, _ = self._idle.popitem(last=False)
            del self._page_of[self._key_of.pop(page)]
            pages.append(page)
        for page in pages:
            self._users[page] = 1
        return pages

    def publish(self, page: int, key: Key) -> None:
        """Offer a page that will not be written again."""
        if page != SPARE_PAGE and key not in self._page_of:
            self._page_of[key] = page
            self._key_of[page] = key

    def release(self, pages: Sequence[int]) -> None:
        # A request's last pages are evicted first: they are useless without those before them.
        for page in reversed(pages):
            self._users[page] -= 1
            if self._users[page]:
                continue
            if page in self._key_of:
                self._idle[page] = None
            else:
                self._blank.append(page)
