"""References for choosing each token's experts, grouping by expert, and combining the outputs."""

from typing import NamedTuple

import torch
from torch import Tensor


class Routing(NamedTuple):
    """The (token, choice) pairs of a batch, numbered token by token, and sorted by expert."""

    order: Tensor  # [pairs] int64
    starts: Tensor  # [experts + 1] int32: expert e has order[starts[e]] to [e + 1]


class Mixture(NamedTuple):
    """The outputs of each token's experts, yet to be combined."""

    outputs: Tensor  # [tokens, choices, width]
    shares: Tensor  # [tokens, choices], in the same dtype


def route(
    chosen: Tensor,  # [tokens, choices] int64
    experts: int,
) -> Routing:
    ranked, order = chosen.flatten().sort(stable=True)
    numbers = torch.arange(experts + 1, device=chosen.device)
    return Routing(order, torch.searchsorted(ranked, numbers, out_int32=True))


def choose_experts(
    logits: Tensor,  # [tokens, experts]
    choices: int,
    renormalize: bool,
) -> tuple[Routing, Tensor]:  # the shares: [tokens, choices], largest first
    """Each token's top experts, and their probabilities under a softmax in float32.

    Renormalising gives the softmax over the chosen experts alone, which is how gpt-oss puts it.
    Among equal logits, any may be chosen.
    """
    chosen = logits.topk(choices).indices
    shares = logits.softmax(1, dtype=torch.float32).gather(1, chosen)
    if renormalize:
        shares /= shares.sum(1, keepdim=True)
    return route(chosen, logits.shape[1]), shares.to(logits.dtype)


def combine(update: Tensor | Mixture) -> Tensor:  # [tokens, width]
    """The weighted sum, rounded once. A tensor is returned as it is."""
    if not isinstance(update, Mixture):
        return update
    return torch.bmm(update.shares[:, None], update.outputs)[:, 0]
