"""The references of the kernels that lay out a ragged batch: each slot's items, then padding."""

from typing import NamedTuple

import torch
from torch import Tensor

from batchgen_kernels.kv_cache import PAGE_SIZE


class Packed(NamedTuple):
    tokens: Tensor  # [size] int32
    positions: Tensor  # [size] int64
    slot_mapping: Tensor  # [groups, size] int64: the slot mapping of each group of layers
    context: Tensor  # [slots] int32: each slot's length with these tokens


class LogitRows(NamedTuple):
    """All are [size] int64, and 0 for padding."""

    slots: Tensor
    token_index: Tensor  # of the row's token in the packed batch
    positions: Tensor  # the place in the completion that the row's sample fills


def prefix_sums(
    counts: Tensor,  # [slots] int32
) -> Tensor:  # [slots + 1] int32
    """Where each slot's items start, and then their total."""
    return torch.nn.functional.pad(counts.cumsum(0, dtype=torch.int32), (1, 0))


def pack(
    tokens: Tensor,  # [slots, width] int32
    page_table: Tensor,  # [groups, slots, pages a slot] int32
    first: Tensor,  # [slots] int32: the position of each slot's first fed token
    query_start: Tensor,  # [slots + 1] int32
    size: int,
    shift: int = 0,
) -> Packed:
    """A model's inputs. Padding feeds token 0 at position 0, and writes to page 0.

    With a `shift` of 1, as an EAGLE-3 head has, each position is fed the token that follows it.
    """
    slots, offsets, real = _spread(query_start, size)
    positions = (first[slots] + offsets) * real
    pages = page_table[:, slots, positions // PAGE_SIZE].long() * real
    slot_mapping = pages * PAGE_SIZE + positions % PAGE_SIZE
    fed = tokens[slots, positions + shift] * real
    return Packed(fed, positions, slot_mapping.contiguous(), first + query_start.diff())


def logit_rows(
    logit_start: Tensor,  # [slots + 1] int32
    query_start: Tensor,  # [slots + 1] int32, as `pack` was given it
    first: Tensor,  # [slots] int32, likewise
    prompt_length: Tensor,  # [slots] int32
    size: int,
    shift: int = 0,
) -> LogitRows:
    """A slot's rows are the last of its fed tokens."""
    slots, offsets, real = _spread(logit_start, size)
    index = (query_start[1:] - logit_start.diff())[slots] + offsets
    positions = (first - prompt_length - query_start[:-1])[slots] + index + (1 + shift)
    return LogitRows(slots, index * real, positions * real)


def _spread(start: Tensor, size: int) -> tuple[Tensor, Tensor, Tensor]:
    """Each item's slot, its number within that slot, and whether it is real. Padding has slot 0."""
    items = torch.arange(size, dtype=torch.int32, device=start.device)
    real = items < start[-1]
    slots = torch.searchsorted(start[1:], items, right=True) * real
    return slots, (items - start[slots]).long(), real
