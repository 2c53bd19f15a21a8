"""The sampler in Triton, for the model and for drafters. The references are in sampling.py."""

from functools import partial
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from batchgen_kernels import noise, sampling
from batchgen_kernels.launch_table import LaunchTable
from batchgen_kernels.logits_triton import (
    LOG2_E,
    VOCAB_BLOCK,
    configs_for,
    layout_of,
    load_columns,
    weigh,
)
from batchgen_kernels.logprobs_triton import logprobs
from batchgen_kernels.sampling import SamplingTable
from batchgen_kernels.top_k_top_p_triton import (
    Row,
    Scratch,
    compact,
    kept_weights,
    list_blocks,
    scan,
    scanned_masses,
    top_k_cut,
    top_p_cut,
    weigh_listed,
)

NO_TOKEN = tl.constexpr(sampling.NO_TOKEN)
BLOCK_LEVEL = tl.constexpr(noise.BLOCK_LEVEL)
TOKEN_LEVEL = tl.constexpr(noise.TOKEN_LEVEL)
NOWHERE = tl.constexpr(2**31 - 1)
# Blocks that get their noise at once: about one for each thread.
DRAWN_BLOCKS = tl.constexpr(256)
# A span of a drafter's columns is listed as one int32: its start, and then its length.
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
def first_best(scores: tl.tensor, choices: tl.tensor) -> tl.tensor:
    return tl.min(tl.where(scores == tl.max(scores), choices, NOWHERE))


@triton.jit
def draw_block(row: Row, count: tl.tensor, key: tl.tensor, position: tl.tensor) -> tl.tensor:
    """Draw one of the listed blocks by its stored mass, and give its first column."""
    best_scores = tl.full((DRAWN_BLOCKS,), float("-inf"), tl.float32)
    best_blocks = tl.zeros((DRAWN_BLOCKS,), tl.int32)
    for first in range(0, count, DRAWN_BLOCKS):
        places = first + tl.arange(0, DRAWN_BLOCKS)
        blocks = tl.load(row.scratch.listed + places, places < count, other=0)
        masses = tl.load(row.scratch.masses + blocks, places < count, other=0.0)
        scores = tl.log(masses) + gumbel(key, position, BLOCK_LEVEL, blocks)
        best_blocks = tl.where(scores > best_scores, blocks, best_blocks)
        best_scores = tl.maximum(best_scores, scores)
    return first_best(best_scores, best_blocks) * VOCAB_BLOCK


@triton.jit
def columns_before(ids: tl.tensor, blocks: tl.tensor, LAYOUT: tl.constexpr) -> tl.tensor:
    """How many of the rising `ids` lie before each of the target's blocks, by binary search."""
    count = tl.zeros_like(blocks)
    step = LAYOUT.padded_blocks * VOCAB_BLOCK // 2
    while step > 0:
        more = tl.minimum(count + step, LAYOUT.vocab)
        count = tl.where(tl.load(ids + (more - 1)) < blocks * VOCAB_BLOCK, more, count)
        step = step // 2
    return tl.where(tl.load(ids + (LAYOUT.vocab - 1)) < blocks * VOCAB_BLOCK, LAYOUT.vocab, count)


@triton.jit
def weigh_spans(
    row: Row, count: tl.tensor, cut: tl.tensor, min_p: tl.tensor, LAYOUT: tl.constexpr
) -> None:
    """Store the mass that the cuts leave to each listed span. Most are far shorter than 256."""
    TILE: tl.constexpr = LAYOUT.tile
    for first in range(0, count, TILE):
        places = first + tl.arange(0, TILE)
        spans = tl.load(row.scratch.listed + places, places < count, other=0)
        starts, lengths = spans >> LENGTH_BITS, spans & LENGTH_MASK
        masses = tl.zeros((TILE, SPAN_STEP), tl.float32)
        for done in range(0, tl.max(lengths), SPAN_STEP):
            within = done + tl.arange(0, SPAN_STEP)[None, :]
            x = load_columns(row.logits, starts[:, None] + within, within < lengths[:, None])
            masses += kept_weights(x, row, cut, min_p)
        tl.store(row.scratch.masses + places, tl.sum(masses, 1))
    tl.debug_barrier()


@triton.jit
def draw_target_block(
    row: Row,
    ids: tl.tensor,
    cut: tl.tensor,
    min_p: tl.tensor,
    key: tl.tensor,
    position: tl.tensor,
    LAYOUT: tl.constexpr,
) -> tl.tensor:
    """Draw one of the target's blocks, and give its first column in the drafter's vocabulary.

    Its tokens are a span of up to 256 columns, so they lie in at most two of the scanned blocks.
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
        alive = kept_weights(highest, row, cut, min_p) > 0
        count = compact(row.scratch.listed, (starts << LENGTH_BITS) + (ends - starts), alive)
        weigh_spans(row, count, cut, min_p, LAYOUT)
        places = tl.cumsum(alive.to(tl.int32), 0) - 1
        masses = tl.load(row.scratch.masses + places, alive, other=0.0)
        scores = tl.log(masses) + gumbel(key, position, BLOCK_LEVEL, blocks)
        best_starts = tl.where(scores > best_scores, starts, best_starts)
        best_scores = tl.maximum(best_scores, scores)
    return first_best(best_scores, best_starts)


@triton.jit
def draw_column(
    row: Row,
    ids: tl.tensor | None,
    start: tl.tensor,
    cut: tl.tensor,
    min_p: tl.tensor,
    key: tl.tensor,
    position: tl.tensor,
    LAYOUT: tl.constexpr,
) -> tl.tensor:
    """Draw a token of the block whose first column is `start`."""
    columns = start + tl.arange(0, VOCAB_BLOCK)
    real = columns < LAYOUT.vocab
    tokens = columns
    if ids is not None:
        tokens = tl.load(ids + columns, real, other=0).to(tl.int32)
        real &= tokens // VOCAB_BLOCK == tl.load(ids + start) // VOCAB_BLOCK
    weights = kept_weights(load_columns(row.logits, columns, real), row, cut, min_p)
    return first_best(tl.log(weights) + gumbel(key, position, TOKEN_LEVEL, tokens), columns)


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
    ROOM: tl.constexpr,  # of each list in `Scratch`
    LAYOUT: tl.constexpr,
) -> None:
    """One program samples one row. It reads all the logits once, and then only some blocks."""
    DRAFT: tl.constexpr = probabilities is not None
    index = tl.program_id(0).to(tl.int64)
    logits += index * stride_in_loads * LAYOUT.vector
    floats += index * (3 if DRAFT else 2) * ROOM
    scratch = Scratch(floats, floats + ROOM, floats + 2 * ROOM, integers + index * ROOM)
    slot = tl.load(slots + index)
    temperature, top_k = tl.load(temperatures + slot), tl.load(top_ks + slot)
    top_p, min_p = tl.load(top_ps + slot), tl.load(min_ps + slot)
    # A scale of infinity or 0 would make NaN of the peak's weight, or of a banned token's.
    scale = LOG2_E / tl.minimum(tl.maximum(temperature, 1.2e-38), 1e38)
    has_top_k = (top_k > 0) & (top_k < LAYOUT.vocab)
    uncut = ~has_top_k & (top_p >= 1) & (min_p <= 0)
    with_masses = (temperature > 0) & ~has_top_k & (top_p < 1)
    if ids is None:
        with_masses |= (temperature > 0) & uncut

    maxima = scan(logits, scratch, scale, with_masses, DRAFT, LAYOUT)
    peak = tl.max(maxima)
    usable = tl.abs(peak) < float("inf")
    row = Row(logits, scratch, peak, scale)
    blocks = tl.arange(0, LAYOUT.padded_blocks)
    if usable & (temperature > 0):
        cut = tl.full((), float("-inf"), tl.float32)
        if has_top_k:
            cut = top_k_cut(row, maxima, top_k, LAYOUT)
        if top_p < 1:
            cut = top_p_cut(row, maxima, top_p, cut, with_masses, LAYOUT)
        key, position = tl.load(keys + slot), tl.load(positions + index).to(tl.int32)
        if ids is None:
            count = list_blocks(row, kept_weights(maxima, row, cut, min_p) > 0, LAYOUT)
            if uncut:
                masses = scanned_masses(scratch.masses, maxima, peak, scale, LAYOUT)
                tl.debug_barrier()
                tl.store(scratch.masses + blocks, masses, blocks < LAYOUT.blocks)
                tl.debug_barrier()
            else:
                weigh_listed(row, count, cut, min_p, LAYOUT)
            start = draw_block(row, count, key, position)
        else:
            start = draw_target_block(row, ids, cut, min_p, key, position, LAYOUT)
        column = draw_column(row, ids, start, cut, min_p, key, position, LAYOUT)
    else:
        columns = first_best(maxima, blocks) * VOCAB_BLOCK + tl.arange(0, VOCAB_BLOCK)
        x = load_columns(logits, columns, columns < LAYOUT.vocab)
        column = tl.where(usable, tl.min(tl.where(x == peak, columns, NOWHERE)), 0)

    token = column if ids is None else tl.load(ids + column)
    tl.store(output + index, tl.where(usable, token, 0 if DRAFT else NO_TOKEN))
    if DRAFT:
        total = tl.sum(scanned_masses(scratch.softmax_masses, maxima, peak, LOG2_E, LAYOUT))
        weight = weigh(tl.load(logits + column).to(tl.float32), peak, LOG2_E)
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
    # Left to choose, NVIDIA's assembler spills a few registers so that more programs fit.
    options = {"maxnreg": 128} if chip.name.startswith("sm_") else {}
    layout, rows = layout_of(logits, config), len(logits)
    room = triton.cdiv(layout.blocks, layout.tile) * layout.tile
    if ids is not None:
        assert ids.is_contiguous() and len(ids) == layout.vocab < 2 ** (31 - LENGTH_BITS.value)
        room = max(room, DRAWN_BLOCKS.value)
    output = logits.new_empty(rows, dtype=torch.int32)
    sample_kernel[(rows,)](
        output,
        probabilities,
        logits,
        ids,
        slots,
        positions,
        *table,
        logits.new_empty((rows, 2 if probabilities is None else 3, room), dtype=torch.float32),
        logits.new_empty((rows, room), dtype=torch.int32),
        logits.stride(0) // layout.vector,
        ROOM=room,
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


def bind(launches: LaunchTable) -> dict[str, Any]:
    """The sampler's entries in `Kernels`."""
    return {
        "sample": partial(sample, launches=launches),
        "sample_draft": partial(sample_draft, launches=launches),
        "logprobs": partial(logprobs, launches=launches),
    }
