"""The fused layers in Triton. Their references are in layers.py."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from batchgen_kernels.fp8 import Quantized
from batchgen_kernels.fp8_triton import narrow, store_scale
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
            added = weighted_sum(update, shares, token, dims, CHOICES, WIDTH)
        else:
            added = tl.load(update + token * WIDTH + dims, mask, other=0.0)
        x = (x.to(tl.float32) + added.to(tl.float32)).to(x.dtype)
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
    row: tl.tensor, dims: tl.tensor, LIMIT: tl.constexpr, SLOPE: tl.constexpr, WIDTH: tl.constexpr
) -> tl.tensor:
    """Compute features `dims` of a row's `silu_mul`, in the row's dtype. Past WIDTH they are 0."""
    gate = tl.load(row + dims, dims < WIDTH, other=0.0)
    up = tl.load(row + WIDTH + dims, dims < WIDTH, other=0.0)
    wide, factor = gate.to(tl.float32), up.to(tl.float32)
    if LIMIT > 0:
        wide, factor = tl.minimum(wide, LIMIT), tl.minimum(tl.maximum(factor, -LIMIT), LIMIT) + 1
    return (wide * tl.sigmoid(wide * SLOPE) * factor).to(gate.dtype)


@triton.jit
def silu_mul_kernel(
    output: tl.tensor,
    gate_up: tl.tensor,
    LIMIT: tl.constexpr,
    SLOPE: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """One program computes BLOCK output features of one token."""
    token = tl.program_id(0).to(tl.int64)
    dims = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    product = _gated(gate_up + token * 2 * WIDTH, dims, LIMIT, SLOPE, WIDTH)
    tl.store(output + token * WIDTH + dims, product, dims < WIDTH)


@triton.jit
def silu_mul_fp8_kernel(
    bits: tl.tensor,
    scales: tl.tensor,
    gate_up: tl.tensor,
    LIMIT: tl.constexpr,
    SLOPE: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """One program computes and quantises one token. Features past BLOCK are computed twice."""
    token, dims = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    row, target = gate_up + token * 2 * WIDTH, bits + token * WIDTH
    amax = 0.0
    for first in tl.static_range(BLOCK, WIDTH, BLOCK):
        part = _gated(row, first + dims, LIMIT, SLOPE, WIDTH).to(tl.float32)
        amax = tl.maximum(amax, tl.max(tl.abs(part)))
    held = _gated(row, dims, LIMIT, SLOPE, WIDTH).to(tl.float32)
    inverse = store_scale(scales + token, tl.maximum(amax, tl.max(tl.abs(held))), True)
    tl.store(target + dims, narrow(held * inverse, tl.uint8), dims < WIDTH)
    for first in tl.static_range(BLOCK, WIDTH, BLOCK):
        part = _gated(row, first + dims, LIMIT, SLOPE, WIDTH).to(tl.float32)
        tl.store(target + first + dims, narrow(part * inverse, tl.uint8), first + dims < WIDTH)


@triton.jit
def rotary_table_kernel(
    table: tl.tensor,
    positions: tl.tensor,
    frequencies: tl.tensor,
    factor: tl.tensor,
    HALF: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """One program computes the cosines and sines for one token's position."""
    token, dims = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    frequency = tl.load(frequencies + dims, dims < HALF, other=0.0).to(tl.float32)
    angles = tl.load(positions + token).to(tl.float32) * frequency
    tl.store(table + token * 2 * HALF + dims, tl.cos(angles) * factor, dims < HALF)
    tl.store(table + token * 2 * HALF + HALF + dims, tl.sin(angles) * factor, dims < HALF)


@triton.jit
def rotate_and_store_kernel(
    query: tl.tensor,
    qkv: tl.tensor,
    rotation: tl.tensor,
    norms: tl.tensor,
    key_cache: tl.tensor,
    value_cache: tl.tensor,
    slot_mapping: tl.tensor,
    eps: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_H: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    """One program stores BLOCK_H of one token's Q, K and V heads, rotating those of Q and K."""
    HALF: tl.constexpr = HEAD_DIM // 2
    token = tl.program_id(0).to(tl.int64)
    heads = tl.program_id(1) * BLOCK_H + tl.arange(0, BLOCK_H)[:, None]
    dims = tl.arange(0, BLOCK_D)[None, :]
    mask = (heads < HEADS + 2 * KV_HEADS) & (dims < HALF)
    is_query, is_value = heads < HEADS, heads >= HEADS + KV_HEADS
    source = qkv + (token * (HEADS + 2 * KV_HEADS) + heads) * HEAD_DIM + dims
    raw_low, raw_high = tl.load(source, mask, other=0.0), tl.load(source + HALF, mask, other=0.0)

    low, high = raw_low.to(tl.float32), raw_high.to(tl.float32)
    if norms is not None:
        scale = tl.rsqrt(tl.sum(low * low + high * high, 1) / HEAD_DIM + eps)[:, None]
        weights = norms + tl.where(is_query, 0, HEAD_DIM) + dims
        low *= scale * tl.load(weights, mask, other=0.0).to(tl.float32)
        high *= scale * tl.load(weights + HALF, mask, other=0.0).to(tl.float32)
    cos = tl.load(rotation + token * HEAD_DIM + dims, dims < HALF, other=0.0)
    sin = tl.load(rotation + token * HEAD_DIM + HALF + dims, dims < HALF, other=0.0)
    rotated_low = (low * cos - high * sin).to(raw_low.dtype)
    rotated_high = (high * cos + low * sin).to(raw_low.dtype)

    target = query + (token * HEADS + heads) * HEAD_DIM + dims
    tl.store(target, rotated_low, mask & is_query)
    tl.store(target + HALF, rotated_high, mask & is_query)
    kv_slot = tl.load(slot_mapping + token)
    kv_heads = heads - tl.where(is_value, HEADS + KV_HEADS, HEADS)
    offset = (
        (kv_slot // PAGE_SIZE * KV_HEADS + kv_heads) * PAGE_SIZE + kv_slot % PAGE_SIZE
    ) * HEAD_DIM
    STORED: tl.constexpr = key_cache.dtype.element_ty
    low_half = narrow(tl.where(is_value, raw_low, rotated_low), STORED)
    high_half = narrow(tl.where(is_value, raw_high, rotated_high), STORED)
    tl.store(key_cache + offset + dims, low_half, mask & ~is_query & ~is_value)
    tl.store(key_cache + offset + HALF + dims, high_half, mask & ~is_query & ~is_value)
    tl.store(value_cache + offset + dims, low_half, mask & is_value)
    tl.store(value_cache + offset + HALF + dims, high_half, mask & is_value)


def add_norm(
    update: Tensor | Mixture | None, residual: Tensor, weight: Tensor, eps: float
) -> tuple[Tensor, Tensor]:
    normed = residual.new_empty(residual.shape)
    return normed, _add_norm((normed, None, None), update, residual, weight, eps)


def add_norm_fp8(
    update: Tensor | Mixture | None, residual: Tensor, weight: Tensor, eps: float, keep: bool
) -> tuple[Quantized, Tensor]:
    normed = residual.new_empty(residual.shape) if keep else None
    bits, scales = _empty_fp8(residual, residual.shape[1])
    stream = _add_norm((normed, bits, scales), update, residual, weight, eps)
    return Quantized(bits, scales, residual.dtype, normed), stream


def _add_norm(
    outputs: tuple[Tensor | None, Tensor | None, Tensor | None],  # unquantised, FP8, FP8 scales
    update: Tensor | Mixture | None,
    residual: Tensor,
    weight: Tensor,
    eps: float,
) -> Tensor:  # residual + update
    tokens, width = residual.shape
    added, shares = update if isinstance(update, Mixture) else (update, None)
    assert residual.stride(1) == 1 and all(t is None or t.is_contiguous() for t in (added, shares))
    stream = residual if update is None else residual.new_empty(residual.shape)
    block = triton.next_power_of_2(width)
    add_norm_kernel[(tokens,)](
        *(*outputs, stream, added, shares, residual, weight, residual.stride(0), eps),
        CHOICES=0 if shares is None else shares.shape[1],
        WIDTH=width,
        BLOCK=block,
        num_warps=8 if block > 2048 else 4,
    )
    return stream


def _empty_fp8(like: Tensor, width: int) -> tuple[Tensor, Tensor]:
    bits = like.new_empty((len(like), width), dtype=torch.uint8)
    return bits, like.new_empty((len(like), 1), dtype=torch.float32)


def silu_mul(gate_up: Tensor, limit: float = 0.0, slope: float = 1.0) -> Tensor:
    tokens, width = len(gate_up), gate_up.shape[1] // 2
    assert gate_up.is_contiguous()
    output = gate_up.new_empty((tokens, width))
    silu_mul_kernel[(tokens, triton.cdiv(width, 2048))](
        output, gate_up, limit, slope, width, BLOCK=2048
    )
    return output


def silu_mul_fp8(gate_up: Tensor, limit: float = 0.0, slope: float = 1.0) -> Quantized:
    width = gate_up.shape[1] // 2
    assert gate_up.is_contiguous()
    bits, scales = _empty_fp8(gate_up, width)
    block = min(triton.next_power_of_2(width), MAX_HELD)
    silu_mul_fp8_kernel[(len(gate_up),)](
        bits, scales, gate_up, limit, slope, width, BLOCK=block, num_warps=max(block // 1024, 1)
    )
    return Quantized(bits, scales, gate_up.dtype)


def rotary_table(positions: Tensor, frequencies: Tensor, factor: float) -> Tensor:
    half = len(frequencies)
    table = frequencies.new_empty((len(positions), 2 * half), dtype=torch.float32)
    rotary_table_kernel[(len(positions),)](
        *(table, positions.contiguous(), frequencies.contiguous(), float(factor)),
        HALF=half,
        BLOCK=triton.next_power_of_2(half),
        num_warps=1,
    )
    return table


def rotate_and_store(
    qkv: Tensor,
    rotation: Tensor,
    norms: Tensor | None,
    eps: float,
    key_cache: Tensor,
    value_cache: Tensor,
    slot_mapping: Tensor,
) -> Tensor:
    tokens, all_heads, head_dim = qkv.shape
    _, kv_heads, page_size, _ = key_cache.shape
    assert qkv.is_contiguous() and rotation.is_contiguous()
    query = qkv.new_empty((tokens, all_heads - 2 * kv_heads, head_dim))
    rotate_and_store_kernel[(tokens, triton.cdiv(all_heads, 16))](
        *(query, qkv, rotation, norms, key_cache, value_cache, slot_mapping, eps),
        HEADS=query.shape[1],
        KV_HEADS=kv_heads,
        PAGE_SIZE=page_size,
        HEAD_DIM=head_dim,
        BLOCK_H=16,
        BLOCK_D=triton.next_power_of_2(head_dim // 2),
        num_warps=4 if key_cache.dtype == torch.uint8 else 2,
    )
    return query
