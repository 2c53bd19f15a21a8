"""The fused layers in Triton. Their references are in layers.py."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from batchgen_kernels.fp8 import Quantized
from batchgen_kernels.fp8_triton import narrow, store_scale
from batchgen_kernels.layers import Sandwich, Update
from batchgen_kernels.routing import Mixture
from batchgen_kernels.routing_triton import weighted_sum

# The most features of a row that a program holds in registers while it finds their FP8 scale.
MAX_HELD = 16384


@triton.jit
def add_norm_kernel(
    normed: tl.tensor,
    bits: tl.tensor,
    scales: tl.tensor,
    stream: tl.tensor,
    update: tl.tensor,
    shares: tl.tensor,
    shared: tl.tensor,
    shared_gate: tl.tensor,
    update_weight: tl.tensor,
    stream_scale: tl.tensor,
    residual: tl.tensor,
    weight: tl.tensor,
    residual_stride: tl.tensor,
    eps: tl.tensor,
    CHOICES: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """One program adds and normalises one token. With `shares`, it first combines its experts."""
    token = tl.program_id(0).to(tl.int64)
    dims = tl.arange(0, BLOCK)
    mask = dims < WIDTH
    x = tl.load(residual + token * residual_stride + dims, mask, other=0.0)
    if update is not None:
        if shares is not None:
            added = weighted_sum(update, shares, shared, shared_gate, token, dims, CHOICES, WIDTH)
        else:
            added = tl.load(update + token * WIDTH + dims, mask, other=0.0)
        total = added.to(tl.float32)
        if update_weight is not None:
            total *= tl.rsqrt(tl.sum(total * total) / WIDTH + eps)
            total *= tl.load(update_weight + dims, mask, other=0.0).to(tl.float32)
        total += x.to(tl.float32)
        if stream_scale is not None:
            total *= tl.load(stream_scale)
        x = total.to(x.dtype)
        tl.store(stream + token * WIDTH + dims, x, mask)
    wide = x.to(tl.float32)
    wide *= tl.rsqrt(tl.sum(wide * wide) / WIDTH + eps)
    wide *= tl.load(weight + dims, mask, other=0.0).to(tl.float32)
    rounded = wide.to(x.dtype)
    if normed is not None:
        tl.store(normed + token * WIDTH + dims, rounded, mask)
    if bits is not None:
        wide = rounded.to(tl.float32)
        inverse = store_scale(scales + token, tl.max(tl.abs(wide)), False)
        tl.store(bits + token * WIDTH + dims, narrow(wide * inverse, tl.uint8), mask)


@triton.jit
def _gated(
    row: tl.tensor,
    dims: tl.tensor,
    LIMIT: tl.constexpr,
    SLOPE: tl.constexpr,
    CUBIC: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    """Compute features `dims` of a row's `silu_mul`, in the row's dtype. Past WIDTH they are 0."""
    gate = tl.load(row + dims, dims < WIDTH, other=0.0)
    up = tl.load(row + WIDTH + dims, dims < WIDTH, other=0.0)
    wide, factor = gate.to(tl.float32), up.to(tl.float32)
    if LIMIT > 0:
        wide, factor = tl.minimum(wide, LIMIT), tl.minimum(tl.maximum(factor, -LIMIT), LIMIT) + 1
    bent = wide + CUBIC * wide * wide * wide if CUBIC > 0 else wide
    return (wide * tl.sigmoid(bent * SLOPE) * factor).to(gate.dtype)


@triton.jit
def silu_mul_kernel(
    output: tl.tensor,
    gate_up: tl.tensor,
    LIMIT: tl.constexpr,
    SLOPE: tl.constexpr,
    CUBIC: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """One program computes BLOCK output features of one token."""
    token = tl.program_id(0).to(tl.int64)
    dims = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    product = _gated(gate_up + token * 2 * WIDTH, dims, LIMIT, SLOPE, CUBIC, WIDTH)
    tl.store(output + token * WIDTH + dims, product, dims < WIDTH)


@triton.jit
def silu_mul_fp8_kernel(
    bits: tl.tensor,
    scales: tl.tensor,
    gate_up: tl.tensor,
    LIMIT: tl.constexpr,
    SLOPE: tl.constexpr,
    CUBIC: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """One program computes and quantises one token. Features past BLOCK are computed twice."""
    token, dims = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    row, target = gate_up + token * 2 * WIDTH, bits + token * WIDTH
    amax = 0.0
    for first in tl.static_range(BLOCK, WIDTH, BLOCK):
        part = _gated(row, first + dims, LIMIT, SLOPE, CUBIC, WIDTH).to(tl.float32)
        amax = tl.maximum(amax, tl.max(tl.abs(part)))
    held = _gated(row, dims, LIMIT, SLOPE, CUBIC, WIDTH).to(tl.float32)
    inverse = store_scale(scales + token, tl.maximum(amax, tl.max(tl.abs(held))), True)
    tl.store(target + dims, narrow(held * inverse, tl.uint8), dims < WIDTH)
    for first in tl.static_range(BLOCK, WIDTH, BLOCK):
        part = _gated(row, first + dims, LIMIT, SLOPE, CUBIC, WIDTH).to(tl.float32)
        tl.store(target + first + dims, narrow(part * inverse, tl.uint8), first + dims < WIDTH)


@triton.jit
def gate_heads_kernel(
    output: tl.tensor,
    x: tl.tensor,
    gate: tl.tensor,
    weight: tl.tensor,
    gate_token_stride: tl.tensor,
    gate_head_stride: tl.tensor,
    eps: tl.tensor,
    HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_H: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    """One program gates BLOCK_H heads of one token."""
    token, dims = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK_D)[None, :]
    heads = tl.program_id(1) * BLOCK_H + tl.arange(0, BLOCK_H)[:, None]
    offsets, mask = (token * HEADS + heads) * HEAD_DIM + dims, (heads < HEADS) & (dims < HEAD_DIM)
    gates = gate + token * gate_token_stride + heads * gate_head_stride + dims
    logits = tl.load(gates, mask, other=0.0).to(tl.float32)
    wide = tl.load(x + offsets, mask, other=0.0).to(tl.float32)
    if weight is not None:
        wide *= tl.rsqrt(tl.sum(wide * wide, 1, keep_dims=True) / HEAD_DIM + eps)
        wide *= tl.load(weight + dims, dims < HEAD_DIM, other=0.0).to(tl.float32) * logits
    tl.store(output + offsets, wide * tl.sigmoid(logits), mask)


@triton.jit
def soft_cap_kernel(
    logits: tl.tensor, CAP: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    """One program caps BLOCK logits of one row."""
    dims = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    pointers = logits + tl.program_id(0).to(tl.int64) * WIDTH + dims
    x = tl.load(pointers, dims < WIDTH, other=0.0).to(tl.float32)
    tl.store(pointers, 2 * CAP * tl.sigmoid(x * (2 / CAP)) - CAP, dims < WIDTH)


def add_norm(
    update: Update | None, residual: Tensor, weight: Tensor, eps: float
) -> tuple[Tensor, Tensor]:
    normed = residual.new_empty(residual.shape)
    return normed, _add_norm((normed, None, None), update, residual, weight, eps)


def add_norm_fp8(
    update: Update | None, residual: Tensor, weight: Tensor, eps: float, keep: bool
) -> tuple[Quantized, Tensor]:
    normed = residual.new_empty(residual.shape) if keep else None
    bits, scales = _empty_fp8(residual, residual.shape[1])
    stream = _add_norm((normed, bits, scales), update, residual, weight, eps)
    return Quantized(bits, scales, residual.dtype, normed), stream


def _add_norm(
    outputs: tuple[Tensor | None, Tensor | None, Tensor | None],  # unquantised, FP8, FP8 scales
    update: Update | None,
    residual: Tensor,
    weight: Tensor,
    eps: float,
) -> Tensor:  # residual + update
    tokens, width = residual.shape
    inner, *sandwich = update if isinstance(update, Sandwich) else (update, None, None)
    added = inner if isinstance(inner, Mixture) else (inner, None, None, None)
    assert residual.stride(1) == 1 and all(t is None or t.is_contiguous() for t in added)
    stream = residual if update is None else residual.new_empty(residual.shape)
    block = triton.next_power_of_2(width)
    add_norm_kernel[(tokens,)](
        *(*outputs, stream, *added, *sandwich, residual, weight, residual.stride(0), eps),
        CHOICES=inner.shares.shape[1] if isinstance(inner, Mixture) else 0,
        WIDTH=width,
        BLOCK=block,
        num_warps=8 if block > 2048 else 4,
    )
    return stream


def _empty_fp8(like: Tensor, width: int) -> tuple[Tensor, Tensor]:
    bits = like.new_empty((len(like), width), dtype=torch.uint8)
    return bits, like.new_empty((len(like), 1), dtype=torch.float32)


def silu_mul(gate_up: Tensor, limit: float = 0.0, slope: float = 1.0, cubic: float = 0.0) -> Tensor:
    tokens, width = len(gate_up), gate_up.shape[1] // 2
    assert gate_up.is_contiguous()
    output = gate_up.new_empty((tokens, width))
    silu_mul_kernel[(tokens, triton.cdiv(width, 2048))](
        output, gate_up, limit, slope, cubic, width, BLOCK=2048
    )
    return output


def silu_mul_fp8(
    gate_up: Tensor, limit: float = 0.0, slope: float = 1.0, cubic: float = 0.0
) -> Quantized:
    width = gate_up.shape[1] // 2
    assert gate_up.is_contiguous()
    bits, scales = _empty_fp8(gate_up, width)
    block = min(triton.next_power_of_2(width), MAX_HELD)
    silu_mul_fp8_kernel[(len(gate_up),)](
        bits,
        scales,
        gate_up,
        limit,
        slope,
        cubic,
        width,
        BLOCK=block,
        num_warps=max(block // 1024, 1),
    )
    return Quantized(bits, scales, gate_up.dtype)


def gate_heads(x: Tensor, gate: Tensor, weight: Tensor | None = None, eps: float = 0.0) -> Tensor:
    (tokens, heads, head_dim), output = x.shape, torch.empty_like(x)
    assert x.is_contiguous() and gate.stride(2) == 1
    block_d = triton.next_power_of_2(head_dim)
    block_h = min(max(2048 // block_d, 1), triton.next_power_of_2(heads))
    gate_heads_kernel[(tokens, triton.cdiv(heads, block_h))](
        output, x, gate, weight, *gate.stride()[:2], eps, heads, head_dim, block_h, block_d
    )
    return output


def soft_cap(logits: Tensor, cap: float) -> Tensor:
    rows, width = logits.shape
    assert logits.is_contiguous()
    soft_cap_kernel[(rows, triton.cdiv(width, 4096))](logits, float(cap), width, BLOCK=4096)
    return logits
