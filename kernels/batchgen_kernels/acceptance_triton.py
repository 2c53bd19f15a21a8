"""Allotting, accepting and calibrating drafts in Triton. The references are in acceptance.py."""

import triton
import triton.language as tl
from torch import Tensor

from batchgen_kernels import acceptance
from batchgen_kernels.acceptance import Tallies
from batchgen_kernels.batching_triton import ONE_WAVE, WAVE, one_workgroup
from batchgen_kernels.step_state import Chosen, Proposed, Report, Sequences, StepPlan, Work

# Drafts are ranked without a sort, by searching for a threshold on their keys. A key is the bits of
# a confidence: non-negative floats order as their bits do. All keys are below the bits of 2.0.
KEY_LIMIT = tl.constexpr(1 << 30)
KEYS_PER_LANE = tl.constexpr(16)

MAX_TRIES = tl.constexpr(acceptance.MAX_TRIES)


@triton.jit
def feed_kernel(
    firsts: tl.tensor,
    fed: tl.tensor,
    num_logits: tl.tensor,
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
    """One program sets how many known tokens BLOCK slots feed, and writes their drafts' keys.

    A draft that can't be verified in this step gets key 0.
    """
    slots = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    real = slots < slot_count
    length = tl.load(lengths + slots, real, other=0)
    first = tl.load(computed + slots, real, other=0)
    feed = tl.load(feeds + slots, real, other=0)
    feed = tl.where(length < tl.load(limits + slots, real, other=0), feed, 0)
    sampling = (feed > 0) & (first + feed == length)
    if DRAFTS > 0:
        depth = tl.arange(0, BLOCK_D)[None, :]
        offsets, inside = slots[:, None] * DRAFTS + depth, real[:, None] & (depth < DRAFTS)
        bits = tl.load(confidence + offsets, inside, other=0.0).to(tl.int32, bitcast=True)
        eligible = sampling[:, None] & (depth < tl.load(max_draft_len))
        tl.store(keys + offsets, tl.where(eligible, bits, 0), inside)
    tl.store(firsts + slots, first, real)
    tl.store(fed + slots, feed, real)
    tl.store(num_logits + slots, sampling.to(tl.int32), real)
    tl.store(computed + slots, first + feed, real)


@triton.jit
def threshold_kernel(
    cutoff: tl.tensor, keys: tl.tensor, drafts: tl.tensor, size: tl.tensor, BLOCK: tl.constexpr
) -> None:
    """A single program finds the lowest key that fits the draft budget, one bit at a time.

    `cutoff` gets that threshold, and the budget that is left for the drafts that tie with it.
    """
    total = tl.load(drafts)
    # With a budget of 0 the search is skipped, and the threshold is above every key.
    threshold = tl.where(total > 0, 0, KEY_LIMIT)
    bit = tl.where(total > 0, KEY_LIMIT // 2, 0)
    left = total
    while bit > 0:
        probe, count = threshold | bit, 0
        for base in range(0, size, BLOCK * KEYS_PER_LANE):
            offsets = base + tl.arange(0, BLOCK * KEYS_PER_LANE)
            count += tl.sum(
                (tl.load(keys + offsets, offsets < size, other=0) >= probe).to(tl.int32)
            )
        threshold = tl.where(count >= total, probe, threshold)
        # The last probe that fails is threshold + 1, so it counts the keys above the threshold.
        left = tl.where(count >= total, left, total - count)
        bit >>= 1
    tl.store(cutoff, threshold)
    tl.store(cutoff + 1, tl.where(threshold > 0, left, 0))


@triton.jit
def allot_drafts_kernel(
    fed: tl.tensor,
    num_logits: tl.tensor,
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
    """A single program allots every draft above the threshold, and ties in order of slot."""
    threshold, left = tl.load(cutoff), tl.load(cutoff + 1)
    depth = tl.arange(0, BLOCK_D)[None, :]
    for base in range(0, slot_count, BLOCK):
        slots = base + tl.arange(0, BLOCK)
        real = slots < slot_count
        inside = real[:, None] & (depth < DRAFTS)
        key = tl.load(keys + slots[:, None] * DRAFTS + depth, inside, other=0)
        # Both counts are packed into one sum, because two sums spill registers on sm_90.
        both = tl.sum(tl.where(key == threshold, 1 << 16, (key > threshold).to(tl.int32)), 1)
        ties, above = both >> 16, both & 0xFFFF
        won = tl.maximum(tl.minimum(left - (tl.cumsum(ties, 0) - ties), ties), 0)
        drafts = above + won
        left -= tl.sum(ties)
        tl.store(verified + slots, drafts, real)
        tl.store(reported_sources + slots, tl.load(sources + slots, real), real)
        tl.store(fed + slots, tl.load(feeds + slots, real) + drafts, drafts > 0)
        tl.store(num_logits + slots, 1 + drafts, drafts > 0)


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
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """One program accepts the tokens of one slot, with a lane for each of its logit rows."""
    slot = tl.program_id(0).to(tl.int64)
    start = tl.load(logit_start + slot)
    rows = tl.load(logit_start + slot + 1) - start
    length = tl.load(lengths + slot)
    limit = tl.load(limits + slot)
    depth = tl.arange(0, BLOCK)
    tail = tokens + slot * tokens_stride + length + depth

    picked = tl.load(sampled + start + depth, depth < rows, other=0)
    checked = (depth + 1 < rows) & (length + depth + 1 < limit)
    drafts = tl.load(tail, checked, other=0)
    ended = depth < 0
    for end in tl.static_range(ENDS):
        ended |= picked == tl.load(end_tokens + end)
    goes_on = checked & (picked == drafts) & ~ended
    count = tl.minimum(tl.min(tl.where(goes_on, BLOCK, depth)) + 1, rows)
    kept = depth < count
    finished = tl.max((ended & kept).to(tl.int32)) > 0

    tl.store(tail, picked, kept)
    tl.store(lengths + slot, length + count)
    tl.store(computed + slot, length + count - 1, count > 0)
    tl.store(limits + slot, length + count, finished)
    tl.store(counts + slot, count)
    tl.store(decoding + slot, (count > 0) & (length + count < limit) & ~finished)
    tl.store(reported_counts + slot, count)
    tl.store(reported_tokens + slot * WIDTH + depth, tl.where(kept, picked, 0), depth < WIDTH)
    if logprobs is not None:
        drawn = tl.load(logprobs + start + depth, kept, other=0.0)
        tl.store(reported_logprobs + slot * WIDTH + depth, drawn, depth < WIDTH)


def accept(
    sampled: Tensor,
    logprobs: Tensor | None,
    logit_start: Tensor,
    end_tokens: Tensor,
    sequences: Sequences,
    work: Work,
    report: Report,
) -> None:
    slots, width = report.tokens.shape
    # One wave, so that no thread stores a length before another has loaded it.
    accept_kernel[(slots,)](
        *(report.counts, report.tokens, report.logprobs, work.counts, work.decoding),
        *(sampled, logprobs, logit_start, end_tokens, *sequences, sequences.tokens.stride(0)),
        ENDS=len(end_tokens),
        WIDTH=width,
        BLOCK=triton.next_power_of_2(width),
        num_warps=1,
    )


@triton.jit
def count_hits_kernel(
    events: tl.tensor,
    drafts: tl.tensor,
    buckets: tl.tensor,
    counts: tl.tensor,
    new_tokens: tl.tensor,
    slot_count: tl.tensor,
    DRAFTS: tl.constexpr,
    BLOCK_S: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    """One program counts the misses and hits of BLOCK_S slots, with a lane for each draft.

    The counts are integers, so the result doesn't depend on the order of the atomic adds.
    """
    slots = tl.program_id(0) * BLOCK_S + tl.arange(0, BLOCK_S)[:, None]
    depth = tl.arange(0, BLOCK_D)[None, :]
    offsets, inside = slots * DRAFTS + depth, (slots < slot_count) & (depth < DRAFTS)
    bucket = tl.load(buckets + offsets, inside, other=0)
    token = tl.load(new_tokens + slots * (DRAFTS + 1) + depth, inside, other=0)
    right = tl.load(drafts + offsets, inside, other=0) == token
    reached = depth <= tl.min(tl.where(right, BLOCK_D, depth), 1)[:, None]
    tried = reached & (depth < tl.load(counts + slots, slots < slot_count, other=0)) & (bucket > 0)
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
    # torch computes number / tensor as a reciprocal and a multiply, so this rounds the same way.
    decay = tl.div_rn(tl.full((BLOCK,), 1, tl.float32), tl.maximum(tries, MAX_TRIES)) * MAX_TRIES
    tries = tries * decay + (new_misses + new_hits).to(tl.float32)
    hits = tl.load(all_hits + buckets, real, other=0.0) * decay + new_hits.to(tl.float32)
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
    """One program scores and writes one drafter's drafts for BLOCK_S slots, one lane per draft."""
    slots = tl.program_id(0) * BLOCK_S + tl.arange(0, BLOCK_S)[:, None]
    depth = tl.arange(0, BLOCK_D)[None, :]
    real = slots < slot_count
    offsets, inside = slots * DRAFTS + depth, real & (depth < DRAFTS)
    positions = tl.load(lengths + slots, real, other=0) + depth
    useful = inside & (positions + 1 < tl.load(limits + slots, real, other=0))
    useful &= tl.load(decoding + slots, real, other=0) != 0
    # The running product is in float64, as torch's is on a CPU. In float32 its rounding would
    # depend on the order of the parallel scan, and confidences that should tie would not.
    chances = tl.load(chance + tl.load(buckets + offsets, inside, other=0)).to(tl.float64)
    confidence = tl.where(useful, tl.cumprod(chances, 1).to(tl.float32), 0.0)
    tl.store(reported + (slots * DRAFTERS + DRAFTER) * DRAFTS + depth, confidence, inside)

    if DRAFTER > 0:
        best = tl.sum(tl.load(chosen + offsets, inside, other=0.0), 1)
        real &= (tl.sum(confidence, 1) > best)[:, None]
        inside &= real
    draft = tl.load(drafts + offsets, inside, other=0)
    tl.store(tokens + slots.to(tl.int64) * tokens_stride + positions, draft, inside)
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
    """The grid and the tile sizes. A program is one wave, since both kernels update in place."""
    width = triton.next_power_of_2(drafts)
    height = max(4 * WAVE // width, 1)
    tile = {"DRAFTS": drafts, "BLOCK_S": height, "BLOCK_D": width, "num_warps": 1}
    return (triton.cdiv(slots, height),), tile
