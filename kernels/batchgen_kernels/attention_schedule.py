"""Deals a step's attention out to programs, on the device and once for all layers of one shape.

A work item is a tile of one slot's queries, with all of its keys or one split of them. Each item
is run by one program for each KV head.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

# The lists of items: decode tiles that are split, decode tiles that are not, and prefill tiles.
SPLIT, WHOLE, PREFILL = map(tl.constexpr, range(3))
LEAST_SPLIT = tl.constexpr(128)  # keys
MOST_SPLITS = tl.constexpr(32)
# Several for each wave that a compute unit holds, so that the last to end are a small share.
SPLITS_A_UNIT = 16


class Schedule(NamedTuple):
    counts: Tensor  # [3] int32: the items in each list
    owners: Tensor  # [3, most items] int32: each item's slot
    firsts: Tensor  # [slots] int32: the slot's first item in its list
    splits: Tensor  # [slots] int32: of each of the slot's tiles


class Limits(NamedTuple):
    """Upper bounds that follow from shapes alone, so that a graph can fix its grids."""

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
    """Each slot's queries, and the keys that one of them reads, in units of LEAST_SPLIT."""
    fed = tl.load(query_start + slots + 1, slots < SLOTS, other=0)
    fed -= tl.load(query_start + slots, slots < SLOTS, other=0)
    keys = tl.load(context + slots, slots < SLOTS, other=0)
    return fed, (tl.minimum(keys, WINDOW) if WINDOW else keys) // LEAST_SPLIT


@triton.jit
def append_items(
    owners: tl.tensor, firsts: tl.tensor, count: tl.tensor, slots: tl.tensor, items: tl.tensor
) -> tl.tensor:
    """Add `items` for each slot to a list that has `count`. Return its new count."""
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
    LEAST_PREFILL_ITEMS: tl.constexpr,
    SPLIT_ITEMS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """The one program goes through the slots twice: to total their work, and to list it."""
    prefill_tiles, short_work, long_work = 0, 0, 0
    for start in range(0, SLOTS, BLOCK):
        slots = start + tl.arange(0, BLOCK)
        fed, keys = measure_slots(query_start, context, slots, SLOTS, WINDOW)
        work = tl.cdiv(fed, DECODE_TILE) * keys
        prefill_tiles += tl.sum(tl.where(fed > DECODE_TILE, tl.cdiv(fed, PREFILL_TILE), 0))
        short_work += tl.sum(tl.where(fed > DECODE_TILE, 0, work))
        long_work += tl.sum(tl.where(fed > DECODE_TILE, work, 0))
    # Prefill tiles that are too few to fill the chip run as decode tiles, which can be split.
    prefills = prefill_tiles >= LEAST_PREFILL_ITEMS
    decode_work = short_work + tl.where(prefills, 0, long_work)

    split_count, whole_count, prefill_count = 0, 0, 0
    for start in range(0, SLOTS, BLOCK):
        slots = start + tl.arange(0, BLOCK)
        fed, keys = measure_slots(query_start, context, slots, SLOTS, WINDOW)
        is_prefill = prefills & (fed > DECODE_TILE)
        # A split is at least a SPLIT_ITEMS-th of all the work, so there are at most that many.
        shares = (
            keys // tl.maximum(tl.cdiv(decode_work, SPLIT_ITEMS), 1) if SPLIT_ITEMS else 0 * keys
        )
        shares = tl.where(is_prefill, 1, tl.minimum(tl.maximum(shares, 1), MOST_SPLITS))
        tl.store(splits + slots, shares, slots < SLOTS)
        tiles = tl.where(is_prefill, 0, tl.cdiv(fed, DECODE_TILE))
        items = tl.where(shares > 1, tiles * shares, 0)
        split_count = append_items(owners + SPLIT * stride, firsts, split_count, slots, items)
        items = tl.where(shares > 1, 0, tiles)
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
    """The tiles are in queries, `longest` bounds the contexts, and `units` is a KV head's share of
    the chip's compute units.

    Few requests are all split, and a full batch only where a context is far above the mean.
    """
    slots, wanted_splits, least_prefill = len(context), int(SPLITS_A_UNIT * units), int(units / 2)
    short = min(slots, tokens)
    demoted = min(tokens // decode_tile, least_prefill * triton.cdiv(prefill_tile, decode_tile))
    most_splits = min(min(longest, window or longest) // LEAST_SPLIT.value, MOST_SPLITS.value)
    limits = Limits(
        split_items=min(wanted_splits, (short + demoted) * most_splits * (most_splits > 1)),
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
        LEAST_PREFILL_ITEMS=least_prefill,
        SPLIT_ITEMS=wanted_splits,
        BLOCK=min(triton.next_power_of_2(slots), 1024),
    )
    return made, limits
