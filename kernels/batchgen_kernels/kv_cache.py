"""One layer's paged keys and values, and the reference of the KV write."""

import torch
from torch import Tensor

from batchgen_kernels import fp8

PAGE_SIZE = 16


def allocate_kv(
    pages: int, kv_heads: int, head_dim: int, dtype: torch.dtype, device: torch.device
) -> tuple[Tensor, Tensor]:
    """Return zeroed keys and values, each [pages, kv_heads, PAGE_SIZE, head_dim]. uint8 is FP8."""
    shape = (pages, kv_heads, PAGE_SIZE, head_dim)
    keys = torch.zeros(shape, dtype=dtype, device=device)
    return keys, torch.zeros_like(keys)


def write_kv(
    key: Tensor,  # [tokens, kv_heads, head_dim]
    value: Tensor,  # [tokens, kv_heads, head_dim]
    key_cache: Tensor,  # [pages, kv_heads, PAGE_SIZE, head_dim]
    value_cache: Tensor,  # [pages, kv_heads, PAGE_SIZE, head_dim]
    slot_mapping: Tensor,  # [tokens] int64: each token's KV slot, page * PAGE_SIZE + offset
) -> None:
    """Store each token's key and value in its KV slot."""
    pages, offsets = slot_mapping // PAGE_SIZE, slot_mapping % PAGE_SIZE
    if key_cache.dtype == torch.uint8:
        key, value = fp8.encode(key), fp8.encode(value)
    key_cache[pages, :, offsets] = key
    value_cache[pages, :, offsets] = value
