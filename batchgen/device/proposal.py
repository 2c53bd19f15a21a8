"""A drafter's drafts, with confidences that are calibrated against the tokens that came."""

import torch
from torch import Tensor

from batchgen.device.stage import Stage
from batchgen_kernels.proposals import Tallies
from batchgen_kernels.step_state import Proposed, Report


class Proposal:
    """A drafter sorts its drafts into kinds, and each kind's hits are counted. Kind 0 is no draft.

    `prior` is each kind's chance before any count, and is worth `weight` tries.
    """

    def __init__(self, stage: Stage, prior: Tensor, weight: float) -> None:
        shape = (stage.capacity.slots, stage.capacity.drafts)
        self.tokens, self.kinds = stage.buffers.zeros(*shape), stage.buffers.zeros(*shape)
        self.proposed = Proposed(self.tokens, self.kinds)
        tries, hits, chance = stage.buffers.zeros(3, len(prior), dtype=torch.float32)
        prior_hits = (weight * prior * (torch.arange(len(prior)) > 0)).to(stage.device)
        self._tallies = Tallies(tries, hits, chance, prior_hits, weight)
        self._stage = stage

    def chance(self) -> Tensor:  # [kinds] float32
        """How often a draft is right when those before it are, as of the last `settle`."""
        return self._tallies.chance

    def settle(self, report: Report) -> None:
        """Count the drafts against a step's new tokens, and clear them."""
        self._stage.kernels.settle(self.proposed, self._tallies, report)

    def offer(self, drafter: int, report: Report) -> None:
        """Give the drafts to each slot for which no earlier drafter has more promising ones."""
        state = self._stage.slots
        self._stage.kernels.choose(
            drafter, self.proposed, self.chance(), state.sequences, state.work, state.chosen, report
        )
