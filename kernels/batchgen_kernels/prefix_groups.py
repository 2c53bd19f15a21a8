"""Finds the slots that share a prefix, on the device, from the page tables of one pass.

No group outlives the pass. So a request that ends or is preempted can't leave a stale one, and
every rank finds the same groups without being told. A slot joins one group: that of the longest
prefix that enough slots share.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from batchgen_kernels.attention import PAGE_SIZE
from batchgen_kernels.attention_schedule import append_items

# A group's prefix is a multiple of this many keys, and so of every tiling's block of keys.
UNIT = tl.constexpr(128)
UNIT_PAGES = tl.constexpr(UNIT.value // PAGE_SIZE)
LEAST_UNITS = tl.constexpr(2)
MOST_FED = tl.constexpr(32)  # A longer prompt chunk fills a tile by itself.
MOST_SLOTS = 4096  # One program holds them all.
MOST_SPLITS = 16
ITEMS_PER_CU = 4


class PrefixGroups(NamedTuple):
    """The members' tokens are listed group by group, and each group's are cut into tiles."""

    shared: Tensor  # [slots] int32: the keys that the slot's group reads for it, or 0
    own: Tensor  # [slots] int32: the rest of its context
    places: Tensor  # [slots] int32: where its tokens are in `order`
    sizes: Tensor  # [slots] int32: for a group's first slot, the group's tokens; else 0
    order: Tensor  # [tokens] int32: indices into the batch
    owners: Tensor  # [tokens] int32: for each tile, its group's first slot
    firsts: Tensor  # [slots] int32: for such a slot, its first tile
    counts: Tensor  # [2] int32: the tiles, and the most splits of a prefix


@triton.jit
def measure_prefixes(
    query_start: tl.tensor, context: tl.tensor, slots: tl.tensor, SLOTS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Return each slot's number of queries, and the units before them that it could share."""
    fed = tl.load(query_start + slots + 1, slots < SLOTS, other=0)
    fed -= tl.load(query_start + slots, slots < SLOTS, other=0)
    units = (tl.load(context + slots, slots < SLOTS, other=0) - fed) // UNIT
    return fed, tl.where((fed > 0) & (fed <= MOST_FED), units, 0)


@triton.jit(do_not_specialize=["page_table", "query_start", "context", "table_stride"])
def find_prefixes_kernel(
    leaders: tl.tensor,
    lengths: tl.tensor,
    page_table: tl.tensor,
    query_start: tl.tensor,
    context: tl.tensor,
    table_stride: tl.tensor,
    SLOTS: tl.constexpr,
    MEMBERS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """One program finds how many units one slot shares, and the first slot that has them."""
    slot = tl.program_id(0)
    table = page_table + slot.to(tl.int64) * table_stride
    _, high = measure_prefixes(query_start, context, slot, SLOTS)
    low, leader = 0, slot
    if high >= LEAST_UNITS:
        others = tl.arange(0, BLOCK)
        _fed, units = measure_prefixes(query_start, context, others, SLOTS)
        # Bisect by each unit's last page. Most slots share nothing, so the shortest comes first.
        while high > tl.maximum(low, LEAST_UNITS - 1):
            middle = tl.where(low == 0, LEAST_UNITS, (low + high + 1) // 2)
            column = middle * UNIT_PAGES - 1
            theirs = page_table + others.to(tl.int64) * table_stride + column
            same = tl.load(theirs, units >= middle, other=-1) == tl.load(table + column)
            enough = tl.sum(same.to(tl.int32)) >= MEMBERS
            leader = tl.where(enough, tl.min(tl.where(same, others, SLOTS)), leader)
            low, high = tl.where(enough, middle, low), tl.where(enough, high, middle - 1)
        # The group will read one member's table, so every page must be the same.
        differing, leading = 0, page_table + leader.to(tl.int64) * table_stride
        for start in range(0, low * UNIT_PAGES, BLOCK):
            pages = tl.minimum(start + others, low * UNIT_PAGES - 1)
            differing += tl.sum((tl.load(table + pages) != tl.load(leading + pages)).to(tl.int32))
        low = tl.where(differing > 0, 0, low)
    tl.store(leaders + slot, leader)
    tl.store(lengths + slot, low)


@triton.jit(do_not_specialize=["query_start", "context"])
def join_groups_kernel(
    shared: tl.tensor,
    own: tl.tensor,
    places: tl.tensor,
    sizes: tl.tensor,
    order: tl.tensor,
    leaders: tl.tensor,
    lengths: tl.tensor,
    query_start: tl.tensor,
    context: tl.tensor,
    SLOTS: tl.constexpr,
    MEMBERS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """One program lists one slot's tokens, unless too many have left for a longer prefix."""
    slot = tl.program_id(0)
    units, place, size = tl.load(lengths + slot), 0, 0
    if units > 0:
        others, leader = tl.arange(0, BLOCK), tl.load(leaders + slot)
        their_units = tl.load(lengths + others, others < SLOTS, other=0)
        their_leader = tl.load(leaders + others, others < SLOTS, other=0)
        fed, _ = measure_prefixes(query_start, context, others, SLOTS)
        fed = tl.where(their_units > 0, fed, 0)
        same = (their_leader == leader) & (their_units == units)
        ahead = (their_leader < leader) | ((their_leader == leader) & (their_units < units))
        within = tl.sum(tl.where(same & (others < slot), fed, 0))
        place = tl.sum(tl.where(ahead, fed, 0)) + within
        units = tl.where(tl.sum(same.to(tl.int32)) >= MEMBERS, units, 0)
        size = tl.where((within == 0) & (units > 0), tl.sum(tl.where(same, fed, 0)), 0)
        tokens = tl.load(query_start + slot) + tl.arange(0, MOST_FED)
        tl.store(
            order + place + tl.arange(0, MOST_FED), tokens, tokens < tl.load(query_start + slot + 1)
        )
    tl.store(shared + slot, units * UNIT)
    tl.store(own + slot, tl.load(context + slot) - units * UNIT)
    tl.store(places + slot, place)
    tl.store(sizes + slot, size)


@triton.jit(do_not_specialize=["room"])
def list_tiles_kernel(
    counts: tl.tensor,
    owners: tl.tensor,
    firsts: tl.tensor,
    places: tl.tensor,
    sizes: tl.tensor,
    room: tl.tensor,
    SLOTS: tl.constexpr,
    TILE: tl.constexpr,
    ITEMS: tl.constexpr,
    SPLITS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """A single program lists the tiles. If they are too few to fill the chip, it splits them."""
    slots = tl.arange(0, BLOCK)
    size = tl.load(sizes + slots, slots < SLOTS, other=0)
    tiles = append_items(owners, firsts, 0, slots, tl.cdiv(size, TILE))
    end = tl.max(tl.load(places + slots, size > 0, other=0) + size)
    splits = tl.minimum(ITEMS // tl.maximum(tiles, 1), room // tl.maximum(end, 1))
    tl.store(counts, tiles)
    tl.store(counts + 1, tl.minimum(tl.maximum(splits, 1), SPLITS))


def may_share(slots: int, tokens: int, longest: int, members: int) -> bool:
    """Whether a batch of these sizes could have a group. 0 `members` turns them off."""
    fits = 0 < members <= min(slots, tokens) and slots <= MOST_SLOTS
    return fits and longest > LEAST_UNITS.value * UNIT.value


def find_groups(
    page_table: Tensor,  # [slots, pages per slot] int32
    query_start: Tensor,  # [slots + 1] int32
    context: Tensor,  # [slots] int32
    *,
    tokens: int,
    members: int,
    tile: int,
    units: float,
) -> tuple[PrefixGroups, int]:
    """Also return a bound on the listed tokens times the splits, which sizes their results.

    A group has at least `members` slots, and a tile `tile` tokens. `units` is as in `schedule`.
    """
    slots, items = len(context), int(ITEMS_PER_CU * units)
    listed = min(tokens, slots * MOST_FED.value)
    room = max(listed, min(items * tile, listed * MOST_SPLITS))
    lengths = (slots,) * 4 + (listed, listed, slots, 2)
    made = PrefixGroups(*map(context.new_empty, lengths))
    found = (context.new_empty(slots), context.new_empty(slots))
    sizes = {"SLOTS": slots, "BLOCK": max(triton.next_power_of_2(slots), 64)}
    layout = (query_start, context)
    find_prefixes_kernel[(slots,)](
        *found, page_table, *layout, page_table.stride(0), MEMBERS=members, **sizes
    )
    join_groups_kernel[(slots,)](*made[:5], *found, *layout, MEMBERS=members, **sizes)
    list_tiles_kernel[(1,)](
        *(made.counts, made.owners, made.firsts, made.places, made.sizes, room),
        TILE=tile,
        ITEMS=items,
        SPLITS=MOST_SPLITS,
        **sizes,
    )
    return made, room
