"""The reference of the kernels that begin a step: what each slot feeds, drafts included."""

import torch
from torch import Tensor

from batchgen_kernels.step_state import Chosen, Orders, Report, Sequences, Work


def grant(orders: Orders, sequences: Sequences, chosen: Chosen, work: Work, report: Report) -> None:
    """Set `first`, `fed` and `rows` of the work, and report the drafts among the fed tokens.

    `computed` gains the known tokens that are fed. Only a slot that reaches the last of them
    samples, and may have drafts.
    """
    _, length, computed, limit = sequences
    # A slot that finished in a step that the host has yet to collect sits this one out.
    feed = orders.feed * (length < limit)
    work.first.copy_(computed)
    computed += feed
    sampling = (feed > 0) & (computed == length)
    if most := chosen.confidence.shape[1]:
        reached = torch.arange(most, device=feed.device) < orders.reach
        eligible = chosen.confidence * sampling[:, None] * reached
        report.verified.copy_(_most_confident(eligible, orders.drafts))
        report.source.copy_(chosen.source)
        feed, sampling = feed + report.verified, sampling + report.verified
    work.fed.copy_(feed)
    work.rows.copy_(sampling)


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
