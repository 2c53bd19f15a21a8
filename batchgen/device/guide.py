"""Follows each slot through a grammar on the host, while the model runs on the device."""

import logging
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from batchgen.device.stage import Stage
from batchgen.device.transfer import Download, upload_into
from batchgen.engine.plan import Admissions

if TYPE_CHECKING:
    from batchgen.model.grammar import Grammar

log = logging.getLogger(__name__)


class Guide:
    """It reads tokens from the device itself, since the engine may be a step behind."""

    def __init__(self, stage: Stage, grammar: "Grammar") -> None:
        from llguidance import LLExecutor

        capacity = stage.capacity
        rows = max(min(capacity.step_rows, capacity.step_tokens), 1)
        self.allowed = stage.buffers.zeros(int(capacity.padded(rows)), grammar.words, watch=False)
        # The tokens that must follow those that each slot knew before this step; then -1.
        self.forced = stage.buffers.zeros(capacity.slots, capacity.drafts + 1)
        self._stage, self._grammar = stage, grammar
        self._executor = LLExecutor(torch.get_num_threads())
        self._matchers: dict[int, Any] = {}
        self._consumed = [0] * capacity.slots
        # A step adds at most `drafts + 1` tokens, and the drafts come after them.
        self._around = torch.arange(-capacity.drafts - 1, capacity.drafts, device=stage.device)

    def admit(self, admissions: Admissions) -> None:
        sequences = np.split(admissions.tokens, admissions.length.cumsum()[:-1])
        slots, prompts = admissions.slots.tolist(), admissions.prompt_length.tolist()
        for slot, prompt, tokens in zip(slots, prompts, sequences, strict=True):
            self._matchers[slot] = self._grammar.start(tokens[:prompt].tolist())
            self._matchers[slot].consume_tokens(tokens[prompt:].tolist())
            self._consumed[slot] = len(tokens)

    def look(self) -> Download:
        """To be called once the step's rows are decided, and before the model is launched."""
        state = self._stage.slots
        places = (state.length[:, None] + self._around).clamp(min=0)
        return Download(state.rows, state.length, state.tokens.gather(1, places))

    def post(self, seen: Download) -> None:
        """Send a mask for each logit row. This is a step's only wait for the device."""
        from llguidance import numpy as masks

        rows, lengths, around = seen.wait()
        allowed = np.zeros((int(rows.sum()), self._grammar.words), np.int32)
        forced, middle = np.full(self.forced.shape, -1, np.int32), self.forced.shape[1]
        plain, drafted, first = [], [], 0
        for slot in np.flatnonzero(rows).tolist():
            matcher, tokens, length = (
                self._matchers[slot],
                around[slot].tolist(),
                int(lengths[slot]),
            )
            matcher.consume_tokens(tokens[middle - length + self._consumed[slot] : middle])
            self._consumed[slot] = length
            if middle > 1:
                run = matcher.compute_ff_tokens()[:middle]
                forced[slot, : len(run)] = run
            if drafts := self._possible(matcher, tokens[middle : middle + rows[slot] - 1]):
                drafted.append((matcher, first, drafts))
            else:
                plain.append((matcher, first))
            first += int(rows[slot])
        if plain:
            masks.fill_next_token_bitmask_par(self._executor, plain, allowed)
        if drafted:
            masks.fill_next_token_bitmask_par_with_draft_tokens(self._executor, drafted, allowed)
        for matcher, row in (*plain, *(entry[:2] for entry in drafted)):
            if matcher.is_error():
                log.warning("The grammar has failed: %s", matcher.get_error().splitlines()[0])
                allowed[row] = 0
        upload_into(self.allowed[: len(allowed)], allowed)
        upload_into(self.forced, forced)

    def _possible(self, matcher: Any, drafts: list[int]) -> list[int]:
        """The drafts that could be accepted and followed. The rows after them are never used."""
        ends = [place for place, token in enumerate(drafts) if token in self._grammar.end_tokens]
        drafts = drafts[: min(ends, default=len(drafts))]
        return drafts and drafts[: matcher.validate_tokens(drafts)]
