"""Drafts with an EAGLE-3 head."""

from collections.abc import Sequence

import torch
from torch import Tensor

from batchgen.device.batch import Logits, lay_out, pack
from batchgen.device.drafting import Drafter
from batchgen.device.stage import Stage
from batchgen.drafters.chain import Chain
from batchgen.engine.plan import Plan
from batchgen.model.eagle3 import Eagle3Head
from batchgen.model.paged import PagedModel

# At each position, the head reads the token that follows it.
PEEK = 1


class Eagle3Drafter(Drafter):
    """The target's hidden states last only a step, so the head's cache is written in every step.

    A position's entry depends on the next token too, and so does the hash of a shared page.
    """

    name = "eagle3"

    def __init__(self, stage: Stage, head: Eagle3Head, target: PagedModel) -> None:
        self.taps, self.size = head.taps, head.weights / target.weights.used
        self._stage, self._head = stage, head
        self._chain = Chain(stage, stage.capacity.context, PEEK)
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
            if not stage.overlap and not (rows := int(self._chain.state.going.sum())):
                break
            stage.run(self._draw, rows)
            loads.append((rows, rows))
        return tuple(loads)

    def _store(self, tokens: int) -> None:
        """Entries for rejected drafts are wrong, and are rewritten before anything reads them."""
        stage, work = self._stage, self._stage.slots.work
        batch = pack(stage, work.first, lay_out(stage, work.fed, tokens), PEEK)
        self._head.store(batch, self._mixed[: len(batch.tokens)])

    def _choose_slots(self) -> None:
        stage, state = self._stage, self._stage.slots
        last_accepted = stage.kernels.begin_head(
            self._chain.state, state.sequences, state.work, stage.orders, stage.capacity.context
        )
        torch.index_select(self._mixed, 0, last_accepted, out=self._hidden)

    def _draw(self, size: int) -> None:
        stage, chain = self._stage, self._chain.state
        # Each slot that is going feeds one token, which is also its logit row.
        fed = lay_out(stage, chain.going, size)
        rows = stage.kernels.logit_rows(
            fed.start, fed.start, chain.first, stage.slots.prompt_length, fed.size, PEEK
        )
        batch = pack(stage, chain.first, fed, PEEK)
        logits, hidden = self._head.forward(batch, self._hidden.index_select(0, rows.slots))
        torch.index_select(hidden, 0, fed.start[:-1].clamp(max=fed.size - 1), out=self._hidden)
        self._chain.extend(Logits(logits, fed.start, rows), self._head.ids)
