"""Packs a count of tokens for each slot into one ragged batch, without reading any count."""

from typing import NamedTuple

import torch
from torch import Tensor

from batchgen.device.slots import Slots
from batchgen.engine.plan import SPARE_PAGE
from batchgen.model.attention import Batch
from batchgen_kernels.kv_cache import PAGE_SIZE


class Ragged(NamedTuple):
    """Items laid end to end by slot, then padding. Padding has a valid slot, and offset 0."""

    start: Tensor  # [slots + 1] int32
    slots: Tensor  # [items] int64
    offsets: Tensor  # [items] int64
    real: Tensor  # [items] bool


def spread(counts: Tensor, bound: int, exact: bool) -> Ragged:
    """Lay out `counts[slot]` items for each slot, padded to `bound`, and never fewer than one.

    `exact` reads the total and pads nothing, which is free on a CPU and a stall on a GPU.
    """
    start = torch.nn.functional.pad(counts.cumsum(0, dtype=torch.int32), (1, 0))
    size = max(int(start[-1]) if exact else bound, 1)
    items = torch.arange(size, dtype=torch.int32, device=counts.device)
    real = items < start[-1]
    slots = torch.searchsorted(start[1:], items, right=True) * real
    return Ragged(start, slots, (items - start[slots]).long() * real, real)


def pack(
    state: Slots,
    first: Tensor,  # [slots] int32: the position of each slot's first fed token
    fed: Ragged,
) -> Batch:
    """The model's inputs. Padding feeds token 0 at position 0, and writes to the spare page."""
    positions = (first[fed.slots] + fed.offsets) * fed.real
    pages = state.page_table[:, fed.slots, positions // PAGE_SIZE].long()
    cells = pages.where(fed.real, SPARE_PAGE) * PAGE_SIZE + positions % PAGE_SIZE
    return Batch(
        tokens=state.tokens[fed.slots, positions] * fed.real,
        positions=positions,
        cells=cells.contiguous().unbind(),
        page_tables=state.page_table.unbind(),
        query_start=fed.start,
        context=first + fed.start.diff(),
    )


def last_tokens(
    fed: Tensor,  # [slots]: counts
    rows: Ragged,
) -> Tensor:
    """For each logit row, its index among the fed tokens. A slot's rows are its last tokens."""
    first = fed.cumsum(0) - rows.start.diff()
    return (first[rows.slots] + rows.offsets) * rows.real
