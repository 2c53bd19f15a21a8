"""Calibrating drafters and choosing drafts in Triton. The references are in proposals.py."""

import triton
import triton.language as tl
from torch import Tensor

from batchgen_kernels import proposals
from batchgen_kernels.batching_triton import ONE_WAVE, WAVE
from batchgen_kernels.proposals import Tallies
from batchgen_kernels.step_state import Chosen, Proposed, Report, Sequences, Work

MEMORY = tl.constexpr(proposals.MEMORY)


@triton.jit
def count_hits_kernel(
    events: tl.tensor,
    drafts: tl.tensor,
    kinds: tl.tensor,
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
    cells, inside = slots * DRAFTS + steps, (slots < slot_count) & (steps < DRAFTS)
    kind = tl.load(kinds + cells, inside, other=0)
    token = tl.load(came + slots * (DRAFTS + 1) + steps, inside, other=0)
    right = tl.load(drafts + cells, inside, other=0) == token
    reached = steps <= tl.min(tl.where(right, BLOCK_D, steps), 1)[:, None]
    tried = reached & (steps < tl.load(counts + slots, slots < slot_count, other=0)) & (kind > 0)
    tl.atomic_add(events + 2 * kind + right.to(tl.int32), 1, tried, sem="relaxed")
    tl.store(kinds + cells, 0, inside)


@triton.jit
def calibrate_kernel(
    all_tries: tl.tensor,
    all_hits: tl.tensor,
    chance: tl.tensor,
    prior_hits: tl.tensor,
    prior_tries: tl.tensor,
    events: tl.tensor,
    KINDS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """One program adds a step's misses and hits to the tallies of BLOCK kinds."""
    kinds = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    real = kinds < KINDS
    new_misses = tl.load(events + 2 * kinds, real, other=0)
    new_hits = tl.load(events + 2 * kinds + 1, real, other=0)
    tries = tl.load(all_tries + kinds, real, other=0.0)
    # torch divides a number by a tensor in these two roundings.
    fading = tl.div_rn(tl.full((BLOCK,), 1, tl.float32), tl.maximum(tries, MEMORY)) * MEMORY
    tries = tries * fading + (new_misses + new_hits).to(tl.float32)
    hits = tl.load(all_hits + kinds, real, other=0.0) * fading + new_hits.to(tl.float32)
    tl.store(all_tries + kinds, tries, real)
    tl.store(all_hits + kinds, hits, real)
    hits += tl.load(prior_hits + kinds, real, other=0.0)
    tl.store(chance + kinds, tl.div_rn(hits, tries + prior_tries), real)


@triton.jit
def choose_kernel(
    tokens: tl.tensor,
    chosen: tl.tensor,
    sources: tl.tensor,
    reported: tl.tensor,
    drafts: tl.tensor,
    kinds: tl.tensor,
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
    cells, inside = slots * DRAFTS + steps, real & (steps < DRAFTS)
    places = tl.load(lengths + slots, real, other=0) + steps
    useful = inside & (places + 1 < tl.load(limits + slots, real, other=0))
    useful &= tl.load(decoding + slots, real, other=0) != 0
    # In float64, as torch does on a CPU. In float32 the order of a parallel scan would show, and
    # equal products of the same chances would no longer tie.
    each = tl.load(chance + tl.load(kinds + cells, inside, other=0)).to(tl.float64)
    confidence = tl.where(useful, tl.cumprod(each, 1).to(tl.float32), 0.0)
    tl.store(reported + (slots * DRAFTERS + DRAFTER) * DRAFTS + steps, confidence, inside)

    if DRAFTER > 0:
        best = tl.sum(tl.load(chosen + cells, inside, other=0.0), 1)
        real &= (tl.sum(confidence, 1) > best)[:, None]
        inside &= real
    draft = tl.load(drafts + cells, inside, other=0)
    tl.store(tokens + slots.to(tl.int64) * tokens_stride + places, draft, inside)
    tl.store(chosen + cells, confidence, inside)
    tl.store(sources + slots, DRAFTER, real)


def settle(proposed: Proposed, tallies: Tallies, report: Report) -> None:
    (slots, drafts), kinds = proposed.tokens.shape, len(tallies.chance)
    events = proposed.kinds.new_zeros(2 * kinds)
    grid, tile = _tiles(slots, drafts)
    count_hits_kernel[grid](events, *proposed, report.counts, report.tokens, slots, **tile)
    # Without fused multiply-adds, the tallies round as the reference's do.
    calibrate_kernel[(triton.cdiv(kinds, WAVE),)](
        *tallies, events, KINDS=kinds, enable_fp_fusion=False, **ONE_WAVE
    )


def choose(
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
