"""Finds the next chunk to work on. Claims only save work: parts alone make output exactly-once."""

import time
from collections.abc import Callable, Collection
from itertools import chain

from batchgen.engine.request import Sample
from batchgen.job.folder import OutputFolder
from batchgen.job.journal import Journal, glance, replay
from batchgen.job.manifest import Manifest
from batchgen.job.owner import Owner
from batchgen.job.totals import Totals

STALL_SECONDS = 120.0


class Claims:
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
        # For each chunk of another worker: its attempt and size, and when they were first seen.
        self._watched: dict[int, tuple[tuple[int, int], float]] = {}

    @property
    def complete(self) -> bool:
        return len(self.finished) == self._chunks

    def refresh(self) -> None:
        self.finished = {chunk for chunk in self._folder.parts() if chunk < self._chunks}
        self._folder.clear_work(self.finished)

    def claim(self, held: Collection[int]) -> tuple[Journal, dict[int, Sample]] | None:
        """Begin a journal for an abandoned chunk or the next new one, with what it inherits."""
        self.refresh()
        attempts = self._folder.attempts()
        others = sorted(attempts.keys() - self.finished - set(held))
        self._watched = {c: seen for c, seen in self._watched.items() if c in attempts}
        abandoned = [chunk for chunk in others if self._abandoned(chunk, attempts[chunk][0])]
        ahead = chain(range(self._next, self._chunks), range(self._next))
        new = (c for c in ahead if c not in self.finished and c not in attempts and c not in held)
        for chunk in chain(abandoned, new):
            if claimed := self._begin(chunk, attempts.get(chunk, [])):
                if chunk not in attempts:
                    self._next = chunk + 1
                return claimed
        return None

    def _abandoned(self, chunk: int, attempt: int) -> bool:
        try:
            seen = glance(self._folder.journal(chunk, attempt))
        except FileNotFoundError:
            return False
        # A journal in our own name that we don't hold is from an earlier process with our id.
        if seen.released or seen.owner in (None, self._owner) or seen.owner.known_dead:
            return True
        # Clocks differ between nodes, so a file's own time is never used.
        state, since = self._watched.get(chunk, (None, 0.0))
        if state != (attempt, seen.size):
            self._watched[chunk] = ((attempt, seen.size), self._clock())
            return False
        return self._clock() - since >= STALL_SECONDS

    def _begin(self, chunk: int, attempts: list[int]) -> tuple[Journal, dict[int, Sample]] | None:
        samples = replay(self._folder, chunk, attempts)
        totals = Totals.of(samples, self._manifest.first_sample(chunk))
        journal = Journal(self._folder, chunk, attempts[0] + 1 if attempts else 0)
        part = self._folder.part(chunk)
        try:
            won = journal.begin(self._owner, samples, totals)
        except FileNotFoundError:
            # Whoever wrote the part has cleared our temporary file away.
            if not part.exists():
                raise
            return None
        return (journal, samples) if won and not part.exists() else None
