"""Attention over a shared prefix, read once for a tile of many slots' queries, as in Hydragen.

Each slot's own tile then reads only the rest of its context, and merges this part in by its
log-sum-exp. Together they compute `paged_attention` in attention.py.
"""

import triton
import triton.language as tl

from batchgen_kernels.attention_tile import BLOCK_MASK, attend_keys, load_rows
from batchgen_kernels.prefix_groups import UNIT


@triton.jit(do_not_specialize=["key_cache", "value_cache", "page_table", "table_stride", "scores"])
def prefix_attention_kernel(
    partials: tl.tensor,  # [listed tokens, splits, heads, head_dim] float32
    lse: tl.tensor,  # [listed tokens, splits, heads] float32
    query: tl.tensor,
    key_cache: tl.tensor,
    value_cache: tl.tensor,
    page_table: tl.tensor,
    scores: tl.tensor,
    scores_wanted: tl.tensor,
    shared: tl.tensor,
    places: tl.tensor,
    sizes: tl.tensor,
    order: tl.tensor,
    owners: tl.tensor,
    firsts: tl.tensor,
    counts: tl.tensor,
    query_token_stride: tl.tensor,
    query_head_stride: tl.tensor,
    table_stride: tl.tensor,
    scale: tl.tensor,
    SOFTCAP: tl.constexpr,
    FP8: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    PAGE_STRIDE: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_D: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """One program runs one split of one tile for one KV head, and then any that lack a program.

    Most steps of most jobs have no tile, so the launch is kept small.
    """
    TILE: tl.constexpr = ROWS // GROUP
    stride = tl.load(counts + 1)
    for work in range(tl.program_id(0), tl.load(counts) * stride * KV_HEADS, tl.num_programs(0)):
        item, kv_head = work // KV_HEADS, work % KV_HEADS
        tile, split = item // stride, item % stride
        slot = tl.load(owners + tile)
        length = tl.load(shared + slot)
        splits = tl.minimum(stride, length // UNIT)
        if split < splits:
            skipped = (tile - tl.load(firsts + slot)) * TILE
            queries = tl.minimum(tl.load(sizes + slot) - skipped, TILE)
            rows, dims = tl.arange(0, ROWS), tl.arange(0, BLOCK_D)
            heads = kv_head * GROUP + rows % GROUP
            listed = tl.load(places + slot) + skipped + tl.minimum(rows // GROUP, queries - 1)
            sources = tl.load(order + listed) * query_token_stride + heads * query_head_stride
            q = load_rows(query + sources[:, None] + dims[None, :], HEAD_DIM)
            noting = False if scores is None else tl.load(scores_wanted) > 0
            acc, row_lse = attend_keys(
                q, key_cache, value_cache, page_table + slot.to(tl.int64) * table_stride, None,
                scores, noting, scale, kv_head, queries, 0, 0, length, 0, split, splits,
                True, False, BLOCK_MASK, 0, SOFTCAP, FP8, KV_HEADS, GROUP, PAGE_SIZE, PAGE_STRIDE,
                HEAD_DIM, BLOCK_N,
            )  # fmt: skip
            real = rows < queries * GROUP
            targets = (listed * stride + split).to(tl.int64) * (KV_HEADS * GROUP) + heads
            mask = real[:, None] & (dims < HEAD_DIM)[None, :]
            tl.store(partials + targets[:, None] * HEAD_DIM + dims[None, :], acc, mask)
            tl.store(lse + targets, row_lse, real)
