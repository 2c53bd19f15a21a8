"""Paged attention in Triton. Its twin is in attention.py."""

import triton
import triton.language as tl
from torch import Tensor

LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def paged_attention_kernel(
    output: tl.tensor,
    query: tl.tensor,
    key_cache: tl.tensor,
    value_cache: tl.tensor,
    page_table: tl.tensor,
    query_start: tl.tensor,
    context: tl.tensor,
    query_token_stride: tl.tensor,
    query_head_stride: tl.tensor,
    table_stride: tl.tensor,
    scale: tl.tensor,
    WINDOW: tl.constexpr,
    SOFTCAP: tl.constexpr,
    SLOTS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    SHORT_QUERY: tl.constexpr,
    LONG: tl.constexpr,
    BLOCK_S: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    """One program attends from a tile of one slot's queries, for all heads of one KV head.

    A tile's rows are (query, head of the group) pairs, so a key is read once for all of them.
    With LONG, the launch serves slots that feed more than SHORT_QUERY tokens; without, the rest.
    """
    TILE: tl.constexpr = BLOCK_M // GROUP
    kv_head = tl.program_id(0) % KV_HEADS
    tile = tl.program_id(0) // KV_HEADS
    if LONG:
        # Slot s owns the tiles from query_start[s] // TILE + s on, which are always enough.
        slots = tl.arange(0, BLOCK_S)
        first_tiles = tl.load(query_start + slots, slots < SLOTS, other=0) // TILE + slots
        slot = tl.sum(((first_tiles <= tile) & (slots < SLOTS)).to(tl.int32)) - 1
    else:
        slot = tile
    start = tl.load(query_start + slot)
    fed = tl.load(query_start + slot + 1) - start
    if LONG:
        first_query = (tile - start // TILE - slot) * TILE
        idle = (fed <= SHORT_QUERY) | (first_query >= fed)
    else:
        first_query = 0
        idle = (fed > SHORT_QUERY) | (fed == 0)
    if idle:
        return

    rows = tl.arange(0, BLOCK_M)
    dims = tl.arange(0, BLOCK_D)
    queries = first_query + rows // GROUP
    heads = kv_head * GROUP + rows % GROUP
    tokens = (start + queries).to(tl.int64)
    row_mask = ((rows < TILE * GROUP) & (queries < fed))[:, None] & (dims < HEAD_DIM)[None, :]
    q_rows = tokens * query_token_stride + heads * query_head_stride
    q = tl.load(query + q_rows[:, None] + dims[None, :], row_mask, other=0.0)

    cached = tl.load(context + slot) - fed
    positions = cached + queries
    end = cached + tl.minimum(first_query + TILE, fed)
    begin = tl.maximum(cached + first_query - WINDOW + 1, 0) if WINDOW else 0

    # A finite start keeps a row whose window misses a whole block of keys free of NaN.
    peak = tl.full((BLOCK_M,), -1e30, tl.float32)
    total = tl.zeros((BLOCK_M,), tl.float32)
    mixed = tl.zeros((BLOCK_M, BLOCK_D), tl.float32)
    table = page_table + slot.to(tl.int64) * table_stride
    for block in range(begin // BLOCK_N, tl.cdiv(end, BLOCK_N)):
        keys = block * BLOCK_N + tl.arange(0, BLOCK_N)
        wanted = (keys >= begin) & (keys < end)
        pages = tl.load(table + keys // PAGE_SIZE, wanted, other=0).to(tl.int64)
        cells = ((pages * KV_HEADS + kv_head) * PAGE_SIZE + keys % PAGE_SIZE) * HEAD_DIM
        offsets = cells[:, None] + dims[None, :]
        key_mask = wanted[:, None] & (dims < HEAD_DIM)[None, :]
        k = tl.load(key_cache + offsets, key_mask, other=0.0)
        v = tl.load(value_cache + offsets, key_mask, other=0.0)

        scores = tl.dot(q, tl.trans(k), input_precision="ieee") * scale
        if SOFTCAP > 0:
            scores = SOFTCAP * (2 * tl.sigmoid(scores * (2 / SOFTCAP)) - 1)
        behind = positions[:, None] - keys[None, :]
        visible = (behind >= 0) & (behind < WINDOW) if WINDOW else behind >= 0
        scores = tl.where(visible, scores * LOG2_E, float("-inf"))

        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights = tl.exp2(scores - new_peak[:, None])
        decay = tl.exp2(peak - new_peak)
        total = total * decay + tl.sum(weights, 1)
        mixed = tl.dot(weights.to(v.dtype), v, mixed * decay[:, None], input_precision="ieee")
        peak = new_peak

    mixed = mixed / tl.maximum(total, 1e-30)[:, None]
    output_rows = (tokens * (KV_HEADS * GROUP) + heads) * HEAD_DIM
    tl.store(output + output_rows[:, None] + dims[None, :], mixed.to(q.dtype), row_mask)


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
    """Launch twice: small tiles for decoding and verification, large ones for prompt chunks."""
    tokens, heads, head_dim = query.shape
    _, kv_heads, page_size, _ = key_cache.shape
    assert query.stride(2) == 1
    slots, group = len(context), heads // kv_heads
    block_d = max(16, triton.next_power_of_2(head_dim))
    # Tiles shrink as a head's bytes grow, to fit the 64 KiB of shared memory on AMD's chips.
    block_n = max(16, min(64, 16384 // (block_d * query.element_size())))
    short_rows = max(32, triton.next_power_of_2(group))
    long_rows = max(2 * block_n, short_rows)
    output = query.new_zeros(query.shape)
    for long, rows, tiles in (
        (False, short_rows, slots),
        (True, long_rows, slots + tokens // (long_rows // group)),
    ):
        paged_attention_kernel[(tiles * kv_heads,)](
            output,
            query,
            key_cache,
            value_cache,
            page_table,
            query_start,
            context,
            *query.stride()[:2],
            page_table.stride(0),
            scale,
            WINDOW=window,
            SOFTCAP=softcap,
            SLOTS=slots,
            KV_HEADS=kv_heads,
            GROUP=group,
            PAGE_SIZE=page_size,
            HEAD_DIM=head_dim,
            SHORT_QUERY=short_rows // group,
            LONG=long,
            BLOCK_S=triton.next_power_of_2(slots),
            BLOCK_M=rows,
            BLOCK_N=block_n,
            BLOCK_D=block_d,
            num_warps=4,
            num_stages=2,
        )
    return output
