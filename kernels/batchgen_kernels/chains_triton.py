"""The work around a drafting model's passes in Triton. The references are in chains.py."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from batchgen_kernels import chains
from batchgen_kernels.batching_triton import ONE_WAVE, WAVE, one_workgroup
from batchgen_kernels.step_state import ChainState, Orders, Proposed, Sequences, Work

DEPTHS = tl.constexpr(chains.DEPTHS)
LEVELS = tl.constexpr(chains.LEVELS)


@triton.jit
def has_room(place: tl.tensor, limit: tl.tensor, context: tl.tensor) -> tl.tensor:
    return (place <= context) & (place + 1 < limit)


@triton.jit
def begin_head_kernel(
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
    context: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """The one program walks all slots, with running totals of fed tokens and of decoding slots."""
    slots_left = tl.load(pass_slots)
    start = 0
    for base in range(0, slot_count, BLOCK):
        slots = base + tl.arange(0, BLOCK)
        real = slots < slot_count
        wanted = (tl.load(decoding + slots, real, other=0) != 0).to(tl.int32)
        length = tl.load(lengths + slots, real, other=0)
        room = has_room(length, tl.load(limits + slots, real, other=0), context)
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
    row_start: tl.tensor,
    firsts: tl.tensor,
    fed: tl.tensor,
    going: tl.tensor,
    depths: tl.tensor,
    drafts: tl.tensor,
    kinds: tl.tensor,
    tokens: tl.tensor,
    lengths: tl.tensor,
    limits: tl.tensor,
    slot_count: tl.tensor,
    tokens_stride: tl.tensor,
    context: tl.tensor,
    DRAFTS: tl.constexpr,
    PEEK: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """One program takes BLOCK slots."""
    slots = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    real = slots < slot_count
    drew = tl.load(going + slots, real, other=0) != 0
    row = tl.load(row_start + slots, real, other=0)
    depth = tl.load(depths + slots, real, other=0)
    place = tl.load(lengths + slots, real, other=0) + depth
    goes_on = drew & has_room(place + 1, tl.load(limits + slots, real, other=0), context)
    draft = tl.load(drawn + row, drew, other=0)
    level = (tl.load(probability + row, drew, other=0.0) * LEVELS).to(tl.int32)
    kind = 1 + tl.minimum(depth, DEPTHS - 1) * LEVELS + tl.minimum(level, LEVELS - 1)

    tl.store(drafts + slots * DRAFTS + depth, draft, drew)
    tl.store(kinds + slots * DRAFTS + depth, kind, drew)
    tl.store(tokens + slots.to(tl.int64) * tokens_stride + place, draft, drew)
    tl.store(firsts + slots, place - PEEK, drew)
    tl.store(depths + slots, depth + 1, drew)
    tl.store(going + slots, goes_on.to(tl.int32), real)
    tl.store(fed + slots, goes_on.to(tl.int32), real)


def begin_head(
    chain: ChainState, sequences: Sequences, work: Work, orders: Orders, context: int
) -> Tensor:
    slots = len(work.fed)
    last_accepted = work.fed.new_empty(slots, dtype=torch.int64)
    begin_head_kernel[(1,)](
        *(last_accepted, *chain, sequences.length, sequences.computed, sequences.limit),
        *(work.first, work.fed, work.decoding, orders.pass_slots, slots, context),
        **one_workgroup(slots),
    )
    return last_accepted


def extend_chains(
    drawn: Tensor,
    probability: Tensor,
    row_start: Tensor,
    chain: ChainState,
    proposed: Proposed,
    sequences: Sequences,
    context: int,
    peek: int = 0,
) -> None:
    slots, drafts = proposed.tokens.shape
    tokens, length, _, limit = sequences
    extend_chains_kernel[(triton.cdiv(slots, WAVE),)](
        *(drawn, probability, row_start, *chain, *proposed, tokens, length, limit),
        *(slots, tokens.stride(0), context),
        DRAFTS=drafts,
        PEEK=peek,
        **ONE_WAVE,
    )
