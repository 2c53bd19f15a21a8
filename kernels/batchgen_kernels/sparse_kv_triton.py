"""Chooses the pages of a sparse pass in Triton. The reference is in sparse_kv.py."""

import triton
import triton.language as tl
from torch import Tensor

from batchgen_kernels import sparse_kv
from batchgen_kernels.attention import PAGE_SIZE
from batchgen_kernels.launch_table import LaunchTable
from batchgen_kernels.sparse_kv import KeptPages

RECENT_PAGES, FEWEST_PAGES = map(tl.constexpr, (sparse_kv.RECENT_PAGES, sparse_kv.FEWEST_PAGES))
LEVELS, LEVELS_PER_NAT = map(tl.constexpr, (sparse_kv.LEVELS, sparse_kv.LEVELS_PER_NAT))
BLOCK = tl.constexpr(64)  # pages


@triton.jit
def load_scores(
    columns: tl.tensor,  # [heads]: pointers to the scores of page 0
    table: tl.tensor,
    logical: tl.tensor,  # [BLOCK]
    pages: tl.tensor,
    HEADS: tl.constexpr,
) -> tl.tensor:  # [BLOCK, heads]: -inf from `pages` on
    physical = tl.load(table + tl.minimum(logical, pages - 1)).to(tl.int64)
    found = tl.load(columns[None, :] + physical[:, None] * HEADS)
    return tl.where((logical < pages)[:, None], found, float("-inf"))


@triton.jit
def page_levels(
    found: tl.tensor,  # [BLOCK, heads]
    top: tl.tensor,  # [heads]
    weight: tl.tensor,  # [heads]
    logical: tl.tensor,
    pages: tl.tensor,
) -> tl.tensor:  # [BLOCK] int32: LEVELS from `pages` on
    attention = tl.sum(tl.exp(found - top[None, :]) * weight[None, :], 1)
    level = 1 - LEVELS_PER_NAT * tl.log(attention + 1e-30)
    level = tl.where(level < LEVELS - 1, tl.maximum(level, 1), LEVELS - 1).to(tl.int32)
    level = tl.where((logical == 0) | (logical >= pages - RECENT_PAGES), 0, level)
    return tl.where(logical < pages, level, LEVELS)


@triton.jit(do_not_specialize=["scores", "page_table", "layer_stride", "table_width"])
def choose_pages_kernel(
    tables: tl.tensor,
    skipped: tl.tensor,
    scores: tl.tensor,
    page_table: tl.tensor,
    first: tl.tensor,
    going: tl.tensor,
    percent: tl.tensor,
    layer_stride: tl.tensor,
    table_width: tl.tensor,
    MOST: tl.constexpr,
    WIDTH: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    BLOCK_H: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
) -> None:
    """One program fills a slot's tables for one layer.

    For each KV head it reads the scores three times: for their softmax, to count the pages of each
    level, and to list the pages of the lowest levels.
    """
    slot, layer = tl.program_id(0), tl.program_id(1)
    if tl.load(going + slot) > 0:
        table = page_table + slot.to(tl.int64) * table_width
        pages = tl.load(first + slot) // PAGE_SIZE
        count = tl.maximum(pages * tl.load(percent) // 100, FEWEST_PAGES)
        count = tl.minimum(tl.minimum(count, MOST), pages)
        tl.store(skipped + slot, (pages - count) * PAGE_SIZE, layer == 0)
        lanes, heads, all_levels = tl.arange(0, BLOCK), tl.arange(0, BLOCK_H), tl.arange(0, LEVELS)
        for kv_head in range(KV_HEADS):
            columns = scores + layer.to(tl.int64) * layer_stride + kv_head * GROUP
            columns += tl.minimum(heads, GROUP - 1)
            top, total = tl.full((BLOCK_H,), -1e30, tl.float32), tl.zeros((BLOCK_H,), tl.float32)
            for start in range(0, pages, BLOCK):
                found = load_scores(columns, table, start + lanes, pages, KV_HEADS * GROUP)
                higher = tl.maximum(top, tl.max(found, 0))
                total = total * tl.exp(top - higher) + tl.sum(tl.exp(found - higher[None, :]), 0)
                top = higher
            weight = tl.where(heads < GROUP, 1 / (GROUP * total + 1e-30), 0.0)

            up_to = tl.zeros((LEVELS,), tl.int32)  # the pages of each level and of lower ones
            for start in range(0, pages, BLOCK):
                found = load_scores(columns, table, start + lanes, pages, KV_HEADS * GROUP)
                level = page_levels(found, top, weight, start + lanes, pages)
                # As integers, NVIDIA's compiler would pack these comparisons into stack memory.
                counted = tl.where(level[:, None] <= all_levels[None, :], 1.0, 0.0)
                up_to += tl.sum(counted, 0).to(tl.int32)
            # Every page below level `last` is kept, and `ties` of that level.
            last = tl.sum((up_to < count).to(tl.int32))
            ties, listed = count - tl.max(tl.where(up_to < count, up_to, 0)), 0

            row = (layer * tl.num_programs(0) + slot).to(tl.int64) * KV_HEADS + kv_head
            out = tables + row * WIDTH
            for start in range(0, pages, BLOCK):
                found = load_scores(columns, table, start + lanes, pages, KV_HEADS * GROUP)
                level = page_levels(found, top, weight, start + lanes, pages)
                tied = (level == last).to(tl.int32)
                keep = (level < last) | ((level == last) & (tl.cumsum(tied) <= ties))
                place = listed + tl.cumsum(keep.to(tl.int32)) - 1
                physical = tl.load(table + tl.minimum(start + lanes, pages - 1))
                tl.store(out + place.to(tl.int64), physical, keep & (place < count))
                ties, listed = ties - tl.sum(tied), listed + tl.sum(keep.to(tl.int32))
            later = tl.load(table + tl.minimum(pages + lanes, table_width - 1))
            tl.store(out + count + lanes, later, lanes < WIDTH - MOST)


def choose_pages(
    scores: Tensor,
    page_table: Tensor,
    first: Tensor,
    going: Tensor,
    percent: Tensor,
    kept: KeptPages,
    launches: LaunchTable,
) -> None:
    layers, slots, kv_heads, width = kept.tables.shape
    assert page_table.is_contiguous() and kept.tables.is_contiguous()
    group = scores.shape[2] // kv_heads
    choose_pages_kernel[(slots, layers)](
        *(kept.tables, kept.skipped, scores, page_table, first, going, percent),
        *(scores.stride(0), page_table.shape[1]),
        MOST=kept.most,
        WIDTH=width,
        KV_HEADS=kv_heads,
        GROUP=group,
        BLOCK_H=triton.next_power_of_2(group),
        PAGE_SIZE=PAGE_SIZE,
        num_warps=2,
        **launches.chip(scores.device).register_limit(),
    )
