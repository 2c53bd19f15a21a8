"""References for laying out a ragged batch: the tokens of each slot in turn, then padding."""

from typing import NamedTuple

import torch
from torch import Tensor

from batchgen_kernels.attention import PAGE_SIZE


class Packed(NamedTuple):
    tokens: Tensor  # [size] int32
    positions: Tensor  # [size] int64
    slot_mapping: Tensor  # [groups, size] int64: each token's KV slot in each group of layers
    context: Tensor  # [slots] int32: each slot's context length, including these tokens


class LogitRows(NamedTuple):
    """Where each logit row comes from. All are [size] int64, and 0 for padding rows."""

    slots: Tensor
    token_index: Tensor  # the index in the packed batch of the token that produces the row
    positions: Tensor  # the position in the completion of the token that the row samples


def prefix_sums(
    counts: Tensor,  # [slots] int32
) -> Tensor:  # [slots + 1] int32
    """Return the offset at which each slot's items start, followed by the total."""
    return torch.nn.functional.pad(counts.cumsum(0, dtype=torch.int32), (1, 0))


def pack(
    tokens: Tensor,  # [slots, width] int32
    page_table: Tensor,  # [groups, slots, pages per slot] int32
    first: Tensor,  # [slots] int32: the position of each slot's first fed token
    query_start: Tensor,  # [slots + 1] int32
    size: int,
    shift: int = 0,
) -> Packed:
    """Build a model's inputs for `size` tokens. Padding is token 0 at position 0 of page 0.

    An EAGLE-3 head uses a `shift` of 1, so that each position is fed the token that follows it.
    """
    slots, offsets, real = _spread(query_start, size)
    positions = (first[slots] + offsets) * real
    pages = page_table[:, slots, positions // PAGE_SIZE].long() * real
    slot_mapping = pages * PAGE_SIZE + positions % PAGE_SIZE
    fed = tokens[slots, positions + shift] * real
    return Packed(fed, positions, slot_mapping.contiguous(), first + query_start.diff())


def logit_rows(
    logit_start: Tensor,  # [slots + 1] int32: the prefix sums of each slot's logit rows
    query_start: Tensor,  # [slots + 1] int32, as `pack` was given it
    first: Tensor,  # [slots] int32, likewise
    prompt_length: Tensor,  # [slots] int32
    size: int,
    shift: int = 0,
) -> LogitRows:
    """Describe `size` logit rows. A slot with n rows gets them from its last n fed tokens."""
    slots, offsets, real = _spread(logit_start, size)
    index = (query_start[1:] - logit_start.diff())[slots] + offsets
    positions = (first - prompt_length - query_start[:-1])[slots] + index + (1 + shift)
    return LogitRows(slots, index * real, positions * real)


def _spread(start: Tensor, size: int) -> tuple[Tensor, Tensor, Tensor]:
    """Return each item's slot (0 for padding), its index in that slot, and whether it is real."""
    items = torch.arange(size, dtype=torch.int32, device=start.device)
    real = items < start[-1]
    slots = torch.searchsorted(start[1:], items, right=True) * real
    return slots, (items - start[slots]).long(), real
