"""The reference for choosing the pages that a sparse pass reads.

A sparse pass is plain paged attention over a shorter page table. Keys are stored rotated, so they
need no positions. Each layer and KV head has a table of its own, and all skip equally many pages.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from batchgen_kernels.attention import PAGE_SIZE

RECENT_PAGES = 4  # before the page that the pass writes. They are always kept, as is the first
FEWEST_PAGES = 8
# Pages are ranked by their attention in steps, so that a kernel can count them rather than sort.
LEVELS, LEVELS_PER_NAT = 64, 4


class KeptPages(NamedTuple):
    """A table has up to `most` kept pages in their order, and then those that the drafts fill."""

    tables: Tensor  # [layers, slots, kv_heads, width] int32
    skipped: Tensor  # [slots] int32: the positions that a slot's tables leave out
    most: int


def table_width(most: int, drafts: int) -> int:
    return most + math.ceil((PAGE_SIZE - 1 + drafts) / PAGE_SIZE)


def count_kept(pages: int, percent: int, most: int) -> int:
    return min(max(pages * percent // 100, FEWEST_PAGES), most, pages)


def page_levels(
    scores: Tensor,  # [pages, layers, kv_heads, group] float32, of one slot
) -> Tensor:  # [pages, layers, kv_heads] float32
    """0 for the pages that are always kept. Less attention from a KV head's group ranks higher."""
    attention = scores.softmax(0).mean(3)
    levels = (1 - LEVELS_PER_NAT * attention.log()).nan_to_num(LEVELS).clamp(1, LEVELS - 1)
    levels[0] = levels[-RECENT_PAGES:] = 0
    return levels.floor()


def choose_pages(
    scores: Tensor,  # [layers, pages, heads] float32, as attention writes them
    page_table: Tensor,  # [slots, pages per slot] int32
    first: Tensor,  # [slots] int32: the position of the first token that will be fed
    going: Tensor,  # [slots] int32: 0 leaves a slot's tables as they are
    percent: Tensor,  # [] int32: of the pages before that position, how many to keep
    kept: KeptPages,
) -> None:
    """Keep the pages of the lowest levels. Ties go to the earlier page."""
    _, _, kv_heads, width = kept.tables.shape
    for slot in going.nonzero()[:, 0].tolist():
        pages, table = int(first[slot]) // PAGE_SIZE, page_table[slot]
        count = count_kept(pages, int(percent), kept.most)
        if count:
            own = scores[:, table[:pages]].transpose(0, 1).unflatten(2, (kv_heads, -1))
            best = page_levels(own).argsort(dim=0, stable=True)[:count].sort(0).values
            kept.tables[:, slot, :, :count] = table[best].permute(1, 2, 0)
        later = pages + torch.arange(width - kept.most, device=table.device)
        kept.tables[:, slot, :, count : count + len(later)] = table[later.clamp(max=len(table) - 1)]
        kept.skipped[slot] = (pages - count) * PAGE_SIZE
