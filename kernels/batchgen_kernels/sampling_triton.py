"""The sampler and logprobs in Triton. The references are in sampling.py.

A token's weight is its unnormalised probability, and a block's mass is the sum of its weights.
"""

from functools import partial
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from batchgen_kernels import sampling
from batchgen_kernels.launch_table import LaunchTable
from batchgen_kernels.logits_triton import (
    LOG2_E,
    VOCAB_BLOCK,
    configs_for,
    layout_of,
    load_blocks,
    load_columns,
    weigh,
)
from batchgen_kernels.sampling import SamplingTable
from batchgen_kernels.top_k_top_p_triton import (
    Row,
    Scratch,
    compact,
    kept_weights,
    list_blocks,
    scan,
    scanned_masses,
    top_k_threshold,
    top_p_threshold,
    weigh_listed,
)

NO_TOKEN = tl.constexpr(sampling.NO_TOKEN)
BLOCK_LEVEL = tl.constexpr(sampling.BLOCK_LEVEL)
TOKEN_LEVEL = tl.constexpr(sampling.TOKEN_LEVEL)
NO_INDEX = tl.constexpr(2**31 - 1)
# How many blocks get their Gumbel noise at once: about one for each thread.
DRAWN_BLOCKS = tl.constexpr(256)
# A span is the run of a drafter's columns whose token ids lie in one block of the target's
# vocabulary. It is packed into one int32, with its start above its length.
LENGTH_BITS, LENGTH_MASK = tl.constexpr(9), tl.constexpr(511)
SPAN_STEP = tl.constexpr(32)


@triton.jit
def gumbel(key: tl.tensor, position: tl.tensor, level: tl.constexpr, index: tl.tensor) -> tl.tensor:
    zero = tl.zeros_like(index)
    bits, _, _, _ = tl.philox(key, zero + position, zero + level, index, zero)
    u = tl.minimum((bits.to(tl.float32) + 0.5) * 2.3283064365386963e-10, 0.99999994)
    # Triton has no portable log1p. Six terms of its series are exact to float32 below 1/16.
    series = u * (1 + u * (1 / 2 + u * (1 / 3 + u * (1 / 4 + u * (1 / 5 + u * (1 / 6))))))
    return -tl.log(tl.where(u < 0.0625, series, -tl.log(1 - u)))


@triton.jit
def first_argmax(scores: tl.tensor, choices: tl.tensor) -> tl.tensor:
    return tl.min(tl.where(scores == tl.max(scores), choices, NO_INDEX))


@triton.jit
def draw_block(row: Row, count: tl.tensor, key: tl.tensor, position: tl.tensor) -> tl.tensor:
    """Draw one of the listed blocks by Gumbel-max over their masses. Return its first column."""
    best_scores = tl.full((DRAWN_BLOCKS,), float("-inf"), tl.float32)
    best_blocks = tl.zeros((DRAWN_BLOCKS,), tl.int32)
    for first in range(0, count, DRAWN_BLOCKS):
        offsets = first + tl.arange(0, DRAWN_BLOCKS)
        blocks = tl.load(row.scratch.listed + offsets, offsets < count, other=0)
        masses = tl.load(row.scratch.masses + blocks, offsets < count, other=0.0)
        scores = tl.log(masses) + gumbel(key, position, BLOCK_LEVEL, blocks)
        best_blocks = tl.where(scores > best_scores, blocks, best_blocks)
        best_scores = tl.maximum(best_scores, scores)
    return first_argmax(best_scores, best_blocks) * VOCAB_BLOCK


@triton.jit
def columns_before(ids: tl.tensor, blocks: tl.tensor, LAYOUT: tl.constexpr) -> tl.tensor:
    """Binary-search the ascending `ids` for how many lie before each of the target's blocks."""
    count = tl.zeros_like(blocks)
    step = LAYOUT.padded_blocks * VOCAB_BLOCK // 2
    while step > 0:
        more = tl.minimum(count + step, LAYOUT.vocab)
        count = tl.where(tl.load(ids + (more - 1)) < blocks * VOCAB_BLOCK, more, count)
        step = step // 2
    return tl.where(tl.load(ids + (LAYOUT.vocab - 1)) < blocks * VOCAB_BLOCK, LAYOUT.vocab, count)


@triton.jit
def weigh_spans(
    row: Row, count: tl.tensor, threshold: tl.tensor, min_p: tl.tensor, LAYOUT: tl.constexpr
) -> None:
    """Store each listed span's mass after filtering. Most spans are far shorter than 256."""
    TILE: tl.constexpr = LAYOUT.tile
    for first in range(0, count, TILE):
        offsets = first + tl.arange(0, TILE)
        spans = tl.load(row.scratch.listed + offsets, offsets < count, other=0)
        starts, lengths = spans >> LENGTH_BITS, spans & LENGTH_MASK
        masses = tl.zeros((TILE, SPAN_STEP), tl.float32)
        for done in range(0, tl.max(lengths), SPAN_STEP):
            within = done + tl.arange(0, SPAN_STEP)[None, :]
            x = load_columns(row.logits, starts[:, None] + within, within < lengths[:, None])
            masses += kept_weights(x, row, threshold, min_p)
        tl.store(row.scratch.masses + offsets, tl.sum(masses, 1))
    tl.debug_barrier()


@triton.jit
def draw_target_block(
    row: Row,
    ids: tl.tensor,
    threshold: tl.tensor,
    min_p: tl.tensor,
    key: tl.tensor,
    position: tl.tensor,
    LAYOUT: tl.constexpr,
) -> tl.tensor:
    """Draw a block of the target's vocabulary, and return its first column in the drafter's.

    Using the target's blocks gives the drafter the target's noise. A span has at most 256 columns,
    so it overlaps at most two of the blocks whose maxima `scan` stored.
    """
    best_scores = tl.full((DRAWN_BLOCKS,), float("-inf"), tl.float32)
    best_starts = tl.zeros((DRAWN_BLOCKS,), tl.int32)
    last_block = tl.load(ids + (LAYOUT.vocab - 1)).to(tl.int32) // VOCAB_BLOCK
    for first_block in range(0, last_block + 1, DRAWN_BLOCKS):
        blocks = first_block + tl.arange(0, DRAWN_BLOCKS)
        starts, ends = columns_before(ids, blocks, LAYOUT), columns_before(ids, blocks + 1, LAYOUT)
        highest = tl.maximum(
            load_columns(row.scratch.maxima, starts // VOCAB_BLOCK, starts < ends),
            load_columns(row.scratch.maxima, (ends - 1) // VOCAB_BLOCK, starts < ends),
        )
        alive = kept_weights(highest, row, threshold, min_p) > 0
        count = compact(row.scratch.listed, (starts << LENGTH_BITS) + (ends - starts), alive)
        weigh_spans(row, count, threshold, min_p, LAYOUT)
        offsets = tl.cumsum(alive.to(tl.int32), 0) - 1
        masses = tl.load(row.scratch.masses + offsets, alive, other=0.0)
        scores = tl.log(masses) + gumbel(key, position, BLOCK_LEVEL, blocks)
        best_starts = tl.where(scores > best_scores, starts, best_starts)
        best_scores = tl.maximum(best_scores, scores)
    return first_argmax(best_scores, best_starts)


@triton.jit
def draw_column(
    row: Row,
    ids: tl.tensor | None,
    start: tl.tensor,
    threshold: tl.tensor,
    min_p: tl.tensor,
    key: tl.tensor,
    position: tl.tensor,
    LAYOUT: tl.constexpr,
) -> tl.tensor:
    """Draw a token from the block that begins at column `start`, and return its column."""
    columns = start + tl.arange(0, VOCAB_BLOCK)
    real = columns < LAYOUT.vocab
    tokens = columns
    if ids is not None:
        tokens = tl.load(ids + columns, real, other=0).to(tl.int32)
        real &= tokens // VOCAB_BLOCK == tl.load(ids + start) // VOCAB_BLOCK
    weights = kept_weights(load_columns(row.logits, columns, real), row, threshold, min_p)
    return first_argmax(tl.log(weights) + gumbel(key, position, TOKEN_LEVEL, tokens), columns)


@triton.jit(do_not_specialize=["stride_in_loads"])
def sample_kernel(
    output: tl.tensor,
    probabilities: tl.tensor | None,
    logits: tl.tensor,
    ids: tl.tensor | None,
    slots: tl.tensor,
    positions: tl.tensor,
    keys: tl.tensor,
    temperatures: tl.tensor,
    top_ks: tl.tensor,
    top_ps: tl.tensor,
    min_ps: tl.tensor,
    floats: tl.tensor,
    integers: tl.tensor,
    stride_in_loads: tl.tensor,
    CAPACITY: tl.constexpr,  # the length of each list in `Scratch`
    LAYOUT: tl.constexpr,
) -> None:
    """One program samples one logit row. It reads the whole row once, and then only some blocks."""
    DRAFT: tl.constexpr = probabilities is not None
    index = tl.program_id(0).to(tl.int64)
    logits += index * stride_in_loads * LAYOUT.vector
    floats += index * (3 if DRAFT else 2) * CAPACITY
    scratch = Scratch(floats, floats + CAPACITY, floats + 2 * CAPACITY, integers + index * CAPACITY)
    slot = tl.load(slots + index)
    temperature, top_k = tl.load(temperatures + slot), tl.load(top_ks + slot)
    top_p, min_p = tl.load(top_ps + slot), tl.load(min_ps + slot)
    # With a scale of infinity the top token's weight would be NaN, and with 0 a banned token's.
    scale = LOG2_E / tl.minimum(tl.maximum(temperature, 1.2e-38), 1e38)
    has_top_k = (top_k > 0) & (top_k < LAYOUT.vocab)
    unfiltered = ~has_top_k & (top_p >= 1) & (min_p <= 0)
    with_masses = (temperature > 0) & ~has_top_k & (top_p < 1)
    if ids is None:
        with_masses |= (temperature > 0) & unfiltered

    maxima = scan(logits, scratch, scale, with_masses, DRAFT, LAYOUT)
    row_max = tl.max(maxima)
    usable = tl.abs(row_max) < float("inf")
    row = Row(logits, scratch, row_max, scale)
    blocks = tl.arange(0, LAYOUT.padded_blocks)
    if usable & (temperature > 0):
        threshold = tl.full((), float("-inf"), tl.float32)
        if has_top_k:
            threshold = top_k_threshold(row, maxima, top_k, LAYOUT)
        if top_p < 1:
            threshold = top_p_threshold(row, maxima, top_p, threshold, with_masses, LAYOUT)
        key, position = tl.load(keys + slot), tl.load(positions + index).to(tl.int32)
        if ids is None:
            count = list_blocks(row, kept_weights(maxima, row, threshold, min_p) > 0, LAYOUT)
            if unfiltered:
                masses = scanned_masses(scratch.masses, maxima, row_max, scale, LAYOUT)
                tl.debug_barrier()
                tl.store(scratch.masses + blocks, masses, blocks < LAYOUT.blocks)
                tl.debug_barrier()
            else:
                weigh_listed(row, count, threshold, min_p, LAYOUT)
            start = draw_block(row, count, key, position)
        else:
            start = draw_target_block(row, ids, threshold, min_p, key, position, LAYOUT)
        column = draw_column(row, ids, start, threshold, min_p, key, position, LAYOUT)
    else:
        columns = first_argmax(maxima, blocks) * VOCAB_BLOCK + tl.arange(0, VOCAB_BLOCK)
        x = load_columns(logits, columns, columns < LAYOUT.vocab)
        column = tl.where(usable, tl.min(tl.where(x == row_max, columns, NO_INDEX)), 0)

    token = column if ids is None else tl.load(ids + column)
    tl.store(output + index, tl.where(usable, token, 0 if DRAFT else NO_TOKEN))
    if DRAFT:
        total = tl.sum(scanned_masses(scratch.softmax_masses, maxima, row_max, LOG2_E, LAYOUT))
        weight = weigh(tl.load(logits + column).to(tl.float32), row_max, LOG2_E)
        tl.store(probabilities + index, tl.where(usable, weight / total, 0.0))


def _launch(
    logits: Tensor,  # [rows, vocab]
    slots: Tensor,  # [rows]
    positions: Tensor,  # [rows]
    table: SamplingTable,
    ids: Tensor | None,  # [vocab]
    probabilities: Tensor | None,  # [rows], written for drafts
    launches: LaunchTable,
) -> Tensor:  # [rows] int32
    case = f"sampler, vocabulary {logits.shape[1]}, {str(logits.dtype).removeprefix('torch.')}"
    chip = launches.chip(logits.device)
    config = launches.pick(case, configs_for(chip))
    options = chip.register_limit(128)
    layout, rows = layout_of(logits, config), len(logits)
    capacity = triton.cdiv(layout.blocks, layout.tile) * layout.tile
    if ids is not None:
        assert ids.is_contiguous() and len(ids) == layout.vocab < 2 ** (31 - LENGTH_BITS.value)
        capacity = max(capacity, DRAWN_BLOCKS.value)
    output = logits.new_empty(rows, dtype=torch.int32)
    sample_kernel[(rows,)](
        output,
        probabilities,
        logits,
        ids,
        slots,
        positions,
        *table,
        logits.new_empty((rows, 2 if probabilities is None else 3, capacity), dtype=torch.float32),
        logits.new_empty((rows, capacity), dtype=torch.int32),
        logits.stride(0) // layout.vector,
        CAPACITY=capacity,
        LAYOUT=layout,
        num_warps=config.warps,
        **options,
    )
    return output


def sample(
    logits: Tensor, slots: Tensor, positions: Tensor, table: SamplingTable, *, launches: LaunchTable
) -> Tensor:
    return _launch(logits, slots, positions, table, None, None, launches)


def sample_draft(
    logits: Tensor,
    slots: Tensor,
    positions: Tensor,
    table: SamplingTable,
    ids: Tensor | None = None,
    *,
    launches: LaunchTable,
) -> tuple[Tensor, Tensor]:
    probabilities = logits.new_empty(len(logits), dtype=torch.float32)
    return _launch(logits, slots, positions, table, ids, probabilities, launches), probabilities


@triton.jit
def add_tile(x: tl.tensor, maxima: tl.tensor, masses: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Add one tile to the online softmax. A NaN logit makes `masses` NaN for good."""
    new_maxima = tl.maximum(maxima, tl.max(tl.max(x, 2), 1))
    base = tl.where(new_maxima == float("-inf"), 0.0, new_maxima)
    added = tl.sum(tl.sum(weigh(x, base[:, None, None], LOG2_E), 2), 1)
    return new_maxima, masses * weigh(maxima, base, LOG2_E) + added


@triton.jit(do_not_specialize=["stride_in_loads"])
def logprobs_kernel(
    output: tl.tensor,
    logits: tl.tensor,
    tokens: tl.tensor,
    stride_in_loads: tl.tensor,
    LAYOUT: tl.constexpr,
) -> None:
    """One program reads one logit row once, and writes the log probability of its token."""
    index = tl.program_id(0).to(tl.int64)
    row = logits + index * stride_in_loads * LAYOUT.vector
    TILE: tl.constexpr = LAYOUT.tile
    WHOLE: tl.constexpr = LAYOUT.vocab // VOCAB_BLOCK // TILE * TILE
    maxima = tl.full((TILE,), float("-inf"), tl.float32)
    masses = tl.zeros((TILE,), tl.float32)
    for first in range(0, WHOLE, TILE):
        x = load_blocks(row, first + tl.arange(0, TILE), 4, False, LAYOUT)
        maxima, masses = add_tile(x, maxima, masses)
    if LAYOUT.blocks > WHOLE:
        x = load_blocks(row, tl.arange(0, TILE) + WHOLE, 4, True, LAYOUT)
        maxima, masses = add_tile(x, maxima, masses)
    row_max = tl.max(maxima)
    total = tl.sum(masses * weigh(maxima, row_max, LOG2_E))
    logit = tl.load(row + tl.maximum(tl.load(tokens + index), 0)).to(tl.float32)
    tl.store(output + index, logit - row_max - tl.log(total))


def logprobs(logits: Tensor, tokens: Tensor, *, launches: LaunchTable) -> Tensor:
    config = configs_for(launches.chip(logits.device))[0]
    layout = layout_of(logits, config)
    output = logits.new_empty(len(logits), dtype=torch.float32)
    stride = logits.stride(0) // layout.vector
    logprobs_kernel[(len(logits),)](
        output, logits, tokens.contiguous(), stride, layout, num_warps=config.warps
    )
    return output


def bind(launches: LaunchTable) -> dict[str, Any]:
    """Return the sampler's fields of `Kernels`, bound to a launch table."""
    return {
        "sample": partial(sample, launches=launches),
        "sample_draft": partial(sample_draft, launches=launches),
        "logprobs": partial(logprobs, launches=launches),
    }
