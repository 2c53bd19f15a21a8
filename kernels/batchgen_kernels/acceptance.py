"""The twin of the acceptance kernel."""

from typing import NamedTuple

import torch
from torch import Tensor


class Sequences(NamedTuple):
    """Each slot's tokens and lengths, all int32."""

    tokens: Tensor  # [slots, width]: `length` known tokens, then the drafts
    length: Tensor  # [slots]
    computed: Tensor  # [slots]: positions whose keys and values are in the cache
    limit: Tensor  # [slots]: the length at which the sample ends; a finished slot has reached it


def accept(
    sampled: Tensor,  # [rows] int32: the target's tokens
    row_start: Tensor,  # [slots + 1] int32: a slot has one row, and one more for each draft
    end_tokens: Tensor,  # [ends] int32
    sequences: Sequences,
    most: int,
) -> Tensor:  # [slots, most + 1] int32
    """Append the target's tokens to each slot for as long as its drafts foretold them.

    An end token or the limit cuts the run short and finishes the slot. `computed` loses the
    rejected drafts. Each row of the result is a count, then that many new tokens, then zeros.
    """
    tokens, length, computed, limit = sequences
    rows = row_start.diff()[:, None]
    steps = torch.arange(most, device=sampled.device)
    picked = sampled[(row_start[:-1, None] + steps).clamp(max=len(sampled) - 1)]
    places = length[:, None] + steps
    drafts = tokens.gather(1, places.clamp(max=tokens.shape[1] - 1))
    ended = torch.isin(picked, end_tokens)
    goes_on = (picked == drafts) & ~ended & (steps + 1 < rows) & (places + 1 < limit[:, None])
    count = torch.minimum(goes_on.cumprod(1).sum(1) + 1, rows[:, 0]).int()
    kept = steps < count[:, None]

    tokens[kept.nonzero()[:, 0], places[kept]] = picked[kept]
    length += count
    computed.copy_(torch.where(count > 0, length - 1, computed))
    limit.copy_(torch.where((ended & kept).any(1), length, limit))
    return torch.cat([count[:, None], picked * kept], 1)
