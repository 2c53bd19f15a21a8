"""References for a Gated DeltaNet layer: its short convolution, and the gated delta rule.

Each value head has a state S, a [key_dim, value_dim] matrix. A token with a key k, a value v, a
decay a and a write strength b changes it, and its query q then reads it:

    S = a * S;   u = b * (v - k @ S);   S += outer(k, u);   output = q @ S / sqrt(key_dim)

S is too large to save for each draft. So a slot holds a checkpoint of S, and a log of the k, u and
a of up to LOG later positions, from which S is replayed. A rejected draft's entry is overwritten,
as its KV would be. The checkpoint is written only when the log would overflow.
"""

from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import silu, softplus

# A slot that feeds more tokens than this bypasses the log, so none of them may be a draft.
LOG = 16
NORM_EPS = 1e-6


class DeltaShape(NamedTuple):
    """Consecutive value heads share a key head, which also has their queries."""

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    taps: int  # of the convolution

    @property
    def sections(self) -> tuple[int, int, int]:
        """The convolution's channels: those of the queries, the keys and the values."""
        keys = self.key_heads * self.key_dim
        return keys, keys, self.value_heads * self.value_dim

    def __str__(self) -> str:
        return f"{self.key_heads}/{self.value_heads} heads of {self.key_dim}x{self.value_dim}"


class DeltaState(NamedTuple):
    """One layer's. Each tensor is contiguous within a slot, and a slot begins at 16 bytes."""

    checkpoint: Tensor  # [slots, value_heads, key_dim, value_dim] float32
    base: Tensor  # [slots, value_heads] int32: the positions that the checkpoint includes
    # Entry i of the log is that of position base + i.
    keys: Tensor  # [slots, key_heads, LOG, key_dim]
    updates: Tensor  # [slots, value_heads, LOG, value_dim]: u
    decays: Tensor  # [slots, value_heads, LOG] float32: the sum of log(a) since the checkpoint
    inputs: Tensor  # [slots, LOG + taps - 1, channels]: the convolution's, in a ring by position

    @property
    def shape(self) -> DeltaShape:
        _, value_heads, key_dim, value_dim = self.checkpoint.shape
        taps = self.inputs.shape[1] - LOG + 1
        return DeltaShape(self.keys.shape[1], value_heads, key_dim, value_dim, taps)


def new_state(
    slots: int, shape: DeltaShape, dtype: torch.dtype, device: torch.device
) -> DeltaState:
    def zeros(*sizes: int, dtype: torch.dtype = dtype) -> Tensor:
        return torch.zeros((slots, *sizes), dtype=dtype, device=device)

    key_heads, value_heads, key_dim, value_dim, taps = shape
    return DeltaState(
        checkpoint=zeros(value_heads, key_dim, value_dim, dtype=torch.float32),
        base=zeros(value_heads, dtype=torch.int32),
        keys=zeros(key_heads, LOG, key_dim),
        updates=zeros(value_heads, LOG, value_dim),
        decays=zeros(value_heads, LOG, dtype=torch.float32),
        inputs=zeros(LOG + taps - 1, sum(shape.sections)),
    )


def fold_log(
    state: DeltaState,
    query_start: Tensor,  # [slots + 1] int32: the offset of each slot's tokens, then the total
    context: Tensor,  # [slots] int32: each slot's length, including these tokens
) -> None:
    """Before a pass: fold the log into the checkpoint wherever the fed tokens won't fit after it.

    Only the entries before a slot's first fed token count. If that is at position 0, the slot has
    a new request. Where the tokens will bypass the log, `base` already moves past them.
    """
    for slot, tokens, first in _fed_slots(query_start, context):
        logged = first - int(state.base[slot, 0])
        if first == 0 or logged + len(tokens) > LOG:
            state.checkpoint[slot] = _replay(state, slot, logged) if first else 0
            state.base[slot] = first + len(tokens) * (len(tokens) > LOG)


def causal_conv(
    x: Tensor,  # [tokens, channels]
    weight: Tensor,  # [taps, channels]: the last tap is the token's own
    state: DeltaState,
    query_start: Tensor,
    context: Tensor,
    schedules: object = None,  # only the Triton kernels use it
) -> Tensor:  # [tokens, channels]
    """Convolve each channel along its slot's positions, apply SiLU, and remember the inputs.

    Each head of the queries and keys is then scaled to length 1. Padding tokens give zeros.
    """
    output, shape, ring = x.new_zeros(x.shape), state.shape, state.inputs.shape[1]
    for slot, tokens, first in _fed_slots(query_start, context):
        before = torch.arange(first - shape.taps + 1, first, device=x.device)
        history = state.inputs[slot, before % ring].where(before[:, None] >= 0, 0)
        windows = torch.cat([history, x[tokens]]).float().unfold(0, shape.taps, 1)
        mixed = silu((windows * weight.T.float()).sum(2))
        heads = mixed[:, : 2 * shape.sections[0]].unflatten(1, (-1, shape.key_dim))
        heads *= (heads.square().sum(2, keepdim=True) + NORM_EPS).rsqrt()
        output[tokens] = mixed.to(x.dtype)
        positions = torch.arange(first, first + len(tokens), device=x.device)
        state.inputs[slot, positions[-ring:] % ring] = x[tokens[-ring:]]
    return output


def delta_rule(
    qkv: Tensor,  # [tokens, channels], from `causal_conv`
    gates: Tensor,  # [tokens, 2 * value_heads]: the logits of b, then the inputs of a
    rates: Tensor,  # [2, value_heads] float32: log(a) is rates[0] * softplus(input + rates[1])
    state: DeltaState,
    query_start: Tensor,
    context: Tensor,
    schedules: object = None,
) -> Tensor:  # [tokens, value_heads, value_dim]
    """Run the rule over each slot's tokens, after `fold_log`. Padding tokens give zeros."""
    shape = state.shape
    group = shape.value_heads // shape.key_heads
    query, key, value = qkv.float().split(shape.sections, 1)
    query, key = (
        part.unflatten(1, (-1, shape.key_dim)).repeat_interleave(group, 1) for part in (query, key)
    )
    value, (strength, decay) = (
        value.unflatten(1, (shape.value_heads, -1)),
        gates.float().chunk(2, 1),
    )
    strength, decay = strength.sigmoid(), rates[0] * softplus(decay + rates[1])
    output = qkv.new_zeros(value.shape)
    for slot, tokens, first in _fed_slots(query_start, context):
        bypasses = len(tokens) > LOG
        logged = 0 if bypasses else first - int(state.base[slot, 0])
        current = _replay(state, slot, logged)
        for entry, token in enumerate(tokens, logged):
            current = current * decay[token, :, None, None].exp()
            recalled = torch.einsum("hk,hkv->hv", key[token], current)
            update = strength[token, :, None] * (value[token] - recalled)
            current += key[token, :, :, None] * update[:, None]
            output[token] = torch.einsum("hk,hkv->hv", query[token], current) * shape.key_dim**-0.5
            if not bypasses:
                state.keys[slot, :, entry] = key[token, ::group]
                state.updates[slot, :, entry] = update
                earlier = state.decays[slot, :, entry - 1] if entry else 0
                state.decays[slot, :, entry] = earlier + decay[token]
        if bypasses:
            state.checkpoint[slot] = current
    return output


def _replay(state: DeltaState, slot: int, logged: int) -> Tensor:
    """A slot's S after the first `logged` entries of its log."""
    if not logged:
        return state.checkpoint[slot]
    decays, updates = state.decays[slot, :, :logged], state.updates[slot, :, :logged]
    keys = state.keys[slot, :, :logged].repeat_interleave(len(decays) // state.keys.shape[1], 0)
    remaining = updates * (decays[:, -1:] - decays).exp()[..., None]
    return state.checkpoint[slot] * decays[:, -1, None, None].exp() + keys.float().mT @ remaining


def _fed_slots(query_start: Tensor, context: Tensor) -> Iterator[tuple[int, range, int]]:
    """Each slot that feeds any tokens, their indices in the batch, and the first one's position."""
    for slot, (start, stop) in enumerate(pairwise(query_start.tolist())):
        if start < stop:
            yield slot, range(start, stop), int(context[slot]) - (stop - start)
