"""C kernels for the operations whose twins are too slow on a CPU. Each falls back to its twin."""

import ctypes
import math

import numpy as np
import torch
from torch import Tensor

from batchgen_kernels import TWINS, Kernels
from batchgen_kernels.cpu.compiler import call, compile_library
from batchgen_kernels.kv_cache import PAGE_SIZE
from batchgen_kernels.noise import BLOCK_LEVEL, TOKEN_LEVEL
from batchgen_kernels.verification import NO_TOKEN, VOCAB_BLOCK, SamplingTable


def _library(source: str, dtype: torch.dtype, **constants: int) -> ctypes.CDLL | None:
    if dtype == torch.float16 or constants.get("HEAD_DIM", 0) % 4:
        return None
    return compile_library(source, BFLOAT16=dtype == torch.bfloat16, **constants)


def allocate_kv(
    pages: int, kv_heads: int, head_dim: int, dtype: torch.dtype, device: torch.device
) -> tuple[Tensor, Tensor]:
    """As the twin, but each page of keys is transposed in memory, as attention.c reads it."""
    size = 2 * math.prod((pages, kv_heads, PAGE_SIZE, head_dim, dtype.itemsize))
    # Unlike torch's, NumPy's zeros take no memory until they are written.
    memory = np.zeros(size + 64, np.uint8)
    aligned = memory[-memory.ctypes.data % 64 :][:size]
    keys, values = torch.from_numpy(aligned).view(dtype).view(2, pages, kv_heads, -1)
    keys = keys.unflatten(2, (head_dim, PAGE_SIZE)).transpose(2, 3)
    return keys, values.unflatten(2, (PAGE_SIZE, head_dim))


def write_kv(
    key: Tensor, value: Tensor, key_cache: Tensor, value_cache: Tensor, cells: Tensor
) -> None:
    tokens, kv_heads, head_dim = key.shape
    library = _library("kv_cache.c", key.dtype, HEAD_DIM=head_dim, PAGE_SIZE=PAGE_SIZE)
    if library is None:
        return TWINS.write_kv(key, value, key_cache, value_cache, cells)
    assert key.stride(2) == value.stride(2) == key_cache.stride(2) == 1
    assert cells.dtype == torch.int64
    sizes = (tokens, kv_heads, *key.stride()[:2], *value.stride()[:2])
    call(library, "write_kv", key, value, key_cache, value_cache, cells, *sizes)


def paged_attention(
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    page_table: Tensor,
    query_start: Tensor,
    context: Tensor,
    scale: float,
    window: int = 0,
    softcap: float = 0.0,
) -> Tensor:
    _, heads, head_dim = query.shape
    kv_heads = key_cache.shape[1]
    tensors = (query, key_cache, value_cache, page_table, query_start, context)
    library = _library(
        "attention.c", query.dtype, HEAD_DIM=head_dim, GROUP=heads // kv_heads, PAGE_SIZE=PAGE_SIZE
    )
    if library is None:
        return TWINS.paged_attention(*tensors, scale, window, softcap)
    assert query.stride(2) == key_cache.stride(2) == 1
    assert page_table.dtype == query_start.dtype == context.dtype == torch.int32
    output = query.new_zeros(query.shape)
    sizes = (len(context), kv_heads, *query.stride()[:2], page_table.stride(0))
    call(library, "paged_attention", output, *tensors, *sizes, float(scale), window, float(softcap))
    return output


def sample(logits: Tensor, slots: Tensor, positions: Tensor, table: SamplingTable) -> Tensor:
    library = _library(
        "verification.c",
        logits.dtype,
        VOCAB_BLOCK=VOCAB_BLOCK,
        NO_TOKEN=NO_TOKEN,
        BLOCK_LEVEL=BLOCK_LEVEL,
        TOKEN_LEVEL=TOKEN_LEVEL,
    )
    if library is None:
        return TWINS.sample(logits, slots, positions, table)
    assert logits.stride(1) == 1 and slots.dtype == positions.dtype == torch.int64
    output = logits.new_empty(len(logits), dtype=torch.int32)
    sizes = (*logits.shape, logits.stride(0))
    call(library, "sample", output, logits, slots, positions, *table, *sizes)
    return output


CPU_KERNELS = Kernels(
    name="C",
    allocate_kv=allocate_kv,
    write_kv=write_kv,
    paged_attention=paged_attention,
    sample=sample,
)
