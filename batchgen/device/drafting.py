"""The drafter protocol, and the choice among drafts."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from batchgen.device.slots import Slots
from batchgen.engine.plan import Plan


class Proposal(NamedTuple):
    tokens: Tensor  # [slots, drafts] int32: what may follow each slot's known tokens
    confidence: Tensor  # [slots, drafts] float32, never rising along a row; 0 for no draft


class Drafter(Protocol):
    """Runs at the end of a step and, like the step, never waits on the host."""

    def admit(self, state: Slots, slots: Tensor) -> None:
        """These slots have new requests."""

    def propose(self, state: Slots, plan: Plan, live: Tensor, decoding: Tensor) -> Proposal:
        """Draft for the `decoding` slots. `live` has every slot that the step fed."""


def store_drafts(state: Slots, proposals: Sequence[Proposal], decoding: Tensor) -> None:
    """Put each slot's most promising proposal after its known tokens."""
    tokens, confidence = proposals[0]
    for other in proposals[1:]:
        better = other.confidence.sum(1, keepdim=True) > confidence.sum(1, keepdim=True)
        tokens = other.tokens.where(better, tokens)
        confidence = other.confidence.where(better, confidence)
    places = state.length[:, None] + torch.arange(tokens.shape[1], device=state.device)
    state.tokens.scatter_(1, places, tokens)
    # The target adds a token of its own, so a draft of the last allowed token would save nothing.
    useful = decoding[:, None] & (places + 1 < state.limit[:, None])
    state.confidence.copy_(confidence * useful)


def grant_drafts(
    confidence: Tensor,  # [slots, drafts]
    total: int,
) -> Tensor:  # [slots] int32
    """Share `total` among the most confident drafts. A stable sort keeps each slot's in order."""
    flat = confidence.flatten()
    best = flat.argsort(descending=True, stable=True)[:total]
    granted = torch.zeros_like(flat, dtype=torch.bool).index_fill_(0, best, True) & (flat > 0)
    return granted.view_as(confidence).sum(1, dtype=torch.int32)
