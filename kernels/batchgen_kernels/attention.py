"""The reference of paged attention."""

from itertools import pairwise

import torch
from torch import Tensor

from batchgen_kernels.fp8 import decode
from batchgen_kernels.kv_cache import PAGE_SIZE

QUERY_BLOCK = 128  # Bounds the memory of the scores.


def paged_attention(
    query: Tensor,  # [tokens, heads, head_dim]
    key_cache: Tensor,  # [pages, kv_heads, PAGE_SIZE, head_dim]
    value_cache: Tensor,  # [pages, kv_heads, PAGE_SIZE, head_dim]
    page_table: Tensor,  # [slots, pages a slot] int32
    query_start: Tensor,  # [slots + 1] int32: slot s feeds tokens query_start[s] to [s + 1]
    context: Tensor,  # [slots] int32: positions in the cache, with those fed now
    scale: float,
    window: int = 0,
    softcap: float = 0.0,
    sinks: Tensor | None = None,  # [heads] float32
    schedules: object = None,  # only the Triton kernel has any
) -> Tensor:  # [tokens, heads, head_dim]
    """Attend causally from each slot's queries, which are the last positions of its context.

    A query sees at most `window` positions, itself included. A window or soft cap of 0 is off.
    Pages before the window are not read. A sink is the score of one more key, whose value is zero.
    Tokens past `query_start[-1]` are padding, and give zeros.
    """
    output = query.new_zeros(query.shape)
    kv_heads = key_cache.shape[1]
    for slot, (start, stop) in enumerate(pairwise(query_start.tolist())):
        if start == stop:
            continue
        length = int(context[slot])
        begin = max(length - (stop - start) - window + 1, 0) if window else 0
        positions = torch.arange(begin, length, device=query.device)
        pages, places = page_table[slot, positions // PAGE_SIZE].long(), positions % PAGE_SIZE
        keys, values = decode(key_cache[pages, :, places]), decode(value_cache[pages, :, places])
        for first in range(start, stop, QUERY_BLOCK):
            tokens = torch.arange(first, min(first + QUERY_BLOCK, stop), device=query.device)
            grouped = query[tokens].float().unflatten(1, (kv_heads, -1))
            scores = torch.einsum("qhgd,khd->hgqk", grouped, keys) * scale
            if softcap:
                scores = softcap * torch.tanh(scores / softcap)
            behind = (tokens - stop + length)[:, None] - positions
            hidden = (behind < 0) | (behind >= (window or length))
            scores = scores.masked_fill(hidden, -torch.inf)
            weights = scores.softmax(-1)
            if sinks is not None:
                kept = scores.logsumexp(-1, keepdim=True) - sinks.view(kv_heads, -1, 1, 1)
                weights *= kept.sigmoid()
            mixed = torch.einsum("hgqk,khd->qhgd", weights, values)
            output[tokens] = mixed.flatten(1, 2).to(output.dtype)
    return output
