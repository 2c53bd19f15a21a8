"""The reference of the acceptance kernel."""

import torch
from torch import Tensor

from batchgen_kernels.step_state import Report, Sequences, Work


def accept(
    sampled: Tensor,  # [rows] int32: the target's tokens
    logprobs: Tensor | None,  # [rows] float32, if the report has room for them
    row_start: Tensor,  # [slots + 1] int32: a slot has one row, and one more for each draft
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
    rows = row_start.diff()[:, None]
    steps = torch.arange(report.tokens.shape[1], device=sampled.device)
    own_rows = (row_start[:-1, None] + steps).clamp(max=len(sampled) - 1)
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
