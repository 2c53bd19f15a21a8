"""Drafts with a head that takes a token and a hidden state, and gives the next of each.

EAGLE-3 heads, MTP heads and Gemma 4's assistant are of this kind.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from batchgen.device.context import StepContext
from batchgen.device.forward import Logits
from batchgen.drafters.base import Drafter, DrafterSpec
from batchgen.drafters.draft_model import Chain
from batchgen.drafters.head import Head, HeadPhases
from batchgen.engine.plan import Passes
from batchgen.model.paged import PagedModel

# At each position, the head reads the token that follows it.
SHIFT = 1


class HeadDrafter(Drafter):
    """The target's hidden states last only a step, so a head's cache is written in every step."""

    shift = SHIFT

    def __init__(self, ctx: StepContext, head: Head, target: PagedModel) -> None:
        self.name, self.aux_layers = head.name, head.aux_layers
        self.relative_cost = head.weights / target.weights.used
        self._ctx, self._head, self._phases = ctx, head, HeadPhases(ctx, head, target.dtype)
        self._chain = Chain(ctx, ctx.capacity.context, SHIFT)
        self.proposal = self._chain.proposal
        (self._mixed,) = ctx.token_buffers([head.width], target.dtype)

    def read_aux_states(self, states: Sequence[Tensor]) -> None:
        self._mixed[: len(states[0])] = self._head.mix(states)

    def after_acceptance(self, tokens: int) -> None:
        if self._head.cache.layers:
            self._phases.run(self._store, "store", tokens)

    def _store(self, tokens: int) -> None:
        """Write the head's KV. That of rejected drafts is overwritten before anything reads it."""
        work = self._ctx.slots.work
        batch = self._phases.batch(work.first, work.fed, tokens, self.shift)
        self._phases.store(batch, self._mixed[: len(batch.tokens)])

    def _begin_chains(self) -> Tensor:  # [slots] int64: the index of each last accepted token
        ctx, state = self._ctx, self._ctx.slots
        return ctx.kernels.begin_eagle_chains(
            self._chain.state, state.sequences, state.work, ctx.plan, ctx.capacity.context
        )


class ChainedDrafter(HeadDrafter):
    """A head without a cache reads the target's, and so stays at its position while it drafts."""

    def __init__(self, ctx: StepContext, head: Head, target: PagedModel) -> None:
        super().__init__(ctx, head, target)
        # Each slot's input to the next pass.
        self._hidden = ctx.buffers.zeros(ctx.capacity.slots, head.width, dtype=target.dtype)

    def run_passes(self, passes: Passes, slots: int) -> list[tuple[int, int]]:
        self._ctx.run(self._choose_slots)
        sizes: list[tuple[int, int]] = []
        while len(sizes) < passes.depth and (rows := self._chain.count_rows(slots)):
            self._phases.run(self._draw, "draw", rows)
            sizes.append((rows, rows))
        return sizes

    def _choose_slots(self) -> None:
        torch.index_select(self._mixed, 0, self._begin_chains(), out=self._hidden)

    def _draw(self, size: int) -> None:
        ctx, chain, moves = self._ctx, self._chain.state, bool(self._head.cache.layers)
        # Each slot that is drafting feeds one token, which is also its logit row.
        first = chain.first if moves else chain.first - chain.depth
        batch = self._phases.batch(first, chain.going, size, SHIFT)
        start, size = batch.query_start, len(batch.tokens)
        rows = ctx.kernels.logit_rows(
            start, start, chain.first, ctx.slots.prompt_length, size, SHIFT
        )
        if not moves:
            batch = batch._replace(tokens=self._chain.latest_tokens(rows))
        logits, hidden = self._phases.draw(batch, self._hidden.index_select(0, rows.slots))
        torch.index_select(hidden, 0, start[:-1].clamp(max=size - 1), out=self._hidden)
        self._chain.extend(Logits(logits, start, rows), self._head.ids)


def chained_spec(head: Head) -> DrafterSpec:
    """An entry of the head's cache depends on the next token, and so does a shared page's hash."""
    return DrafterSpec(
        lambda ctx, target: ChainedDrafter(ctx, head, target),
        [head.cache],
        page_lookahead=SHIFT * bool(head.cache.layers),
        shapes=head.shapes,
    )
