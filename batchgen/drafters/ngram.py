"""Drafts by finding a request's last tokens earlier in the same request."""

import torch
from torch import Tensor

from batchgen.device.drafting import Proposal
from batchgen.device.slots import Slots
from batchgen.engine.plan import Plan
from batchgen_kernels import Kernels


class NgramDrafter:
    def __init__(self, kernels: Kernels, drafts: int, shortest_match: int) -> None:
        self._kernels = kernels
        self._drafts = drafts
        self._shortest_match = shortest_match

    def admit(self, state: Slots, slots: Tensor) -> None:
        """Lookup keeps nothing between steps."""

    def propose(self, state: Slots, plan: Plan, live: Tensor, decoding: Tensor) -> Proposal:
        tokens, match = self._kernels.lookup(state.tokens, state.length * decoding, self._drafts)
        # A prior that only ranks drafts: a match of m tokens goes on with odds of m to 2.
        matched = match[:, None] + torch.arange(self._drafts, device=state.device)
        confidence = (matched / (matched + 2)).cumprod(1)
        return Proposal(tokens, confidence * (match >= self._shortest_match)[:, None])
