"""Watches the journals in the work folder, to find those whose worker has died or stalled."""

import re
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Collection
from typing import NamedTuple

from batchgen.store.folder import RoundFolder, attempts_in
from batchgen.store.journal import Owner, peek
from batchgen.store.pacing import Errand

# A worker looks at this many more journals in each scan, beginning at its own place in the job.
# So the workers share the watch, and a lone one gets round to all in time.
PEEKS_PER_SCAN = 8
TOO_LARGE_NAME = re.compile(r"(\d{6})\.(\d+)-(\d+)-(\d+)\.large")


class TooLarge(NamedTuple):
    """Marks a chunk whose only unfinished rows need more KV cache than a worker had."""

    tokens: int  # that the first of them needs
    row: int
    most_tokens: int  # that any of them needs

    def name(self, chunk: int) -> str:
        return f"{chunk:06d}.{self.tokens}-{self.row}-{self.most_tokens}.large"


class JournalWatch:
    """One worker's view of the work folder, as of its last listing."""

    def __init__(
        self,
        folder: RoundFolder,
        owner: Owner,
        first_chunk: int,
        stall_seconds: float,
        clock: Callable[[], float],
    ) -> None:
        self.attempts: dict[int, list[int]] = {}  # by chunk, newest first
        self.files: dict[int, list[str]] = {}  # by chunk, the names of all its work files
        self.abandoned: dict[int, int] = {}  # chunk to attempt
        self.too_large: dict[int, TooLarge] = {}
        self._folder, self._owner, self._clock = folder, owner, clock
        self._stall_seconds = stall_seconds
        self._last_peeked = first_chunk - 1
        # For each chunk of another worker: its attempt and size, and when they were first seen.
        self._seen: dict[int, tuple[tuple[int, int], float]] = {}

    def update(self, names: list[str], chunks: int) -> None:
        names = [name for name in names if name[:6].isdecimal() and int(name[:6]) < chunks]
        files = defaultdict(list)
        for name in names:
            files[int(name[:6])].append(name)
        self.files, self.attempts, self.too_large = dict(files), attempts_in(names), {}
        for match in filter(None, map(TOO_LARGE_NAME.fullmatch, names)):
            chunk, mark = int(match[1]), TooLarge(*map(int, match.groups()[1:]))
            self.too_large[chunk] = max(self.too_large.get(chunk, mark), mark)
        self._seen = {chunk: seen for chunk, seen in self._seen.items() if chunk in self.attempts}
        self.abandoned = {c: a for c, a in self.abandoned.items() if self._newest(c) == a}

    def forget(self, chunk: int) -> None:
        for known in (self.attempts, self.files, self.abandoned, self.too_large, self._seen):
            known.pop(chunk, None)

    def look(self, skip: Collection[int]) -> Errand:
        """Peek at the journals that are due for a second look, and at the next few others."""
        others = sorted(self.attempts.keys() - self.abandoned.keys() - set(skip))
        start = bisect_right(others, self._last_peeked)
        turn = (others[start:] + others[:start])[:PEEKS_PER_SCAN]
        now, eligible = self._clock(), set(others).difference(turn)
        due = [
            chunk
            for chunk, (_, since) in self._seen.items()
            if chunk in eligible and now - since >= self._stall_seconds
        ]
        for chunk in due[:PEEKS_PER_SCAN]:
            self._peek(chunk)
            # It is abandoned, or it is alive and waits for its turn again.
            self._seen.pop(chunk, None)
            yield 1
        for chunk in turn:
            self._peek(chunk)
            self._last_peeked = chunk
            yield 1

    def _newest(self, chunk: int) -> int | None:
        return self.attempts[chunk][0] if chunk in self.attempts else None

    def _peek(self, chunk: int) -> None:
        if (attempt := self._newest(chunk)) is not None and self._is_abandoned(chunk, attempt):
            self.abandoned[chunk] = attempt

    def _is_abandoned(self, chunk: int, attempt: int) -> bool:
        if (seen := peek(self._folder.journal(chunk, attempt))) is None:
            return False
        # A journal in our own name that we don't hold is from an earlier process with our id.
        if seen.released or seen.owner in (None, self._owner) or seen.owner.known_dead:
            return True
        # Clocks differ between nodes, so a stall is timed on our clock, never by the file's mtime.
        state, since = self._seen.get(chunk, (None, 0.0))
        if state != (attempt, seen.size):
            self._seen[chunk] = ((attempt, seen.size), self._clock())
            return False
        return self._clock() - since >= self._stall_seconds
