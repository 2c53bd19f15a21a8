"""Top-k and top-p in Triton without a sort: each is a threshold, the lowest logit that it keeps.

One pass over a row finds the highest logit of each block of 256. These maxima give a lower bound
on the threshold. Only the blocks above the bound are listed and read again, to find it exactly. For
top-k they are fewer than k. A flat distribution under top-p works the same way, with more blocks.

The waves of a program pass lists to each other through global memory. Triton inserts barriers only
for shared memory, so an explicit barrier follows the stores to every list.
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
    """Pointers to one logit row's scratch lists. Each list has room for one entry per block."""

    maxima: tl.tensor
    masses: tl.tensor  # each block's sum of unnormalised probabilities at the row's temperature
    softmax_masses: tl.tensor  # the same at temperature 1, for a draft's probability
    listed: tl.tensor  # int32: the blocks that the next pass reads, in ascending order


class Row(NamedTuple):
    logits: tl.tensor  # a pointer
    scratch: Scratch
    max_logit: tl.tensor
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
    offsets = blocks[:, None, None]
    tl.store(scratch.maxima + offsets, maxima)
    if with_masses:
        tl.store(scratch.masses + offsets, block_masses(x, maxima, scale))
    if SOFTMAX:
        tl.store(scratch.softmax_masses + offsets, block_masses(x, maxima, LOG2_E))


@triton.jit
def scan(
    logits: tl.tensor,
    scratch: Scratch,
    scale: tl.tensor,
    with_masses: tl.tensor,
    SOFTMAX: tl.constexpr,
    LAYOUT: tl.constexpr,
) -> tl.tensor:  # [padded_blocks]
    """Read the whole row once, and return each block's maximum. A NaN counts as infinity.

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
    masses: tl.tensor, maxima: tl.tensor, row_max: tl.tensor, scale: tl.tensor, LAYOUT: tl.constexpr
) -> tl.tensor:  # [padded_blocks]
    """Load masses that `scan` stored, and make them relative to the row's highest logit."""
    blocks = tl.arange(0, LAYOUT.padded_blocks)
    stored = tl.load(masses + blocks, blocks < LAYOUT.blocks, other=0.0)
    return stored * weigh(maxima, row_max, scale)


@triton.jit
def compact(destination: tl.tensor, values: tl.tensor, wanted: tl.tensor) -> tl.tensor:
    """Store the `wanted` values contiguously at `destination`, and return their number."""
    ones = wanted.to(tl.int32)
    offsets = tl.cumsum(ones, 0) - 1
    tl.debug_barrier()  # Another wave may still be reading the list that this one replaces.
    tl.store(destination + offsets, values, wanted)
    tl.debug_barrier()
    return tl.sum(ones)


@triton.jit
def list_blocks(row: Row, wanted: tl.tensor, LAYOUT: tl.constexpr) -> tl.tensor:
    return compact(row.scratch.listed, tl.arange(0, LAYOUT.padded_blocks), wanted)


@triton.jit
def listed_tile(row: Row, first: tl.tensor, count: tl.tensor, LAYOUT: tl.constexpr) -> tl.tensor:
    """Load half a tile of the list, as lists are short. Pad with a block past the vocabulary."""
    offsets = first + tl.arange(0, LAYOUT.tile // 2)
    return tl.load(row.scratch.listed + offsets, offsets < count, other=LAYOUT.blocks)


@triton.jit
def kept_weights(x: tl.tensor, row: Row, threshold: tl.tensor, min_p: tl.tensor) -> tl.tensor:
    weights = weigh(x, row.max_logit, row.scale)
    return tl.where((x >= threshold) & (weights >= min_p), weights, 0.0)


@triton.jit
def weigh_listed(
    row: Row, count: tl.tensor, threshold: tl.tensor, min_p: tl.tensor, LAYOUT: tl.constexpr
) -> None:
    """Store each listed block's mass, counting only tokens that pass `threshold` and `min_p`."""
    for first in range(0, count, LAYOUT.tile // 2):
        blocks = listed_tile(row, first, count, LAYOUT)
        x = load_blocks(row.logits, blocks, 2, True, LAYOUT)
        weights = kept_weights(x, row, threshold, min_p)
        offsets = blocks[:, None, None]
        tl.store(row.scratch.masses + offsets, block_sums(weights), offsets < LAYOUT.blocks)
    tl.debug_barrier()


@triton.jit
def ordinal_of(x: tl.tensor, LAYOUT: tl.constexpr) -> tl.tensor:
    """Number the values of the logits' dtype in order, so that a search can bisect. Zero is 0."""
    bits = x.to(tl.int32, bitcast=True)
    size = (bits & 0x7FFFFFFF) >> LAYOUT.spare_bits
    return tl.where(bits < 0, -size, size)


@triton.jit
def logit_at(ordinal: tl.tensor, LAYOUT: tl.constexpr) -> tl.tensor:
    bits = (tl.abs(ordinal) << LAYOUT.spare_bits) | (ordinal >> 31 << 31)
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def search(
    measure: tl.constexpr,
    inputs: tl.tuple,
    goal: tl.tensor,
    lowest: tl.tensor,
    highest: tl.tensor,
    BY_MASS: tl.constexpr,
    LAYOUT: tl.constexpr,
    SLACK: tl.constexpr = 0,  # how many representable values too low the result may be
) -> tl.tensor:
    """Find the highest threshold in a range that keeps `goal` tokens (or mass), else `lowest`.

    Each round calls `measure` on three probes, and continues in one quarter of the range.
    """
    low, high = ordinal_of(lowest, LAYOUT), ordinal_of(highest, LAYOUT)
    while low + SLACK < high:
        # The difference is unsigned, because between float32 ordinals it can overflow an int32.
        step = ((high - low).to(tl.uint32) >> 2).to(tl.int32) + 1
        probes = (
            logit_at(low + step, LAYOUT),
            logit_at(low + 2 * step, LAYOUT),
            logit_at(low + 3 * step, LAYOUT),
        )
        kept = measure(inputs, probes, BY_MASS, LAYOUT)
        for i in tl.static_range(3):
            low += tl.where(kept[i] >= goal, step, 0)
        high = tl.minimum(high, low + step - 1)
    return logit_at(tl.minimum(low, high), LAYOUT)


@triton.jit
def surely_kept(inputs: tl.tuple, threshold: tl.tensor, BY_MASS: tl.constexpr) -> tl.tensor:
    """A lower bound on what a threshold keeps, from the blocks' maxima and masses alone.

    A block that reaches it keeps its maximum, and loses at most 255 logits, each below it.
    """
    if BY_MASS:
        row, maxima, masses = inputs
        max_lost = (VOCAB_BLOCK - 1) * weigh(threshold, row.max_logit, row.scale)
        least = tl.maximum(weigh(maxima, row.max_logit, row.scale), masses - max_lost)
        kept = tl.sum(tl.where(maxima >= threshold, least, 0.0))
    else:
        kept = tl.sum((inputs >= threshold).to(tl.int32))
    return kept


@triton.jit
def measure_maxima(
    inputs: tl.tuple, probes: tl.tuple, BY_MASS: tl.constexpr, LAYOUT: tl.constexpr
) -> tl.tuple:
    """Return a lower bound on the count or mass that each probe keeps, without reading logits."""
    return (
        surely_kept(inputs, probes[0], BY_MASS),
        surely_kept(inputs, probes[1], BY_MASS),
        surely_kept(inputs, probes[2], BY_MASS),
    )


@triton.jit
def measure_listed(
    inputs: tl.tuple, probes: tl.tuple, BY_MASS: tl.constexpr, LAYOUT: tl.constexpr
) -> tl.tuple:
    """Return the exact count or mass that each of three probes keeps in the listed blocks."""
    row, count = inputs
    TILE: tl.constexpr = LAYOUT.tile // 2
    low = tl.zeros((TILE, VOCAB_BLOCK // 2), tl.float32 if BY_MASS else tl.int32)
    middle, high = low, low
    blocks = listed_tile(row, 0, count, LAYOUT)
    for first in range(0, count, TILE):
        x = load_blocks(row.logits, blocks, 2, True, LAYOUT)
        # Prefetch the next block numbers, so that an iteration waits for memory only once.
        blocks = listed_tile(row, first + TILE, count, LAYOUT)
        amounts = weigh(x, row.max_logit, row.scale) if BY_MASS else 1
        low += tl.sum(tl.where(x >= probes[0], amounts, 0), 2)
        middle += tl.sum(tl.where(x >= probes[1], amounts, 0), 2)
        high += tl.sum(tl.where(x >= probes[2], amounts, 0), 2)
    return tl.sum(low), tl.sum(middle), tl.sum(high)


@triton.jit
def exact_threshold(
    row: Row,
    maxima: tl.tensor,
    goal: tl.tensor,
    bound: tl.tensor,
    BY_MASS: tl.constexpr,
    LAYOUT: tl.constexpr,
) -> tl.tensor:
    """Search above the lower bound. Blocks whose maximum only ties with it need not be read."""
    count = list_blocks(row, maxima > bound, LAYOUT)
    return search(measure_listed, (row, count), goal, bound, row.max_logit, BY_MASS, LAYOUT)


@triton.jit
def top_k_threshold(
    row: Row, maxima: tl.tensor, top_k: tl.tensor, LAYOUT: tl.constexpr
) -> tl.tensor:
    """Return the k-th highest logit. The k-th highest block maximum is a lower bound on it."""
    bound = tl.full((), float("-inf"), tl.float32)
    if top_k <= LAYOUT.blocks:
        real = tl.arange(0, LAYOUT.padded_blocks) < LAYOUT.blocks
        lowest = tl.min(tl.where(real, maxima, row.max_logit))
        bound = search(measure_maxima, maxima, top_k, lowest, row.max_logit, False, LAYOUT)
    return exact_threshold(row, maxima, top_k, bound, False, LAYOUT)


@triton.jit
def top_p_threshold(
    row: Row,
    maxima: tl.tensor,
    top_p: tl.tensor,
    floor: tl.tensor,  # the top-k threshold, or minus infinity
    scanned: tl.tensor,  # whether `scan` stored the masses, and there is no top-k to change them
    LAYOUT: tl.constexpr,
) -> tl.tensor:
    """Return the highest threshold that keeps `top_p` of the mass at or above `floor`."""
    if scanned:
        masses = scanned_masses(row.scratch.masses, maxima, row.max_logit, row.scale, LAYOUT)
    else:
        kept = (maxima >= floor) & (maxima > float("-inf"))
        weigh_listed(row, list_blocks(row, kept, LAYOUT), floor, 0.0, LAYOUT)
        masses = tl.load(row.scratch.masses + tl.arange(0, LAYOUT.padded_blocks), kept, other=0.0)
    goal = top_p * tl.sum(masses)
    inputs = (row, maxima, masses)
    # This bound is loose anyway, so bfloat16's precision is enough for it.
    SLACK: tl.constexpr = (1 << (16 - LAYOUT.spare_bits)) - 1
    bound = search(measure_maxima, inputs, goal, floor, row.max_logit, True, LAYOUT, SLACK)
    return exact_threshold(row, maxima, goal, bound, True, LAYOUT)
