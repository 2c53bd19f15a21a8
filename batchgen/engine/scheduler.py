"""Decides what each step feeds: admission, prompt chunks, pages and preemption."""

from collections import deque
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from batchgen.config import Capacity
from batchgen.engine.completions import Completions
from batchgen.engine.pages import PagePool, page_hashes
from batchgen.engine.plan import Admissions, Plan, StepResult
from batchgen.engine.request import Request, Tokens
from batchgen.errors import Failure


@dataclass
class Entry:
    """A request with its known tokens hashed, so that a failed admission costs little."""

    request: Request
    tokens: Tokens
    hashes: list[bytes]


class Scheduler:
    """Slot state is kept in arrays, so a step does per-request work only at a page border.

    The device owns the lengths. The host knows them as of the last collected step, and reserves
    pages for the most that the uncollected steps could add.
    """

    def __init__(self, capacity: Capacity, completions: Completions) -> None:
        self.capacity = capacity
        self.completions = completions
        self.pool = PagePool(capacity.pages)
        self.waiting: deque[Entry] = deque()
        self.running: dict[int, Entry] = {}  # by slot, oldest first
        self.preemptions = 0
        self._free_slots = list(reversed(range(capacity.slots)))
        self._pages: list[list[int]] = [[] for _ in range(capacity.slots)]
        self._new_pages: list[tuple[int, int, int]] = []
        self._finished: list[Request] = []
        self._admitted = 0
        # For each uncollected step, the admission number of each slot that it samples for.
        self._uncollected: deque[NDArray[np.int64]] = deque()

        self._admission = np.zeros(capacity.slots, np.int64)  # 0 for an empty slot
        self._length = np.zeros(capacity.slots, np.int32)
        self._limit = np.zeros_like(self._length)
        self._unfed = np.zeros_like(self._length)  # known tokens that no plan has fed yet
        self._reserved = np.zeros_like(self._length)  # positions that have a page
        self._proposed = np.zeros_like(self._length)

    @property
    def uncollected(self) -> int:
        return len(self._uncollected)

    @property
    def hungry(self) -> bool:
        return len(self.waiting) < len(self._free_slots)

    def add(self, request: Request) -> None:
        needed = len(request.prompt) + request.max_tokens
        if needed > self.capacity.width:
            raise Failure(
                f"Row {request.row_index} needs room for {needed} tokens, and the KV cache holds "
                f"{self.capacity.pool_tokens}. Raise --kv-cache-memory-bytes or "
                "--gpu-memory-utilization, and run the same command again."
            )
        self.waiting.append(self._queued(request))

    def plan(self) -> Plan | None:
        """Decoding comes first, then drafts, then prompt chunks. None if nothing is running."""
        self._grow()
        feed = ((self._admission > 0) & (self._unfed == 0)).astype(np.int32)
        prefilling = np.flatnonzero(self._unfed).tolist()
        budget = self.capacity.step_tokens - int(feed.sum())
        drafts = min(int(self._proposed.sum()), budget - len(prefilling))
        budget -= drafts
        # Admission stops at the first prompt that is cut, so at most one is left from before.
        for slot in prefilling:
            feed[slot] = self._feed_chunk(slot, budget)
            budget -= int(feed[slot])

        admitted: dict[int, int] = {}
        while budget and (new := self._admit()) is not None:
            admitted[new] = int(self._length[new] - self._unfed[new])
            feed[new] = self._feed_chunk(new, budget)
            budget -= int(feed[new])
        if not self.running:
            return None

        sampling = self._admission * (self._unfed == 0)
        self._uncollected.append(sampling)
        new_pages, self._new_pages = self._new_pages, []
        return Plan(
            admissions=self._describe(admitted) if admitted else None,
            new_pages=np.array(new_pages, np.int32).reshape(-1, 3),
            feed=feed,
            drafts=drafts,
            sampling_slots=int(np.count_nonzero(sampling)),
        )

    def update(self, result: StepResult) -> None:
        """Take in the oldest uncollected step."""
        planned = self._uncollected.popleft()
        slots = np.flatnonzero((planned == self._admission) & (planned > 0) & (result.counts > 0))
        self._length[slots] += result.counts[slots]
        self._proposed[slots] = result.proposed[slots]
        for slot in self.completions.extend(slots, result):
            self._finish(slot)

    def sync(self) -> None:
        """Bring every running sample up to date, which may show that it has finished."""
        for slot in list(self.running):
            if self.completions.flush(slot):
                self._finish(slot)

    def take_finished(self) -> list[Request]:
        finished, self._finished = self._finished, []
        return finished

    def drop(self, rows: range) -> None:
        """Forget every request for these rows."""
        self.waiting = deque(w for w in self.waiting if w.request.row_index not in rows)
        for slot in [s for s, w in self.running.items() if w.request.row_index in rows]:
            self._release(slot)

    def _queued(self, request: Request) -> Entry:
        tokens = request.known_tokens()
        return Entry(request, tokens, page_hashes(tokens, self.capacity.page_size))

    def _lookahead(self, steps: int | NDArray[np.int64]) -> int | NDArray[np.int64]:
        """Positions past a slot's length that `steps` steps, and the drafting after, can write."""
        return steps * (self.capacity.drafts + 1) + self.capacity.drafts - 1

    def _grow(self) -> None:
        """Give running requests the pages for one more step, at the cost of the youngest."""
        steps = 1 + sum(planned == self._admission for planned in self._uncollected)
        needed = np.minimum(self._length + self._lookahead(steps), self._limit)
        short = np.flatnonzero(needed > self._reserved)
        for slot in short[np.argsort(self._admission[short])].tolist():
            missing = -(-(needed[slot] - self._reserved[slot]) // self.capacity.page_size)
            while slot in self.running and self.pool.free < missing:
                self._preempt(next(reversed(self.running)))
            if slot in self.running:
                self._append_pages(slot, [self.pool.take() for _ in range(missing)])

    def _admit(self) -> int | None:
        if not self.waiting or not self._free_slots:
            return None
        entry, size = self.waiting[0], self.capacity.page_size
        request, length = entry.request, len(entry.tokens)
        limit = len(request.prompt) + request.max_tokens
        # The last token is always fed, for its logits, and so its page is never a shared one.
        shared = self.pool.find(entry.hashes[: (length - 1) // size])
        fresh = -(-min(length + int(self._lookahead(1)), limit) // size) - len(shared)
        # A page is left for each running request, or the newcomer would be preempted at once.
        if fresh + self.pool.count_idle(shared) + len(self.running) > self.pool.free:
            return None

        slot = self._free_slots.pop()
        self.running[slot] = self.waiting.popleft()
        self.pool.share(shared)
        self._append_pages(slot, shared + [self.pool.take() for _ in range(fresh)])
        self._admitted += 1
        self._admission[slot], self._length[slot], self._limit[slot] = self._admitted, length, limit
        self._unfed[slot] = length - len(shared) * size
        if not request.sample.seconds:
            request.sample.cached_tokens = len(shared) * size
        self.completions.start(slot, request)
        return slot

    def _feed_chunk(self, slot: int, budget: int) -> int:
        """Plan a slot's next known tokens. The pages that they fill can be shared at once."""
        chunk = min(int(self._unfed[slot]), budget)
        start = int(self._length[slot] - self._unfed[slot])
        filled = slice(start // self.capacity.page_size, (start + chunk) // self.capacity.page_size)
        self.pool.publish(self._pages[slot][filled], self.running[slot].hashes[filled])
        self._unfed[slot] -= chunk
        return chunk

    def _append_pages(self, slot: int, pages: list[int]) -> None:
        held = self._pages[slot]
        self._new_pages += [(slot, place, page) for place, page in enumerate(pages, len(held))]
        held += pages
        self._reserved[slot] = len(held) * self.capacity.page_size

    def _preempt(self, slot: int) -> None:
        """Send a request back to the queue. It finds again whichever of its pages survive."""
        if self.completions.flush(slot):
            self._finish(slot)
            return
        entry = self._queued(self.running[slot].request)
        if not self._unfed[slot]:
            full = (len(entry.tokens) - 1) // self.capacity.page_size
            self.pool.publish(self._pages[slot][:full], entry.hashes[:full])
        self._release(slot)
        self.waiting.appendleft(entry)
        self.preemptions += 1

    def _finish(self, slot: int) -> None:
        self._finished.append(self._release(slot).request)

    def _release(self, slot: int) -> Entry:
        self.pool.release(self._pages[slot])
        self._pages[slot] = []
        self._free_slots.append(slot)
        for column in (self._admission, self._limit, self._unfed, self._reserved, self._proposed):
            column[slot] = 0
        return self.running.pop(slot)

    def _describe(self, computed: dict[int, int]) -> Admissions:
        slots = np.array(list(computed), np.int64)
        requests = [self.running[slot].request for slot in computed]
        return Admissions(
            slots=slots,
            tokens=np.concatenate([self.running[slot].tokens for slot in computed]),
            length=self._length[slots],
            computed=np.array(list(computed.values()), np.int32),
            prompt_length=np.array([len(r.prompt) for r in requests], np.int32),
            limit=self._limit[slots],
            key=np.array([r.key for r in requests], np.int64),
            temperature=np.array([r.sampling.temperature for r in requests], np.float32),
            top_k=np.array([r.sampling.top_k for r in requests], np.int32),
            top_p=np.array([r.sampling.top_p for r in requests], np.float32),
            min_p=np.array([r.sampling.min_p for r in requests], np.float32),
        )
