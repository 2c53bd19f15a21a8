"""Laying out a ragged batch in Triton. The references are in batching.py."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from batchgen_kernels import attention
from batchgen_kernels.batching import LogitRows, Packed

PAGE_SIZE = tl.constexpr(attention.PAGE_SIZE)
WAVE, MOST_WAVES = 64, 16
# Launch options for a kernel that updates a tensor in place. With several waves, the compiler may
# give one element to more than one wave, and one could store it before another has loaded it.
ONE_WAVE: dict[str, Any] = {"BLOCK": WAVE, "num_warps": 1}


def one_workgroup(slots: int) -> dict[str, Any]:
    """Launch options for a kernel whose single program loops over all slots, one lane per slot.

    That way a running total needs no second launch, and no workgroup waits for another.
    """
    block = min(max(triton.next_power_of_2(slots), WAVE), MOST_WAVES * WAVE)
    return {"BLOCK": block, "num_warps": block // WAVE}


@triton.jit
def prefix_sums_kernel(
    start: tl.tensor, counts: tl.tensor, slot_count: tl.tensor, BLOCK: tl.constexpr
) -> None:
    """A single program scans the counts of all slots, BLOCK at a time."""
    total = 0
    for base in range(0, slot_count, BLOCK):
        slots = base + tl.arange(0, BLOCK)
        count = tl.load(counts + slots, slots < slot_count, other=0)
        tl.store(start + slots, total + tl.cumsum(count, 0) - count, slots < slot_count)
        total += tl.sum(count)
    tl.store(start + slot_count, total)


@triton.jit
def find_slots(
    start: tl.tensor, items: tl.tensor, real: tl.tensor, slot_count: tl.tensor, BITS: tl.constexpr
) -> tl.tensor:
    """Binary-search `start` for the slot that owns each item. Padding items get slot 0."""
    slots = tl.zeros_like(items)
    for bit in tl.static_range(BITS - 1, -1, -1):
        probe = tl.minimum(slots + (1 << bit), slot_count)
        slots = tl.where(tl.load(start + probe) <= items, probe, slots)
    return tl.where(real, slots, 0)


@triton.jit(do_not_specialize=["size"])
def pack_kernel(
    fed: tl.tensor,
    positions: tl.tensor,
    slot_mapping: tl.tensor,
    context: tl.tensor,
    tokens: tl.tensor,
    page_table: tl.tensor,
    firsts: tl.tensor,
    query_start: tl.tensor,
    size: tl.tensor,
    slot_count: tl.tensor,
    tokens_stride: tl.tensor,
    table_stride: tl.tensor,
    GROUPS: tl.constexpr,
    SHIFT: tl.constexpr,
    BITS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """One program packs BLOCK tokens, and also writes the context lengths of BLOCK slots."""
    items = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    own = tl.minimum(items, slot_count - 1)
    count = tl.load(query_start + own + 1) - tl.load(query_start + own)
    tl.store(context + items, tl.load(firsts + own) + count, items < slot_count)

    real = items < tl.load(query_start + slot_count)
    slots = find_slots(query_start, items, real, slot_count, BITS).to(tl.int64)
    position = tl.where(real, tl.load(firsts + slots) + items - tl.load(query_start + slots), 0)
    token = tl.load(tokens + slots * tokens_stride + position + SHIFT)
    tl.store(fed + items, tl.where(real, token, 0), items < size)
    tl.store(positions + items, position.to(tl.int64), items < size)
    for group in tl.static_range(GROUPS):
        row = page_table + (group * slot_count + slots) * table_stride
        page = tl.where(real, tl.load(row + position // PAGE_SIZE), 0).to(tl.int64)
        kv_slot = page * PAGE_SIZE + position % PAGE_SIZE
        tl.store(slot_mapping + group * size + items, kv_slot, items < size)


@triton.jit(do_not_specialize=["size"])
def logit_rows_kernel(
    row_slots: tl.tensor,
    indices: tl.tensor,
    positions: tl.tensor,
    logit_start: tl.tensor,
    query_start: tl.tensor,
    firsts: tl.tensor,
    prompt_lengths: tl.tensor,
    size: tl.tensor,
    slot_count: tl.tensor,
    SHIFT: tl.constexpr,
    BITS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """One program finds the slot, token index and position of BLOCK logit rows."""
    rows = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    real = rows < tl.load(logit_start + slot_count)
    slots = find_slots(logit_start, rows, real, slot_count, BITS)
    index = tl.load(query_start + slots + 1) - (tl.load(logit_start + slots + 1) - rows)
    position = tl.load(firsts + slots) + index - tl.load(query_start + slots)
    position += 1 + SHIFT - tl.load(prompt_lengths + slots)
    tl.store(row_slots + rows, slots.to(tl.int64), rows < size)
    tl.store(indices + rows, tl.where(real, index, 0).to(tl.int64), rows < size)
    tl.store(positions + rows, tl.where(real, position, 0).to(tl.int64), rows < size)


def prefix_sums(counts: Tensor) -> Tensor:
    assert counts.dtype == torch.int32 and counts.is_contiguous()
    start = counts.new_empty(len(counts) + 1)
    prefix_sums_kernel[(1,)](start, counts, len(counts), **one_workgroup(len(counts)))
    return start


def pack(
    tokens: Tensor,
    page_table: Tensor,
    first: Tensor,
    query_start: Tensor,
    size: int,
    shift: int = 0,
) -> Packed:
    assert page_table.is_contiguous()
    groups, slots, slot_pages = page_table.shape
    packed = Packed(
        tokens=tokens.new_empty(size),
        positions=tokens.new_empty(size, dtype=torch.int64),
        slot_mapping=tokens.new_empty((groups, size), dtype=torch.int64),
        context=tokens.new_empty(slots),
    )
    pack_kernel[(triton.cdiv(max(size, slots), WAVE),)](
        *(*packed, tokens, page_table, first, query_start),
        *(size, slots, tokens.stride(0), slot_pages),
        GROUPS=groups,
        SHIFT=shift,
        BITS=(slots - 1).bit_length(),
        **ONE_WAVE,
    )
    return packed


def logit_rows(
    logit_start: Tensor,
    query_start: Tensor,
    first: Tensor,
    prompt_length: Tensor,
    size: int,
    shift: int = 0,
) -> LogitRows:
    rows = LogitRows(*(first.new_empty(size, dtype=torch.int64) for _ in LogitRows._fields))
    logit_rows_kernel[(triton.cdiv(size, WAVE),)](
        *(*rows, logit_start, query_start, first, prompt_length, size, len(first)),
        SHIFT=shift,
        BITS=(len(first) - 1).bit_length(),
        **ONE_WAVE,
    )
    return rows
