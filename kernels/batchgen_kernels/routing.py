"""References for choosing each token's experts, grouping by expert, and combining the outputs."""

from typing import NamedTuple

import torch
from torch import Tensor

LEAST_TOTAL = 1e-20  # Sigmoids can all be zero.


class Routing(NamedTuple):
    """The (token, expert) pairs, grouped by expert. A pair's index is token * choices + choice."""

    order: Tensor  # [pairs] int64: the pairs' indices, sorted by expert
    starts: Tensor  # [experts + 1] int32: expert e has the pairs order[starts[e] : starts[e + 1]]


class Mixture(NamedTuple):
    """The outputs of each token's experts, before their weighted sum. `choices` is the top-k."""

    outputs: Tensor  # [tokens, choices, width]
    shares: Tensor  # [tokens, choices]: the routing weights
    shared: Tensor | None = None  # [tokens, width]: the output of an expert that every token uses
    shared_gate: Tensor | None = None  # [tokens, 1]: its weight is the sigmoid of this, or else 1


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
    scales: Tensor | None = None,  # [experts] float32: factors of the final weights
    bias: Tensor | None = None,  # [experts] float32
) -> tuple[Routing, Tensor]:  # the routing weights are [tokens, choices], the best expert's first
    """Choose each token's top experts, and weight them by a softmax in float32.

    Renormalising gives the softmax over the chosen experts alone, which is what gpt-oss computes.
    With a `bias`, as in GLM, the weights are sigmoids instead, and it is added to them for the
    choice alone. Among equal experts, any may be chosen.
    """
    if bias is None:
        weights, chosen = logits.softmax(1, dtype=torch.float32), logits.topk(choices).indices
    else:
        weights = logits.float().sigmoid()
        chosen = (weights + bias).topk(choices).indices
    shares = weights.gather(1, chosen)
    if renormalize:
        shares /= shares.sum(1, keepdim=True) + LEAST_TOTAL
    if scales is not None:
        shares *= scales[chosen]
    return route(chosen, logits.shape[1]), shares.to(logits.dtype)


def combine(update: Tensor | Mixture) -> Tensor:  # [tokens, width]
    """Sum each token's expert outputs by their routing weights. A plain tensor passes through."""
    if not isinstance(update, Mixture):
        return update
    outputs, shares, shared, gate = update
    total = torch.bmm(shares.to(outputs.dtype)[:, None], outputs)[:, 0]
    if shared is None:
        return total
    return total + (shared if gate is None else shared * gate.sigmoid())
