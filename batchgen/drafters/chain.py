"""The drafts of a model, which come one pass at a time and are drawn with the target's noise."""

import torch
from torch import Tensor

from batchgen.device.context import StepContext
from batchgen.device.forward import Logits
from batchgen.drafters.base import Proposal
from batchgen_kernels.draft_model import DEPTHS, LEVELS
from batchgen_kernels.step_state import ChainState

PRIOR_WEIGHT = 2.0


class Chain:
    """`context` is the longest sequence that the model can read, and `shift` is as in `pack`."""

    def __init__(self, stage: StepContext, context: int, shift: int = 0) -> None:
        prior = 0.3 + 0.65 * (torch.arange(LEVELS) + 0.5) / LEVELS
        prior = torch.cat([torch.zeros(1), prior.repeat(DEPTHS)])
        self.proposal = Proposal(stage, prior, PRIOR_WEIGHT)
        slots = stage.capacity.slots
        self.state = ChainState(*(stage.buffers.zeros(slots) for _ in ChainState._fields))
        self._stage, self._context, self._shift = stage, context, shift

    def extend(
        self,
        logits: Logits,  # a row for each slot that is going
        ids: Tensor | None = None,  # [columns] int32, rising: each column's token, if not its own
    ) -> None:
        """Draw a draft for each of those slots, and put it after the slot's tokens."""
        kernels, slots, rows = self._stage.kernels, self._stage.slots, logits.rows
        drawn, probability = kernels.sample_draft(
            logits.values, rows.slots, rows.positions, slots.sampling, ids
        )
        state = (self.state, self.proposal.proposed, slots.sequences)
        kernels.extend_chains(
            drawn, probability, logits.logit_start, *state, self._context, self._shift
        )
