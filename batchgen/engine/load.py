"""What the scheduler and the draft budget tell each other about a step."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from batchgen.engine.plan import Plan


class DraftRoom(NamedTuple):
    """What a step must keep free for drafts."""

    tokens: int  # over all slots
    length: int  # the most drafts for one slot
    length_if_scarce: int  # the same while pages are scarce
    positions: int  # of KV to reserve for each draft: 2 if a drafter has passes, else 1


class Load(NamedTuple):
    """The size of a step."""

    tokens: int
    logits: int  # logit rows
    context: int  # cached positions that attention reads, with recurrent state counted as such
    pairs: int  # of a query and a key, which attention scores
    routed: int = 0  # unpadded tokens, for the experts' cost: padding activates no more of them


class Chunk(NamedTuple):
    """The positions of a slot's known tokens that a step feeds as a prompt."""

    slot: int
    start: int
    end: int
    samples: bool  # whether they are its last, so that it gets a token


def step_load(decoding: int, context: int, chunks: list[Chunk], state_positions: int) -> Load:
    """The size of a step without drafts. `context` is the decoding slots' lengths, summed."""
    tokens, logits, pairs = decoding, decoding, context
    for _, start, end, samples in chunks:
        fed = end - start
        tokens, logits = tokens + fed, logits + samples
        context, pairs = context + end, pairs + fed * (end - fed // 2)
    return Load(tokens, logits, context + (decoding + len(chunks)) * state_positions, pairs)


class Demand(NamedTuple):
    """A step before its drafts are chosen."""

    load: Load
    decoding: int  # slots
    decoding_context: int  # their lengths, summed
    crowded: bool  # prompts fill the step, so each draft delays a prompt token
    state_context: int = 0  # the decoding slots' recurrent state, in positions of KV
    draining: bool = False  # no request waits, so the job ends with its slowest one


class Schedule(NamedTuple):
    plan: Plan  # without drafts
    demand: Demand
    decoding: NDArray[np.bool_]  # [slots]


class Progress(NamedTuple):
    """The running requests, and sums over them."""

    running: NDArray[np.bool_]  # [slots]
    prompt_tokens: int  # that were not in the prefix cache
    generated: int
    remaining: float  # tokens that they are expected to generate yet
    waiting: bool  # whether others will take their places
