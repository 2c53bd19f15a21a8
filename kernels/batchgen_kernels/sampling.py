"""The reference of the sampler, which draws a token from each row of logits, and of its noise."""

from typing import NamedTuple

import torch
from torch import Tensor

# A resumed job must draw the same tokens, so no bit of the noise may ever change.
BLOCK_LEVEL, TOKEN_LEVEL = 0, 1
WORD = 0xFFFFFFFF

VOCAB_BLOCK = 256
NO_TOKEN = -1
ROW_BLOCK = 64  # Rows per iteration, which bounds the memory that the sort takes.


def philox(key: Tensor, counter: tuple[Tensor, Tensor, Tensor, Tensor]) -> tuple[Tensor, ...]:
    """Philox4x32-10 (Salmon et al., 2011), elementwise, with 32-bit words in int64 tensors."""
    low, high = key & WORD, (key >> 32) & WORD
    a, b, c, d = counter
    for _ in range(10):
        # A multiplication may overflow into the sign bit, but all its 64 bits are still right.
        left, right = a * 0xD2511F53, c * 0xCD9E8D57
        a, b = ((right >> 32) & WORD) ^ b ^ low, right & WORD
        c, d = ((left >> 32) & WORD) ^ d ^ high, left & WORD
        low, high = (low + 0x9E3779B9) & WORD, (high + 0xBB67AE85) & WORD
    return a, b, c, d


def gumbel(
    key: Tensor,  # [rows, 1] int64
    position: Tensor,  # [rows, 1]: the token's position in the completion
    level: int,
    index: Tensor,  # [rows or 1, choices]: block numbers or token ids
) -> Tensor:  # [rows, choices] float32
    """Standard Gumbel noise, from the first word of Philox at (position, level, index, 0)."""
    zero = torch.zeros_like(key)
    bits = philox(key, (position.long(), zero + level, index.long(), zero))[0]
    # Large noise comes from small u, where float32 is precise, so rare tokens get their true rate.
    u = ((bits.float() + 0.5) * 2.0**-32).clamp(max=1 - 2.0**-24)
    return -torch.log(-torch.log1p(-u))


class SamplingTable(NamedTuple):
    """Each slot's sampling settings, all [slots]."""

    key: Tensor  # int64: the Philox key of the request's noise
    temperature: Tensor  # float32; 0 is greedy
    top_k: Tensor  # int32; 0 is off
    top_p: Tensor  # float32; 1 is off
    min_p: Tensor  # float32; 0 is off


def sample(
    logits: Tensor,  # [rows, vocab]
    slots: Tensor,  # [rows] int64
    positions: Tensor,  # [rows] int64: the position in the completion that each row samples
    table: SamplingTable,
) -> Tensor:  # [rows] int32
    """Sample by Gumbel-max in two levels: a block of 256 tokens by its mass, then a token in it.

    Greedy rows take the first of their highest logits. A row with a NaN, or whose highest logit
    is not finite, gives NO_TOKEN.
    """
    row_max, tokens = logits.max(1)
    (drawn,) = ((table.temperature[slots] > 0) & row_max.isfinite()).nonzero(as_tuple=True)
    for start in range(0, len(drawn), ROW_BLOCK):
        rows = drawn[start : start + ROW_BLOCK]
        settings = SamplingTable(*(column[slots[rows], None] for column in table))
        weights = _weights(logits[rows].float(), settings)
        tokens[rows] = _draw(weights, settings.key, positions[rows, None])
    return tokens.where(row_max.isfinite(), NO_TOKEN).int()


def sample_draft(
    logits: Tensor,  # [rows, the drafter's vocab]
    slots: Tensor,  # [rows] int64
    positions: Tensor,  # [rows] int64
    table: SamplingTable,
    ids: Tensor | None = None,  # [the drafter's vocab] int32, ascending: each column's token id
) -> tuple[Tensor, Tensor]:  # tokens [rows] int32, and their probabilities [rows] float32
    """Draw as `sample` would if the tokens outside `ids` had logits of minus infinity.

    The probability is that of the plain softmax. Where `sample` gives NO_TOKEN, both are 0.
    """
    if ids is not None:
        spread = logits.new_full((len(logits), int(ids[-1]) + 1), -torch.inf)
        logits = spread.index_copy_(1, ids.long(), logits)
    tokens = sample(logits, slots, positions, table)
    drafts = tokens.clamp(min=0)
    return drafts, logprobs(logits, drafts).exp().where(tokens != NO_TOKEN, 0)


def logprobs(
    logits: Tensor,  # [rows, vocab]
    tokens: Tensor,  # [rows] int32; NO_TOKEN is read as 0
) -> Tensor:  # [rows] float32
    """Return each token's log probability under the plain softmax of its logit row."""
    all_tokens = logits.log_softmax(1, dtype=torch.float32)
    return all_tokens.gather(1, tokens.clamp(min=0).long()[:, None])[:, 0]


def _weights(logits: Tensor, settings: SamplingTable) -> Tensor:
    """Unnormalised probabilities after temperature, top-k, top-p and min-p. Ties are all kept."""
    weights = ((logits - logits.amax(1, keepdim=True)) / settings.temperature).exp()
    if (settings.top_k > 0).any() or (settings.top_p < 1).any():
        vocab = logits.shape[1]
        ranked, order = logits.sort(descending=True)
        top_k = settings.top_k.where(settings.top_k > 0, vocab).clamp(max=vocab)
        weights = weights * (logits >= ranked.gather(1, top_k.long() - 1))
        mass = weights.gather(1, order).double().cumsum(1)
        last = (mass < settings.top_p * mass[:, -1:]).sum(1, keepdim=True)
        weights = weights * ((logits >= ranked.gather(1, last)) | (settings.top_p >= 1))
    return weights * (weights >= settings.min_p)


def _draw(weights: Tensor, key: Tensor, position: Tensor) -> Tensor:
    padded = torch.nn.functional.pad(weights, (0, -weights.shape[1] % VOCAB_BLOCK))
    masses = padded.unflatten(1, (-1, VOCAB_BLOCK)).sum(2)
    blocks = torch.arange(masses.shape[1], device=weights.device)[None]
    block = (masses.log() + gumbel(key, position, BLOCK_LEVEL, blocks)).argmax(1, keepdim=True)
    tokens = block * VOCAB_BLOCK + torch.arange(VOCAB_BLOCK, device=weights.device)
    scores = padded.gather(1, tokens).log() + gumbel(key, position, TOKEN_LEVEL, tokens)
    return block[:, 0] * VOCAB_BLOCK + scores.argmax(1)
