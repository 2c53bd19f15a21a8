"""Follows each request through its grammar, and gives the sampler a mask for each logit row."""

from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from batchgen.device.context import StepContext
from batchgen.device.grammar import Grammar, cause_of_failure
from batchgen.device.transfer import Download, upload_into, upload_together
from batchgen.engine.plan import Admissions, Constraint, Plan
from batchgen.errors import Refusal

if TYPE_CHECKING:
    from llguidance import LLExecutor

EVERY_TOKEN = -1  # a mask's word with all bits set


class History(NamedTuple):
    """All that it takes to build a slot's matcher."""

    constraint: Constraint
    thinking: bool  # whether the prompt opened the thinking
    tokens: list[int]  # those of the completion that the matcher has read


class GrammarMasks:
    """The masks are computed on the host. Rows of requests without a grammar allow every token.

    It reads new tokens from the device itself, since the engine may be a step behind.
    """

    def __init__(self, ctx: StepContext, grammar: Grammar) -> None:
        capacity = ctx.capacity
        shape = (capacity.most_logit_rows, grammar.model_words)
        self.allowed = torch.full(shape, EVERY_TOKEN, dtype=torch.int32, device=ctx.device)
        self._written = 0  # leading rows that may hold an earlier step's masks
        self._forced = ctx.slots.forced
        self._ctx, self._grammar = ctx, grammar
        self._constrained = np.zeros(capacity.slots, np.bool_)
        self._unbuilt: set[int] = set()
        self._unusable: dict[int, str] = {}  # why a slot's grammar did not compile
        self._matchers: dict[int, Any] = {}
        self._consumed = [0] * capacity.slots
        self._histories: dict[int, History] = {}
        # Offsets from a slot's length: back over all that a step can add, and on over its drafts.
        self._around = torch.arange(-capacity.drafts - 1, capacity.drafts, device=ctx.device)

    def admit(self, admissions: Admissions) -> None:
        sequences = np.split(admissions.tokens, admissions.length.cumsum()[:-1])
        for index, slot in enumerate(admissions.slots.tolist()):
            constraint = admissions.constraints[index] or self._grammar.default
            self._matchers.pop(slot, None)
            self._unusable.pop(slot, None)
            self._unbuilt.discard(slot)
            self._constrained[slot] = constraint != Constraint()
            if self._constrained[slot]:
                generated = sequences[index][admissions.prompt_length[index] :].tolist()
                thinking = bool(admissions.thinking[index])
                self._histories[slot] = History(constraint, thinking, generated)
                self._consumed[slot] = len(sequences[index])
                self._unbuilt.add(slot)

    def _allow_rows(self) -> None:
        if self._written:
            self.allowed[: self._written].fill_(EVERY_TOKEN)
        self._written = 0

    def _rebuild(self, slot: int) -> None:
        constraint, thinking, generated = self._histories[slot]
        self._matchers[slot] = self._grammar.start(thinking, constraint)
        self._matchers[slot].consume_tokens(generated)

    @cached_property
    def _executor(self) -> "LLExecutor":
        from llguidance import LLExecutor

        return LLExecutor(torch.get_num_threads())

    def download_tokens(self, plan: Plan) -> Download | None:
        """Start copying each slot's newest tokens and drafts, once those have been allotted.

        None if no request in the step has a grammar. Such a step does not wait for the host.
        """
        if not plan.feed[self._constrained].any():
            return None
        state = self._ctx.slots
        indices = (state.length[:, None] + self._around).clamp(min=0)
        return Download(state.work.num_logits, state.length, state.tokens.gather(1, indices))

    def compute(self, seen: Download | None) -> dict[int, str]:
        """Upload a mask for each logit row. This is a step's only wait for the device.

        Where the grammar fails, the mask allows nothing. The causes are returned, by slot.
        """
        if seen is None:
            self._allow_rows()
            self._forced.fill_(-1)
            return {}
        # Grammars are compiled here rather than at admission, since the device now has work.
        while self._unbuilt:
            try:
                self._rebuild(slot := self._unbuilt.pop())
            except Refusal as error:
                self._unusable[slot] = str(error)
        all_rows, lengths, around = seen.wait()
        rows, causes = all_rows * self._constrained, {}
        allowed = np.zeros((int(rows.sum()), self._grammar.words), np.int32)
        forced, middle = np.full(self._forced.shape, -1, np.int32), self._forced.shape[1]
        plain, drafted, spans, first = [], [], [], 0
        for slot in np.flatnonzero(rows).tolist():
            if slot in self._unusable:
                causes[slot] = self._unusable[slot]
                first += int(rows[slot])
                continue
            matcher, tokens = self._matchers[slot], around[slot].tolist()
            length = int(lengths[slot])
            matcher.consume_tokens(new := tokens[middle - length + self._consumed[slot] : middle])
            self._histories[slot].tokens.extend(new)
            self._consumed[slot] = length
            if middle > 1:
                run = matcher.compute_ff_tokens()[:middle]
                forced[slot, : len(run)] = run
            proposed = tokens[middle : middle + rows[slot] - 1]
            spans.append((slot, first, proposed))
            if drafts := self._possible(matcher, proposed):
                drafted.append((matcher, first, drafts))
            else:
                plain.append((matcher, first))
            first += int(rows[slot])
        if spans:
            self._fill(plain, drafted, allowed)
        for slot, row, proposed in spans:
            if self._matchers[slot].is_error():
                cause = self._mask_until_failure(slot, proposed, allowed[row:][: rows[slot]])
                if cause is not None:
                    causes[slot] = cause
        self._upload(allowed[:, : self.allowed.shape[1]], self._constrained.repeat(all_rows))
        upload_into(self._forced, forced)
        return causes

    def _fill(self, plain: list[Any], drafted: list[Any], allowed: NDArray[np.int32]) -> None:
        from llguidance import numpy as masks

        if plain:
            masks.fill_next_token_bitmask_par(self._executor, plain, allowed)
        if drafted:
            masks.fill_next_token_bitmask_par_with_draft_tokens(self._executor, drafted, allowed)

    def _upload(
        self,
        allowed: NDArray[np.int32],  # [constrained logit rows, words]
        constrained: NDArray[np.bool_],  # [logit rows]
    ) -> None:
        """Only the constrained rows are copied, since a row has a bit for every token."""
        if constrained.all():
            upload_into(self.allowed[: len(allowed)], allowed)
        else:
            rows = np.flatnonzero(constrained)
            sent = upload_together({"rows": rows, "allowed": allowed}, self._ctx.device)
            self._allow_rows()
            self.allowed.index_copy_(0, sent["rows"], sent["allowed"])
        self._written = max(self._written, len(constrained))

    def _mask_until_failure(
        self, slot: int, drafts: list[int], allowed: NDArray[np.int32]
    ) -> str | None:
        """Fill a failed matcher's rows again, one by one, and return the cause if it fails again.

        A matcher never recovers, and it may have failed after a draft that the model won't sample.
        That must not end the sample, so the drafts are followed on a copy of a new one.
        """
        allowed[:] = 0  # [1 + drafts, words]
        matcher = self._matchers[slot]
        if drafts:
            self._rebuild(slot)
            matcher = self._matchers[slot].deep_copy()
        for row in range(len(allowed)):
            mask = np.frombuffer(matcher.compute_bitmask(), np.int32)
            if matcher.is_error():
                return cause_of_failure(matcher).splitlines()[0]
            allowed[row] = mask[: allowed.shape[1]]
            if not (draft := self._possible(matcher, drafts[row : row + 1])):
                break
            matcher.consume_tokens(draft)
        return None

    def _possible(self, matcher: Any, drafts: list[int]) -> list[int]:
        """The leading drafts that the grammar allows. The logit rows past them are never used."""
        ends = [index for index, token in enumerate(drafts) if token in self._grammar.end_tokens]
        drafts = drafts[: min(ends, default=len(drafts))]
        return drafts and drafts[: matcher.validate_tokens(drafts)]
