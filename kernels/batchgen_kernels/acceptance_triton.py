"""Allotting, accepting and calibrating drafts in Triton. The references are in acceptance.py."""

import triton
import triton.language as tl
from torch import Tensor

from batchgen_kernels import acceptance
from batchgen_kernels.acceptance import Tallies
from batchgen_kernels.batching_triton import ONE_WAVE, WAVE, one_workgroup
from batchgen_kernels.step_state import Chosen, Proposed, Report, Sequences, StepPlan, Work

# The bits of 2.0 in float32. Numbers that aren't negative rank as their bits do.
KEY_LIMIT = tl.constexpr(1 << 30)
KEYS_A_LANE = tl.constexpr(16)

MEMORY = tl.constexpr(acceptance.MEMORY)


@triton.jit
def feed_kernel(
    firsts: tl.tensor,
    fed: tl.tensor,
    rows: tl.tensor,
    keys: tl.tensor,
    feeds: tl.tensor,
    max_draft_len: tl.tensor,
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
        offsets, inside = slots[:, None] * DRAFTS + steps, real[:, None] & (steps < DRAFTS)
        bits = tl.load(confidence + offsets, inside, other=0.0).to(tl.int32, bitcast=True)
        eligible = sampling[:, None] & (steps < tl.load(max_draft_len))
        tl.store(keys + offsets, tl.where(eligible, bits, 0), inside)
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
            offsets = base + tl.arange(0, BLOCK * KEYS_A_LANE)
            count += tl.sum(
                (tl.load(keys + offsets, offsets < size, other=0) >= probe).to(tl.int32)
            )
        threshold = tl.where(count >= total, probe, threshold)
        # The last probe to fall short is the threshold plus one.
        left = tl.where(count >= total, left, total - count)
        bit >>= 1
    tl.store(cutoff, threshold)
    tl.store(cutoff + 1, tl.where(threshold > 0, left, 0))


@triton.jit
def allot_drafts_kernel(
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


def allot_drafts(
    plan: StepPlan, sequences: Sequences, chosen: Chosen, work: Work, report: Report
) -> None:
    slots, drafts = chosen.confidence.shape
    keys = work.fed.new_empty(slots * drafts) if drafts else None
    width = triton.next_power_of_2(max(drafts, 1))
    feed_kernel[(triton.cdiv(slots, WAVE),)](
        *(work.first, work.fed, work.num_logits, keys, plan.feed, plan.max_draft_len),
        *(sequences.length, sequences.computed, sequences.limit),
        *(chosen.confidence if drafts else None, slots),
        DRAFTS=drafts,
        BLOCK_D=width,
        **ONE_WAVE,
    )
    if drafts:
        cutoff, launch = work.fed.new_empty(2), one_workgroup(slots)
        threshold_kernel[(1,)](cutoff, keys, plan.drafts, slots * drafts, **launch)
        allot_drafts_kernel[(1,)](
            *(work.fed, work.num_logits, report.verified, report.source),
            *(cutoff, keys, plan.feed, chosen.source, slots),
            DRAFTS=drafts,
            BLOCK_D=width,
            **launch,
        )


@triton.jit
def accept_kernel(
    reported_counts: tl.tensor,
    reported_tokens: tl.tensor,
    reported_logprobs: tl.tensor,
    counts: tl.tensor,
    decoding: tl.tensor,
    sampled: tl.tensor,
    logprobs: tl.tensor,
    logit_start: tl.tensor,
    end_tokens: tl.tensor,
    tokens: tl.tensor,
    lengths: tl.tensor,
    computed: tl.tensor,
    limits: tl.tensor,
    tokens_stride: tl.tensor,
    ENDS: tl.constexpr,
    MOST: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """One program settles one slot, with a lane for each of its rows."""
    slot = tl.program_id(0).to(tl.int64)
    start = tl.load(logit_start + slot)
    rows = tl.load(logit_start + slot + 1) - start
    length = tl.load(lengths + slot)
    limit = tl.load(limits + slot)
    steps = tl.arange(0, BLOCK)
    tail = tokens + slot * tokens_stride + length + steps

    picked = tl.load(sampled + start + steps, steps < rows, other=0)
    checked = (steps + 1 < rows) & (length + steps + 1 < limit)
    drafts = tl.load(tail, checked, other=0)
    ended = steps < 0
    for end in tl.static_range(ENDS):
        ended |= picked == tl.load(end_tokens + end)
    goes_on = checked & (picked == drafts) & ~ended
    count = tl.minimum(tl.min(tl.where(goes_on, BLOCK, steps)) + 1, rows)
    kept = steps < count
    finished = tl.max((ended & kept).to(tl.int32)) > 0

    tl.store(tail, picked, kept)
    tl.store(lengths + slot, length + count)
    tl.store(computed + slot, length + count - 1, count > 0)
    tl.store(limits + slot, length + count, finished)
    tl.store(counts + slot, count)
    tl.store(decoding + slot, (count > 0) & (length + count < limit) & ~finished)
    tl.store(reported_counts + slot, count)
    tl.store(reported_tokens + slot * MOST + steps, tl.where(kept, picked, 0), steps < MOST)
    if logprobs is not None:
        drawn = tl.load(logprobs + start + steps, kept, other=0.0)
        tl.store(reported_logprobs + slot * MOST + steps, drawn, steps < MOST)


def accept(
    sampled: Tensor,
    logprobs: Tensor | None,
    logit_start: Tensor,
    end_tokens: Tensor,
    sequences: Sequences,
    work: Work,
    report: Report,
) -> None:
    slots, most = report.tokens.shape
    # One warp, so that no thread stores a length while another has yet to load it.
    accept_kernel[(slots,)](
        *(report.counts, report.tokens, report.logprobs, work.counts, work.decoding),
        *(sampled, logprobs, logit_start, end_tokens, *sequences, sequences.tokens.stride(0)),
        ENDS=len(end_tokens),
        MOST=most,
        BLOCK=triton.next_power_of_2(most),
        num_warps=1,
    )


@triton.jit
def count_hits_kernel(
    events: tl.tensor,
    drafts: tl.tensor,
    buckets: tl.tensor,
    counts: tl.tensor,
    came: tl.tensor,
    slot_count: tl.tensor,
    DRAFTS: tl.constexpr,
    BLOCK_S: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    """One program counts the misses and hits of BLOCK_S slots, with a lane for each draft.

    The counts are integers, so the order in which the programs add to them can't matter.
    """
    slots = tl.program_id(0) * BLOCK_S + tl.arange(0, BLOCK_S)[:, None]
    steps = tl.arange(0, BLOCK_D)[None, :]
    offsets, inside = slots * DRAFTS + steps, (slots < slot_count) & (steps < DRAFTS)
    bucket = tl.load(buckets + offsets, inside, other=0)
    token = tl.load(came + slots * (DRAFTS + 1) + steps, inside, other=0)
    right = tl.load(drafts + offsets, inside, other=0) == token
    reached = steps <= tl.min(tl.where(right, BLOCK_D, steps), 1)[:, None]
    tried = reached & (steps < tl.load(counts + slots, slots < slot_count, other=0)) & (bucket > 0)
    tl.atomic_add(events + 2 * bucket + right.to(tl.int32), 1, tried, sem="relaxed")
    tl.store(buckets + offsets, 0, inside)


@triton.jit
def calibrate_kernel(
    all_tries: tl.tensor,
    all_hits: tl.tensor,
    chance: tl.tensor,
    prior_hits: tl.tensor,
    prior_tries: tl.tensor,
    events: tl.tensor,
    BUCKETS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """One program adds a step's misses and hits to the tallies of BLOCK buckets."""
    buckets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    real = buckets < BUCKETS
    new_misses = tl.load(events + 2 * buckets, real, other=0)
    new_hits = tl.load(events + 2 * buckets + 1, real, other=0)
    tries = tl.load(all_tries + buckets, real, other=0.0)
    # torch divides a number by a tensor in these two roundings.
    fading = tl.div_rn(tl.full((BLOCK,), 1, tl.float32), tl.maximum(tries, MEMORY)) * MEMORY
    tries = tries * fading + (new_misses + new_hits).to(tl.float32)
    hits = tl.load(all_hits + buckets, real, other=0.0) * fading + new_hits.to(tl.float32)
    tl.store(all_tries + buckets, tries, real)
    tl.store(all_hits + buckets, hits, real)
    hits += tl.load(prior_hits + buckets, real, other=0.0)
    tl.store(chance + buckets, tl.div_rn(hits, tries + prior_tries), real)


@triton.jit
def choose_kernel(
    tokens: tl.tensor,
    chosen: tl.tensor,
    sources: tl.tensor,
    reported: tl.tensor,
    drafts: tl.tensor,
    buckets: tl.tensor,
    chance: tl.tensor,
    lengths: tl.tensor,
    limits: tl.tensor,
    decoding: tl.tensor,
    slot_count: tl.tensor,
    tokens_stride: tl.tensor,
    DRAFTER: tl.constexpr,
    DRAFTERS: tl.constexpr,
    DRAFTS: tl.constexpr,
    BLOCK_S: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    """One program weighs a drafter's drafts for BLOCK_S slots, with a lane for each draft."""
    slots = tl.program_id(0) * BLOCK_S + tl.arange(0, BLOCK_S)[:, None]
    steps = tl.arange(0, BLOCK_D)[None, :]
    real = slots < slot_count
    offsets, inside = slots * DRAFTS + steps, real & (steps < DRAFTS)
    places = tl.load(lengths + slots, real, other=0) + steps
    useful = inside & (places + 1 < tl.load(limits + slots, real, other=0))
    useful &= tl.load(decoding + slots, real, other=0) != 0
    # In float64, as torch does on a CPU. In float32 the order of a parallel scan would show, and
    # equal products of the same chances would no longer tie.
    each = tl.load(chance + tl.load(buckets + offsets, inside, other=0)).to(tl.float64)
    confidence = tl.where(useful, tl.cumprod(each, 1).to(tl.float32), 0.0)
    tl.store(reported + (slots * DRAFTERS + DRAFTER) * DRAFTS + steps, confidence, inside)

    if DRAFTER > 0:
        best = tl.sum(tl.load(chosen + offsets, inside, other=0.0), 1)
        real &= (tl.sum(confidence, 1) > best)[:, None]
        inside &= real
    draft = tl.load(drafts + offsets, inside, other=0)
    tl.store(tokens + slots.to(tl.int64) * tokens_stride + places, draft, inside)
    tl.store(chosen + offsets, confidence, inside)
    tl.store(sources + slots, DRAFTER, real)


def calibrate(proposed: Proposed, tallies: Tallies, report: Report) -> None:
    (slots, drafts), buckets = proposed.tokens.shape, len(tallies.chance)
    events = proposed.buckets.new_zeros(2 * buckets)
    grid, tile = _tiles(slots, drafts)
    count_hits_kernel[grid](events, *proposed, report.counts, report.tokens, slots, **tile)
    # Without fused multiply-adds, the tallies round as the reference's do.
    calibrate_kernel[(triton.cdiv(buckets, WAVE),)](
        *tallies, events, BUCKETS=buckets, enable_fp_fusion=False, **ONE_WAVE
    )


def choose_drafts(
    drafter: int,
    proposed: Proposed,
    chance: Tensor,
    sequences: Sequences,
    work: Work,
    chosen: Chosen,
    report: Report,
) -> None:
    slots, drafters, drafts = report.confidence.shape
    grid, tile = _tiles(slots, drafts)
    choose_kernel[grid](
        *(sequences.tokens, *chosen, report.confidence, *proposed, chance),
        *(sequences.length, sequences.limit, work.decoding, slots, sequences.tokens.stride(0)),
        DRAFTER=drafter,
        DRAFTERS=drafters,
        **tile,
    )


def _tiles(slots: int, drafts: int) -> tuple[tuple[int], dict[str, int]]:
    """One wave a program, since both kernels store where they have loaded."""
    width = triton.next_power_of_2(drafts)
    height = max(4 * WAVE // width, 1)
    tile = {"DRAFTS": drafts, "BLOCK_S": height, "BLOCK_D": width, "num_warps": 1}
    return (triton.cdiv(slots, height),), tile
