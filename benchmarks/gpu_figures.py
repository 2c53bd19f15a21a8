"""Decode attention's speed at Llama 3 8B's shapes, alone and with drafts."""

import torch

from batchgen.measure.limit import best_seconds
from batchgen_kernels import Kernels
from batchgen_kernels.attention import PAGE_SIZE

HEADS, KV_HEADS, HEAD_DIM = 32, 8, 128


def time_attention(
    kernels: Kernels, device: torch.device, dtype: torch.dtype, requests: int, context: int
) -> tuple[float, float]:
    """The bytes a second without drafts, and the cost with four as a multiple of that."""
    width = context // PAGE_SIZE
    caches = kernels.allocate_kv(requests * width, KV_HEADS, HEAD_DIM, dtype, device)
    for cache in caches:
        cache.normal_()
    table = torch.randperm(requests * width, device=device).int().view(requests, width)
    lengths = torch.full((requests,), context, dtype=torch.int32, device=device)

    def seconds(fed: int) -> float:
        query = torch.randn(requests * fed, HEADS, HEAD_DIM, device=device, dtype=dtype)
        starts = fed * torch.arange(requests + 1, dtype=torch.int32, device=device)
        inputs = (query, *caches, table, starts, lengths, HEAD_DIM**-0.5)
        return best_seconds(lambda: kernels.paged_attention(*inputs), device)

    plain = seconds(1)
    return 2 * caches[0].nbytes / plain, seconds(5) / plain
