"""The references of the kernels around a drafting model's passes, which each add one draft.

`context` is the longest sequence that the model can read.
"""

import torch
from torch import Tensor

from batchgen_kernels.step_state import ChainState, Orders, Proposed, Sequences, Work

# A draft's kind is its depth, and the level of the probability that the drafter itself gave it.
DEPTHS, LEVELS = 4, 8


def has_room(sequences: Sequences, depth: Tensor | int, context: int) -> Tensor:  # [slots] bool
    """Whether a slot with `depth` drafts could use another."""
    places = sequences.length + depth
    return (places <= context) & (places + 1 < sequences.limit)


def begin_head(
    chain: ChainState, sequences: Sequences, work: Work, orders: Orders, context: int
) -> Tensor:  # [slots] int64
    """Begin an EAGLE-3 head's chains, in the first `pass_slots` of the slots that are decoding.

    Return where each decoding slot's last accepted token was in the target's batch, or else 0.
    """
    wanted = work.decoding & (work.decoding.cumsum(0) <= orders.pass_slots)
    chain.going.copy_(wanted & has_room(sequences, 0, context))
    chain.fed.copy_(chain.going)
    torch.sub(sequences.length, 2, out=chain.first)
    chain.depth.zero_()
    return (work.fed.cumsum(0) - work.fed + (sequences.computed - 1 - work.first)) * work.decoding


def extend_chains(
    drawn: Tensor,  # [rows] int32: a draft for each slot that is going, then padding
    probability: Tensor,  # [rows] float32
    row_start: Tensor,  # [slots + 1] int32
    chain: ChainState,
    proposed: Proposed,
    sequences: Sequences,
    context: int,
    peek: int = 0,
) -> None:
    """Propose each draft, put it after its slot's tokens, and have the next pass feed it.

    `peek` is as in `pack`.
    """
    (slots,) = chain.going.nonzero(as_tuple=True)
    rows, depth = row_start[slots], chain.depth[slots]
    places, drafts = sequences.length[slots] + depth, drawn[rows]
    level = (probability[rows] * LEVELS).int().clamp(max=LEVELS - 1)
    proposed.tokens[slots, depth] = sequences.tokens[slots, places] = drafts
    proposed.kinds[slots, depth] = 1 + depth.clamp(max=DEPTHS - 1) * LEVELS + level
    chain.first[slots] = places - peek
    chain.depth.add_(chain.going)
    chain.going.mul_(has_room(sequences, chain.depth, context))
    chain.fed.copy_(chain.going)
