"""The KV write in Triton. Its reference is in kv_cache.py."""

import triton
import triton.language as tl
from torch import Tensor

from batchgen_kernels.fp8_triton import narrow


@triton.jit
def write_kv_kernel(
    key: tl.tensor,
    value: tl.tensor,
    key_cache: tl.tensor,
    value_cache: tl.tensor,
    slot_mapping: tl.tensor,
    key_token_stride: tl.tensor,
    key_head_stride: tl.tensor,
    value_token_stride: tl.tensor,
    value_head_stride: tl.tensor,
    KV_HEADS: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_H: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    """One program copies one token's keys and values, for all heads, to its KV slot."""
    token = tl.program_id(0).to(tl.int64)
    heads = tl.arange(0, BLOCK_H)[:, None]
    dims = tl.arange(0, BLOCK_D)[None, :]
    mask = (heads < KV_HEADS) & (dims < HEAD_DIM)
    kv_slot = tl.load(slot_mapping + token)
    target = (
        (kv_slot // PAGE_SIZE * KV_HEADS + heads) * PAGE_SIZE + kv_slot % PAGE_SIZE
    ) * HEAD_DIM
    k = tl.load(key + token * key_token_stride + heads * key_head_stride + dims, mask)
    v = tl.load(value + token * value_token_stride + heads * value_head_stride + dims, mask)
    tl.store(key_cache + target + dims, narrow(k, key_cache.dtype.element_ty), mask)
    tl.store(value_cache + target + dims, narrow(v, key_cache.dtype.element_ty), mask)


def write_kv(
    key: Tensor, value: Tensor, key_cache: Tensor, value_cache: Tensor, slot_mapping: Tensor
) -> None:
    _, kv_heads, page_size, head_dim = key_cache.shape
    assert key.stride(2) == value.stride(2) == 1
    write_kv_kernel[(len(key),)](
        key,
        value,
        key_cache,
        value_cache,
        slot_mapping,
        *key.stride()[:2],
        *value.stride()[:2],
        KV_HEADS=kv_heads,
        PAGE_SIZE=page_size,
        HEAD_DIM=head_dim,
        BLOCK_H=triton.next_power_of_2(kv_heads),
        BLOCK_D=triton.next_power_of_2(head_dim),
    )
