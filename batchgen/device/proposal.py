"""A drafter's drafts, with confidences that are calibrated against the tokens that came."""

import torch
from torch import Tensor

from batchgen.device.stage import Stage

# Past this many tries of a kind, older ones fade, so a table that learns is trusted more.
MEMORY = 4000.0


class Proposal:
    """A drafter sorts its drafts into kinds, and each kind's hits are counted. Kind 0 is no draft.

    `prior` is each kind's chance before any count, and is worth `weight` tries.
    """

    def __init__(self, stage: Stage, prior: Tensor, weight: float) -> None:
        shape = (stage.capacity.slots, stage.capacity.drafts)
        self.tokens, self.kinds = stage.buffers.zeros(*shape), stage.buffers.zeros(*shape)
        self._tries, self._hits = stage.buffers.zeros(2, len(prior), dtype=torch.float32)
        self._prior_hits = (weight * prior * (torch.arange(len(prior)) > 0)).to(stage.device)
        self._weight = weight

    def chance(self) -> Tensor:  # [kinds] float32
        """How often a draft is right when those before it are."""
        return (self._hits + self._prior_hits) / (self._tries + self._weight)

    def confidence(self) -> Tensor:  # [slots, drafts] float32
        return self.chance()[self.kinds].cumprod(1)

    def settle(
        self,
        counts: Tensor,  # [slots]
        came: Tensor,  # [slots, drafts + 1]
    ) -> None:
        """Count the drafts against a step's tokens, and clear them.

        A draft need not have been verified, so a drafter that gets no budget is still measured.
        """
        steps = torch.arange(self.tokens.shape[1], device=counts.device)
        right = self.tokens == came[:, :-1]
        reached = steps <= right.cumprod(1).sum(1, keepdim=True)
        tried = reached & (steps < counts[:, None]) & (self.kinds > 0)
        fading = MEMORY / self._tries.clamp(min=MEMORY)
        for tally, events in ((self._tries, tried), (self._hits, tried & right)):
            tally.mul_(fading).index_add_(0, self.kinds.flatten(), events.flatten().float())
        self.kinds.zero_()
