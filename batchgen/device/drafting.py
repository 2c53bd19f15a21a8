"""The drafter protocol, and the choice among drafts."""

from collections.abc import Sequence

import torch
from torch import Tensor

from batchgen.device.proposal import Proposal
from batchgen.device.slots import Slots
from batchgen.engine.plan import Plan


class Drafter:
    """Fills in its proposal for the next step. Like the step, it never waits on the host.

    The methods are in the order of their calls, and a drafter has only those that it needs.
    """

    name: str
    proposal: Proposal
    taps: Sequence[int] = ()  # the target's layers whose inputs it reads
    size: float | None = None  # of a model, as a share of the target
    reads_lazily: bool = False

    def admit(self, slots: Tensor, new_pages: Tensor) -> None:
        """These slots have new requests, and these [slot, place, page] rows are new."""

    def read(self, tapped: Sequence[Tensor]) -> None:
        """Take the target's hidden states, within the phase that computes them."""

    def follow(self, tokens: int) -> None:
        """Do what every step needs once its tokens are accepted. `tokens` is the step's size."""

    def run_passes(self, plan: Plan) -> tuple[tuple[int, int], ...]:
        """Do the work that the budget can pause. Return each pass's tokens and logit rows."""
        return ()

    def behind(self) -> Tensor | int:
        """Each slot's known tokens that it has yet to read."""
        return 0


def choose_drafts(state: Slots, proposals: Sequence[Proposal]) -> Tensor:
    """Put each slot's most promising proposal after its known tokens.

    Return the confidence of all, as [slots, drafters, drafts].
    """
    places = state.length[:, None] + torch.arange(state.confidence.shape[1], device=state.device)
    # The target adds a token of its own, so a draft of the last allowed token would save nothing.
    useful = state.decoding[:, None] & (places + 1 < state.limit[:, None])
    confidence = torch.stack([proposal.confidence() * useful for proposal in proposals], 1)
    best = confidence.sum(2).argmax(1)
    chosen = best[:, None, None].expand(-1, 1, places.shape[1])
    tokens = torch.stack([proposal.tokens for proposal in proposals], 1)
    state.tokens.scatter_(1, places, tokens.gather(1, chosen)[:, 0])
    state.confidence.copy_(confidence.gather(1, chosen)[:, 0])
    state.source.copy_(best)
    return confidence


def grant_drafts(
    confidence: Tensor,  # [slots, drafts]
    total: Tensor,  # []
) -> Tensor:  # [slots] int32
    """Share `total` among the most confident drafts. A stable sort keeps each slot's in order."""
    flat = confidence.flatten()
    within = torch.arange(len(flat), device=flat.device) < total
    granted = torch.empty_like(within).scatter_(
        0, flat.argsort(descending=True, stable=True), within
    )
    return (granted & (flat > 0)).view_as(confidence).sum(1, dtype=torch.int32)
