"""The references of the kernels that calibrate each drafter, and choose among their drafts."""

from typing import NamedTuple

import torch
from torch import Tensor

from batchgen_kernels.step_state import Chosen, Proposed, Report, Sequences, Work

# Past this many tries of a kind, older ones fade, so a table that learns is trusted more.
MEMORY = 4000.0


class Tallies(NamedTuple):
    """One drafter's record with each kind of draft. The tensors are [kinds] float32."""

    tries: Tensor
    hits: Tensor
    chance: Tensor  # how often a draft is right when those before it are
    prior_hits: Tensor  # of `prior_tries` imagined ones, which stand in until there are real ones
    prior_tries: float


def settle(proposed: Proposed, tallies: Tallies, report: Report) -> None:
    """Count the drafts against the step's new tokens, update `chance`, and clear their kinds.

    A draft need not have been verified, so a drafter that gets no budget is still measured.
    """
    tries, hits, chance, prior_hits, prior_tries = tallies
    steps = torch.arange(proposed.tokens.shape[1], device=tries.device)
    right = proposed.tokens == report.tokens[:, :-1]
    reached = steps <= right.cumprod(1).sum(1, keepdim=True)
    tried = reached & (steps < report.counts[:, None]) & (proposed.kinds > 0)
    fading = MEMORY / tries.clamp(min=MEMORY)
    for tally, events in ((tries, tried), (hits, tried & right)):
        tally.mul_(fading).index_add_(0, proposed.kinds.flatten(), events.flatten().float())
    torch.div(hits + prior_hits, tries + prior_tries, out=chance)
    proposed.kinds.zero_()


def choose(
    drafter: int,
    proposed: Proposed,
    chance: Tensor,  # [kinds] float32
    sequences: Sequences,
    work: Work,
    chosen: Chosen,
    report: Report,
) -> None:
    """Report a drafter's confidence, and put its drafts after each slot's known tokens.

    Drafter 0 must come first. A later one replaces a slot's drafts only if it expects more of its
    own to be accepted.
    """
    tokens, length, _, limit = sequences
    places = length[:, None] + torch.arange(proposed.tokens.shape[1], device=length.device)
    # The target adds a token of its own, so a draft of the last allowed token would save nothing.
    useful = work.decoding[:, None] & (places + 1 < limit[:, None])
    drafts, confidence = proposed.tokens, chance[proposed.kinds].cumprod(1) * useful
    report.confidence[:, drafter] = confidence
    if drafter:
        better = confidence.sum(1, keepdim=True) > chosen.confidence.sum(1, keepdim=True)
        drafts = drafts.where(better, tokens.gather(1, places))
        confidence = confidence.where(better, chosen.confidence)
        chosen.source.masked_fill_(better[:, 0], drafter)
    else:
        chosen.source.zero_()
    tokens.scatter_(1, places, drafts)
    chosen.confidence.copy_(confidence)
