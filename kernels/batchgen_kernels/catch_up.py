"""The references of the kernels that track what a draft model has read, and what it reads next."""

from typing import NamedTuple

import torch
from torch import Tensor

from batchgen_kernels.chains import has_room
from batchgen_kernels.kv_cache import PAGE_SIZE
from batchgen_kernels.step_state import ChainState, Orders, Proposed, Sequences, Work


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
    orders: Orders,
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
    queue = lag[order] * (numbers < orders.pass_slots)
    left = orders.pass_tokens - (queue.cumsum(0) - queue)
    chain.fed.scatter_(0, order, torch.minimum(queue, left).clamp(min=0).int())
    chain.going.copy_(wanted & (chain.fed == lag) & has_room(sequences, 0, context))
    chain.first.copy_(computed)
    chain.depth.zero_()
    computed += chain.fed

    begun = chain.first // PAGE_SIZE
    completed = (computed // PAGE_SIZE - begun)[:, None]
    slots, later = (torch.arange(int(completed.max()), device=begun.device) < completed).nonzero().T
    filled[table[slots, begun[slots] + later]] = True
