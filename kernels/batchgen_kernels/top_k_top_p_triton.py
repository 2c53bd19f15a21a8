"""Top-k and top-p in Triton, as cuts: the lowest logit that each keeps.

One pass over a row finds the highest logit of each block of 256. These maxima bound a cut from
below, and only the blocks that rise above the bound are read again, to find the cut exactly. For
top-k they are fewer than k. A flat row under top-p takes the same way, with more blocks.

The waves of a program pass lists to each other through global memory. Triton places barriers only
for shared memory, so each function here that stores a list ends with one of its own.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from batchgen_kernels.logits_triton import (
    LOG2_E,
    VOCAB_BLOCK,
    block_masses,
    block_maxima,
    block_sums,
    load_blocks,
    weigh,
)


class Scratch(NamedTuple):
    """Pointers to one row's lists, each with room for a number for each block."""

    maxima: tl.tensor
    masses: tl.tensor  # sums of weights at the row's temperature
    softmax_masses: tl.tensor  # the same at temperature 1, for a draft's probability
    listed: tl.tensor  # int32: the blocks that the next pass reads, rising


class Row(NamedTuple):
    logits: tl.tensor  # a pointer
    scratch: Scratch
    peak: tl.tensor  # the highest logit
    scale: tl.tensor  # log2(e) / temperature


@triton.jit
def scan_tile(
    logits: tl.tensor,
    scratch: Scratch,
    first: tl.tensor,
    scale: tl.tensor,
    with_masses: tl.tensor,
    SOFTMAX: tl.constexpr,
    MASKED: tl.constexpr,
    LAYOUT: tl.constexpr,
) -> None:
    blocks = tl.arange(0, LAYOUT.tile) + first
    x = load_blocks(logits, blocks, 4, MASKED, LAYOUT)
    maxima = block_maxima(tl.where(x == x, x, float("inf")))
    places = blocks[:, None, None]
    tl.store(scratch.maxima + places, maxima)
    if with_masses:
        tl.store(scratch.masses + places, block_masses(x, maxima, scale))
    if SOFTMAX:
        tl.store(scratch.softmax_masses + places, block_masses(x, maxima, LOG2_E))


@triton.jit
def scan(
    logits: tl.tensor,
    scratch: Scratch,
    scale: tl.tensor,
    with_masses: tl.tensor,
    SOFTMAX: tl.constexpr,
    LAYOUT: tl.constexpr,
) -> tl.tensor:  # [padded_blocks]
    """The one pass over the whole row. It gives the blocks' maxima, where a NaN is infinity.

    The masses that it stores are relative to each block's own maximum.
    """
    WHOLE: tl.constexpr = LAYOUT.vocab // VOCAB_BLOCK // LAYOUT.tile * LAYOUT.tile
    for first in range(0, WHOLE, LAYOUT.tile):
        scan_tile(logits, scratch, first, scale, with_masses, SOFTMAX, False, LAYOUT)
    if LAYOUT.blocks > WHOLE:
        scan_tile(logits, scratch, WHOLE, scale, with_masses, SOFTMAX, True, LAYOUT)
    tl.debug_barrier()
    blocks = tl.arange(0, LAYOUT.padded_blocks)
    return tl.load(scratch.maxima + blocks, blocks < LAYOUT.blocks, other=float("-inf"))


@triton.jit
def scanned_masses(
    masses: tl.tensor, maxima: tl.tensor, peak: tl.tensor, scale: tl.tensor, LAYOUT: tl.constexpr
) -> tl.tensor:  # [padded_blocks]
    """Load masses that `scan` stored, and make them relative to the row's peak."""
    blocks = tl.arange(0, LAYOUT.padded_blocks)
    return tl.load(masses + blocks, blocks < LAYOUT.blocks, other=0.0) * weigh(maxima, peak, scale)


@triton.jit
def compact(destination: tl.tensor, values: tl.tensor, wanted: tl.tensor) -> tl.tensor:
    """Store the wanted values side by side, and count them."""
    ones = wanted.to(tl.int32)
    places = tl.cumsum(ones, 0) - 1
    tl.debug_barrier()  # Another wave may still be reading the list that this one replaces.
    tl.store(destination + places, values, wanted)
    tl.debug_barrier()
    return tl.sum(ones)


@triton.jit
def list_blocks(row: Row, wanted: tl.tensor, LAYOUT: tl.constexpr) -> tl.tensor:
    return compact(row.scratch.listed, tl.arange(0, LAYOUT.padded_blocks), wanted)


@triton.jit
def listed_tile(row: Row, first: tl.tensor, count: tl.tensor, LAYOUT: tl.constexpr) -> tl.tensor:
    """Past the list's end come blocks past the vocabulary. Lists are short, so tiles are halved."""
    places = first + tl.arange(0, LAYOUT.tile // 2)
    return tl.load(row.scratch.listed + places, places < count, other=LAYOUT.blocks)


@triton.jit
def kept_weights(x: tl.tensor, row: Row, cut: tl.tensor, min_p: tl.tensor) -> tl.tensor:
    weights = weigh(x, row.peak, row.scale)
    return tl.where((x >= cut) & (weights >= min_p), weights, 0.0)


@triton.jit
def weigh_listed(
    row: Row, count: tl.tensor, cut: tl.tensor, min_p: tl.tensor, LAYOUT: tl.constexpr
) -> None:
    """Store the mass that the cuts leave to each listed block."""
    for first in range(0, count, LAYOUT.tile // 2):
        blocks = listed_tile(row, first, count, LAYOUT)
        weights = kept_weights(load_blocks(row.logits, blocks, 2, True, LAYOUT), row, cut, min_p)
        places = blocks[:, None, None]
        tl.store(row.scratch.masses + places, block_sums(weights), places < LAYOUT.blocks)
    tl.debug_barrier()


@triton.jit
def rank_of(x: tl.tensor, LAYOUT: tl.constexpr) -> tl.tensor:
    """A logit's place among the numbers of its dtype. Both zeros have place 0."""
    bits = x.to(tl.int32, bitcast=True)
    size = (bits & 0x7FFFFFFF) >> LAYOUT.spare_bits
    return tl.where(bits < 0, -size, size)


@triton.jit
def logit_at(rank: tl.tensor, LAYOUT: tl.constexpr) -> tl.tensor:
    bits = (tl.abs(rank) << LAYOUT.spare_bits) | (rank >> 31 << 31)
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def highest_cut(
    measure: tl.constexpr,
    inputs: tl.tuple,
    goal: tl.tensor,
    lowest: tl.tensor,
    highest: tl.tensor,
    BY_MASS: tl.constexpr,
    LAYOUT: tl.constexpr,
    SLACK: tl.constexpr = 0,  # how many places too low the result may be
) -> tl.tensor:
    """The highest cut in a range that keeps `goal` tokens or mass, or else the lowest.

    Each round measures three cuts above `lowest`, and goes on in a quarter of the range.
    """
    low, high = rank_of(lowest, LAYOUT), rank_of(highest, LAYOUT)
    while low + SLACK < high:
        # A range of float32 numbers can be wider than an int32.
        step = ((high - low).to(tl.uint32) >> 2).to(tl.int32) + 1
        cuts = (
            logit_at(low + step, LAYOUT),
            logit_at(low + 2 * step, LAYOUT),
            logit_at(low + 3 * step, LAYOUT),
        )
        kept = measure(inputs, cuts, BY_MASS, LAYOUT)
        for i in tl.static_range(3):
            low += tl.where(kept[i] >= goal, step, 0)
        high = tl.minimum(high, low + step - 1)
    return logit_at(tl.minimum(low, high), LAYOUT)


@triton.jit
def surely_kept(inputs: tl.tuple, cut: tl.tensor, BY_MASS: tl.constexpr) -> tl.tensor:
    """A block that reaches a cut keeps its maximum, and loses at most 255 logits below the cut."""
    if BY_MASS:
        row, maxima, masses = inputs
        most_lost = (VOCAB_BLOCK - 1) * weigh(cut, row.peak, row.scale)
        least = tl.maximum(weigh(maxima, row.peak, row.scale), masses - most_lost)
        kept = tl.sum(tl.where(maxima >= cut, least, 0.0))
    else:
        kept = tl.sum((inputs >= cut).to(tl.int32))
    return kept


@triton.jit
def measure_maxima(
    inputs: tl.tuple, cuts: tl.tuple, BY_MASS: tl.constexpr, LAYOUT: tl.constexpr
) -> tl.tuple:
    """Lower bounds of what three cuts keep, without reading any logits."""
    return (
        surely_kept(inputs, cuts[0], BY_MASS),
        surely_kept(inputs, cuts[1], BY_MASS),
        surely_kept(inputs, cuts[2], BY_MASS),
    )


@triton.jit
def measure_listed(
    inputs: tl.tuple, cuts: tl.tuple, BY_MASS: tl.constexpr, LAYOUT: tl.constexpr
) -> tl.tuple:
    """What three cuts keep of the listed blocks."""
    row, count = inputs
    TILE: tl.constexpr = LAYOUT.tile // 2
    low = tl.zeros((TILE, VOCAB_BLOCK // 2), tl.float32 if BY_MASS else tl.int32)
    middle, high = low, low
    blocks = listed_tile(row, 0, count, LAYOUT)
    for first in range(0, count, TILE):
        x = load_blocks(row.logits, blocks, 2, True, LAYOUT)
        # Loaded a turn ahead, so that a turn waits for memory once.
        blocks = listed_tile(row, first + TILE, count, LAYOUT)
        amounts = weigh(x, row.peak, row.scale) if BY_MASS else 1
        low += tl.sum(tl.where(x >= cuts[0], amounts, 0), 2)
        middle += tl.sum(tl.where(x >= cuts[1], amounts, 0), 2)
        high += tl.sum(tl.where(x >= cuts[2], amounts, 0), 2)
    return tl.sum(low), tl.sum(middle), tl.sum(high)


@triton.jit
def exact_cut(
    row: Row,
    maxima: tl.tensor,
    goal: tl.tensor,
    bound: tl.tensor,
    BY_MASS: tl.constexpr,
    LAYOUT: tl.constexpr,
) -> tl.tensor:
    """Only cuts above the bound are measured, so blocks that tie with it are not read."""
    count = list_blocks(row, maxima > bound, LAYOUT)
    return highest_cut(measure_listed, (row, count), goal, bound, row.peak, BY_MASS, LAYOUT)


@triton.jit
def top_k_cut(row: Row, maxima: tl.tensor, top_k: tl.tensor, LAYOUT: tl.constexpr) -> tl.tensor:
    bound = tl.full((), float("-inf"), tl.float32)
    if top_k <= LAYOUT.blocks:
        real = tl.arange(0, LAYOUT.padded_blocks) < LAYOUT.blocks
        lowest = tl.min(tl.where(real, maxima, row.peak))
        bound = highest_cut(measure_maxima, maxima, top_k, lowest, row.peak, False, LAYOUT)
    return exact_cut(row, maxima, top_k, bound, False, LAYOUT)


@triton.jit
def top_p_cut(
    row: Row,
    maxima: tl.tensor,
    top_p: tl.tensor,
    earlier_cut: tl.tensor,
    scanned: tl.tensor,  # whether `scan` stored the masses, and no earlier cut changes them
    LAYOUT: tl.constexpr,
) -> tl.tensor:
    if scanned:
        masses = scanned_masses(row.scratch.masses, maxima, row.peak, row.scale, LAYOUT)
    else:
        kept = (maxima >= earlier_cut) & (maxima > float("-inf"))
        weigh_listed(row, list_blocks(row, kept, LAYOUT), earlier_cut, 0.0, LAYOUT)
        masses = tl.load(row.scratch.masses + tl.arange(0, LAYOUT.padded_blocks), kept, other=0.0)
    goal = top_p * tl.sum(masses)
    inputs = (row, maxima, masses)
    # This bound is loose anyway, so bfloat16's precision is enough for it.
    SLACK: tl.constexpr = (1 << (16 - LAYOUT.spare_bits)) - 1
    bound = highest_cut(measure_maxima, inputs, goal, earlier_cut, row.peak, True, LAYOUT, SLACK)
    return exact_cut(row, maxima, goal, bound, True, LAYOUT)
