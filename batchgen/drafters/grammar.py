"""Drafts the tokens that a grammar leaves no choice about."""

import torch

from batchgen.device.context import StepContext
from batchgen.device.grammar import Guide
from batchgen.drafters.base import Drafter, Proposal

PRIOR_WEIGHT = 8.0


class ForcedDrafter(Drafter):
    """The host found the run before this step's tokens came, so those are taken off its front."""

    name = "grammar"

    def __init__(self, stage: StepContext, guide: Guide) -> None:
        self.proposal = Proposal(stage, torch.ones(2), PRIOR_WEIGHT)
        self._stage, self._forced = stage, guide.forced

    def follow(self, tokens: int) -> None:
        self._stage.run(self._propose)

    def _propose(self) -> None:
        state, width = self._stage.slots, self._forced.shape[1]
        places = state.counts[:, None] + torch.arange(width - 1, device=state.device)
        left = self._forced.gather(1, places.clamp(max=width - 1))
        self.proposal.tokens.copy_(left.clamp(min=0))
        self.proposal.buckets.copy_((left >= 0) & (places < width) & state.decoding[:, None])
