"""References for speculative decoding: allotting drafts, accepting them, and calibration."""

from typing import NamedTuple

import torch
from torch import Tensor

from batchgen_kernels.step_state import Chosen, Proposed, Report, Sequences, StepPlan, Work

# A bucket's counts decay once it has this many tries, so that they track a drafter that improves.
MAX_TRIES = 4000.0


def allot_drafts(
    plan: StepPlan, sequences: Sequences, chosen: Chosen, work: Work, report: Report
) -> None:
    """Begin a step: decide what each slot feeds, and allot the draft budget among the slots.

    It sets `first`, `fed` and `num_logits` of `work`, and `verified` and `source` of `report`, and
    advances `computed`. Only a slot that feeds its last known token samples and can get drafts.
    """
    _, length, computed, limit = sequences
    # The host plans ahead, so its plan may include a slot that has finished. That feeds nothing.
    feed = plan.feed * (length < limit)
    work.first.copy_(computed)
    computed += feed
    sampling = (feed > 0) & (computed == length)
    if max_drafts := chosen.confidence.shape[1]:
        allowed = torch.arange(max_drafts, device=feed.device) < plan.max_draft_len
        eligible = chosen.confidence * sampling[:, None] * allowed
        report.verified.copy_(_most_confident(eligible, plan.drafts))
        report.source.copy_(chosen.source)
        feed, sampling = feed + report.verified, sampling + report.verified
    work.fed.copy_(feed)
    work.num_logits.copy_(sampling)


def _most_confident(
    confidence: Tensor,  # [slots, drafts]
    total: Tensor,  # []
) -> Tensor:  # [slots] int32
    """Count each slot's drafts among the `total` most confident. Ties go to the earlier draft."""
    flat = confidence.flatten()
    within = torch.arange(len(flat), device=flat.device) < total
    allotted = torch.empty_like(within).scatter_(
        0, flat.argsort(descending=True, stable=True), within
    )
    return (allotted & (flat > 0)).view_as(confidence).sum(1, dtype=torch.int32)


def accept(
    sampled: Tensor,  # [rows] int32: the token that the target model sampled from each logit row
    logprobs: Tensor | None,  # [rows] float32, if `report.logprobs` is set
    logit_start: Tensor,  # [slots + 1] int32: the prefix sums of `work.num_logits`
    end_tokens: Tensor,  # [ends] int32
    sequences: Sequences,
    work: Work,
    report: Report,
) -> None:
    """Append each slot's sampled tokens, up to and including the first that is not its draft.

    An end token or the length limit stops sooner and finishes the slot. `computed` is rolled back
    over rejected drafts. The new tokens go to `report`, and `work` gets `counts` and `decoding`.
    """
    tokens, length, computed, limit = sequences
    rows = logit_start.diff()[:, None]
    depth = torch.arange(report.tokens.shape[1], device=sampled.device)
    own_rows = (logit_start[:-1, None] + depth).clamp(max=len(sampled) - 1)
    picked = sampled[own_rows]
    positions = length[:, None] + depth
    drafts = tokens.gather(1, positions.clamp(max=tokens.shape[1] - 1))
    ended = torch.isin(picked, end_tokens)
    goes_on = (picked == drafts) & ~ended & (depth + 1 < rows) & (positions + 1 < limit[:, None])
    count = torch.minimum(goes_on.cumprod(1).sum(1) + 1, rows[:, 0]).int()
    kept, advanced = depth < count[:, None], count > 0

    tokens[kept.nonzero()[:, 0], positions[kept]] = picked[kept]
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
    """How often one drafter's drafts were right, by confidence bucket. All [buckets] float32."""

    tries: Tensor
    hits: Tensor
    chance: Tensor  # the estimated chance that a draft is right, if those before it are
    prior_hits: Tensor  # the prior, as pseudo-counts: this many hits in `prior_tries` tries
    prior_tries: float


def calibrate(proposed: Proposed, tallies: Tallies, report: Report) -> None:
    """Score the last drafts against the step's new tokens, update `tallies`, and clear the drafts.

    Drafts that were not verified count too, so a drafter that gets no budget is still measured.
    """
    tries, hits, chance, prior_hits, prior_tries = tallies
    depth = torch.arange(proposed.tokens.shape[1], device=tries.device)
    right = proposed.tokens == report.tokens[:, :-1]
    reached = depth <= right.cumprod(1).sum(1, keepdim=True)
    tried = reached & (depth < report.counts[:, None]) & (proposed.buckets > 0)
    decay = MAX_TRIES / tries.clamp(min=MAX_TRIES)
    for tally, events in ((tries, tried), (hits, tried & right)):
        tally.mul_(decay).index_add_(0, proposed.buckets.flatten(), events.flatten().float())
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
    """Report a drafter's confidences, and write its drafts after each slot's known tokens.

    Call it for drafter 0 first. A later drafter replaces a slot's drafts only if its own have a
    higher sum of confidences, which is the expected number of accepted drafts.
    """
    tokens, length, _, limit = sequences
    positions = length[:, None] + torch.arange(proposed.tokens.shape[1], device=length.device)
    # The target always samples one token itself, so drafting the last allowed token saves nothing.
    useful = work.decoding[:, None] & (positions + 1 < limit[:, None])
    drafts, confidence = proposed.tokens, chance[proposed.buckets].cumprod(1) * useful
    report.confidence[:, drafter] = confidence
    if drafter:
        better = confidence.sum(1, keepdim=True) > chosen.confidence.sum(1, keepdim=True)
        drafts = drafts.where(better, tokens.gather(1, positions))
        confidence = confidence.where(better, chosen.confidence)
        chosen.source.masked_fill_(better[:, 0], drafter)
    else:
        chosen.source.zero_()
    tokens.scatter_(1, positions, drafts)
    chosen.confidence.copy_(confidence)
