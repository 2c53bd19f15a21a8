"""The rotary embedding with the KV write, in Triton. The references are in layers.py."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from batchgen_kernels.fp8_triton import narrow
from batchgen_kernels.layers import PLAIN_HEADS, HeadLayout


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
    GATED: tl.constexpr,
    VALUES_ARE_KEYS: tl.constexpr,
    NORMS_VALUES: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    PAGE_STRIDE: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    HALF: tl.constexpr,
    BLOCK_H: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK_REST: tl.constexpr,
) -> None:
    """One program stores BLOCK_H of one token's Q, K and V heads, rotating those of Q and K.

    A head has three parts: the two halves that are rotated into each other, and any rest.
    """
    KEYS_FROM: tl.constexpr = HEADS * (1 + GATED)
    token = tl.program_id(0).to(tl.int64)
    heads = tl.program_id(1) * BLOCK_H + tl.arange(0, BLOCK_H)[:, None]
    dims, rest_dims = tl.arange(0, BLOCK_D)[None, :], 2 * HALF + tl.arange(0, BLOCK_REST)[None, :]
    real = heads < HEADS + 2 * KV_HEADS
    offsets = (dims, HALF + dims, rest_dims)
    masks = (real & (dims < HALF), real & (dims < HALF), real & (rest_dims < HEAD_DIM))
    PARTS: tl.constexpr = 2 if 2 * HALF == HEAD_DIM else 3
    is_query, is_value = heads < HEADS, heads >= HEADS + KV_HEADS
    kv_heads = heads - tl.where(is_value, HEADS + KV_HEADS, HEADS)
    stored = KEYS_FROM + (kv_heads if VALUES_ARE_KEYS else heads - HEADS)
    stored = tl.where(is_query, heads * (1 + GATED), stored)
    source = qkv + (token * (KEYS_FROM + (2 - VALUES_ARE_KEYS) * KV_HEADS) + stored) * HEAD_DIM

    raw: tl.tuple = ()
    squares = tl.zeros((BLOCK_H, 1), tl.float32)
    for i in tl.static_range(PARTS):
        raw += (tl.load(source + offsets[i], masks[i], other=0.0).to(tl.float32),)
        squares += tl.sum(raw[i] * raw[i], 1, keep_dims=True)
    scale = tl.rsqrt(squares / HEAD_DIM + eps)
    parts: tl.tuple = ()
    for i in tl.static_range(PARTS):
        part = raw[i]
        if norms is not None:
            weights = norms + tl.where(is_query, 0, HEAD_DIM) + offsets[i]
            part *= scale * tl.load(weights, masks[i], other=0.0).to(tl.float32)
        parts += (part,)
    cos = tl.load(rotation + token * (2 * HALF) + dims, dims < HALF, other=0.0)
    sin = tl.load(rotation + token * (2 * HALF) + HALF + dims, dims < HALF, other=0.0)
    rotated = (parts[0] * cos - parts[1] * sin, parts[1] * cos + parts[0] * sin, parts[PARTS - 1])

    kv_slot = tl.load(slot_mapping + token)
    row = (
        kv_slot // PAGE_SIZE * PAGE_STRIDE + (kv_heads * PAGE_SIZE + kv_slot % PAGE_SIZE) * HEAD_DIM
    )
    for i in tl.static_range(PARTS):
        value = raw[i] * scale if NORMS_VALUES else raw[i]
        result = tl.where(is_value, value, rotated[i]).to(qkv.dtype.element_ty)
        if HEADS:
            target = query + (token * HEADS + heads) * HEAD_DIM + offsets[i]
            tl.store(target, result, masks[i] & is_query)
        if KV_HEADS:
            narrowed = narrow(result, key_cache.dtype.element_ty)
            tl.store(key_cache + row + offsets[i], narrowed, masks[i] & ~is_query & ~is_value)
            tl.store(value_cache + row + offsets[i], narrowed, masks[i] & is_value)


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
    key_cache: Tensor | None,
    value_cache: Tensor | None,
    slot_mapping: Tensor,
    layout: HeadLayout = PLAIN_HEADS,
) -> Tensor:
    (tokens, all_heads, head_dim), half = qkv.shape, rotation.shape[1] // 2
    kv_heads, page_size = (0, 1) if key_cache is None else key_cache.shape[1:3]
    assert qkv.is_contiguous() and rotation.is_contiguous()
    heads, block_h = layout.count_queries(all_heads, kv_heads), min(16, max(2048 // head_dim, 1))
    query = qkv.new_empty((tokens, heads, head_dim))
    rotate_and_store_kernel[(tokens, triton.cdiv(heads + 2 * kv_heads, block_h))](
        *(query if heads else None, qkv, rotation, norms, key_cache, value_cache, slot_mapping),
        *(eps, *map(int, layout)),
        HEADS=heads,
        KV_HEADS=kv_heads,
        PAGE_SIZE=page_size,
        PAGE_STRIDE=0 if key_cache is None else key_cache.stride(0),
        HEAD_DIM=head_dim,
        HALF=half,
        BLOCK_H=triton.next_power_of_2(block_h),
        BLOCK_D=triton.next_power_of_2(half),
        BLOCK_REST=triton.next_power_of_2(max(head_dim - 2 * half, 1)),
        num_warps=4 if key_cache is not None and key_cache.dtype == torch.uint8 else 2,
    )
    return query
