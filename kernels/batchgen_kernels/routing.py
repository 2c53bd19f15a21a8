"""References for choosing each token's experts, grouping by expert, and combining the outputs."""

from typing import NamedTuple

import torch
from torch import Tensor


class Routing(NamedTuple):
    """The (token, expert) pairs, grouped by expert. A pair's index is token * choices + choice."""

    order: Tensor  # [pairs] int64: the pairs' indices, sorted by expert
    starts: Tensor  # [experts + 1] int32: expert e has the pairs order[starts[e] : starts[e + 1]]


class Mixture(NamedTuple):
    """The outputs of each token's experts, before their weighted sum. `choices` is the top-k."""

    outputs: Tensor  # [tokens, choices, width]
    shares: Tensor  # [tokens, choices]: the routing weights, in the dtype of `outputs`


def route(
    chosen: Tensor,  # [tokens, choices] int64: each token's experts
    experts: int,
) -> Routing:
    ranked, order = chosen.flatten().sort(stable=True)
    numbers = torch.arange(experts + 1, device=chosen.device)
    return Routing(order, torch.searchsorted(ranked, numbers, out_int32=True))


def choose_experts(
    logits: Tensor,  # [tokens, experts]
    choices: int,
    renormalize: bool,
) -> tuple[Routing, Tensor]:  # the routing weights are [tokens, choices], largest first
    """Choose each token's top experts, and weight them by a softmax in float32.

    Renormalising gives the softmax over the chosen experts alone, which is what gpt-oss computes.
    Among equal logits, any may be chosen.
    """
    chosen = logits.topk(choices).indices
    shares = logits.softmax(1, dtype=torch.float32).gather(1, chosen)
    if renormalize:
        shares /= shares.sum(1, keepdim=True)
    return route(chosen, logits.shape[1]), shares.to(logits.dtype)


def combine(update: Tensor | Mixture) -> Tensor:  # [tokens, width]
    """Sum each token's expert outputs by their routing weights. A plain tensor passes through."""
    if not isinstance(update, Mixture):
        return update
    return torch.bmm(update.shares[:, None], update.outputs)[:, 0]
