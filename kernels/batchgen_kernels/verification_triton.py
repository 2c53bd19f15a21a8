"""The verification kernel in Triton. Its twin is in verification.py."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from batchgen_kernels import noise, verification
from batchgen_kernels.launch_table import LaunchTable
from batchgen_kernels.verification import SamplingTable

VOCAB_BLOCK = tl.constexpr(verification.VOCAB_BLOCK)
NO_TOKEN = tl.constexpr(verification.NO_TOKEN)
BLOCK_LEVEL = tl.constexpr(noise.BLOCK_LEVEL)
TOKEN_LEVEL = tl.constexpr(noise.TOKEN_LEVEL)

# The leading bits of a float32 that tell two logits of each dtype apart, rounded up to even.
ORDER_BITS = {torch.bfloat16: 16, torch.float16: 20, torch.float32: 32}


@triton.jit
def gumbel(key: tl.tensor, position: tl.tensor, level: tl.constexpr, index: tl.tensor) -> tl.tensor:
    zero = tl.zeros_like(index)
    bits, _, _, _ = tl.philox(key, zero + position, zero + level, index, zero)
    u = tl.minimum((bits.to(tl.float32) + 0.5) * 2.3283064365386963e-10, 0.99999994)
    # Triton has no portable log1p. Six terms of its series are exact to float32 below 1/16.
    series = u * (1 + u * (1 / 2 + u * (1 / 3 + u * (1 / 4 + u * (1 / 5 + u * (1 / 6))))))
    return -tl.log(tl.where(u < 0.0625, series, -tl.log(1 - u)))


@triton.jit
def load_logits(row: tl.tensor, tokens: tl.tensor, VOCAB: tl.constexpr) -> tl.tensor:
    return tl.load(row + tokens, tokens < VOCAB, other=float("-inf")).to(tl.float32)


@triton.jit
def weigh(x: tl.tensor, peak: tl.tensor, temperature: tl.tensor, cut: tl.tensor) -> tl.tensor:
    return tl.where(x < cut, 0.0, tl.exp((x - peak) / temperature))


@triton.jit
def float_at_rank(rank: tl.tensor) -> tl.tensor:
    """The float32 with this place among all 2**32. The lowest are NaNs, which cut nothing."""
    bits = tl.where(rank >= 0x80000000, rank - 0x80000000, -1 - rank)
    return bits.to(tl.int32).to(tl.float32, bitcast=True)


@triton.jit
def find_cut(
    row: tl.tensor,
    goal: tl.tensor,
    peak: tl.tensor,
    temperature: tl.tensor,
    earlier_cut: tl.tensor,
    BY_MASS: tl.constexpr,
    VOCAB: tl.constexpr,
    BITS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """The highest cut that keeps `goal` tokens or mass. Each pass over the row fixes two bits."""
    rank = tl.zeros((), tl.int64)
    stride = tl.full((), 1 << 30, tl.int64)
    for _ in range(BITS // 2):
        low = float_at_rank(rank + stride)
        middle = float_at_rank(rank + 2 * stride)
        high = float_at_rank(rank + 3 * stride)
        above_low = tl.zeros((BLOCK,), tl.float32)
        above_middle = tl.zeros((BLOCK,), tl.float32)
        above_high = tl.zeros((BLOCK,), tl.float32)
        for start in range(0, VOCAB, BLOCK):
            x = load_logits(row, start + tl.arange(0, BLOCK), VOCAB)
            weights = weigh(x, peak, temperature, earlier_cut) if BY_MASS else 1.0
            above_low += tl.where(x < low, 0.0, weights)
            above_middle += tl.where(x < middle, 0.0, weights)
            above_high += tl.where(x < high, 0.0, weights)
        rank += stride * (tl.sum(above_low) >= goal).to(tl.int64)
        rank += stride * (tl.sum(above_middle) >= goal).to(tl.int64)
        rank += stride * (tl.sum(above_high) >= goal).to(tl.int64)
        stride = stride >> 2
    cut = float_at_rank(rank)
    return tl.where(cut > earlier_cut, cut, earlier_cut)


@triton.jit
def sample_kernel(
    output: tl.tensor,
    logits: tl.tensor,
    slots: tl.tensor,
    positions: tl.tensor,
    keys: tl.tensor,
    temperatures: tl.tensor,
    top_ks: tl.tensor,
    top_ps: tl.tensor,
    min_ps: tl.tensor,
    row_stride: tl.tensor,
    VOCAB: tl.constexpr,
    BITS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """One program samples one row of logits: a pass for the peak, the cuts, a pass to draw."""
    index = tl.program_id(0).to(tl.int64)
    row = logits + index * row_stride
    slot = tl.load(slots + index)
    lanes = tl.arange(0, BLOCK)

    peaks = tl.full((BLOCK,), float("-inf"), tl.float32)
    places = lanes
    for start in range(0, VOCAB, BLOCK):
        x = load_logits(row, start + lanes, VOCAB)
        x = tl.where(x == x, x, float("inf"))
        places = tl.where(x > peaks, start + lanes, places)
        peaks = tl.maximum(peaks, x)
    peak = tl.max(peaks)
    finite = tl.abs(peak) < float("inf")
    token = tl.min(tl.where(peaks == peak, places, VOCAB))

    temperature = tl.load(temperatures + slot)
    if finite & (temperature > 0):
        cut = tl.full((), float("-inf"), tl.float32)
        top_k = tl.load(top_ks + slot)
        if (top_k > 0) & (top_k < VOCAB):
            count = top_k.to(tl.float32)
            cut = find_cut(row, count, peak, temperature, cut, False, VOCAB, BITS, BLOCK)
        top_p = tl.load(top_ps + slot)
        if top_p < 1:
            sums = tl.zeros((BLOCK,), tl.float32)
            for start in range(0, VOCAB, BLOCK):
                sums += weigh(load_logits(row, start + lanes, VOCAB), peak, temperature, cut)
            mass = top_p * tl.sum(sums)
            cut = find_cut(row, mass, peak, temperature, cut, True, VOCAB, BITS, BLOCK)
        min_p = tl.load(min_ps + slot)
        key = tl.load(keys + slot)
        position = tl.load(positions + index).to(tl.int32)

        within = tl.arange(0, VOCAB_BLOCK)
        best_scores = tl.full((BLOCK // VOCAB_BLOCK,), float("-inf"), tl.float32)
        best_blocks = tl.zeros((BLOCK // VOCAB_BLOCK,), tl.int32)
        for start in range(0, VOCAB, BLOCK):
            blocks = start // VOCAB_BLOCK + tl.arange(0, BLOCK // VOCAB_BLOCK)
            tile = load_logits(row, blocks[:, None] * VOCAB_BLOCK + within[None, :], VOCAB)
            tile = weigh(tile, peak, temperature, cut)
            masses = tl.sum(tl.where(tile >= min_p, tile, 0.0), 1)
            scores = tl.log(masses) + gumbel(key, position, BLOCK_LEVEL, blocks)
            best_blocks = tl.where(scores > best_scores, blocks, best_blocks)
            best_scores = tl.maximum(best_scores, scores)
        block = tl.min(tl.where(best_scores == tl.max(best_scores), best_blocks, VOCAB))

        tokens = block * VOCAB_BLOCK + within
        weights = weigh(load_logits(row, tokens, VOCAB), peak, temperature, cut)
        weights = tl.where(weights >= min_p, weights, 0.0)
        noisy = tl.log(weights) + gumbel(key, position, TOKEN_LEVEL, tokens)
        token = block * VOCAB_BLOCK + tl.argmax(noisy, 0)
    tl.store(output + index, tl.where(finite, token, NO_TOKEN))


def sample(logits: Tensor, slots: Tensor, positions: Tensor, table: SamplingTable) -> Tensor:
    rows, vocab = logits.shape
    assert logits.stride(1) == 1
    output = logits.new_empty(rows, dtype=torch.int32)
    sample_kernel[(rows,)](
        output,
        logits,
        slots,
        positions,
        *table,
        logits.stride(0),
        VOCAB=vocab,
        BITS=ORDER_BITS[logits.dtype],
        BLOCK=4096,
        num_warps=8,
    )
    return output


def bind(launches: LaunchTable) -> dict[str, Any]:
    """The sampler's entries in `Kernels`."""
    return {"sample": sample}
