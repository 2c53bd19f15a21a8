"""Autoregressive drafts: one token for each pass, sampled with the target's own noise."""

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

    def __init__(self, ctx: StepContext, context: int, shift: int = 0) -> None:
        prior = 0.3 + 0.65 * (torch.arange(LEVELS) + 0.5) / LEVELS
        prior = torch.cat([torch.zeros(1), prior.repeat(DEPTHS)])
        self.proposal = Proposal(ctx, prior, PRIOR_WEIGHT)
        slots = ctx.capacity.slots
        self.state = ChainState(*(ctx.buffers.zeros(slots) for _ in ChainState._fields))
        self._ctx, self._context, self._shift = ctx, context, shift

    def extend(
        self,
        logits: Logits,  # a logit row for each slot that is drafting
        ids: Tensor | None = None,  # [columns] int32, rising: the tokens of a reduced vocabulary
    ) -> None:
        """Draw a draft for each of those slots, and put it after the slot's tokens."""
        kernels, slots, rows = self._ctx.kernels, self._ctx.slots, logits.rows
        drawn, probability = kernels.sample_draft(
            logits.values, rows.slots, rows.positions, slots.sampling, ids
        )
        state = (self.state, self.proposal.proposed, slots.sequences)
        kernels.extend_chains(
            drawn, probability, logits.logit_start, *state, self._context, self._shift
        )
