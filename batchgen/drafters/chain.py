"""The drafts of a model, which come one pass at a time and are drawn with the target's noise."""

import torch
from torch import Tensor

from batchgen.device.batch import Ragged
from batchgen.device.proposal import Proposal
from batchgen.device.stage import Stage

# A draft's kind is its depth, and the probability that the drafter itself gave it.
DEPTHS, LEVELS = 4, 8
PRIOR_WEIGHT = 2.0


class Chain:
    """`context` is the longest sequence that the model can read."""

    def __init__(self, stage: Stage, context: int) -> None:
        prior = 0.3 + 0.65 * (torch.arange(LEVELS) + 0.5) / LEVELS
        prior = torch.cat([torch.zeros(1), prior.repeat(DEPTHS)])
        self.proposal = Proposal(stage, prior, PRIOR_WEIGHT)
        self.going = stage.buffers.zeros(stage.capacity.slots, dtype=torch.bool)
        self.depth = stage.buffers.zeros(1)  # drafts so far
        self._stage = stage
        self._context = context

    def begin(self, ready: Tensor) -> None:
        self.depth.zero_()
        self.going.copy_(ready & self._has_room())

    def extend(
        self,
        logits: Tensor,  # [rows, vocab]
        rows: Ragged,  # one for each slot that is going
    ) -> None:
        """Draw a draft for each of those slots, and put it after the slot's tokens."""
        state = self._stage.slots
        places = state.length + self.depth
        positions = (places - state.prompt_length)[rows.slots].long()
        drawn = self._stage.kernels.sample(logits, rows.slots, positions, state.sampling)
        drawn = drawn.clamp(min=0)
        chance = logits.softmax(1).gather(1, drawn[:, None].long())[:, 0].float().nan_to_num()
        level = (chance * LEVELS).int().clamp(max=LEVELS - 1)
        kinds = 1 + self.depth.clamp(max=DEPTHS - 1) * LEVELS + level

        own_row = rows.start[:-1].clamp(max=len(drawn) - 1)
        tokens = (drawn[own_row] * self.going)[:, None]
        column = self.depth.long().expand_as(tokens)
        self.proposal.tokens.scatter_(1, column, tokens)
        self.proposal.kinds.scatter_(1, column, (kinds[own_row] * self.going)[:, None])
        state.tokens.scatter_(1, places[:, None].long(), tokens)
        self.depth += 1
        self.going &= self._has_room()

    def _has_room(self) -> Tensor:
        state = self._stage.slots
        places = state.length + self.depth
        return (places <= self._context) & (places + 1 < state.limit)
