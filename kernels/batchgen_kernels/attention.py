"""The references of paged attention and the KV write, and the layout of a layer's pages."""

from enum import IntEnum
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from batchgen_kernels import fp8
from batchgen_kernels.fp8 import decode

PAGE_SIZE = 16

QUERY_BLOCK = 128  # Queries per iteration, which bounds the memory that the scores take.


class Mask(IntEnum):
    """Which keys a slot's queries see. The two kinds of block are those of block drafters."""

    CAUSAL = 0  # each its own position and earlier ones: `window` in all
    BLOCK = 1  # each other's, and the `window` positions before the first of them
    CAUSAL_BLOCK = 2  # as BLOCK, but none sees a later one


class PageScores(NamedTuple):
    """Where attention notes each page's highest score, for the last query of a slot that reads it.

    The scores are taken before any soft cap. They are for layers that read a whole context. A page
    that several slots read gets those of any of their queries.
    """

    values: Tensor  # [pages, heads] float32
    wanted: Tensor  # [] int32: nothing is written if it is 0


def allocate_kv(
    pages: int, kv_heads: int, head_dim: int, dtype: torch.dtype, device: torch.device
) -> tuple[Tensor, Tensor]:
    """Return zeroed keys and values, each [pages, kv_heads, PAGE_SIZE, head_dim]. uint8 is FP8.

    The kernels also take caches that have gaps between their pages.
    """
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


def paged_attention(
    query: Tensor,  # [tokens, heads, head_dim]
    key_cache: Tensor,  # [pages, kv_heads, PAGE_SIZE, head_dim]
    value_cache: Tensor,  # [pages, kv_heads, PAGE_SIZE, head_dim]
    page_table: Tensor,  # [slots, pages per slot] int32, or [slots, kv_heads, pages per slot]
    query_start: Tensor,  # [slots + 1] int32: the offset of each slot's queries, then the total
    context: Tensor,  # [slots] int32: each slot's context length, including its queries
    scale: float,
    window: int = 0,
    softcap: float = 0.0,
    sinks: Tensor | None = None,  # [heads] float32
    schedules: object = None,  # only the Triton kernel uses it
    mask: Mask = Mask.CAUSAL,
    page_scores: PageScores | None = None,
) -> Tensor:  # [tokens, heads, head_dim]
    """Attend from each slot's queries, which are the last positions of its context.

    A window or soft cap of 0 is off. Pages before the window are not read. A sink is the score of
    an extra key whose value is zero. Tokens past `query_start[-1]` are padding, and give zeros.
    """
    output = query.new_zeros(query.shape)
    kv_heads, page_table = key_cache.shape[1], by_head(page_table, key_cache)
    heads = torch.arange(kv_heads, device=query.device)
    for slot, (start, stop) in enumerate(pairwise(query_start.tolist())):
        if start == stop:
            continue
        length = int(context[slot])
        begin = max(length - (stop - start) - window + (mask == Mask.CAUSAL), 0) if window else 0
        positions = torch.arange(begin, length, device=query.device)
        pages = page_table[slot, :, positions // PAGE_SIZE].T.long()
        places = (pages, heads, positions[:, None] % PAGE_SIZE)
        keys, values = decode(key_cache[places]), decode(value_cache[places])
        if page_scores is not None and page_scores.wanted:
            last = query[stop - 1].float().unflatten(0, (kv_heads, -1))
            _note_pages(page_scores, torch.einsum("hgd,khd->khg", last, keys) * scale, pages)
        for first in range(start, stop, QUERY_BLOCK):
            tokens = torch.arange(first, min(first + QUERY_BLOCK, stop), device=query.device)
            grouped = query[tokens].float().unflatten(1, (kv_heads, -1))
            scores = torch.einsum("qhgd,khd->hgqk", grouped, keys) * scale
            if softcap:
                scores = softcap * torch.tanh(scores / softcap)
            distance = (tokens - stop + length)[:, None] - positions
            masked = (distance < 0) & (mask != Mask.BLOCK)
            if window and mask == Mask.CAUSAL:
                masked |= distance >= window
            scores = scores.masked_fill(masked, -torch.inf)
            weights = scores.softmax(-1)
            if sinks is not None:
                log_ratio = scores.logsumexp(-1, keepdim=True) - sinks.view(kv_heads, -1, 1, 1)
                weights *= log_ratio.sigmoid()
            attended = torch.einsum("hgqk,khd->qhgd", weights, values)
            output[tokens] = attended.flatten(1, 2).to(output.dtype)
    return output


def by_head(page_table: Tensor, key_cache: Tensor) -> Tensor:  # [slots, kv_heads, pages per slot]
    return (
        page_table
        if page_table.ndim == 3
        else page_table[:, None].expand(-1, key_cache.shape[1], -1)
    )


def _note_pages(
    page_scores: PageScores,
    scores: Tensor,  # [keys, kv_heads, group] float32
    pages: Tensor,  # [keys, kv_heads] int64
) -> None:
    index = pages[:, :, None].expand_as(scores).flatten(1)
    page_scores.values.scatter_reduce_(0, index, scores.flatten(1), "amax", include_self=False)
