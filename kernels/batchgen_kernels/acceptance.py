"""References for speculative decoding: allotting drafts, accepting them, and calibration."""

from typing import NamedTuple

import torch
from torch import Tensor

from batchgen_kernels.step_state import Chosen, Proposed, Report, Sequences, StepPlan, Work

# Past this many tries of a bucket, older ones fade, so a table that learns is trusted more.
MEMORY = 4000.0


def allot_drafts(
    plan: StepPlan, sequences: Sequences, chosen: Chosen, work: Work, report: Report
) -> None:
    """Set `first`, `fed` and `rows` of the work, and report the drafts among the fed tokens.

    `computed` gains the known tokens that are fed. Only a slot that reaches the last of them
    samples, and may have drafts.
    """
    _, length, computed, limit = sequences
    # A slot that finished in a step that the host has yet to collect sits this one out.
    feed = plan.feed * (length < limit)
    work.first.copy_(computed)
    computed += feed
    sampling = (feed > 0) & (computed == length)
    if most := chosen.confidence.shape[1]:
        reached = torch.arange(most, device=feed.device) < plan.max_draft_len
        eligible = chosen.confidence * sampling[:, None] * reached
        report.verified.copy_(_most_confident(eligible, plan.drafts))
        report.source.copy_(chosen.source)
        feed, sampling = feed + report.verified, sampling + report.verified
    work.fed.copy_(feed)
    work.num_logits.copy_(sampling)


def _most_confident(
    confidence: Tensor,  # [slots, drafts]
    total: Tensor,  # []
) -> Tensor:  # [slots] int32
    """Share `total` among the most confident drafts. Ties go to the first slot and draft."""
    flat = confidence.flatten()
    within = torch.arange(len(flat), device=flat.device) < total
    granted = torch.empty_like(within).scatter_(
        0, flat.argsort(descending=True, stable=True), within
    )
    return (granted & (flat > 0)).view_as(confidence).sum(1, dtype=torch.int32)


def accept(
    sampled: Tensor,  # [rows] int32: the target's tokens
    logprobs: Tensor | None,  # [rows] float32, if the report has room for them
    logit_start: Tensor,  # [slots + 1] int32: a slot has one row, and one more for each draft
    end_tokens: Tensor,  # [ends] int32
    sequences: Sequences,
    work: Work,
    report: Report,
) -> None:
    """Append the target's tokens to each slot for as long as its drafts foretold them.

    An end token or the limit cuts the run short and finishes the slot. `computed` loses the
    rejected drafts. The new tokens are reported, and the work gets `counts` and `decoding`.
    """
    tokens, length, computed, limit = sequences
    rows = logit_start.diff()[:, None]
    steps = torch.arange(report.tokens.shape[1], device=sampled.device)
    own_rows = (logit_start[:-1, None] + steps).clamp(max=len(sampled) - 1)
    picked = sampled[own_rows]
    places = length[:, None] + steps
    drafts = tokens.gather(1, places.clamp(max=tokens.shape[1] - 1))
    ended = torch.isin(picked, end_tokens)
    goes_on = (picked == drafts) & ~ended & (steps + 1 < rows) & (places + 1 < limit[:, None])
    count = torch.minimum(goes_on.cumprod(1).sum(1) + 1, rows[:, 0]).int()
    kept, advanced = steps < count[:, None], count > 0

    tokens[kept.nonzero()[:, 0], places[kept]] = picked[kept]
    length += count
    computed.copy_(torch.where(advanced, length - 1, computed))
    limit.copy_(torch.where((ended & kept).any(1), length, limit))
    work.counts.copy_(count)
    work.decoding.copy_(advanced & (length < limit))
    report.counts.copy_(count)
    report.tokens.copy_(picked * kept)
    if logprobs is not None and report.logprobs is not None:
        report.logprobs.copy_(logprobs[own_rows].where(kept, 0))


class Tallies(NamedTuple):
    """One drafter's record with each bucket of draft. The tensors are [buckets] float32."""

    tries: Tensor
    hits: Tensor
    chance: Tensor  # how often a draft is right when those before it are
    prior_hits: Tensor  # of `prior_tries` imagined ones, which stand in until there are real ones
    prior_tries: float


def calibrate(proposed: Proposed, tallies: Tallies, report: Report) -> None:
    """Count the drafts against the step's new tokens, update `chance`, and clear their buckets.

    A draft need not have been verified, so a drafter that gets no budget is still measured.
    """
    tries, hits, chance, prior_hits, prior_tries = tallies
    steps = torch.arange(proposed.tokens.shape[1], device=tries.device)
    right = proposed.tokens == report.tokens[:, :-1]
    reached = steps <= right.cumprod(1).sum(1, keepdim=True)
    tried = reached & (steps < report.counts[:, None]) & (proposed.buckets > 0)
    fading = MEMORY / tries.clamp(min=MEMORY)
    for tally, events in ((tries, tried), (hits, tried & right)):
        tally.mul_(fading).index_add_(0, proposed.buckets.flatten(), events.flatten().float())
    torch.div(hits + prior_hits, tries + prior_tries, out=chance)
    proposed.buckets.zero_()


def choose_drafts(
    drafter: int,
    proposed: Proposed,
    chance: Tensor,  # [buckets] float32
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
    drafts, confidence = proposed.tokens, chance[proposed.buckets].cumprod(1) * useful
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
