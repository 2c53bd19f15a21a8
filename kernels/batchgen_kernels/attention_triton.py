"""Paged attention in Triton. Its twin is in attention.py."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from batchgen_kernels.fp8_triton import FORMATS, widen
from batchgen_kernels.launch_table import LaunchTable

LOG2_E = tl.constexpr(1.4426950408889634)
LEAST_SPLIT = tl.constexpr(128)  # keys
SPLITS = (1, 4, 16)
MOST_SPLIT_TOKENS = 512  # Bounds the memory of the splits' results.
PROGRAMS_A_UNIT = 4  # enough to hide the wait for memory


@triton.jit
def paged_attention_kernel(
    output: tl.tensor,
    log_totals: tl.tensor,
    query: tl.tensor,
    key_cache: tl.tensor,
    value_cache: tl.tensor,
    page_table: tl.tensor,
    query_start: tl.tensor,
    context: tl.tensor,
    sinks: tl.tensor,
    query_token_stride: tl.tensor,
    query_head_stride: tl.tensor,
    table_stride: tl.tensor,
    scale: tl.tensor,
    WINDOW: tl.constexpr,
    SOFTCAP: tl.constexpr,
    FP8: tl.constexpr,
    SLOTS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    SHORT_QUERY: tl.constexpr,
    LONG: tl.constexpr,
    SEARCH: tl.constexpr,
    SPLITS: tl.constexpr,
    BLOCK_S: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    """One program attends from a tile of one slot's queries, for all heads of one KV head.

    A tile's rows are (query, head of the group) pairs, so a key is read once for all of them.
    With LONG, the launch serves slots that feed more than SHORT_QUERY tokens; without, the rest.
    With SPLITS above 1, a program reads only its share of the keys, and `merge_kernel` follows.
    """
    TILE: tl.constexpr = BLOCK_M // GROUP
    GAIN: tl.constexpr = 2 if FP8 == "fnuz" else 1
    kv_head = tl.program_id(0) % KV_HEADS
    tile = tl.program_id(0) // KV_HEADS
    slot, first_query = tile, 0
    if SEARCH:
        # Tiles are numbered over the slots that this launch serves, so few programs are idle.
        slots = tl.arange(0, BLOCK_S)
        counts = tl.load(query_start + slots + 1, slots < SLOTS, other=0)
        counts -= tl.load(query_start + slots, slots < SLOTS, other=0)
        served = counts > SHORT_QUERY if LONG else counts <= SHORT_QUERY
        ends = tl.cumsum(tl.where(served, tl.cdiv(counts, TILE), 0))
        slot = tl.sum((ends <= tile).to(tl.int32))
        first_query = (tile - tl.max(tl.where(ends <= tile, ends, 0))) * TILE
        if slot >= SLOTS:
            return
    start = tl.load(query_start + slot)
    fed = tl.load(query_start + slot + 1) - start
    if not SEARCH:  # noqa: SIM102 (the first test is made when compiling)
        if (fed > SHORT_QUERY) | (fed == 0):
            return

    cached = tl.load(context + slot) - fed
    end = cached + tl.minimum(first_query + TILE, fed)
    begin = tl.maximum(cached + first_query - WINDOW + 1, 0) if WINDOW else 0
    first_block, end_block = begin // BLOCK_N, tl.cdiv(end, BLOCK_N)
    if SPLITS > 1:
        share = tl.maximum(tl.cdiv(end_block - first_block, SPLITS), LEAST_SPLIT // BLOCK_N)
        first_block += tl.program_id(1) * share
        end_block = tl.minimum(end_block, first_block + share)
        if first_block >= end_block:
            return

    rows = tl.arange(0, BLOCK_M)
    dims = tl.arange(0, BLOCK_D)
    queries = first_query + rows // GROUP
    heads = kv_head * GROUP + rows % GROUP
    tokens = (start + queries).to(tl.int64)
    real = (rows < TILE * GROUP) & (queries < fed)
    row_mask = real[:, None] & (dims < HEAD_DIM)[None, :]
    q_rows = tokens * query_token_stride + heads * query_head_stride
    q = tl.load(query + q_rows[:, None] + dims[None, :], row_mask, other=0.0)
    positions = cached + queries

    # A finite start keeps a row whose window misses a whole block of keys free of NaN.
    peak = tl.full((BLOCK_M,), -1e30, tl.float32)
    total = tl.zeros((BLOCK_M,), tl.float32)
    if sinks is not None:
        first_split = tl.program_id(1) == 0
        peak = tl.where(first_split, tl.load(sinks + heads) * LOG2_E, peak)
        total += first_split.to(tl.float32)
    mixed = tl.zeros((BLOCK_M, BLOCK_D), tl.float32)
    table = page_table + slot.to(tl.int64) * table_stride
    for block in range(first_block, end_block):
        keys = block * BLOCK_N + tl.arange(0, BLOCK_N)
        wanted = (keys >= begin) & (keys < end)
        pages = tl.load(table + keys // PAGE_SIZE, wanted, other=0).to(tl.int64)
        cells = ((pages * KV_HEADS + kv_head) * PAGE_SIZE + keys % PAGE_SIZE) * HEAD_DIM
        offsets = cells[:, None] + dims[None, :]
        key_mask = wanted[:, None] & (dims < HEAD_DIM)[None, :]
        k = widen(tl.load(key_cache + offsets, key_mask, other=0.0), q.dtype, FP8)
        v = widen(tl.load(value_cache + offsets, key_mask, other=0.0), q.dtype, FP8)

        scores = tl.dot(q, tl.trans(k), input_precision="ieee") * (scale * GAIN)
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

    total = tl.maximum(total, 1e-30)
    mixed = (mixed * (GAIN / total)[:, None]).to(output.dtype.element_ty)
    output_rows = (tokens * (KV_HEADS * GROUP) + heads) * SPLITS + tl.program_id(1)
    tl.store(output + output_rows[:, None] * HEAD_DIM + dims[None, :], mixed, row_mask)
    if SPLITS > 1:
        tl.store(log_totals + output_rows, peak + tl.log2(total), real)


@triton.jit
def merge_kernel(
    output: tl.tensor,
    shares: tl.tensor,
    log_totals: tl.tensor,
    SPLITS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    """One program joins the splits of one token's head. Without any, it writes zeros."""
    row = tl.program_id(0).to(tl.int64)
    splits, dims = row * SPLITS + tl.arange(0, SPLITS), tl.arange(0, BLOCK_D)
    logs = tl.load(log_totals + splits)
    weights = tl.exp2(logs - tl.maximum(tl.max(logs), -1e30))
    mask = (weights > 0)[:, None] & (dims < HEAD_DIM)[None, :]
    parts = tl.load(shares + splits[:, None] * HEAD_DIM + dims[None, :], mask, other=0.0)
    mixed = tl.sum(parts * weights[:, None], 0) / tl.maximum(tl.sum(weights), 1e-30)
    tl.store(output + row * HEAD_DIM + dims, mixed.to(output.dtype.element_ty), dims < HEAD_DIM)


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
    sinks: Tensor | None = None,
    *,
    launches: LaunchTable,
) -> Tensor:
    """Launch twice: small tiles for decoding and verification, large ones for prompt chunks.

    Few tokens mean few requests, too few to fill the chip, so their contexts are split.
    """
    tokens, heads, head_dim = query.shape
    _, kv_heads, page_size, _ = key_cache.shape
    assert query.stride(2) == 1
    chip, slots, group = launches.chip(query.device), len(context), heads // kv_heads
    block_d = max(16, triton.next_power_of_2(head_dim))
    block_n = max(16, min(64, chip.key_bytes // (block_d * query.element_size())))
    # A small tile holds a token and four drafts.
    short_rows = max(32, min(64, triton.next_power_of_2(5 * group)), triton.next_power_of_2(group))
    long_rows, short_query = max(2 * block_n, short_rows), short_rows // group

    def launch(
        output: Tensor, log_totals: Tensor | None, long: bool, tiles: int, splits: int
    ) -> None:
        paged_attention_kernel[(tiles * kv_heads, splits)](
            *(output, log_totals, query, key_cache, value_cache, page_table, query_start, context),
            *(sinks, *query.stride()[:2], page_table.stride(0), scale),
            WINDOW=window,
            SOFTCAP=softcap,
            FP8=FORMATS[chip.fp8] if key_cache.dtype == torch.uint8 else "",
            SLOTS=slots,
            KV_HEADS=kv_heads,
            GROUP=group,
            PAGE_SIZE=page_size,
            HEAD_DIM=head_dim,
            SHORT_QUERY=short_query,
            LONG=long,
            SEARCH=long or tiles < slots,
            SPLITS=splits,
            BLOCK_S=triton.next_power_of_2(slots),
            BLOCK_M=long_rows if long else short_rows,
            BLOCK_N=block_n,
            BLOCK_D=block_d,
            num_warps=chip.prompt_warps if long else 4,
            num_stages=chip.stages,
        )

    tiles = min(tokens, slots)
    wanted = PROGRAMS_A_UNIT * chip.compute_units / (tiles * kv_heads)
    longest = page_table.shape[1] * page_size
    splits = max(n for n in SPLITS if n == 1 or n <= min(2 * wanted, longest / LEAST_SPLIT.value))
    if splits == 1 or tokens > MOST_SPLIT_TOKENS:
        output = query.new_zeros(query.shape)
        launch(output, None, False, tiles, 1)
    else:
        output = query.new_empty(query.shape)
        shares = query.new_empty((tokens, heads, splits, head_dim), dtype=torch.float32)
        log_totals = shares.new_full(shares.shape[:3], -torch.inf)
        launch(shares, log_totals, False, tiles, splits)
        merge_kernel[(tokens * heads,)](
            *(output, shares, log_totals), splits, head_dim, block_d, num_warps=1
        )
    if prompts := min(slots, tokens // (short_query + 1)):
        launch(output, None, True, prompts + tokens // (long_rows // group), 1)
    return output
