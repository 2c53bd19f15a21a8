"""The worker of a job with a rollout: it starts functions, and their calls feed the engine."""

import logging
import time
from collections import Counter, deque
from dataclasses import dataclass, field
from itertools import count
from typing import Any, cast

from batchgen.engine.request import Request, Sample
from batchgen.job.worker import FEED_SECONDS, TOP_UP_SECONDS, Worker
from batchgen.prompts.chats import BadPrompt
from batchgen.rollouts import wire
from batchgen.rollouts.calls import CallBuilder, Caller
from batchgen.rollouts.chunk import RolloutChunk, Unstarted
from batchgen.rollouts.llm import MOST_CALLS
from batchgen.rollouts.pool import Pool

log = logging.getLogger(__name__)

# Rollouts are started until there are this many requests for each slot. The spare ones take the
# slots that are freed while functions work out their next calls.
REQUESTS_A_SLOT = 1.25
# Functions that mostly wait for something else need more of them in flight, up to this many.
ROLLOUTS_A_SLOT = 16
FIRST_CALL_SECONDS = 0.25  # for this long, a new rollout is expected to make a call
# A signal that stops the job may end a function's tool just before it reaches this process. So an
# outcome counts only if the job has still not been stopped this much later.
GRACE_SECONDS = 0.1
REST_SECONDS = 0.02


@dataclass
class OpenCall:
    ask: wire.Ask
    requests: list[Request]
    missing: int  # of their replies


@dataclass(eq=False)
class Rollout:
    """A sample whose function is running."""

    id: int
    chunk: RolloutChunk
    number: int  # in the chunk
    caller: Caller
    requests: dict[int, Request] = field(default_factory=dict)  # by key
    unread: deque[wire.Ask] = field(default_factory=deque)  # calls that are not yet tokenized
    awaited: dict[Request, OpenCall] = field(default_factory=dict)
    answered: dict[int, list[Request]] = field(default_factory=dict)  # by ticket
    calls: int = 0  # replies that it has asked for

    def start_again(self) -> None:
        """Its process was lost. Its requests go on, as the function will ask for them again."""
        self.unread, self.awaited, self.answered, self.calls = deque(), {}, {}, 0
        self.caller.asked.clear()


class RolloutWorker(Worker):
    chunk_class = RolloutChunk

    def __init__(self, *arguments: Any, pool: Pool) -> None:
        super().__init__(*arguments)
        self._pool, self._calls = pool, CallBuilder(self._request_builder, self._engine.stops)
        self._rollouts: dict[int, Rollout] = {}
        self._ids = count()
        self._new: dict[int, float] = {}  # when each began, until its first message; oldest first
        self._unread: dict[Rollout, None] = {}  # those with calls to tokenize, in order
        self._unfinished: dict[Request, Rollout] = {}  # in the engine, or in `_held`
        self._held: dict[Request, None] = {}  # by a limit on a suspect row's batch, in order
        self._ended: deque[tuple[float, Rollout, wire.Ended]] = deque()
        self._has_warned = False

    def run(self) -> None:
        try:
            super().run()
        finally:
            self._pool.close()

    def _feed(self) -> None:
        deadline = time.monotonic() + (FEED_SECONDS if self._engine.underfilled else TOP_UP_SECONDS)
        self._settle()
        self._listen()
        while self._unread and time.monotonic() < deadline:
            self._read_call(next(iter(self._unread)))
        for request in list(self._held):
            row, chunk = request.row_index, self._unfinished[request].chunk
            if not self._in_flight.try_add(row, chunk.suspects.get(row)):
                break
            del self._held[request]
            self._engine.add(request)
        self._start_rollouts(deadline)
        self._pool.flush()

    def _record(self, finished: list[Request]) -> None:
        for request in finished:
            self._in_flight.finish(request.row_index)
            rollout = self._unfinished.pop(request)
            if call := rollout.awaited.pop(request, None):
                call.missing -= 1
                self._answer_if_whole(rollout, call)
        self._pool.flush()

    def _rest(self) -> None:
        if not (self._unread or self._held):
            self._pool.wait(REST_SECONDS)

    def _start_rollouts(self, deadline: float) -> None:
        now, slots = time.monotonic(), self._engine.capacity.requests
        while self._new and now - self._new[oldest := next(iter(self._new))] > FIRST_CALL_SECONDS:
            del self._new[oldest]
        expected = (
            len(self._unfinished) + len(self._unread) + max(len(self._new), self._pool.queued)
        )
        most = ROLLOUTS_A_SLOT * slots
        room = most + min(self._pool.held_up, most) - len(self._rollouts)
        wanted = min(REQUESTS_A_SLOT * slots - expected, room)
        deadline = max(deadline, now + TOP_UP_SECONDS)
        while wanted > 0 and time.monotonic() < deadline:
            chunk = cast(RolloutChunk | None, self._feeding or self._claim())
            if chunk is None:
                return
            self._feeding = chunk
            try:
                if (unstarted := next(chunk.unstarted)) is not None:
                    self._start(chunk, unstarted)
                    wanted -= 1
            except StopIteration:
                self._feeding = None

    def _start(self, chunk: RolloutChunk, unstarted: Unstarted) -> None:
        (number, cells, settings), recipe = unstarted, self._manifest.recipe
        offset, index = divmod(number, recipe.n)
        rollout, caller = next(self._ids), Caller(chunk.rows[offset], index, settings, Counter())
        self._rollouts[rollout] = Rollout(rollout, chunk, number, caller)
        self._new[rollout] = time.monotonic()
        indices = {"row_index": caller.row, "sample_index": index}
        seed = f"{recipe.seed} {settings.seed} {index}"
        if recipe.output_column:  # So two stages of a pipeline draw differently for one row.
            seed += f" {recipe.output_column}"
        self._pool.start(wire.Start(rollout, indices, cells, seed))

    def _listen(self) -> None:
        for event in self._pool.poll(self._waits_for_model):
            self._new.pop(event.rollout, None)
            if (rollout := self._rollouts.get(event.rollout)) is None:
                continue
            if isinstance(event, wire.Start):
                self._unread.pop(rollout, None)
                rollout.start_again()
            elif isinstance(event, wire.Ended):
                self._end(rollout, event)
            elif (calls := rollout.calls + event.call.n) > MOST_CALLS:
                error = f"the rollout asked for over {MOST_CALLS:,} replies, the limit"
                self._end(rollout, wire.Ended(rollout.id, error=error))
            else:
                rollout.calls, self._unread[rollout] = calls, None
                rollout.unread.append(event)

    def _waits_for_model(self, number: int) -> bool:
        rollout = self._rollouts[number]
        return bool(rollout.unread or rollout.awaited)

    def _read_call(self, rollout: Rollout) -> None:
        ask, row = rollout.unread.popleft(), rollout.caller.row
        if not rollout.unread:
            del self._unread[rollout]
        with self._announced(row):
            try:
                requests = self._calls.requests(rollout.caller, ask.call)
            except BadPrompt as error:
                self._pool.answer(wire.Answer(ask.rollout, ask.ticket, [], str(error)))
                return
        for request in requests:
            if request.key in rollout.requests:  # It was asked before the function started again.
                continue
            rollout.requests[request.key] = request
            rollout.chunk.recall(rollout.number, request)
            if request.sample.finish_reason:
                continue
            if (tokens := len(request.prompt) + request.max_tokens) > self._engine.capacity.width:
                self._pass_over(row, tokens)
                self._abandon(rollout)
                return
            self._unfinished[request], self._held[request] = rollout, None
        requests = [rollout.requests[request.key] for request in requests]
        missing = [request for request in requests if request in self._unfinished]
        rollout.awaited |= dict.fromkeys(missing, call := OpenCall(ask, requests, len(missing)))
        self._answer_if_whole(rollout, call)

    def _answer_if_whole(self, rollout: Rollout, call: OpenCall) -> None:
        if call.missing:
            return
        ask, requests = call.ask, call.requests
        rollout.answered[ask.ticket] = requests
        error = next(filter(None, (request.sample.error for request in requests)), None)
        replies = [] if error else [self._calls.reply(request, ask.call) for request in requests]
        self._pool.answer(wire.Answer(ask.rollout, ask.ticket, replies, error))

    def _end(self, rollout: Rollout, ended: wire.Ended) -> None:
        self._abandon(rollout)
        self._ended.append((time.monotonic(), rollout, ended))

    def _settle(self) -> None:
        due = time.monotonic() - GRACE_SECONDS
        if not self._ended or self._context.should_stop():
            return
        while self._ended and self._ended[0][0] <= due:
            _, rollout, ended = self._ended.popleft()
            tickets = rollout.answered if ended.answered is None else ended.answered
            replies = [r.sample for ticket in tickets for r in rollout.answered.get(ticket, ())]
            rollout.chunk.end(rollout.number, ended.result, ended.error, replies)
            if ended.error and not self._has_warned:
                self._has_warned, (first_line, *_) = True, ended.error.splitlines()
                log.warning(
                    "Row %d is this worker's first error: %a", rollout.caller.row, first_line
                )

    def _abandon(self, rollout: Rollout) -> None:
        """Stop its function if that still runs, and take its unfinished calls out of the engine."""
        del self._rollouts[rollout.id]
        self._pool.abandon(rollout.id)
        self._new.pop(rollout.id, None)
        self._unread.pop(rollout, None)
        unfinished = [r for r in rollout.requests.values() if self._unfinished.pop(r, None)]
        self._engine.cancel(unfinished)
        for request in unfinished:
            if request in self._held:
                del self._held[request]
            else:
                self._in_flight.finish(request.row_index, cancelled=True)

    def _drop(self, rows: range) -> None:
        for rollout in [r for r in self._rollouts.values() if r.caller.row in rows]:
            self._abandon(rollout)
        self._ended = deque(item for item in self._ended if item[1].caller.row not in rows)
        super()._drop(rows)

    def _is_working_on(self, rows: range) -> bool:
        rollouts = (*self._rollouts.values(), *(rollout for _, rollout, _ in self._ended))
        return any(rollout.caller.row in rows for rollout in rollouts)

    def _canary(self, avoid: frozenset[int]) -> Request | None:
        """No row has a prompt of its own, so the canary belongs to none."""
        try:
            prompt = self._request_builder.call("Write a long story.")
        except BadPrompt:
            return None
        request = self._request_builder.request(-1, 0, prompt, Sample())
        fits = len(request.prompt) + request.max_tokens <= self._engine.capacity.width
        return request if fits else None
