"""Granting drafts in Triton, by a search for a threshold. The reference is in grants.py."""

import triton
import triton.language as tl

from batchgen_kernels.batching_triton import ONE_WAVE, WAVE, one_workgroup
from batchgen_kernels.step_state import Chosen, Orders, Report, Sequences, Work

# The bits of 2.0 in float32. Numbers that aren't negative rank as their bits do.
KEY_LIMIT = tl.constexpr(1 << 30)
KEYS_A_LANE = tl.constexpr(16)


@triton.jit
def feed_kernel(
    firsts: tl.tensor,
    fed: tl.tensor,
    rows: tl.tensor,
    keys: tl.tensor,
    feeds: tl.tensor,
    reach: tl.tensor,
    lengths: tl.tensor,
    computed: tl.tensor,
    limits: tl.tensor,
    confidence: tl.tensor,
    slot_count: tl.tensor,
    DRAFTS: tl.constexpr,
    BLOCK: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    """One program gives BLOCK slots their known tokens, and each of their drafts a key.

    A key is the bits of the draft's confidence, or 0 if it can't be verified in this step.
    """
    slots = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    real = slots < slot_count
    length = tl.load(lengths + slots, real, other=0)
    first = tl.load(computed + slots, real, other=0)
    feed = tl.load(feeds + slots, real, other=0)
    feed = tl.where(length < tl.load(limits + slots, real, other=0), feed, 0)
    sampling = (feed > 0) & (first + feed == length)
    if DRAFTS > 0:
        steps = tl.arange(0, BLOCK_D)[None, :]
        cells, inside = slots[:, None] * DRAFTS + steps, real[:, None] & (steps < DRAFTS)
        bits = tl.load(confidence + cells, inside, other=0.0).to(tl.int32, bitcast=True)
        eligible = sampling[:, None] & (steps < tl.load(reach))
        tl.store(keys + cells, tl.where(eligible, bits, 0), inside)
    tl.store(firsts + slots, first, real)
    tl.store(fed + slots, feed, real)
    tl.store(rows + slots, sampling.to(tl.int32), real)
    tl.store(computed + slots, first + feed, real)


@triton.jit
def threshold_kernel(
    cutoff: tl.tensor, keys: tl.tensor, drafts: tl.tensor, size: tl.tensor, BLOCK: tl.constexpr
) -> None:
    """The one program finds the lowest key that is granted, a bit at a time.

    It stores that key, and how many drafts are left to grant once all those above it are.
    """
    total = tl.load(drafts)
    # Without a total there is nothing to search for, and no key reaches the limit.
    threshold = tl.where(total > 0, 0, KEY_LIMIT)
    bit = tl.where(total > 0, KEY_LIMIT // 2, 0)
    left = total
    while bit > 0:
        probe, count = threshold | bit, 0
        for base in range(0, size, BLOCK * KEYS_A_LANE):
            cells = base + tl.arange(0, BLOCK * KEYS_A_LANE)
            count += tl.sum((tl.load(keys + cells, cells < size, other=0) >= probe).to(tl.int32))
        threshold = tl.where(count >= total, probe, threshold)
        # The last probe to fall short is the threshold plus one.
        left = tl.where(count >= total, left, total - count)
        bit >>= 1
    tl.store(cutoff, threshold)
    tl.store(cutoff + 1, tl.where(threshold > 0, left, 0))


@triton.jit
def grant_kernel(
    fed: tl.tensor,
    rows: tl.tensor,
    verified: tl.tensor,
    reported_sources: tl.tensor,
    cutoff: tl.tensor,
    keys: tl.tensor,
    feeds: tl.tensor,
    sources: tl.tensor,
    slot_count: tl.tensor,
    DRAFTS: tl.constexpr,
    BLOCK: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    """The one program grants the drafts above the threshold, and the first of those at it."""
    threshold, left = tl.load(cutoff), tl.load(cutoff + 1)
    steps = tl.arange(0, BLOCK_D)[None, :]
    for base in range(0, slot_count, BLOCK):
        slots = base + tl.arange(0, BLOCK)
        real = slots < slot_count
        inside = real[:, None] & (steps < DRAFTS)
        key = tl.load(keys + slots[:, None] * DRAFTS + steps, inside, other=0)
        # One sum counts both. With a sum for each, the kernel spills on sm_90.
        both = tl.sum(tl.where(key == threshold, 1 << 16, (key > threshold).to(tl.int32)), 1)
        ties, above = both >> 16, both & 0xFFFF
        share = tl.maximum(tl.minimum(left - (tl.cumsum(ties, 0) - ties), ties), 0)
        drafts = above + share
        left -= tl.sum(ties)
        tl.store(verified + slots, drafts, real)
        tl.store(reported_sources + slots, tl.load(sources + slots, real), real)
        tl.store(fed + slots, tl.load(feeds + slots, real) + drafts, drafts > 0)
        tl.store(rows + slots, 1 + drafts, drafts > 0)


def grant(orders: Orders, sequences: Sequences, chosen: Chosen, work: Work, report: Report) -> None:
    slots, drafts = chosen.confidence.shape
    keys = work.fed.new_empty(slots * drafts) if drafts else None
    width = triton.next_power_of_2(max(drafts, 1))
    feed_kernel[(triton.cdiv(slots, WAVE),)](
        *(work.first, work.fed, work.rows, keys, orders.feed, orders.reach),
        *(sequences.length, sequences.computed, sequences.limit),
        *(chosen.confidence if drafts else None, slots),
        DRAFTS=drafts,
        BLOCK_D=width,
        **ONE_WAVE,
    )
    if drafts:
        cutoff, launch = work.fed.new_empty(2), one_workgroup(slots)
        threshold_kernel[(1,)](cutoff, keys, orders.drafts, slots * drafts, **launch)
        grant_kernel[(1,)](
            *(work.fed, work.rows, report.verified, report.source),
            *(cutoff, keys, orders.feed, chosen.source, slots),
            DRAFTS=drafts,
            BLOCK_D=width,
            **launch,
        )
