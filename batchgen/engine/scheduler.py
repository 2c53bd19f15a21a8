"""Decides what each step feeds: admission, prompt chunks, pages and preemption."""

from collections import deque
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from batchgen.engine.capacity import Capacity
from batchgen.engine.completions import Completions
from batchgen.engine.dialogues import DialogueReserve
from batchgen.engine.forecast import Forecast, Growth, Lengths
from batchgen.engine.load import Chunk, Demand, DraftRoom, Progress, Schedule, step_load
from batchgen.engine.pages import Pages, PageTables
from batchgen.engine.plan import Plan, ScoredSpan, StepResult
from batchgen.engine.prompt_scores import add_prompt_logprobs, scored_spans
from batchgen.engine.request import Request
from batchgen.engine.snapshots import Snapshots
from batchgen.engine.waiting import Entry, Waiting, describe_admissions
from batchgen.errors import Failure

# Pages count as scarce when fewer than this many are free for each running request.
SCARCE_PAGES = 4
# A forecast is renewed after this many steps, or when this share of its requests has left.
FORECAST_STEPS, FORECAST_TURNOVER = 16, 0.05
# A dialogue's next turn goes on from a little before this one's end, and needs the window there.
DIALOGUE_MARGIN = 64


class Uncollected(NamedTuple):
    """A step that has been launched, and whose result the scheduler has not seen."""

    sampling: NDArray[np.int64]  # [slots]: the admission number if the slot gets tokens, else 0
    max_draft_len: int
    scored: list[tuple[Request, ScoredSpan]]


class Scheduler:
    """Keeps the slots' state in arrays, so that a step runs no Python for most requests.

    Only the device knows the current lengths. The host knows them as of the last collected step,
    and so it reserves pages for the most tokens that the uncollected steps could add.
    """

    def __init__(self, capacity: Capacity, completions: Completions) -> None:
        self.capacity = capacity
        self.completions = completions
        self.tables = PageTables(capacity)
        self.waiting = Waiting(patience=capacity.queue)
        self._snapshots = Snapshots(capacity.slots, capacity.snapshots)
        self._set_aside: list[Entry] = []  # during admission: those that wait for a snapshot
        self.running: dict[int, Entry] = {}  # by slot, oldest first
        self.preemptions = 0
        self._free_slots = list(reversed(range(capacity.slots)))
        self._finished: list[Request] = []
        self._admitted = 0
        self._allowed = 0  # tokens that the running requests' limits still allow, in all
        self._uncollected: deque[Uncollected] = deque()
        self._lengths = Lengths()
        self._reserve = DialogueReserve(self.tables.free)
        self._forecast: Forecast | None = None
        self._growth: Growth | None = None  # the forecast of the running requests' pages
        self._departed = 0  # requests that have left since that was computed
        self._steps = 0

        # Requests are numbered as they are admitted, and an empty slot has 0. The number shows
        # whether a step's result is for the request that is in the slot now.
        self._admission = np.zeros(capacity.slots, np.int64)
        self._length = np.zeros(capacity.slots, np.int32)
        self._limit = np.zeros_like(self._length)
        self._prompt = np.zeros_like(self._length)
        self._shared = np.zeros_like(self._length)  # tokens found in the prefix cache
        self._unfed = np.zeros_like(self._length)  # known tokens that no plan has fed yet
        self._margin = np.zeros_like(self._length)  # positions kept before the sliding window

    @property
    def uncollected(self) -> int:
        return len(self._uncollected)

    def add(self, request: Request) -> None:
        if (needed := request.limit) > self.capacity.width:
            raise Failure(
                f"Row {request.row_index} needs room for {needed} tokens, and the KV cache holds "
                f"{self.capacity.longest_request}. Raise --kv-cache-memory-bytes or "
                "--gpu-memory-utilization, and run the same command again."
            )
        if request.follows:
            self._reserve.count_follower()
        self.waiting.add(entry := Entry.of(request, self.capacity))
        self._snapshots.add_waiting(self._wanted_pages(entry))

    def schedule(self, drafts: DraftRoom) -> Schedule | None:
        """Decoding comes first, then room for drafts, then prompt chunks. None if nothing runs."""
        capacity = self.capacity
        if capacity.groups.sliding:
            self.tables.slide(self._length - np.where(self._unfed, self._unfed, 1 + self._margin))
        scarce = self.tables.free < SCARCE_PAGES * len(self.running) and not capacity.ample
        max_draft_len = drafts.length_if_scarce if scarce else drafts.length
        draft_positions = max_draft_len * drafts.positions + capacity.draft_margin
        self._grow(draft_positions)
        if self._steps % FORECAST_STEPS == 0:
            self._forecast = self._growth = None
        self._steps += 1
        self._reserve.count_step(self.tables.free, len(self.running))

        decoding = (self._admission > 0) & (self._unfed == 0)
        prefilling = self._unfed.nonzero()[0].tolist()
        count = len(self.running) - len(prefilling)
        room = capacity.step_tokens - count
        # Keep room for drafts, but leave a token for a prompt that is under way.
        room -= min(drafts.tokens, count * drafts.length, room - len(prefilling))
        decoding_context = int(self._length[decoding].sum())
        chunks: dict[int, int] = {}  # prompt tokens, by slot
        # Admission stops at the first prompt that doesn't fit whole. So this is one slot at most,
        # apart from those that have stopped at a border to have their state saved.
        for slot in prefilling:
            if self._border(slot) == self._length[slot] - self._unfed[slot]:
                self._snapshots.save(slot)
            chunks[slot] = self._feed_chunk(slot, room, draft_positions)
            room -= chunks[slot]
        admitted: list[int] = []
        short_of_pages = capacity.pages_by_chunk and self._unfed.any()
        while room and not short_of_pages and (new := self._admit(draft_positions)) is not None:
            admitted.append(new)
            chunks[new] = self._feed_chunk(new, room, draft_positions)
            room -= chunks[new]
            short_of_pages = capacity.pages_by_chunk and self._unfed[new]
        while self._set_aside:
            self.waiting.put_back(self._set_aside.pop())
        if not self.running:
            return None

        feed = decoding.astype(np.int32)
        for slot, chunk in chunks.items():
            feed[slot] = chunk
        ends = {slot: int(self._length[slot] - self._unfed[slot]) for slot in chunks}
        fed = [Chunk(s, ends[s] - n, ends[s], not self._unfed[s]) for s, n in chunks.items()]
        load = step_load(count, decoding_context, fed, capacity.state_positions)
        spans = scored_spans(fed, admitted, self._prompt) if capacity.scores_prompts else []
        scored = [(self.running[span.slot].request, span) for span in spans]
        self._uncollected.append(
            Uncollected(self._admission * (self._unfed == 0), max_draft_len, scored)
        )
        admissions = describe_admissions(admitted, self.running, self._shared) if admitted else None
        changes, copies = self.tables.take_changes(), self._snapshots.take_copies()
        crowded, state = not room and load.tokens > count, count * capacity.state_positions
        return Schedule(
            Plan(
                admissions,
                changes,
                feed,
                load.logits,
                max_draft_len,
                state_copies=copies,
                scored=spans,
            ),
            Demand(load, count, decoding_context, crowded, state, draining=not self.waiting),
            decoding,
        )

    def update(self, result: StepResult) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """Apply the oldest result. Return the slots that got tokens, and those that go on."""
        planned, _, scored = self._uncollected.popleft()
        if result.prompt_logprobs is not None:
            add_prompt_logprobs(scored, result.prompt_logprobs)
        (slots,) = ((planned == self._admission) & (planned > 0) & (result.counts > 0)).nonzero()
        counts = result.counts[slots]
        self._length[slots] += counts
        self._allowed -= int(counts.sum())
        for slot in self.completions.extend(slots, result):
            self._finish(slot)
        return slots, slots[self._admission[slots] > 0]

    def progress(self) -> Progress | None:
        if not self.running:
            return None
        generated, left = self._generated_and_left()
        prompt_tokens = int((self._prompt - self._shared).clip(0).sum())
        remaining = self._current_forecast().remaining(generated, left)
        sums = prompt_tokens, int(generated.sum()), remaining
        return Progress(self._admission > 0, *sums, bool(self.waiting))

    def sync(self) -> None:
        """Bring every running sample up to date, which may show that it has finished."""
        for slot in list(self.running):
            if self.completions.flush(slot):
                self._finish(slot)

    def take_finished(self) -> list[Request]:
        finished, self._finished = self._finished, []
        return finished

    def drop(self, unwanted: Callable[[Request], bool]) -> None:
        for entry in [entry for entry in self.waiting if unwanted(entry.request)]:
            self.waiting.remove(entry)
            self._snapshots.remove_waiting(self._wanted_pages(entry))
        for slot in [s for s, w in self.running.items() if unwanted(w.request)]:
            self._release(slot)

    def start_over(self, capacity: Capacity) -> None:
        """Forget the step that failed, and every page. Running requests go back to the queue."""
        self._uncollected.clear()
        for slot in reversed(list(self.running)):
            self._preempt(slot)
        self.capacity, self.tables = capacity, PageTables(capacity)
        self._snapshots.forget()

    def _shareable(self, entry: Entry) -> list[bytes]:
        """The last token must be fed for its logits, so its page never comes from the cache."""
        return entry.hashes[: (len(entry.tokens) - 1) // self.capacity.page_size]

    def _wanted_pages(self, entry: Entry) -> list[bytes]:
        return self._shareable(entry) if self.capacity.snapshots else []

    def _border(self, slot: int) -> int | None:
        pages = self._snapshots.next_border(slot)
        return None if pages is None else pages * self.capacity.page_size

    def _grow(self, draft_positions: int) -> None:
        """Reserve pages for one more step and its drafts. Preempt if they run out."""
        needed = self._length + draft_positions
        for step in self._uncollected:
            sampling = step.sampling == self._admission
            np.add(needed, step.max_draft_len + 1, out=needed, where=sampling)
        if self.capacity.pages_by_chunk:
            needed[self._unfed > 0] = 0
        lacking = np.minimum(needed, self._limit) - self.tables.reserved
        (slots,) = (lacking > 0).nonzero()
        missing = -(-lacking[slots] // self.capacity.page_size)
        while missing.sum() > self.tables.free:
            youngest = next(reversed(self.running))
            self._preempt(youngest)
            slots, missing = slots[slots != youngest], missing[slots != youngest]
        self.tables.grow(slots, missing)

    def _admit(self, draft_positions: int) -> int | None:
        """Start the next waiting request if it fits, and return its slot."""
        capacity, size = self.capacity, self.capacity.page_size
        if len(self.running) == capacity.requests or (found := self._next_entry()) is None:
            return None
        entry, shared, borders = found
        request, length, limit = entry.request, len(entry.tokens), entry.request.limit
        fresh = capacity.peak_pages(-(-min(length + draft_positions, limit) // size) - len(shared))
        # A page is left for each running request, or the newcomer would be preempted at once.
        spare = self.tables.free_after(shared) - fresh - len(self.running)
        if request.in_dialogue and not (request.follows or request.sample.tokens):
            spare -= self._reserve.pages(self.tables.free, len(self.running))
        spare = spare if self.running else max(spare, 0)  # Alone, any request fits.
        if not (capacity.ample or self._will_fit(request, fresh * size, spare * size)):
            return None

        slot = self._free_slots.pop()
        self.waiting.take(entry)
        self.running[slot] = entry
        self.tables.admit(slot, shared, 0 if capacity.pages_by_chunk else fresh)
        if capacity.snapshots:
            self._snapshots.remove_waiting(self._shareable(entry))
            self._snapshots.admit(slot, entry.hashes, len(shared), borders, entry.turn)
        self._admitted += 1
        self._allowed += limit - length
        self._admission[slot], self._length[slot], self._limit[slot] = self._admitted, length, limit
        self._prompt[slot], self._shared[slot] = len(request.prompt), len(shared) * size
        self._unfed[slot] = length - len(shared) * size
        self._margin[slot] = request.in_dialogue and min(DIALOGUE_MARGIN, capacity.step_tokens)
        if not request.sample.seconds:
            request.sample.cached_tokens = len(shared) * size
        self.completions.start(slot, request)
        return slot

    def _next_entry(self) -> tuple[Entry, Pages, list[int]] | None:
        """The next request, its pages in the prefix cache, and where it would save its state."""
        while self.waiting:
            hashes = self._shareable(entry := self.waiting.peek())
            if not self.capacity.snapshots:
                return entry, self.tables.find(hashes), []
            shared = self.tables.find(hashes)
            cached = len(shared)
            while (start := self._snapshots.longest(hashes[: len(shared)])) < len(shared):
                shared = self.tables.find(hashes[:start])
            if not self._snapshots.is_coming(hashes[start:]):
                borders = self._snapshots.choose_borders(hashes, start, cached, entry.turn)
                return None if borders is None else (entry, shared, borders)
            self.waiting.remove(entry)
            self._set_aside.append(entry)
        return None

    def _will_fit(self, request: Request, fresh: int, spare: int) -> bool:
        """Whether the forecast peak, with this request, fits in `spare`. If so, count it in."""
        if spare < 0:
            return False
        generated = len(request.sample.tokens)
        left = request.limit - len(request.prompt) - generated
        if not self.running or self._allowed + left <= spare:
            self._growth = None
            return True
        # A request's sliding groups stop growing once it is as long as the window.
        forecast, window = self._current_forecast(), self.capacity.groups.window
        if self._growth is None:
            running = self._admission > 0
            held = self.tables.own(self._shared)[running]
            rising = np.maximum(window - self._length[running], 0)
            self._growth, self._departed = (
                forecast.growth(*self._generated_and_left(), held, rising),
                0,
            )
        rises = max(window - len(request.prompt) - generated, 0)
        growth = self._growth.join(forecast.growth_of_one(generated, left, fresh, rises))
        if fits := growth.peak <= spare:
            self._growth = growth
        return fits

    def _generated_and_left(self) -> tuple[NDArray[np.int32], NDArray[np.int32]]:
        """Each running request's tokens so far, and those that its limit still allows."""
        running = self._admission > 0
        return (self._length - self._prompt)[running], (self._limit - self._length)[running]

    def _current_forecast(self) -> Forecast:
        if self._forecast is None:
            most = int((self._limit - self._prompt).max())
            sliding = self.capacity.groups.sliding / self.capacity.groups.size
            self._forecast = self._lengths.forecast(self._generated_and_left()[0], most, sliding)
        return self._forecast

    def _feed_chunk(self, slot: int, budget: int, draft_positions: int) -> int:
        """Schedule a prompt chunk. The pages that it fills can be shared, even in this step."""
        length, size = int(self._length[slot]), self.capacity.page_size
        start, hashes = length - int(self._unfed[slot]), self.running[slot].hashes
        end = min(self._border(slot) or length, start + budget)
        if self.capacity.pages_by_chunk:
            needed = end if end < length else min(length + draft_positions, int(self._limit[slot]))
            if (reserved := self.tables.reserve(slot, needed)) < needed:
                end = min(end, reserved, length - 1)
        chunk = end - start
        self.tables.publish(slot, slice(start // size, (start + chunk) // size), hashes)
        self._unfed[slot] -= chunk
        return chunk

    def _preempt(self, slot: int) -> None:
        """Send a request back to the queue. Its full pages stay in the prefix cache."""
        if self.completions.flush(slot):
            self._finish(slot)
            return
        entry = self._publish(slot)
        self._release(slot)
        self.waiting.put_back(entry)
        self._snapshots.add_waiting(self._wanted_pages(entry))
        self.preemptions += 1

    def _publish(self, slot: int) -> Entry:
        """Put the pages of a slot's sample in the prefix cache, and return an entry for it.

        They end before its last token. From there on the KV may be missing, or be that of a draft,
        a sparse pass or a token that was trimmed.
        """
        entry = Entry.of(self.running[slot].request, self.capacity)
        if not self._unfed[slot]:
            self.tables.publish(slot, slice(len(self._shareable(entry))), entry.hashes)
        return entry

    def _finish(self, slot: int) -> None:
        request = self.running[slot].request
        if request.in_dialogue:
            self._reserve.count_finished()
            # Recurrent layers could not go on from generated pages, which have no snapshot.
            if not (self.capacity.snapshots or request.sample.error):
                self._publish(slot)
        self._release(slot)
        self._lengths.record(len(request.sample.tokens), request.sample.finish_reason != "length")
        self._finished.append(request)

    def _release(self, slot: int) -> Entry:
        self.tables.release(slot)
        self._snapshots.release(slot)
        self._free_slots.append(slot)
        self._allowed -= int(self._limit[slot] - self._length[slot])
        self._admission[slot] = self._length[slot] = self._limit[slot] = self._prompt[slot] = 0
        self._shared[slot] = self._unfed[slot] = 0
        self._departed += 1
        if self._departed > FORECAST_TURNOVER * len(self.running):
            self._growth = None
        return self.running.pop(slot)
