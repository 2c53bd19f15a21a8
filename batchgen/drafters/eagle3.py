"""Drafts with an EAGLE-3 head."""

from collections.abc import Sequence

import torch
from torch import Tensor

from batchgen.device.batch import Ragged, pack
from batchgen.device.drafting import Drafter
from batchgen.device.stage import Stage
from batchgen.drafters.chain import Chain
from batchgen.engine.plan import Plan
from batchgen.model.attention import Batch
from batchgen.model.eagle3 import Eagle3Head
from batchgen.model.paged import PagedModel


class Eagle3Drafter(Drafter):
    """The target's hidden states last only a step, so the head's cache is written in every step.

    A position's entry depends on the next token too, and so does the hash of a shared page.
    """

    name = "eagle3"

    def __init__(self, stage: Stage, head: Eagle3Head, target: PagedModel) -> None:
        self.taps, self.size = head.taps, head.weights / target.weights.used
        self._stage, self._head = stage, head
        self._chain = Chain(stage, stage.capacity.context)
        self.proposal = self._chain.proposal
        (self._mixed,) = stage.token_buffers([head.width], target.dtype)
        # Each slot's input to the next pass.
        self._hidden = stage.buffers.zeros(stage.capacity.slots, head.width, dtype=target.dtype)
        stage.watch(head.cache)

    def read(self, tapped: Sequence[Tensor]) -> None:
        self._mixed[: len(tapped[0])] = self._head.mix(tapped)

    def follow(self, tokens: int) -> None:
        self._stage.run(self._store, tokens)

    def run_passes(self, plan: Plan) -> tuple[tuple[int, int], ...]:
        stage, loads = self._stage, []
        rows = stage.size(min(plan.sampling_slots, plan.passes.slots), stage.capacity.slots)
        stage.run(self._choose_slots)
        for _ in range(plan.passes.depth if plan.sampling_slots else 0):
            if not stage.overlap and not (rows := int(self._chain.going.sum())):
                break
            stage.run(self._draw, rows)
            loads.append((rows, rows))
        return tuple(loads)

    def _store(self, tokens: int) -> None:
        """Entries for rejected drafts are wrong, and are rewritten before anything reads them."""
        state = self._stage.slots
        batch = self._pack(state.first, self._stage.spread(state.fed, tokens))
        self._head.store(batch, self._mixed[: len(batch.tokens)])

    def _choose_slots(self) -> None:
        state = self._stage.slots
        last_accepted = state.fed.cumsum(0) - state.fed + (state.computed - 1 - state.first)
        self._hidden.copy_(self._mixed[last_accepted * state.decoding])
        self._chain.begin(state.decoding & (state.decoding.cumsum(0) <= self._stage.pass_slots))

    def _draw(self, size: int) -> None:
        chain, state = self._chain, self._stage.slots
        rows = self._stage.spread(chain.going, size)
        batch = self._pack(state.length - 2 + chain.depth, rows)
        logits, hidden = self._head.forward(batch, self._hidden[rows.slots])
        self._hidden.copy_(hidden[rows.start[:-1].clamp(max=len(hidden) - 1)])
        chain.extend(logits, rows)

    def _pack(self, first: Tensor, fed: Ragged) -> Batch:
        state = self._stage.slots
        batch = pack(state, first, fed)
        following = state.tokens[fed.slots, batch.positions + 1]
        return batch._replace(tokens=torch.where(fed.real, following, 0))
