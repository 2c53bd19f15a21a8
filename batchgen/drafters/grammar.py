"""Drafts the tokens that a grammar leaves no choice about."""

import torch

from batchgen.device.context import StepContext
from batchgen.drafters.base import Drafter, Proposal

PRIOR_WEIGHT = 8.0


class GrammarDrafter(Drafter):
    """The host found the forced tokens before this step ran, so the step's own are skipped."""

    name = "grammar"

    def __init__(self, ctx: StepContext) -> None:
        self.proposal = Proposal(ctx, torch.ones(2), PRIOR_WEIGHT)
        self._ctx, self._forced = ctx, ctx.slots.forced

    def after_acceptance(self, tokens: int) -> None:
        self._ctx.run(self._propose)

    def _propose(self) -> None:
        state, width = self._ctx.slots, self._forced.shape[1]
        indices = state.work.counts[:, None] + torch.arange(width - 1, device=state.device)
        left = self._forced.gather(1, indices.clamp(max=width - 1))
        self.proposal.tokens.copy_(left.clamp(min=0))
        self.proposal.buckets.copy_((left >= 0) & (indices < width) & state.work.decoding[:, None])
