"""References for the logits processors: penalties and a grammar's mask."""

from typing import NamedTuple

import torch
from torch import Tensor

WORD_BITS = 32


class Penalties(NamedTuple):
    repetition: float  # 1 is off
    presence: float
    frequency: float


def penalize(
    logits: Tensor,  # [rows, vocab]
    tokens: Tensor,  # [slots, width] int32
    slots: Tensor,  # [rows] int64
    starts: Tensor,  # [rows] int64: the slot's prompt length, where its completion begins
    ends: Tensor,  # [rows] int64: how many tokens precede the row's sample, drafts included
    penalties: Penalties,
) -> Tensor:  # [rows, vocab] float32
    """Apply the penalties. Repetition counts the prompt too, the others only the completion."""
    positions = torch.arange(int(ends.max()), device=logits.device)
    history = tokens[slots, : len(positions)].long().clamp(0, logits.shape[1] - 1)
    known = positions < ends[:, None]
    generated = known & (positions >= starts[:, None])
    output = logits.to(torch.float32, copy=True)

    rows = torch.arange(len(logits), device=logits.device)[:, None].expand_as(history)
    seen, chosen = (rows[known], history[known]), (rows[generated], history[generated])
    before = output[seen]
    output[seen] = torch.where(
        before < 0, before * penalties.repetition, before / penalties.repetition
    )
    output[chosen] -= penalties.presence
    indices, counts = (chosen[0] * output.shape[1] + chosen[1]).unique(return_counts=True)
    output.view(-1)[indices] -= penalties.frequency * counts
    return output


def restrict(
    logits: Tensor,  # [rows, vocab], changed in place
    allowed: Tensor,  # [rows or more, words] int32: bit i of word w is for token 32 w + i
) -> None:
    """Apply a grammar's bitmask: set the logit of every token that it bans to minus infinity."""
    shifts = torch.arange(WORD_BITS, dtype=torch.int32, device=logits.device)
    bits = (allowed[: len(logits), :, None] >> shifts) & 1
    logits.masked_fill_(bits.flatten(1)[:, : logits.shape[1]] == 0, -torch.inf)
