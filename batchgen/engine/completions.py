"""Gathers each slot's new tokens in arrays, and hands them to its sample when they are wanted."""

import time
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from batchgen.engine.loops import find_loop
from batchgen.engine.plan import StepResult
from batchgen.engine.request import Request
from batchgen.engine.stops import StopRules

# A slot is flushed when this many tokens have gathered. With stop strings that is also how late
# one can be found, and fewer would decode text more often than it saves steps.
FLUSH_TOKENS = 256
FLUSH_TOKENS_WITH_STOPS = 8
FLUSH_TOKENS_WITH_LOOPS = 64


@dataclass
class Counts:
    """What the device has produced since the engine started, before any trimming."""

    tokens: int = 0
    drafts: int = 0
    accepted: int = 0


class Completions:
    def __init__(self, slots: int, drafts: int, stops: StopRules) -> None:
        self.counts = Counts()
        self._stops = stops
        usual = FLUSH_TOKENS_WITH_LOOPS if stops.loops else FLUSH_TOKENS
        self._flush_at = FLUSH_TOKENS_WITH_STOPS if stops.strings else usual
        self._requests: dict[int, Request] = {}
        self._tokens = np.zeros((slots, self._flush_at + drafts), np.int32)
        # At the first token of each step, the rows that it verified, else 0. Trimming the tokens
        # at a stop string thus trims the statistics too.
        self._rows = np.zeros_like(self._tokens)
        self._logprobs: NDArray[np.float32] | None = None
        self._gathered = np.zeros(slots, np.int32)
        self._room = np.zeros(slots, np.int32)
        self._flushed_at = np.zeros(slots)
        self._first_at = np.zeros(slots)

    def start(self, slot: int, request: Request) -> None:
        self._requests[slot] = request
        self._gathered[slot] = self._rows[slot] = 0
        self._room[slot] = request.max_tokens - len(request.sample.tokens)
        self._flushed_at[slot] = time.monotonic()

    def extend(self, slots: NDArray[np.int64], result: StepResult) -> list[int]:
        """Add a step's tokens to these slots, and return those that are now finished."""
        counts, before = result.counts[slots], self._gathered[slots]
        ends, owners = counts.cumsum(), slots.repeat(counts)
        offsets = np.arange(len(owners)) - (ends - counts).repeat(counts)
        tokens, places = result.tokens[owners, offsets], before.repeat(counts) + offsets
        self._tokens[owners, places] = tokens
        if result.logprobs is not None:
            if self._logprobs is None:
                self._logprobs = np.zeros(self._tokens.shape, np.float32)
            self._logprobs[owners, places] = result.logprobs[owners, offsets]
        self._rows[slots, before] = result.verified[slots] + 1
        self._first_at[slots[before == 0]] = time.monotonic()
        self._gathered[slots] += counts
        self._room[slots] -= counts
        self.counts.tokens += int(counts.sum())
        self.counts.drafts += int(result.verified[slots].sum())
        self.counts.accepted += int(counts.sum()) - len(slots)

        last = tokens[ends - 1]
        due = (last < 0) | (self._room[slots] == 0) | (before + counts >= self._flush_at)
        for token in self._stops.end_tokens:
            due |= last == token
        return [slot for slot in slots[due].tolist() if self.flush(slot)]

    def flush(self, slot: int) -> bool:
        """Move a slot's gathered tokens to its sample, and tell whether that is finished."""
        request, count = self._requests[slot], int(self._gathered[slot])
        sample, now = request.sample, time.monotonic()
        before = len(sample.tokens)
        if count and not before:
            waited = float(self._first_at[slot] - self._flushed_at[slot])
            sample.first_token_seconds = sample.seconds + waited
        sample.seconds += float(now - self._flushed_at[slot])
        self._flushed_at[slot], self._gathered[slot] = now, 0
        if not count:
            return False

        sample.tokens += self._tokens[slot, :count].tolist()
        if self._logprobs is not None:
            sample.logprobs += self._logprobs[slot, :count].tolist()
        self._settle(request, before)
        del sample.logprobs[len(sample.tokens) :]
        rows = self._rows[slot, : max(len(sample.tokens) - before, 0)]
        steps = int(np.count_nonzero(rows))
        sample.decode_steps += steps
        sample.draft_tokens += int(rows.sum()) - steps
        self._rows[slot] = 0
        return sample.finish_reason is not None

    def _settle(self, request: Request, checked: int) -> None:
        """Set the finish reason, if any. The first `checked` tokens have been searched before."""
        sample, stops = request.sample, self._stops
        looped = find_loop(sample.tokens, checked) if stops.loops else None
        if looped is not None:
            del sample.tokens[looped:]
        failed = sample.tokens[-1] < 0
        ended = sample.tokens[-1] in stops.end_tokens
        full = len(sample.tokens) == request.max_tokens
        if stops.strings:
            body = sample.tokens[:-1] if failed or ended else sample.tokens
            # The tail only prompts an early search. The last search always reads the whole text.
            due = failed or ended or full or looped
            due = due or stops.holds_string(body[max(checked - stops.reach, 0) :])
            if due and (length := stops.find_string(body)) is not None:
                sample.tokens, sample.finish_reason = body[:length], "stop"
                return
        if failed:
            sample.fail(
                f"the model gave NaN or infinite logits for token {len(sample.tokens)} "
                "(try another --dtype), or a grammar allowed no token there"
            )
        elif ended or looped or full:
            sample.finish_reason = "stop" if ended else "loop" if looped else "length"
