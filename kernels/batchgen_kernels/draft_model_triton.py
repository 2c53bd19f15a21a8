"""A draft model's bookkeeping in Triton. The references are in draft_model.py."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from batchgen_kernels import draft_model
from batchgen_kernels.batching_triton import ONE_WAVE, PAGE_SIZE, WAVE, one_workgroup
from batchgen_kernels.draft_model import DraftCache
from batchgen_kernels.step_state import ChainState, Proposed, Sequences, StepPlan, Work

DEPTHS = tl.constexpr(draft_model.DEPTHS)
LEVELS = tl.constexpr(draft_model.LEVELS)


@triton.jit
def has_room(position: tl.tensor, limit: tl.tensor, max_context: tl.tensor) -> tl.tensor:
    return (position <= max_context) & (position + 1 < limit)


@triton.jit
def begin_eagle_chains_kernel(
    last_accepted: tl.tensor,
    pass_firsts: tl.tensor,
    pass_fed: tl.tensor,
    going: tl.tensor,
    depths: tl.tensor,
    lengths: tl.tensor,
    computed: tl.tensor,
    limits: tl.tensor,
    step_firsts: tl.tensor,
    step_fed: tl.tensor,
    decoding: tl.tensor,
    pass_slots: tl.tensor,
    slot_count: tl.tensor,
    max_context: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """A single program loops over the slots, counting fed tokens and decoding slots as it goes."""
    slots_left = tl.load(pass_slots)
    start = 0
    for base in range(0, slot_count, BLOCK):
        slots = base + tl.arange(0, BLOCK)
        real = slots < slot_count
        wanted = (tl.load(decoding + slots, real, other=0) != 0).to(tl.int32)
        length = tl.load(lengths + slots, real, other=0)
        room = has_room(length, tl.load(limits + slots, real, other=0), max_context)
        goes = tl.where(room & (tl.cumsum(wanted, 0) <= slots_left), wanted, 0)
        tl.store(going + slots, goes, real)
        tl.store(pass_fed + slots, goes, real)
        tl.store(pass_firsts + slots, length - 2, real)
        tl.store(depths + slots, 0, real)

        fed = tl.load(step_fed + slots, real, other=0)
        kept = tl.load(computed + slots, real) - tl.load(step_firsts + slots, real)
        index = start + tl.cumsum(fed, 0) - fed + kept - 1
        tl.store(last_accepted + slots, (index * wanted).to(tl.int64), real)
        slots_left -= tl.sum(wanted)
        start += tl.sum(fed)


@triton.jit
def extend_chains_kernel(
    drawn: tl.tensor,
    probability: tl.tensor,
    logit_start: tl.tensor,
    firsts: tl.tensor,
    fed: tl.tensor,
    going: tl.tensor,
    depths: tl.tensor,
    drafts: tl.tensor,
    buckets: tl.tensor,
    tokens: tl.tensor,
    lengths: tl.tensor,
    limits: tl.tensor,
    slot_count: tl.tensor,
    tokens_stride: tl.tensor,
    max_context: tl.tensor,
    DRAFTS: tl.constexpr,
    SHIFT: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """One program appends the new draft of BLOCK slots, and sets up their next pass."""
    slots = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    real = slots < slot_count
    drew = tl.load(going + slots, real, other=0) != 0
    row = tl.load(logit_start + slots, real, other=0)
    depth = tl.load(depths + slots, real, other=0)
    position = tl.load(lengths + slots, real, other=0) + depth
    goes_on = drew & has_room(position + 1, tl.load(limits + slots, real, other=0), max_context)
    draft = tl.load(drawn + row, drew, other=0)
    level = (tl.load(probability + row, drew, other=0.0) * LEVELS).to(tl.int32)
    bucket = 1 + tl.minimum(depth, DEPTHS - 1) * LEVELS + tl.minimum(level, LEVELS - 1)

    tl.store(drafts + slots * DRAFTS + depth, draft, drew)
    tl.store(buckets + slots * DRAFTS + depth, bucket, drew)
    tl.store(tokens + slots.to(tl.int64) * tokens_stride + position, draft, drew)
    tl.store(firsts + slots, position - SHIFT, drew)
    tl.store(depths + slots, depth + 1, drew)
    tl.store(going + slots, goes_on.to(tl.int32), real)
    tl.store(fed + slots, goes_on.to(tl.int32), real)


def begin_eagle_chains(
    chain: ChainState, sequences: Sequences, work: Work, plan: StepPlan, max_context: int
) -> Tensor:
    slots = len(work.fed)
    last_accepted = work.fed.new_empty(slots, dtype=torch.int64)
    begin_eagle_chains_kernel[(1,)](
        *(last_accepted, *chain, sequences.length, sequences.computed, sequences.limit),
        *(work.first, work.fed, work.decoding, plan.pass_slots, slots, max_context),
        **one_workgroup(slots),
    )
    return last_accepted


def extend_chains(
    drawn: Tensor,
    probability: Tensor,
    logit_start: Tensor,
    chain: ChainState,
    proposed: Proposed,
    sequences: Sequences,
    max_context: int,
    shift: int = 0,
) -> None:
    slots, drafts = proposed.tokens.shape
    tokens, length, _, limit = sequences
    extend_chains_kernel[(triton.cdiv(slots, WAVE),)](
        *(drawn, probability, logit_start, *chain, *proposed, tokens, length, limit),
        *(slots, tokens.stride(0), max_context),
        DRAFTS=drafts,
        SHIFT=shift,
        **ONE_WAVE,
    )


@triton.jit
def skip_cached_kernel(
    page_table: tl.tensor,
    filled: tl.tensor,
    cached: tl.tensor,
    computed: tl.tensor,
    slots: tl.tensor,
    table_stride: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """One program skips one slot's leading filled pages. `slots=None` means all slots."""
    slot = tl.program_id(0).to(tl.int64)
    if slots is not None:
        slot = tl.load(slots + slot)
    run = tl.load(computed + slot) // PAGE_SIZE
    base = 0
    while base < run:
        logical = base + tl.arange(0, BLOCK)
        pages = tl.load(page_table + slot * table_stride + logical, logical < run, other=0)
        run = tl.minimum(run, tl.min(tl.where(tl.load(filled + pages) != 0, run, logical)))
        base += BLOCK
    tl.store(cached + slot, tl.maximum(tl.load(cached + slot), run * PAGE_SIZE))


@triton.jit
def keep_accepted_kv_kernel(
    cached: tl.tensor,
    depths: tl.tensor,
    drafts: tl.tensor,
    tokens: tl.tensor,
    computed: tl.tensor,
    tokens_stride: tl.tensor,
    DRAFTS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """One program counts one slot's leading right drafts as cached, with a lane for each draft."""
    slot = tl.program_id(0).to(tl.int64)
    depth = tl.arange(0, BLOCK)
    start = tl.load(cached + slot)
    read = depth + 1 < tl.load(depths + slot)
    actual = tl.load(tokens + slot * tokens_stride + start + depth, read, other=0)
    right = read & (actual == tl.load(drafts + slot * DRAFTS + depth, read, other=0))
    kept = tl.min(tl.where(right, BLOCK, depth))
    tl.store(cached + slot, tl.minimum(start + kept, tl.load(computed + slot)))
    tl.store(depths + slot, 0)


@triton.jit
def claim_pages_kernel(
    writers: tl.tensor,
    claimed: tl.tensor,
    page_table: tl.tensor,
    cached: tl.tensor,
    lengths: tl.tensor,
    decoding: tl.tensor,
    slot_count: tl.tensor,
    slot_pages: tl.tensor,
    max_context: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """One program claims, for each of BLOCK slots, the page that it would write next (-1 if none).

    Slots can share a page. `writers` gets the lowest claimant, whatever the order of the programs.
    """
    slots = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    real = slots < slot_count
    wanted = tl.load(decoding + slots, real, other=0) != 0
    wanted &= tl.load(lengths + slots, real, other=0) <= max_context
    logical = tl.minimum(tl.load(cached + slots, real, other=0) // PAGE_SIZE, slot_pages - 1)
    page = tl.load(page_table + slots.to(tl.int64) * slot_pages + logical, wanted, other=-1)
    tl.store(claimed + slots, page, real)
    tl.atomic_min(writers + page, slots, wanted, sem="relaxed")


@triton.jit
def load_lags(
    slots: tl.tensor,
    writers: tl.tensor,
    claimed: tl.tensor,
    cached: tl.tensor,
    lengths: tl.tensor,
    slot_count: tl.tensor,
) -> tuple[tl.tensor, tl.tensor]:
    """Return which slots won their page, and how many tokens each lacks in the draft cache."""
    real = slots < slot_count
    page = tl.load(claimed + slots, real, other=-1)
    wanted = tl.load(writers + page, page >= 0, other=-1) == slots
    return wanted, tl.load(lengths + slots, real, other=0) - tl.load(cached + slots, real, other=0)


@triton.jit
def plan_catch_up_kernel(
    firsts: tl.tensor,
    fed: tl.tensor,
    going: tl.tensor,
    depths: tl.tensor,
    writers: tl.tensor,
    claimed: tl.tensor,
    cached: tl.tensor,
    lengths: tl.tensor,
    limits: tl.tensor,
    pass_slots: tl.tensor,
    pass_tokens: tl.tensor,
    slot_count: tl.tensor,
    max_context: tl.tensor,
    LAG_BITS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """A single program divides the first pass among the slots, smallest lag first, without a sort.

    It searches bit by bit for the highest threshold such that all slots with a smaller lag fit in
    the pass. Slots whose lag equals the threshold get what is left, in order of slot.
    """
    most_slots, most_tokens = tl.load(pass_slots), tl.load(pass_tokens).to(tl.int64)
    slots_left, tokens_left, threshold = most_slots, most_tokens, 0
    for bit in range(LAG_BITS):
        probe = threshold | (1 << (LAG_BITS - 1 - bit))
        spare_slots, spare_tokens = most_slots, most_tokens
        for base in range(0, slot_count, BLOCK):
            slots = base + tl.arange(0, BLOCK)
            wanted, lag = load_lags(slots, writers, claimed, cached, lengths, slot_count)
            below = wanted & (lag < probe)
            spare_slots -= tl.sum(below.to(tl.int32))
            spare_tokens -= tl.sum(tl.where(below, lag, 0).to(tl.int64))
        if (spare_slots >= 0) & (spare_tokens >= 0):
            slots_left, tokens_left, threshold = spare_slots, spare_tokens, probe

    earlier = 0
    for base in range(0, slot_count, BLOCK):
        slots = base + tl.arange(0, BLOCK)
        real = slots < slot_count
        wanted, lag = load_lags(slots, writers, claimed, cached, lengths, slot_count)
        tied = wanted & (lag == threshold)
        turn = earlier + tl.cumsum(tied.to(tl.int32), 0) - 1
        earlier += tl.sum(tied.to(tl.int32))
        part = tl.maximum(tl.minimum(tokens_left - turn.to(tl.int64) * lag, lag), 0).to(tl.int32)
        count = tl.where(tied & (turn < slots_left), part, 0)
        count = tl.where(wanted & (lag < threshold), lag, count)
        length = tl.load(lengths + slots, real, other=0)
        room = has_room(length, tl.load(limits + slots, real, other=0), max_context)
        tl.store(firsts + slots, length - lag, real)
        tl.store(fed + slots, count, real)
        tl.store(going + slots, (wanted & (count == lag) & room).to(tl.int32), real)
        tl.store(depths + slots, 0, real)


@triton.jit
def mark_cached_kernel(
    page_table: tl.tensor,
    filled: tl.tensor,
    cached: tl.tensor,
    firsts: tl.tensor,
    fed: tl.tensor,
    table_stride: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """One program marks one slot's tokens in the pass as cached, and completed pages as filled."""
    slot = tl.program_id(0).to(tl.int64)
    first = tl.load(firsts + slot)
    end = first + tl.load(fed + slot)
    tl.store(cached + slot, end)
    for base in range(first // PAGE_SIZE, end // PAGE_SIZE, BLOCK):
        logical = base + tl.arange(0, BLOCK)
        complete = logical < end // PAGE_SIZE
        pages = tl.load(page_table + slot * table_stride + logical, complete, other=0)
        tl.store(filled + pages, complete, complete)


def skip_cached(cache: DraftCache, sequences: Sequences, slots: Tensor | None) -> None:
    skip_cached_kernel[(len(cache.computed if slots is None else slots),)](
        *cache, sequences.computed, slots, cache.page_table.stride(0), **ONE_WAVE
    )


def keep_accepted_kv(
    cache: DraftCache, chain: ChainState, proposed: Proposed, sequences: Sequences
) -> None:
    slots, drafts = proposed.tokens.shape
    keep_accepted_kv_kernel[(slots,)](
        *(cache.computed, chain.depth, proposed.tokens, sequences.tokens, sequences.computed),
        sequences.tokens.stride(0),
        DRAFTS=drafts,
        BLOCK=triton.next_power_of_2(drafts),
        num_warps=1,
    )


def begin_catch_up(
    cache: DraftCache,
    chain: ChainState,
    sequences: Sequences,
    work: Work,
    plan: StepPlan,
    max_context: int,
) -> None:
    """This takes four launches, because each needs the results of all programs before it."""
    table, filled, cached = cache
    assert table.is_contiguous()
    slots, slot_pages = table.shape
    skip_cached(cache, sequences, None)
    writers, claimed = cached.new_full(filled.shape, slots), cached.new_empty(slots)
    claim_pages_kernel[(triton.cdiv(slots, WAVE),)](
        *(writers, claimed, table, cached, sequences.length, work.decoding),
        *(slots, slot_pages, max_context),
        **ONE_WAVE,
    )
    plan_catch_up_kernel[(1,)](
        *(*chain, writers, claimed, cached, sequences.length, sequences.limit),
        *(plan.pass_slots, plan.pass_tokens, slots, max_context),
        LAG_BITS=sequences.tokens.shape[1].bit_length(),
        **one_workgroup(slots),
    )
    mark_cached_kernel[(slots,)](*cache, chain.first, chain.fed, slot_pages, **ONE_WAVE)
