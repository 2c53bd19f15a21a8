"""The groups of tensors that the kernels of a step read and write in place.

All are int32 unless they say otherwise, and `drafts` is the most that a slot can have.
"""

from typing import NamedTuple

from torch import Tensor


class Sequences(NamedTuple):
    """Each slot's tokens and lengths."""

    tokens: Tensor  # [slots, width]: `length` known tokens, then room for the drafts
    length: Tensor  # [slots]
    computed: Tensor  # [slots]: positions whose keys and values are in the cache
    limit: Tensor  # [slots]: the length at which the sample ends; a finished slot has reached it


class StepPlan(NamedTuple):
    """The host's plan for a step. It is in tensors because a graph's arguments are fixed."""

    feed: Tensor  # [slots]: known tokens to feed
    drafts: Tensor  # []: the most drafts to verify, over all slots
    max_draft_len: Tensor  # []: the most drafts to verify in one slot
    pass_slots: Tensor  # []: the most slots that a draft model works on
    pass_tokens: Tensor  # []: the most tokens in its first pass


class Work(NamedTuple):
    """What each slot does in this step. All are [slots]."""

    first: Tensor  # the position of its first fed token
    fed: Tensor  # tokens, drafts included
    num_logits: Tensor  # 0 in the middle of a prompt, else 1 and one more for each draft
    counts: Tensor  # new tokens
    decoding: Tensor  # bool: it got a token, and wants more


class Proposed(NamedTuple):
    """One drafter's drafts for the next step."""

    tokens: Tensor  # [slots, drafts]
    buckets: Tensor  # [slots, drafts]: drafts of a bucket share a confidence; 0 is no draft


class Chosen(NamedTuple):
    """The drafts that follow each slot's known tokens."""

    confidence: Tensor  # [slots, drafts] float32: the chance of acceptance; 0 is no draft
    source: Tensor  # [slots]: the number of their drafter


class Report(NamedTuple):
    """What the host gets back from a step."""

    counts: Tensor  # [slots]: new tokens
    tokens: Tensor  # [slots, drafts + 1]: those, then zeros
    verified: Tensor  # [slots]: drafts fed in this step
    source: Tensor  # [slots]: the drafter that they came from
    behind: Tensor  # [slots]: known tokens that the draft model has yet to read
    confidence: Tensor  # [slots, drafters, drafts] float32, for the next step
    logprobs: Tensor | None = None  # [slots, drafts + 1] float32, beside `tokens`


class ChainState(NamedTuple):
    """How far a draft model or an EAGLE-3 head is with each slot's drafts. All are [slots]."""

    first: Tensor  # the position of the first token of its next pass
    fed: Tensor  # tokens in that pass
    going: Tensor  # 1 if that pass draws a draft
    depth: Tensor  # drafts so far
