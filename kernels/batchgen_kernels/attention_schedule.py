"""Builds the work list of paged attention on the device, once for all layers of one shape.

A work item is a tile of one slot's queries, with either all of its keys or one split of them
(split-KV, as in Flash-Decoding). Each item is run by one program for each KV head.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

# The three lists of items: split decode tiles, unsplit decode tiles, and prefill tiles.
SPLIT, WHOLE, PREFILL = map(tl.constexpr, range(3))
MIN_SPLIT = tl.constexpr(128)  # the fewest keys in a split
MAX_SPLITS = tl.constexpr(32)
# Several splits for each wave that a compute unit holds, so that the launch has a short tail.
SPLITS_PER_CU = 16


class Schedule(NamedTuple):
    counts: Tensor  # [3] int32: how many items each list has
    owners: Tensor  # [3, max items] int32: each item's slot
    firsts: Tensor  # [slots] int32: the index of the slot's first item in its list
    splits: Tensor  # [slots] int32: how many splits each of the slot's tiles has


class Limits(NamedTuple):
    """Bounds on the lengths of the lists. They depend on shapes only, as a graph's grids must."""

    split_items: int
    whole_items: int
    prefill_items: int


@triton.jit
def measure_slots(
    query_start: tl.tensor,
    context: tl.tensor,
    slots: tl.tensor,
    SLOTS: tl.constexpr,
    WINDOW: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Return each slot's number of queries, and the keys that one reads, in units of MIN_SPLIT."""
    fed = tl.load(query_start + slots + 1, slots < SLOTS, other=0)
    fed -= tl.load(query_start + slots, slots < SLOTS, other=0)
    keys = tl.load(context + slots, slots < SLOTS, other=0)
    return fed, (tl.minimum(keys, WINDOW) if WINDOW else keys) // MIN_SPLIT


@triton.jit
def append_items(
    owners: tl.tensor, firsts: tl.tensor, count: tl.tensor, slots: tl.tensor, items: tl.tensor
) -> tl.tensor:
    """Append `items` entries for each slot to a list of length `count`. Return the new length."""
    first = count + tl.cumsum(items) - items
    tl.store(firsts + slots, first, items > 0)
    for item in range(tl.max(items)):
        tl.store(owners + first + item, slots, item < items)
    return count + tl.sum(items)


@triton.jit(do_not_specialize=["stride"])
def schedule_kernel(
    counts: tl.tensor,
    owners: tl.tensor,
    firsts: tl.tensor,
    splits: tl.tensor,
    query_start: tl.tensor,
    context: tl.tensor,
    stride: tl.tensor,
    SLOTS: tl.constexpr,
    WINDOW: tl.constexpr,
    DECODE_TILE: tl.constexpr,
    PREFILL_TILE: tl.constexpr,
    MIN_PREFILL_ITEMS: tl.constexpr,
    SPLIT_ITEMS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """A single program loops over the slots twice: to total their work, then to list the items."""
    prefill_tiles, short_work, long_work = 0, 0, 0
    for start in range(0, SLOTS, BLOCK):
        slots = start + tl.arange(0, BLOCK)
        fed, keys = measure_slots(query_start, context, slots, SLOTS, WINDOW)
        work = tl.cdiv(fed, DECODE_TILE) * keys
        prefill_tiles += tl.sum(tl.where(fed > DECODE_TILE, tl.cdiv(fed, PREFILL_TILE), 0))
        short_work += tl.sum(tl.where(fed > DECODE_TILE, 0, work))
        long_work += tl.sum(tl.where(fed > DECODE_TILE, work, 0))
    # If there are too few prefill tiles to fill the chip, they run as splittable decode tiles.
    prefills = prefill_tiles >= MIN_PREFILL_ITEMS
    decode_work = short_work + tl.where(prefills, 0, long_work)

    split_count, whole_count, prefill_count = 0, 0, 0
    for start in range(0, SLOTS, BLOCK):
        slots = start + tl.arange(0, BLOCK)
        fed, keys = measure_slots(query_start, context, slots, SLOTS, WINDOW)
        is_prefill = prefills & (fed > DECODE_TILE)
        # Each split gets at least 1 / SPLIT_ITEMS of the work, which bounds the number of splits.
        parts = (
            keys // tl.maximum(tl.cdiv(decode_work, SPLIT_ITEMS), 1) if SPLIT_ITEMS else 0 * keys
        )
        parts = tl.where(is_prefill, 1, tl.minimum(tl.maximum(parts, 1), MAX_SPLITS))
        tl.store(splits + slots, parts, slots < SLOTS)
        tiles = tl.where(is_prefill, 0, tl.cdiv(fed, DECODE_TILE))
        items = tl.where(parts > 1, tiles * parts, 0)
        split_count = append_items(owners + SPLIT * stride, firsts, split_count, slots, items)
        items = tl.where(parts > 1, 0, tiles)
        whole_count = append_items(owners + WHOLE * stride, firsts, whole_count, slots, items)
        items = tl.where(is_prefill, tl.cdiv(fed, PREFILL_TILE), 0)
        prefill_count = append_items(owners + PREFILL * stride, firsts, prefill_count, slots, items)
    tl.store(counts + SPLIT, split_count)
    tl.store(counts + WHOLE, whole_count)
    tl.store(counts + PREFILL, prefill_count)


def schedule(
    query_start: Tensor,  # [slots + 1] int32
    context: Tensor,  # [slots] int32
    *,
    tokens: int,
    longest: int,
    window: int,
    decode_tile: int,
    prefill_tile: int,
    units: float,
) -> tuple[Schedule, Limits]:
    """Build the lists. A small batch is split throughout, a full one only at very long contexts.

    `decode_tile` and `prefill_tile` are queries per tile, `longest` is an upper bound on the
    context lengths, and `units` is the chip's compute units divided by the KV heads.
    """
    slots, wanted_splits, min_prefill = len(context), int(SPLITS_PER_CU * units), int(units / 2)
    short = min(slots, tokens)
    demoted = min(tokens // decode_tile, min_prefill * triton.cdiv(prefill_tile, decode_tile))
    max_splits = min(min(longest, window or longest) // MIN_SPLIT.value, MAX_SPLITS.value)
    limits = Limits(
        split_items=min(wanted_splits, (short + demoted) * max_splits * (max_splits > 1)),
        whole_items=min(short + demoted, tokens),
        prefill_items=min(slots, tokens // (decode_tile + 1)) + tokens // prefill_tile,
    )
    shapes = [(3,), (3, max(limits)), (slots,), (slots,)]
    made = Schedule(*(context.new_empty(shape) for shape in shapes))
    schedule_kernel[(1,)](
        *(*made, query_start, context, max(limits)),
        SLOTS=slots,
        WINDOW=window,
        DECODE_TILE=decode_tile,
        PREFILL_TILE=prefill_tile,
        MIN_PREFILL_ITEMS=min_prefill,
        SPLIT_ITEMS=wanted_splits,
        BLOCK=min(triton.next_power_of_2(slots), 1024),
    )
    return made, limits
