"""The groups of device tensors that the kernels of a step read and write in place.

A slot is a running request's fixed index in these tensors. Its known tokens are its prompt and the
tokens accepted so far. In shapes, `drafts` is the max draft length. The default dtype is int32.
"""

from typing import NamedTuple

from torch import Tensor


class Sequences(NamedTuple):
    """Each slot's tokens and lengths."""

    tokens: Tensor  # [slots, width]: `length` known tokens, then room for the drafts
    length: Tensor  # [slots]
    computed: Tensor  # [slots]: positions whose keys and values are in the cache
    limit: Tensor  # [slots]: the length at which the request ends; it equals `length` once finished


class StepPlan(NamedTuple):
    """The host's plan for a step. It is passed in tensors because a graph's arguments are fixed."""

    feed: Tensor  # [slots]: how many known tokens to feed to the model
    drafts: Tensor  # []: the draft budget, which is the most drafts to verify over all slots
    max_draft_len: Tensor  # []: the most drafts to verify in one slot
    pass_slots: Tensor  # []: the most slots in a forward pass of the draft model or EAGLE-3 head
    pass_tokens: Tensor  # []: the most tokens in the draft model's first pass


class Work(NamedTuple):
    """What each slot does in this step. All are [slots]."""

    first: Tensor  # the position of its first fed token
    fed: Tensor  # how many tokens it feeds to the model, drafts included
    num_logits: Tensor  # its logit rows: 0 in the middle of a prompt, else 1 plus 1 for each draft
    counts: Tensor  # how many new tokens it got
    decoding: Tensor  # bool: it got at least one token, and has not finished


class Proposed(NamedTuple):
    """One drafter's drafts for the next step."""

    tokens: Tensor  # [slots, drafts]
    buckets: Tensor  # [slots, drafts]: each draft's confidence bucket; bucket 0 means no draft


class Chosen(NamedTuple):
    """Describes the drafts that were written after each slot's known tokens in `Sequences`."""

    confidence: Tensor  # [slots, drafts] float32: P(it and all before are accepted); 0 if none
    source: Tensor  # [slots]: the index of the drafter that proposed them


class Report(NamedTuple):
    """What the host gets back from a step."""

    counts: Tensor  # [slots]: how many new tokens each slot got
    tokens: Tensor  # [slots, drafts + 1]: the new tokens, padded with zeros
    verified: Tensor  # [slots]: how many drafts were verified in this step
    source: Tensor  # [slots]: the index of the drafter that proposed those drafts
    behind: Tensor  # [drafters, slots]: known tokens that a drafter has yet to read
    confidence: Tensor  # [slots, drafters, drafts] float32: of the next step's drafts
    logprobs: Tensor | None = None  # [slots, drafts + 1] float32: those of `tokens`


class ChainState(NamedTuple):
    """Each slot's progress on its chain of drafts, which grows by one a pass. All are [slots]."""

    first: Tensor  # the position of the first token that the drafter's next forward pass is fed
    fed: Tensor  # how many tokens that pass is fed
    going: Tensor  # 1 if a draft is sampled after that pass, else 0
    depth: Tensor  # how many drafts the chain has so far
