"""References for the bookkeeping around the passes of a draft model or an EAGLE-3 head."""

from typing import NamedTuple

import torch
from torch import Tensor

from batchgen_kernels.kv_cache import PAGE_SIZE
from batchgen_kernels.step_state import ChainState, Proposed, Sequences, StepPlan, Work

# A draft's bucket is its depth, and the level of the probability that the drafter itself gave it.
DEPTHS, LEVELS = 4, 8


def has_room(sequences: Sequences, depth: Tensor | int, context: int) -> Tensor:  # [slots] bool
    """Whether a slot with `depth` drafts could use another."""
    places = sequences.length + depth
    return (places <= context) & (places + 1 < sequences.limit)


def begin_head(
    chain: ChainState, sequences: Sequences, work: Work, plan: StepPlan, context: int
) -> Tensor:  # [slots] int64
    """Begin an EAGLE-3 head's chains, in the first `pass_slots` of the slots that are decoding.

    Return where each decoding slot's last accepted token was in the target's batch, or else 0.
    """
    wanted = work.decoding & (work.decoding.cumsum(0) <= plan.pass_slots)
    chain.going.copy_(wanted & has_room(sequences, 0, context))
    chain.fed.copy_(chain.going)
    torch.sub(sequences.length, 2, out=chain.first)
    chain.depth.zero_()
    return (work.fed.cumsum(0) - work.fed + (sequences.computed - 1 - work.first)) * work.decoding


def extend_chains(
    drawn: Tensor,  # [rows] int32: a draft for each slot that is going, then padding
    probability: Tensor,  # [rows] float32
    logit_start: Tensor,  # [slots + 1] int32
    chain: ChainState,
    proposed: Proposed,
    sequences: Sequences,
    context: int,
    shift: int = 0,
) -> None:
    """Propose each draft, put it after its slot's tokens, and have the next pass feed it.

    `shift` is as in `pack`.
    """
    (slots,) = chain.going.nonzero(as_tuple=True)
    rows, depth = logit_start[slots], chain.depth[slots]
    places, drafts = sequences.length[slots] + depth, drawn[rows]
    level = (probability[rows] * LEVELS).int().clamp(max=LEVELS - 1)
    proposed.tokens[slots, depth] = sequences.tokens[slots, places] = drafts
    proposed.buckets[slots, depth] = 1 + depth.clamp(max=DEPTHS - 1) * LEVELS + level
    chain.first[slots] = places - shift
    chain.depth.add_(chain.going)
    chain.going.mul_(has_room(sequences, chain.depth, context))
    chain.fed.copy_(chain.going)


class DraftCache(NamedTuple):
    """What a draft model's KV cache holds. It uses the target's page numbers."""

    page_table: Tensor  # [slots, pages a slot] int32
    filled: Tensor  # [pages] bool: a page that the target has filled may still be empty here
    computed: Tensor  # [slots] int32: positions whose keys and values it holds


def skip_cached(
    cache: DraftCache,
    sequences: Sequences,
    slots: Tensor,  # [some slots] int64
) -> None:
    """Move these slots' `computed` past their first run of filled pages, if it isn't already."""
    run = cache.filled[cache.page_table[slots]].cumprod(1, dtype=torch.int32)
    pages = torch.minimum(run.sum(1, dtype=torch.int32), sequences.computed[slots] // PAGE_SIZE)
    cache.computed[slots] = torch.maximum(cache.computed[slots], pages * PAGE_SIZE)


def keep_right_drafts(
    cache: DraftCache, chain: ChainState, proposed: Proposed, sequences: Sequences
) -> None:
    """End the chains. The model read all its drafts but the last, and keeps the right ones."""
    steps = torch.arange(proposed.tokens.shape[1], device=chain.depth.device)
    right = sequences.tokens.gather(1, cache.computed[:, None] + steps) == proposed.tokens
    kept = (right & (steps + 1 < chain.depth[:, None])).cumprod(1).sum(1, dtype=torch.int32)
    torch.minimum(cache.computed + kept, sequences.computed, out=cache.computed)
    chain.depth.zero_()


def begin_catch_up(
    cache: DraftCache,
    chain: ChainState,
    sequences: Sequences,
    work: Work,
    plan: StepPlan,
    context: int,
) -> None:
    """Plan the model's first pass, and count what that reads as cached.

    Slots that lag least come first, within `pass_slots` and `pass_tokens`. Those that catch up
    wholly go on to draft.
    """
    table, filled, computed = cache
    numbers = torch.arange(len(computed), device=computed.device)
    skip_cached(cache, sequences, numbers)
    wanted = work.decoding & (sequences.length <= context)
    # Of the slots that need the same shared page, one fills it and the others wait a step.
    place = (computed // PAGE_SIZE).clamp(max=table.shape[1] - 1)
    page = table[numbers, place].long()
    filler = numbers.new_full(filled.shape, len(numbers))
    filler.scatter_reduce_(0, page, numbers.where(wanted, len(numbers)), "amin")
    wanted &= filler[page] == numbers

    lag = (sequences.length - computed) * wanted
    order = lag.where(wanted, 2**30).argsort(stable=True)
    queue = lag[order] * (numbers < plan.pass_slots)
    left = plan.pass_tokens - (queue.cumsum(0) - queue)
    chain.fed.scatter_(0, order, torch.minimum(queue, left).clamp(min=0).int())
    chain.going.copy_(wanted & (chain.fed == lag) & has_room(sequences, 0, context))
    chain.first.copy_(computed)
    chain.depth.zero_()
    computed += chain.fed

    begun = chain.first // PAGE_SIZE
    completed = (computed // PAGE_SIZE - begun)[:, None]
    slots, later = (torch.arange(int(completed.max()), device=begun.device) < completed).nonzero().T
    filled[table[slots, begun[slots] + later]] = True
