"""Finds the next chunk to work on. Claims only save work: parts alone make output exactly-once."""

import time
from collections.abc import Callable, Collection
from itertools import chain

from batchgen.engine.request import Sample
from batchgen.store.folder import OutputFolder
from batchgen.store.journal import Journal, Owner, peek, replay
from batchgen.store.manifest import Manifest
from batchgen.store.parts import Totals

STALL_SECONDS = 120.0  # a journal that stays unchanged this long is taken over
# While unclaimed chunks are left, other workers' journals are scanned only this often.
SCAN_SECONDS = 30.0


class Claims:
    """Picks a worker's chunks: abandoned ones, then the job's first, then unclaimed ones."""

    def __init__(
        self,
        folder: OutputFolder,
        manifest: Manifest,
        owner: Owner,
        first_chunk: int = 0,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.finished: set[int] = set()
        self._folder = folder
        self._manifest = manifest
        self._chunks = manifest.chunks
        self._owner = owner
        self._next = first_chunk
        self._clock = clock
        self._early = manifest.early_chunks
        self._has_begun = False
        self._next_scan = clock()
        self._free: dict[int, int] = {}  # chunk to attempt, found abandoned by the last scan
        # For each chunk of another worker: its attempt and size, and when they were first seen.
        self._watched: dict[int, tuple[tuple[int, int], float]] = {}

    @property
    def complete(self) -> bool:
        return len(self.finished) == self._chunks

    def refresh(self) -> None:
        self.finished = {chunk for chunk in self._folder.finished() if chunk < self._chunks}
        self._folder.clear_work(self.finished)

    def claim(self, held: Collection[int]) -> tuple[Journal, dict[int, Sample]] | None:
        """Claim a chunk by creating its next journal. Returns that, and the samples so far."""
        self.refresh()
        attempts = self._folder.attempts()
        ahead = [*range(self._next, self._chunks), *range(self._next)]
        ahead = [chunk for chunk in ahead if chunk not in self.finished and chunk not in held]
        new = [chunk for chunk in ahead if chunk not in attempts]
        if not new or self._clock() >= self._next_scan:
            others = {chunk: attempts[chunk][0] for chunk in ahead if chunk in attempts}
            self._watched = {c: seen for c, seen in self._watched.items() if c in others}
            self._free = {
                c: attempt for c, attempt in others.items() if self._abandoned(c, attempt)
            }
            self._next_scan = self._clock() + SCAN_SECONDS
        abandoned = [c for c in ahead if c in attempts and self._free.get(c) == attempts[c][0]]
        # Early stopping needs the first chunks, and the worker that begins there may never start.
        early = [chunk for chunk in new if chunk in self._early] if self._has_begun else []
        for chunk in chain(abandoned, early, new):
            if claimed := self._begin(chunk, attempts.get(chunk, [])):
                if chunk not in attempts and chunk not in early:
                    self._next = chunk + 1
                self._has_begun = True
                return claimed
        return None

    def _abandoned(self, chunk: int, attempt: int) -> bool:
        if (seen := peek(self._folder.journal(chunk, attempt))) is None:
            return False
        # A journal in our own name that we don't hold is from an earlier process with our id.
        if seen.released or seen.owner in (None, self._owner) or seen.owner.known_dead:
            return True
        # Clocks differ between nodes, so a stall is timed on our clock, never by the file's mtime.
        state, since = self._watched.get(chunk, (None, 0.0))
        if state != (attempt, seen.size):
            self._watched[chunk] = ((attempt, seen.size), self._clock())
            return False
        return self._clock() - since >= STALL_SECONDS

    def _begin(self, chunk: int, attempts: list[int]) -> tuple[Journal, dict[int, Sample]] | None:
        attempt = attempts[0] + 1 if attempts else 0
        # Check for a lost race first, to avoid replaying and copying the journal in vain.
        if self._folder.journal(chunk, attempt).exists():
            return None
        samples = replay(self._folder, chunk, attempts)
        journal = Journal(self._folder, chunk, attempt)
        totals = Totals.of(samples, self._manifest.first_sample(chunk))
        won = journal.begin(self._owner, samples, totals)
        return (journal, samples) if won and not self._folder.is_finished(chunk) else None
