"""References for the bookkeeping around the passes of a draft model or an EAGLE-3 head.

Each pass adds one draft to a slot's chain. `max_context` is the longest sequence that the drafter
can read. A draft model fills its KV cache lazily: its first pass catches up on the known tokens.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from batchgen_kernels.attention import PAGE_SIZE
from batchgen_kernels.step_state import ChainState, Proposed, Sequences, StepPlan, Work

# A draft's bucket combines its depth with the drafter's own probability for it, in LEVELS bins.
DEPTHS, LEVELS = 4, 8


def has_room(
    sequences: Sequences,
    depth: Tensor | int,  # [slots] int32, or one number for all
    max_context: int,
) -> Tensor:  # [slots] bool
    """Whether a draft after `depth` others fits the drafter's context and the length limit."""
    positions = sequences.length + depth
    return (positions <= max_context) & (positions + 1 < sequences.limit)


def begin_eagle_chains(
    chain: ChainState, sequences: Sequences, work: Work, plan: StepPlan, max_context: int
) -> Tensor:  # [slots] int64
    """Start an EAGLE-3 head's chains for the first `plan.pass_slots` decoding slots.

    Return the index of each decoding slot's last accepted token in the target's batch, else 0.
    """
    wanted = work.decoding & (work.decoding.cumsum(0) <= plan.pass_slots)
    chain.going.copy_(wanted & has_room(sequences, 0, max_context))
    chain.fed.copy_(chain.going)
    torch.sub(sequences.length, 2, out=chain.first)
    chain.depth.zero_()
    return (work.fed.cumsum(0) - work.fed + (sequences.computed - 1 - work.first)) * work.decoding


def extend_chains(
    drawn: Tensor,  # [rows] int32: a draft for each slot with `chain.going` set, then padding
    probability: Tensor,  # [rows] float32: the drafter's probability for each draft
    logit_start: Tensor,  # [slots + 1] int32: the prefix sums of `chain.going`
    chain: ChainState,
    proposed: Proposed,
    sequences: Sequences,
    max_context: int,
    shift: int = 0,  # as in `pack`
) -> None:
    """Add each new draft to `proposed` and to its slot's tokens, and set up the next pass."""
    (slots,) = chain.going.nonzero(as_tuple=True)
    rows, depth = logit_start[slots], chain.depth[slots]
    positions, drafts = sequences.length[slots] + depth, drawn[rows]
    level = (probability[rows] * LEVELS).int().clamp(max=LEVELS - 1)
    proposed.tokens[slots, depth] = sequences.tokens[slots, positions] = drafts
    proposed.buckets[slots, depth] = 1 + depth.clamp(max=DEPTHS - 1) * LEVELS + level
    chain.first[slots] = positions - shift
    chain.depth.add_(chain.going)
    chain.going.mul_(has_room(sequences, chain.depth, max_context))
    chain.fed.copy_(chain.going)


class DraftCache(NamedTuple):
    """What a draft model's KV cache holds. It is indexed by the target model's page table."""

    page_table: Tensor  # [slots, pages per slot] int32
    filled: Tensor  # [pages] bool: the page is full in this cache, and not just in the target's
    computed: Tensor  # [slots] int32: positions whose keys and values it holds


def skip_cached(
    cache: DraftCache,
    sequences: Sequences,
    slots: Tensor,  # [some slots] int64
) -> None:
    """Advance `cache.computed` of these slots over leading pages that both caches already hold."""
    run = cache.filled[cache.page_table[slots]].cumprod(1, dtype=torch.int32)
    pages = torch.minimum(run.sum(1, dtype=torch.int32), sequences.computed[slots] // PAGE_SIZE)
    cache.computed[slots] = torch.maximum(cache.computed[slots], pages * PAGE_SIZE)


def keep_accepted_kv(
    cache: DraftCache, chain: ChainState, proposed: Proposed, sequences: Sequences
) -> None:
    """End the chains, and keep the KV of the drafts that were right. The last draft has no KV."""
    depth = torch.arange(proposed.tokens.shape[1], device=chain.depth.device)
    right = sequences.tokens.gather(1, cache.computed[:, None] + depth) == proposed.tokens
    kept = (right & (depth + 1 < chain.depth[:, None])).cumprod(1).sum(1, dtype=torch.int32)
    torch.minimum(cache.computed + kept, sequences.computed, out=cache.computed)
    chain.depth.zero_()


def begin_catch_up(
    cache: DraftCache,
    chain: ChainState,
    sequences: Sequences,
    work: Work,
    plan: StepPlan,
    max_context: int,
) -> None:
    """Plan the draft model's first pass, and mark the tokens that it will read as cached.

    A slot's lag is its known tokens that the cache lacks. Slots are served from the smallest lag
    up, within the plan's `pass_slots` and `pass_tokens`. Only those that catch up fully draft.
    """
    table, filled, computed = cache
    all_slots = torch.arange(len(computed), device=computed.device)
    skip_cached(cache, sequences, all_slots)
    wanted = work.decoding & (sequences.length <= max_context)
    # Of the slots that need the same shared page, one fills it and the others wait a step.
    logical = (computed // PAGE_SIZE).clamp(max=table.shape[1] - 1)
    page = table[all_slots, logical].long()
    writer = all_slots.new_full(filled.shape, len(all_slots))
    writer.scatter_reduce_(0, page, all_slots.where(wanted, len(all_slots)), "amin")
    wanted &= writer[page] == all_slots

    lag = (sequences.length - computed) * wanted
    order = lag.where(wanted, 2**30).argsort(stable=True)
    queue = lag[order] * (all_slots < plan.pass_slots)
    left = plan.pass_tokens - (queue.cumsum(0) - queue)
    chain.fed.scatter_(0, order, torch.minimum(queue, left).clamp(min=0).int())
    chain.going.copy_(wanted & (chain.fed == lag) & has_room(sequences, 0, max_context))
    chain.first.copy_(computed)
    chain.depth.zero_()
    computed += chain.fed

    begun = chain.first // PAGE_SIZE
    completed = (computed // PAGE_SIZE - begun)[:, None]
    slots, later = (torch.arange(int(completed.max()), device=begun.device) < completed).nonzero().T
    filled[table[slots, begun[slots] + later]] = True
