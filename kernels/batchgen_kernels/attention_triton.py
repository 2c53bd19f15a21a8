"""Paged attention and the KV write in Triton. Their references are in attention.py."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from batchgen_kernels.attention import Mask, PageScores, by_head
from batchgen_kernels.attention_configs import (
    MIN_ROWS,
    Tiling,
    decode_tilings,
    prefill_tilings,
    sharing_configs,
)
from batchgen_kernels.attention_schedule import (
    MAX_SPLITS,
    PREFILL,
    SPLIT,
    WHOLE,
    schedule,
)
from batchgen_kernels.attention_tile import attend_tile
from batchgen_kernels.fp8_triton import FORMATS, narrow
from batchgen_kernels.launch_table import LaunchTable
from batchgen_kernels.prefix_groups import ITEMS_PER_CU, UNIT, find_groups, may_share
from batchgen_kernels.prefix_triton import prefix_attention_kernel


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
    PAGE_STRIDE: tl.constexpr,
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
    page, offset = kv_slot // PAGE_SIZE, kv_slot % PAGE_SIZE
    target = page * PAGE_STRIDE + (heads * PAGE_SIZE + offset) * HEAD_DIM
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
        PAGE_STRIDE=key_cache.stride(0),
        HEAD_DIM=head_dim,
        BLOCK_H=triton.next_power_of_2(kv_heads),
        BLOCK_D=triton.next_power_of_2(head_dim),
    )


@triton.jit
def merge_splits(
    output: tl.tensor,
    partials: tl.tensor,
    lse: tl.tensor,
    query_start: tl.tensor,
    owners: tl.tensor,
    firsts: tl.tensor,
    splits: tl.tensor,
    work: tl.tensor,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_D: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """Merge split-KV results by their log-sum-exp. Item i of a tile's n merges every n-th row."""
    TILE: tl.constexpr = ROWS // GROUP
    item, kv_head = work // KV_HEADS, work % KV_HEADS
    slot = tl.load(owners + item)
    count, within = tl.load(splits + slot), item - tl.load(firsts + slot)
    token = tl.load(query_start + slot) + within // count * TILE
    queries = tl.minimum(tl.load(query_start + slot + 1) - token, TILE)
    split_ids, dims = tl.arange(0, MAX_SPLITS), tl.arange(0, BLOCK_D)
    sources = ((item - within % count + split_ids) * KV_HEADS + kv_head) * ROWS
    mask = (split_ids < count)[:, None] & (dims < HEAD_DIM)[None, :]
    for row in range(within % count, queries * GROUP, count):
        lses = tl.load(lse + sources + row, split_ids < count, other=float("-inf"))
        parts = tl.load(partials + (sources + row)[:, None] * HEAD_DIM + dims, mask, other=0.0)
        weights = tl.exp2(lses - tl.max(lses))
        merged = tl.sum(parts * weights[:, None], 0) / tl.sum(weights)
        head = ((token + row // GROUP).to(tl.int64) * KV_HEADS + kv_head) * GROUP + row % GROUP
        tl.store(output + head * HEAD_DIM + dims, merged, dims < HEAD_DIM)


# Triton would otherwise specialize on a cache under 2 GiB, and on the batch's sizes and alignments.
# This way, the kernel that is checked and tuned at start-up is the one that runs.
@triton.jit(
    do_not_specialize=[
        *("key_cache", "value_cache", "page_table", "query_start", "context"),
        *("owners_stride", "table_stride", "table_head_stride", "slots", "tokens", "page_scores"),
    ]
)
def paged_attention_kernel(
    output: tl.tensor,
    partials: tl.tensor,
    lse: tl.tensor,
    query: tl.tensor,
    key_cache: tl.tensor,
    value_cache: tl.tensor,
    page_table: tl.tensor,
    query_start: tl.tensor,
    context: tl.tensor,
    sinks: tl.tensor,
    page_scores: tl.tensor,
    scores_wanted: tl.tensor,
    prefix_partials: tl.tensor,
    prefix_lse: tl.tensor,
    shared: tl.tensor,
    places: tl.tensor,
    prefix_counts: tl.tensor,
    counts: tl.tensor,
    owners: tl.tensor,
    firsts: tl.tensor,
    splits: tl.tensor,
    owners_stride: tl.tensor,
    query_token_stride: tl.tensor,
    query_head_stride: tl.tensor,
    table_stride: tl.tensor,
    table_head_stride: tl.tensor,
    slots: tl.tensor,
    tokens: tl.tensor,
    scale: tl.tensor,
    IS_PREFILL: tl.constexpr,
    MASK: tl.constexpr,
    WINDOW: tl.constexpr,
    SOFTCAP: tl.constexpr,
    FP8: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    PAGE_STRIDE: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_D: tl.constexpr,
    DECODE_ROWS: tl.constexpr,
    ROWS: tl.constexpr,
    HALF_ROWS: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """One program runs one item of the schedule for one KV head.

    The decode launch comes first. The programs of the prefill launch also merge the decode
    launch's splits and zero the output of padding tokens, which saves two more launches.
    """
    TILE: tl.constexpr = ROWS // GROUP
    program, programs = tl.program_id(0), tl.num_programs(0)
    item, kv_head = program // KV_HEADS, program % KV_HEADS
    split_items = tl.load(counts + SPLIT)
    if IS_PREFILL:
        kind, items = PREFILL, tl.load(counts + PREFILL)
    else:
        kind, items = tl.where(item < split_items, SPLIT, WHOLE), tl.load(counts + WHOLE)
        items = tl.where(item < split_items, split_items, items)
        item -= tl.where(item < split_items, 0, split_items)

    if item < items:
        slot = tl.load(owners + kind * owners_stride + item)
        start, stop = tl.load(query_start + slot), tl.load(query_start + slot + 1)
        within = item - tl.load(firsts + slot)
        if IS_PREFILL:
            # The last tile has the most keys, so it starts first.
            tile, split, count = tl.cdiv(stop - start, TILE) - 1 - within, 0, 1
        else:
            count = tl.load(splits + slot)
            tile, split = within // count, within % count
        token = start + tile * TILE
        queries = tl.minimum(stop - token, TILE)
        length = tl.load(context + slot)
        position = length - (stop - token)
        table = page_table + slot.to(tl.int64) * table_stride + kv_head * table_head_stride
        noting = False
        if page_scores is not None:
            noting = (tl.load(scores_wanted) > 0) & (token + queries == stop)
        skipped, place, stride, prefix_splits = 0, 0, 0, 0
        if shared is not None:
            skipped, stride = tl.load(shared + slot), tl.load(prefix_counts + 1)
            place = tl.load(places + slot) + tile * TILE
            prefix_splits = tl.where(split == 0, tl.minimum(stride, skipped // UNIT), 0)
        # A tile that is at most half full runs a copy of the loop with half the rows.
        for height in tl.static_range(HALF_ROWS, ROWS + 1, HALF_ROWS):
            if (queries * GROUP <= height) & (queries * GROUP > height - HALF_ROWS):
                attend_tile(
                    output, partials + program * (ROWS * HEAD_DIM), lse + program * ROWS,
                    query, key_cache, value_cache, table, sinks, page_scores, noting,
                    (prefix_partials, prefix_lse, place, stride, prefix_splits),
                    query_token_stride, query_head_stride, scale,
                    kv_head, token, queries, position, length - (stop - start), length, skipped,
                    split, count, not IS_PREFILL, MASK, WINDOW, SOFTCAP, FP8, KV_HEADS, GROUP,
                    PAGE_SIZE, PAGE_STRIDE, HEAD_DIM, BLOCK_D, height, BLOCK_N,
                )  # fmt: skip

    if IS_PREFILL:
        for work in range(program, split_items * KV_HEADS, programs):
            merge_splits(
                output, partials, lse, query_start, owners + SPLIT * owners_stride,
                firsts, splits, work, KV_HEADS, GROUP, HEAD_DIM, BLOCK_D, DECODE_ROWS,
            )  # fmt: skip
        WIDTH: tl.constexpr = KV_HEADS * GROUP * HEAD_DIM
        for padding in range(tl.load(query_start + slots) + program, tokens, programs):
            for first in range(0, WIDTH, 2048):
                dims = first + tl.arange(0, 2048)
                tl.store(output + tl.cast(padding, tl.int64) * WIDTH + dims, 0.0, dims < WIDTH)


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
    schedules: dict[object, Any] | None = None,
    mask: Mask = Mask.CAUSAL,
    page_scores: PageScores | None = None,
    *,
    launches: LaunchTable,
) -> Tensor:
    """Launch twice: small tiles for decoding and verification, large ones for prompt chunks.

    If slots may share a prefix, a launch for the prefixes comes first.

    The layers of a pass share `schedules`, so only the first layer of each shape builds one.
    """
    tokens, heads, head_dim = query.shape
    _, kv_heads, page_size, _ = key_cache.shape
    assert query.stride(2) == 1 and key_cache[0].is_contiguous()
    assert key_cache.stride() == value_cache.stride()
    chip, group, is_fp8 = launches.chip(query.device), heads // kv_heads, key_cache.itemsize == 1
    block_d = max(16, triton.next_power_of_2(head_dim))
    shape = f"{heads}/{kv_heads} heads of {head_dim}, {str(query.dtype).removeprefix('torch.')}"
    shape += ", FP8 KV" * is_fp8 + f", window {window}" * bool(window) + ", blocks" * bool(mask)
    sizes = (chip, group, block_d, query.itemsize)
    decode = launches.pick(f"decode attention, {shape}", decode_tilings(*sizes))
    prefill = launches.pick(f"prefill attention, {shape}", prefill_tilings(*sizes, is_fp8))

    if is_fp8 and head_dim % 4 == 0:
        # The kernel converts four FP8 values at a time.
        key_cache, value_cache = key_cache.view(torch.int32), value_cache.view(torch.int32)
    longest, units = page_table.shape[-1] * page_size, chip.compute_units / kv_heads
    members, shared = launches.pick(
        f"prefix attention, {shape}", sharing_configs(prefill_tilings(*sizes, is_fp8)[0], group)
    )
    reads_prefix = mask == Mask.CAUSAL and page_table.ndim == 2 and not 0 < window < longest
    shares = reads_prefix and may_share(len(context), tokens, longest, members)
    # Groups depend on the page table, of which each group of layers has its own.
    key = (shape, shares and page_table.data_ptr())
    schedules = {} if schedules is None else schedules
    if key not in schedules:
        groups, room = None, 0
        if shares:
            counts = {"tokens": tokens, "members": members, "tile": shared.rows // group}
            groups, room = find_groups(page_table, query_start, context, **counts, units=units)
        items, limits = schedule(
            query_start,
            groups.own if groups else context,
            tokens=tokens,
            longest=longest,
            window=window,
            decode_tile=decode.rows // group,
            prefill_tile=prefill.rows // group,
            units=units,
        )
        schedules[key] = items, limits, groups, room
    items, limits, groups, room = schedules[key]

    def results(rows: int) -> tuple[Tensor, Tensor]:
        partials = query.new_empty((rows, head_dim), dtype=torch.float32)
        return partials, partials.new_empty(rows)

    inputs, scores = (query, key_cache, value_cache, page_table), page_scores or (None, None)
    strides = (*query.stride()[:2], *by_head(page_table, key_cache).stride()[:2])
    constants = {
        "SOFTCAP": softcap,
        "FP8": FORMATS[chip.fp8] if is_fp8 else "",
        "KV_HEADS": kv_heads,
        "GROUP": group,
        "PAGE_SIZE": page_size,
        "PAGE_STRIDE": key_cache.stride(0),
        "HEAD_DIM": head_dim,
        "BLOCK_D": block_d,
    }
    prefixes: tuple[Tensor | None, ...] = (None,) * 5
    if groups:
        prefixes = (*results(room * heads), groups.shared, groups.places, groups.counts)
        programs = min(ITEMS_PER_CU * chip.compute_units, room // members * kv_heads)
        prefix_attention_kernel[(max(programs, 1),)](
            *(*prefixes[:2], *inputs, *scores, groups.shared, *groups[2:], *strides[:3], scale),
            ROWS=shared.rows,
            BLOCK_N=shared.keys,
            **constants,
            **shared.options(chip),
            **chip.register_limit(),
        )
    output = query.new_empty(query.shape)
    splits = results(max(limits.split_items, 1) * kv_heads * decode.rows)

    def launch(tiling: Tiling, programs: int, is_prefill: bool) -> None:
        paged_attention_kernel[(programs,)](
            *(output, *splits, *inputs, query_start, context, sinks, *scores, *prefixes),
            *(*items, items.owners.stride(0), *strides, len(context), tokens, scale),
            IS_PREFILL=is_prefill,
            MASK=int(mask),
            WINDOW=window,
            DECODE_ROWS=decode.rows,
            ROWS=tiling.rows,
            HALF_ROWS=max(tiling.rows // 2, MIN_ROWS),
            BLOCK_N=tiling.keys,
            **constants,
            **tiling.options(chip),
        )

    launch(decode, (limits.split_items + limits.whole_items) * kv_heads, is_prefill=False)
    mergers = min(limits.split_items * kv_heads, 2 * chip.compute_units)
    launch(prefill, max(limits.prefill_items * kv_heads, mergers, 1), is_prefill=True)
    return output
