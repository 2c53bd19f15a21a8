"""Finds the next chunk to work on. Claims only save work: parts alone make output exactly-once.

A claim takes a fixed number of file operations. What grows with the job, which is listing the parts
and watching other workers' journals, is done a little at a time and at a limited rate.
"""

import math
import random
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

from batchgen.engine.request import Sample
from batchgen.store.folder import DONE_NAME, RoundFolder, numbers_in
from batchgen.store.journal import Journal, Owner, replay
from batchgen.store.manifest import Manifest
from batchgen.store.pacing import NAMES_PER_CALL, Allowance, Errand, list_slowly
from batchgen.store.parts import PART_NAME, Totals
from batchgen.store.watch import PEEKS_PER_SCAN, JournalWatch, TooLarge

STALL_SECONDS = 120.0  # a journal that stays unchanged this long is taken over
SCAN_SECONDS = 30.0  # between scans of the work folder, while a worker has work
POLL_SECONDS = (0.1, 5.0)  # the first and the longest wait between them while it finds none
# File operations a second, and at once: for listing and watching, and for claims that fail.
LOOKING, MISSING = (5.0, 20.0), (2.0, 6.0)
STEP_OPERATIONS = 4  # the most for listing and watching between two steps of a busy engine

Claim = tuple[Journal, dict[int, Sample]]  # a chunk's new journal, and its samples so far


class Claims:
    """Picks a worker's chunks: abandoned ones, then the job's first, then unclaimed ones.

    `place`, from 0 to 1, spreads the workers over the job. Chunks with a row that needs more than
    `most_tokens` of KV are left alone. With `follow`, the count of finished rows is kept fresh.
    """

    def __init__(
        self,
        folder: RoundFolder,
        manifest: Manifest,
        owner: Owner,
        place: float = 0.0,
        most_tokens: float = math.inf,
        follow: bool = False,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.over = False  # whether a listing has shown that no chunk is left for this worker
        self.listed = False  # whether the parts have been listed yet
        self.finished = np.zeros(manifest.chunks, bool)
        self.finished_rows = 0
        self._free = np.ones(manifest.chunks, bool)  # may be unclaimed
        self._held: set[int] = set()
        self._folder, self._manifest, self._owner = folder, manifest, owner
        self._place, self._most_tokens, self._clock = place, most_tokens, clock
        self._next = int(place * manifest.chunks)
        self._watch = JournalWatch(folder, owner, self._next, STALL_SECONDS, clock)
        self._looking, self._missing = Allowance(*LOOKING, clock), Allowance(*MISSING, clock)
        self._random = random.Random(f"{owner} {place}")
        self._has_begun = self._missed_early = self._found_none = False
        self._errands: dict[str, Errand] = {"scan": self._scan(), "list": self._list_parts()}
        self._since_listing: dict[
            int, bool
        ] = {}  # chunks tried meanwhile, and if they are finished
        self._next_scan, self._poll_wait = math.inf, POLL_SECONDS[0]
        self._scanned = self._listed = clock()
        listing_calls = manifest.chunks / NAMES_PER_CALL
        self._follow_seconds = max(SCAN_SECONDS, listing_calls) if follow else math.inf

    @property
    def complete(self) -> bool:
        return self.over and self.finished_rows == self._manifest.rows

    @property
    def waiting(self) -> bool:
        """Whether only time can help: the last claim failed, and there is nothing to do at once."""
        return self._found_none and not (self.over or (self._errands and self._looking.available))

    @property
    def too_large(self) -> dict[int, TooLarge]:
        """The unfinished chunks that wait for a larger KV cache."""
        marks = self._watch.too_large.items()
        return {c: m for c, m in marks if m.tokens > self._most_tokens and self._is_open(c)}

    def attempts(self, chunk: int) -> list[int]:
        return self._watch.attempts.get(chunk, [])

    def work_files(self, chunk: int) -> list[Path]:
        return [self._folder.work / name for name in self._watch.files.get(chunk, ())]

    def tend(self, hurry: bool = False) -> None:
        """Go on listing and watching, as far as the allowance lets. Call it between steps."""
        now, most = self._clock(), math.inf if hurry else STEP_OPERATIONS
        if now >= self._next_scan and "scan" not in self._errands:
            self._next_scan = math.inf
            self._errands["scan"] = self._scan()
        if now >= self._listed + self._follow_seconds:
            self._want_listing()
        while self._errands and most > 0 and self._looking.available:
            # They take turns, so that a long listing doesn't hold up the watch.
            name = next(iter(self._errands))
            operations, errand = next(self._errands[name], None), self._errands.pop(name)
            if operations is not None:
                self._errands[name] = errand
                self._looking.spend(operations)
                most -= operations

    def claim(self) -> Claim | None:
        """Claim a chunk by creating its next journal. None if none can be found for now."""
        self.tend(hurry=True)
        while self._missing.available and (chunk := self._candidate()) is not None:
            if claimed := self._begin(chunk):
                self._has_begun, self._found_none, self._poll_wait = True, False, POLL_SECONDS[0]
                return claimed
            self._missed(chunk)
            self.tend(hurry=True)
        if "scan" not in self._errands and self._next_scan > self._scanned + self._poll_wait:
            self._next_scan = self._scanned + self._poll_wait
            self._poll_wait = min(2 * self._poll_wait, POLL_SECONDS[1])
        self._found_none = True
        self._check_end()
        return None

    def finish(self, chunk: int) -> None:
        """Note that a chunk has its part, and delete its journals."""
        journals = [self._folder.journal(chunk, n) for n in reversed(self.attempts(chunk))]
        self._folder.clear(list(dict.fromkeys(journals + self.work_files(chunk))))
        self._watch.forget(chunk)
        self._held.discard(chunk)
        self._note(chunk, finished=True)
        self._check_end()

    def drop(self, chunk: int) -> None:
        self._held.discard(chunk)

    def set_aside(self, chunk: int, mark: TooLarge) -> None:
        """Tell all workers that a chunk is done but for rows that need a larger KV cache."""
        self._folder.publish(chunk, self._folder.work / mark.name(chunk), lambda file: None)
        self._watch.too_large[chunk] = mark
        self.drop(chunk)

    def _is_open(self, chunk: int) -> bool:
        return not self.finished[chunk]

    def _note(self, chunk: int, finished: bool) -> None:
        change = int(finished) - int(self.finished[chunk])
        self.finished_rows += change * len(self._manifest.chunk_rows(chunk))
        self.finished[chunk], self._free[chunk] = finished, False
        if "list" in self._errands:
            self._since_listing[chunk] = finished

    def _candidate(self) -> int | None:
        for chunk in list(self._watch.abandoned):
            if chunk not in self._held and chunk not in self.too_large:
                return chunk
            del self._watch.abandoned[chunk]
        # Early stopping needs the first chunks, and the worker that begins there may never start.
        early = self._free[: len(self._manifest.early_chunks)]
        if self._has_begun and self.listed and not self._missed_early and early.any():
            return int(early.argmax())
        for start in (self._next, 0):
            if (ahead := self._free[start:]).any():
                self._next = start + int(ahead.argmax())
                return self._next
        return None

    def _begin(self, chunk: int) -> Claim | None:
        folder, taken_over = self._folder, self._watch.abandoned.pop(chunk, None) is not None
        attempts = self.attempts(chunk) if taken_over else []
        attempt = attempts[0] + 1 if attempts else 0
        self._note(chunk, finished=False)
        # Check for a lost race first, to avoid replaying and copying the journal in vain.
        if folder.is_finished(chunk):
            self.finish(chunk)
            return None
        if folder.journal(chunk, attempt).exists():
            return None
        samples = replay(folder, chunk, attempts)
        journal = Journal(folder, chunk, attempt)
        totals = Totals.of(samples, self._manifest.first_sample(chunk))
        if not journal.begin(self._owner, samples, totals):
            self._missing.spend(6)
            return None
        self._watch.attempts[chunk] = [attempt, *attempts]
        if folder.is_finished(chunk):
            self.finish(chunk)
            return None
        self._held.add(chunk)
        if taken_over and not self._watch.abandoned:
            # There may be more, as when a job resumes.
            self._errands.setdefault("scan", self._watch.look({*self._held, *self.too_large}))
        # A worker whose chunks are quick may search as much more.
        self._looking.refund(2)
        self._missing.refund(1)
        return journal, samples

    def _missed(self, chunk: int) -> None:
        """Another worker has been here. Learn what else is done, and move away from it."""
        self._missing.spend(2)
        self._missed_early |= chunk in self._manifest.early_chunks
        if chunk == self._next and len(free := np.flatnonzero(self._free)):
            self._next = int(free[self._random.randrange(len(free))])
            self._want_listing()

    def _check_end(self) -> None:
        """If no chunk seems to be left, list the parts to be sure."""
        if self._held or self._free.any():
            return
        if all(map(self.too_large.__contains__, filter(self._is_open, self._watch.attempts))):
            self._want_listing()

    def _want_listing(self) -> None:
        if "list" not in self._errands and not self.over:
            self._errands["list"] = self._list_parts()

    def _scan(self) -> Errand:
        """List the work folder, and look at a few of its journals."""
        names: list[str] = []
        yield from list_slowly(self._folder.work, names.extend)
        ours = {chunk: self.attempts(chunk) for chunk in self._held}
        self._watch.update(names, len(self.finished))
        self._watch.attempts |= ours
        self._free[list(self._watch.attempts)] = False
        yield from self._watch.look(skip={*self._held, *self.too_large})
        if not self._held and len(self._watch.attempts) <= PEEKS_PER_SCAN:
            # The job may be complete, if a worker died between its part and its clean-up.
            for chunk in list(filter(self._is_open, self._watch.attempts)):
                if self._folder.looks_finished(chunk):
                    self._note(chunk, finished=True)
                yield 1
        self._scanned = self._clock()
        self._next_scan = self._scanned + SCAN_SECONDS

    def _list_parts(self) -> Errand:
        self._since_listing = {}
        folder, chunks = self._folder, len(self.finished)
        found, marked = np.zeros(chunks, bool), set()

        def take(names: list[str]) -> None:
            numbers = np.array(numbers_in(names, PART_NAME), int)
            found[numbers[numbers < chunks]] = True

        if folder.reopened:
            yield from list_slowly(
                folder.round_folder, lambda names: marked.update(numbers_in(names, DONE_NAME))
            )
        yield from list_slowly(folder.root, take)
        found[list(folder.reopened - marked)] = False
        found[[chunk for chunk, finished in self._since_listing.items() if finished]] = True
        self.finished, self._free = found, ~found
        self._free[[*self._watch.attempts, *self._held, *self._since_listing]] = False
        self.finished_rows = self._manifest.rows_in(found)
        if not self._has_begun and len(free := np.flatnonzero(self._free)):
            self._next = int(free[int(self._place * len(free))])
        self.listed, self._listed = True, self._clock()
        self.over = chunks - int(found.sum()) == len(self.too_large)
