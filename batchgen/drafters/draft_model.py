"""Drafts with a small model that draws with the target's own noise."""

import torch
from torch import Tensor

from batchgen.config import Capacity
from batchgen.device.batch import last_tokens, pack, spread
from batchgen.device.drafting import Proposal
from batchgen.device.slots import Slots
from batchgen.engine.plan import Plan
from batchgen.model.paged import PagedModel

# A prior that only ranks this drafter's drafts against others.
CHANCE_OF_ACCEPTANCE = 0.7


class ModelDrafter:
    """Its cache is its own, but uses the target's page numbers.

    It reads each prompt chunk in the same step as the target, so a shared page holds both
    models' keys and values.
    """

    def __init__(self, model: PagedModel, capacity: Capacity, context: int, exact: bool) -> None:
        self._model = model
        self._context = context
        self._exact = exact
        self._steps = torch.arange(capacity.drafts, device=model.device)
        self._computed = torch.zeros(capacity.slots, dtype=torch.int32, device=model.device)
        # The drafts that were fed after `_computed`, and -1 for those that weren't.
        self._guesses = self._computed.new_full((capacity.slots, capacity.drafts), -1)

    def admit(self, state: Slots, slots: Tensor) -> None:
        self._computed.index_copy_(0, slots, state.computed[slots])
        self._guesses.index_fill_(0, slots, -1)

    def propose(self, state: Slots, plan: Plan, live: Tensor, decoding: Tensor) -> Proposal:
        # Cached guesses stay valid for as long as they match the tokens that really came.
        came = state.tokens.gather(1, self._computed[:, None] + self._steps)
        right = (came == self._guesses).cumprod(1).sum(1, dtype=torch.int32)
        first = torch.minimum(self._computed + right, state.length - 1)
        known = state.length.where(decoding, state.computed).clamp(max=self._context)
        counts = (known - first).clamp(min=0) * live
        self._computed.copy_((first + counts).where(live, self._computed))
        self._guesses.fill_(-1)

        places = state.length[:, None] + self._steps
        wanted = decoding[:, None] & (places <= self._context) & (places + 1 < state.limit[:, None])
        tokens = torch.zeros_like(self._guesses)
        bound = plan.tokens + plan.sampling_slots
        for step in range(len(self._steps)):
            if step:
                first, counts = state.length + (step - 1), wanted[:, step].int()
                bound = plan.sampling_slots
                self._guesses[:, step - 1] = tokens[:, step - 1].where(wanted[:, step], -1)
            if self._exact and not counts.any():
                break
            tokens[:, step] = self._draw(state, first, counts, bound, wanted[:, step], plan)
            state.tokens.scatter_(1, places[:, step, None], tokens[:, step, None])
        return Proposal(tokens, CHANCE_OF_ACCEPTANCE ** (self._steps + 1) * wanted)

    def _draw(
        self, state: Slots, first: Tensor, counts: Tensor, bound: int, wanted: Tensor, plan: Plan
    ) -> Tensor:  # [slots] int32
        """Feed `counts` tokens from position `first`, and draw the next for the `wanted` slots."""
        fed = spread(counts, bound, self._exact)
        rows = spread(wanted.int(), plan.sampling_slots, self._exact)
        logits = self._model.forward(pack(state, first, fed), last_tokens(fed, rows))
        positions = (first + counts - state.prompt_length)[rows.slots].long()
        drawn = self._model.kernels.sample(logits, rows.slots, positions, state.sampling)
        return drawn[rows.start[:-1].clamp(max=len(drawn) - 1)].clamp(min=0)
