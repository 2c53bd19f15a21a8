"""Keeps new dialogues from evicting the pages that those under way need for their next turns.

Between two calls a dialogue's pages count as free, and each of its turns is longer than the last.
So if first calls filled the pool, nearly every later turn would be computed from its start.
"""

from collections import deque

# The share of the pool that first calls leave free: at the job's start, when nobody knows how far
# dialogues grow, and after RAMP_BATCHES. A batch is as many finished calls as run at once.
FIRST_RESERVE, USUAL_RESERVE, RAMP_BATCHES = 0.7, 0.1, 4
# The largest size that running calls have had on average fades over about this many batches.
MEMORY_BATCHES = 16
# Until calls have finished, it is as if this many had, and each had been followed by another.
PRIOR_CALLS = 8
# A finished call keeps its room for this many steps, unless another follows sooner.
PAUSE_STEPS = 16


class DialogueReserve:
    """All pages here are logical ones."""

    def __init__(self, pages: int) -> None:
        self._pages = pages
        self._call_pages = 0.0
        self._steps, self._batch, self._batches = 0, 1, 0.0
        self._finished = self._followed = PRIOR_CALLS
        self._paused: deque[int] = deque()  # the step at which each of those calls finished

    def count_step(self, free: int, running: int) -> None:
        self._steps, self._batch = self._steps + 1, max(self._batch, running)
        if 4 * running >= self._batch:  # A few calls alone say little of the others.
            self._call_pages = max(self._call_pages, (self._pages - free) / running)
        while self._paused and self._paused[0] < self._steps - PAUSE_STEPS:
            self._paused.popleft()

    def count_follower(self) -> None:
        self._followed += 1
        if self._paused:
            self._paused.pop()

    def count_finished(self) -> None:
        self._paused.append(self._steps)
        self._finished += 1
        self._batches += 1 / self._batch
        self._call_pages *= 1 - 1 / (MEMORY_BATCHES * self._batch)

    def pages(self, free: int, running: int) -> int:
        """What a dialogue's first call must leave free. It fades if few calls are followed."""
        early, paused = max(1 - self._batches / RAMP_BATCHES, 0), len(self._paused)
        share = USUAL_RESERVE + early * (FIRST_RESERVE - USUAL_RESERVE)
        # Dialogues that began together also grow together, so young ones count at their full size.
        grown = self._call_pages * (running + paused)
        pages = share * self._pages + max(grown - (self._pages - free), 0)
        return int(pages * min(2 * self._followed / (self._finished - paused), 1))
