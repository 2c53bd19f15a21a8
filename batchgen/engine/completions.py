"""Gathers each slot's new tokens in arrays, and hands them to its sample when they are wanted."""

import time
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from batchgen.engine.plan import StepResult
from batchgen.engine.request import Request
from batchgen.engine.stops import StopRules, find_loop

# A slot's tokens are moved to its sample when this many have gathered. Stop strings and loops are
# only found then, so those slots flush sooner, but not so often that detokenizing gets costly.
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
    """The output processor. It runs Python for a request only when that is flushed."""

    def __init__(self, slots: int, drafts: int, stops: StopRules) -> None:
        self.counts = Counts()
        self._stops = stops
        self._usual_flush = FLUSH_TOKENS_WITH_LOOPS if stops.loops else FLUSH_TOKENS
        self._flush_at = np.zeros(slots, np.int32)
        self._requests: dict[int, Request] = {}
        self._tokens = np.zeros((slots, self._usual_flush + drafts), np.int32)
        # Beside the first token that each step gave, the step's logit rows for that slot, else 0.
        # When tokens are trimmed at a stop, this shows which steps to take out of the statistics.
        self._step_logits: NDArray[np.int32] | None = None
        self._logprobs: NDArray[np.float32] | None = None
        self._top: list[NDArray[Any]] = []  # ids and log probabilities, [slots, tokens, K]
        self._gathered = np.zeros(slots, np.int32)
        self._steps = np.zeros(slots, np.int32)  # that gave the gathered tokens
        self._drafts = np.zeros(slots, np.int32)  # that those steps verified
        self._room = np.zeros(slots, np.int32)  # tokens until the limit
        self._flushed_at = np.zeros(slots)
        self._first_at = np.zeros(slots)

    def start(self, slot: int, request: Request) -> None:
        self._requests[slot], stops = request, self._stops.of(request)
        self._flush_at[slot] = FLUSH_TOKENS_WITH_STOPS if stops.strings else self._usual_flush
        if self._step_logits is None and (stops.strings or stops.loops):
            self._step_logits = np.zeros_like(self._tokens)
        self._clear(slot)
        self._room[slot] = request.limit - len(request.prompt) - len(request.sample.tokens)
        self._flushed_at[slot] = time.monotonic()

    def extend(self, slots: NDArray[np.int64], result: StepResult) -> list[int]:
        """Add a step's tokens to these slots, and return those that are now finished."""
        if not len(slots):
            return []
        counts, verified = result.counts[slots], result.verified[slots]
        before, room = self._gathered[slots], self._room[slots] - counts
        # Indices into flattened arrays are much faster than two-dimensional ones.
        ends, starts = counts.cumsum(), slots * self._tokens.shape[1] + before
        earlier, new = ends - counts, np.arange(ends[-1])
        sources = (slots * result.tokens.shape[1] - earlier).repeat(counts) + new
        targets = (starts - earlier).repeat(counts) + new
        self._tokens.ravel()[targets] = tokens = result.tokens.take(sources)
        if result.logprobs is not None:
            if self._logprobs is None:
                self._logprobs = np.zeros(self._tokens.shape, np.float32)
            self._logprobs.ravel()[targets] = result.logprobs.take(sources)
        if result.top_token_ids is not None and result.top_logprobs is not None:
            rows = (result.verified + 1) * (result.counts > 0)
            own_rows = ((rows.cumsum() - rows)[slots] - earlier).repeat(counts) + new
            tops = (result.top_token_ids, result.top_logprobs)
            shape = (*self._tokens.shape, tops[0].shape[1])
            self._top = self._top or [np.zeros(shape, top.dtype) for top in tops]
            for kept, top in zip(self._top, tops, strict=True):
                kept.reshape(-1, shape[2])[targets] = top[own_rows]
        if self._step_logits is not None:
            step_logits = self._step_logits.ravel()
            step_logits[targets] = 0
            step_logits[starts] = verified + 1
        self._first_at[slots[before == 0]] = time.monotonic()
        self._gathered[slots] = gathered = before + counts
        self._steps[slots] += 1
        self._drafts[slots] += verified
        self._room[slots] = room
        self.counts.tokens += len(tokens)
        self.counts.drafts += int(verified.sum())
        self.counts.accepted += len(tokens) - len(slots)

        last = tokens[ends - 1]
        due = (last < 0) | (room == 0) | (gathered >= self._flush_at[slots])
        for token in self._stops.end_tokens:
            due |= last == token
        errors = result.grammar_errors
        return [slot for slot in slots[due].tolist() if self.flush(slot, errors.get(slot))]

    def flush(self, slot: int, grammar_error: str | None = None) -> bool:
        """Move a slot's gathered tokens to its sample, and tell whether that is finished."""
        request, count = self._requests[slot], int(self._gathered[slot])
        sample, now = request.sample, time.monotonic()
        before = len(sample.tokens)
        if count and not before:
            waited = float(self._first_at[slot] - self._flushed_at[slot])
            sample.first_token_seconds = sample.seconds + waited
        sample.seconds += float(now - self._flushed_at[slot])
        self._flushed_at[slot] = now
        if not count:
            return False

        sample.tokens += self._tokens[slot, :count].tolist()
        if self._logprobs is not None:
            sample.logprobs += self._logprobs[slot, :count].tolist()
        if self._top:
            sample.top_token_ids += self._top[0][slot, :count].tolist()
            sample.top_logprobs += self._top[1][slot, :count].tolist()
        sample.decode_steps += int(self._steps[slot])
        sample.draft_tokens += int(self._drafts[slot])
        self._clear(slot)
        self._check_stops(request, before, grammar_error)
        if sample.finish_reason is None:
            return False

        for values in (sample.logprobs, sample.top_token_ids, sample.top_logprobs):
            del values[len(sample.tokens) :]
        if self._step_logits is not None and sample.tokens:
            trimmed = self._step_logits[slot, max(len(sample.tokens) - before, 0) : count]
            steps = int(np.count_nonzero(trimmed))
            sample.decode_steps -= steps
            sample.draft_tokens -= int(trimmed.sum()) - steps
        return True

    def _clear(self, slot: int) -> None:
        self._gathered[slot] = self._steps[slot] = self._drafts[slot] = 0

    def _check_stops(self, request: Request, checked: int, grammar_error: str | None) -> None:
        """Set the finish reason, if any. The first `checked` tokens have been searched before."""
        sample, stops = request.sample, self._stops.of(request)
        if not request.max_tokens and sample.tokens[-1] >= 0:
            sample.tokens, sample.decode_steps, sample.draft_tokens = [], 0, 0
            sample.finish_reason = "stop"
            return
        looped = find_loop(sample.tokens, checked) if stops.loops else None
        if looped is not None:
            del sample.tokens[looped:]
        failed = sample.tokens[-1] < 0
        ended = sample.tokens[-1] in stops.end_tokens
        full = len(sample.tokens) == request.max_tokens
        if stops.strings:
            body = sample.tokens[:-1] if failed or ended else sample.tokens
            # The whole text is searched if the new tokens hold a match, and always at the end.
            due = failed or ended or full or looped
            if due or stops.may_stop(body[max(checked - stops.overlap, 0) :], request.thinking):
                length, request.thinking = stops.find_string(body, sample.begins_thinking)
                if length is not None:
                    sample.tokens, sample.finish_reason = body[:length], "stop"
                    return
        if failed and grammar_error:
            sample.fail(f"the grammar failed at token {len(sample.tokens)}: {grammar_error}")
        elif failed:
            sample.fail(
                f"the model gave NaN or infinite logits for token {len(sample.tokens)} "
                "(try another --dtype)"
            )
        elif ended or looped or full:
            sample.finish_reason = "stop" if ended else "loop" if looped else "length"
