"""The fused layers in Triton. Their twins are in layers.py."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from batchgen_kernels.fp8_triton import narrow


@triton.jit
def add_norm_kernel(
    normed: tl.tensor,
    stream: tl.tensor,
    update: tl.tensor,
    residual: tl.tensor,
    weight: tl.tensor,
    residual_stride: tl.tensor,
    eps: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """One program takes one token."""
    token = tl.program_id(0).to(tl.int64)
    dims = tl.arange(0, BLOCK)
    mask = dims < WIDTH
    x = tl.load(residual + token * residual_stride + dims, mask, other=0.0)
    if update is not None:
        added = tl.load(update + token * WIDTH + dims, mask, other=0.0)
        x = (x.to(tl.float32) + added.to(tl.float32)).to(x.dtype)
        tl.store(stream + token * WIDTH + dims, x, mask)
    wide = x.to(tl.float32)
    wide *= tl.rsqrt(tl.sum(wide * wide) / WIDTH + eps)
    wide *= tl.load(weight + dims, mask, other=0.0).to(tl.float32)
    tl.store(normed + token * WIDTH + dims, wide.to(x.dtype), mask)


@triton.jit
def silu_mul_kernel(
    output: tl.tensor,
    gate_up: tl.tensor,
    LIMIT: tl.constexpr,
    SLOPE: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """One program takes BLOCK features of one token."""
    token = tl.program_id(0).to(tl.int64)
    dims = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    gate = tl.load(gate_up + token * 2 * WIDTH + dims, dims < WIDTH, other=0.0)
    up = tl.load(gate_up + token * 2 * WIDTH + WIDTH + dims, dims < WIDTH, other=0.0)
    wide, factor = gate.to(tl.float32), up.to(tl.float32)
    if LIMIT > 0:
        wide, factor = tl.minimum(wide, LIMIT), tl.minimum(tl.maximum(factor, -LIMIT), LIMIT) + 1
    product = wide * tl.sigmoid(wide * SLOPE) * factor
    tl.store(output + token * WIDTH + dims, product.to(gate.dtype), dims < WIDTH)


@triton.jit
def rotate_and_store_kernel(
    query: tl.tensor,
    qkv: tl.tensor,
    rotation: tl.tensor,
    norms: tl.tensor,
    key_cache: tl.tensor,
    value_cache: tl.tensor,
    cells: tl.tensor,
    eps: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_H: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    """One program takes BLOCK_H of one token's heads, which run from queries to keys to values."""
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
    turned_low = (low * cos - high * sin).to(raw_low.dtype)
    turned_high = (high * cos + low * sin).to(raw_low.dtype)

    target = query + (token * HEADS + heads) * HEAD_DIM + dims
    tl.store(target, turned_low, mask & is_query)
    tl.store(target + HALF, turned_high, mask & is_query)
    cell = tl.load(cells + token)
    kv_heads = heads - tl.where(is_value, HEADS + KV_HEADS, HEADS)
    place = ((cell // PAGE_SIZE * KV_HEADS + kv_heads) * PAGE_SIZE + cell % PAGE_SIZE) * HEAD_DIM
    STORED: tl.constexpr = key_cache.dtype.element_ty
    low_half = narrow(tl.where(is_value, raw_low, turned_low), STORED)
    high_half = narrow(tl.where(is_value, raw_high, turned_high), STORED)
    tl.store(key_cache + place + dims, low_half, mask & ~is_query & ~is_value)
    tl.store(key_cache + place + HALF + dims, high_half, mask & ~is_query & ~is_value)
    tl.store(value_cache + place + dims, low_half, mask & is_value)
    tl.store(value_cache + place + HALF + dims, high_half, mask & is_value)


def add_norm(
    update: Tensor | None, residual: Tensor, weight: Tensor, eps: float
) -> tuple[Tensor, Tensor]:
    tokens, width = residual.shape
    assert residual.stride(1) == 1 and (update is None or update.is_contiguous())
    normed = residual.new_empty(residual.shape)
    stream = residual if update is None else torch.empty_like(update)
    block = triton.next_power_of_2(width)
    add_norm_kernel[(tokens,)](
        *(normed, stream, update, residual, weight, residual.stride(0), eps),
        WIDTH=width,
        BLOCK=block,
        num_warps=8 if block > 2048 else 4,
    )
    return normed, stream


def silu_mul(gate_up: Tensor, limit: float = 0.0, slope: float = 1.0) -> Tensor:
    tokens, width = len(gate_up), gate_up.shape[1] // 2
    assert gate_up.is_contiguous()
    output = gate_up.new_empty((tokens, width))
    silu_mul_kernel[(tokens, triton.cdiv(width, 2048))](
        output, gate_up, limit, slope, width, BLOCK=2048
    )
    return output


def rotate_and_store(
    qkv: Tensor,
    rotation: Tensor,
    norms: Tensor | None,
    eps: float,
    key_cache: Tensor,
    value_cache: Tensor,
    cells: Tensor,
) -> Tensor:
    tokens, all_heads, head_dim = qkv.shape
    _, kv_heads, page_size, _ = key_cache.shape
    assert qkv.is_contiguous() and rotation.is_contiguous()
    query = qkv.new_empty((tokens, all_heads - 2 * kv_heads, head_dim))
    rotate_and_store_kernel[(tokens, triton.cdiv(all_heads, 16))](
        *(query, qkv, rotation, norms, key_cache, value_cache, cells, eps),
        HEADS=query.shape[1],
        KV_HEADS=kv_heads,
        PAGE_SIZE=page_size,
        HEAD_DIM=head_dim,
        BLOCK_H=16,
        BLOCK_D=triton.next_power_of_2(head_dim // 2),
        num_warps=4 if key_cache.dtype == torch.uint8 else 2,
    )
    return query
