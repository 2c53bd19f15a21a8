"""References for the fused layers. Each computes in float32 and rounds once."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from batchgen_kernels.attention import write_kv
from batchgen_kernels.fp8 import Quantized, quantize
from batchgen_kernels.routing import Mixture, combine

# The arguments of `silu_mul` that give the tanh approximation of GELU.
GELU = (0.0, math.sqrt(8 / math.pi), 0.044715)


class Sandwich(NamedTuple):
    """One of Gemma's updates, which has a norm of its own. The sum with it may be scaled too."""

    update: Tensor | Mixture
    weight: Tensor | None  # [width]; None if it is normed already
    scale: Tensor | None = None  # [1] float32


# What a norm first adds to the residual stream: [tokens, width], or the makings of that.
Update = Tensor | Mixture | Sandwich


class HeadLayout(NamedTuple):
    """Which heads a token's row of `qkv` has. Queries come first, then keys, then values."""

    gated: bool = False  # each query head is followed by its output gate, which is skipped
    values_are_keys: bool = False  # there are none, and the keys before their norm take their place
    norms_values: bool = False  # with an RMSNorm that has no weight

    def count_queries(self, heads: int, kv_heads: int) -> int:
        return (heads - kv_heads * (2 - self.values_are_keys)) // (1 + self.gated)


PLAIN_HEADS = HeadLayout()


def add_norm(
    update: Update | None,
    residual: Tensor,  # [tokens, width]
    weight: Tensor,  # [width], in the model's dtype or in float32
    eps: float,
) -> tuple[Tensor, Tensor]:  # [tokens, width] each
    """Fused add and RMSNorm. Return RMSNorm(residual + update), and residual + update."""
    stream = residual
    if isinstance(update, Sandwich):
        added = combine(update.update).float()
        added = added if update.weight is None else _normed(added, update.weight, eps)
        scale = 1 if update.scale is None else update.scale
        stream = ((residual + added) * scale).to(residual.dtype)
    elif update is not None:
        stream = residual + combine(update)
    return _normed(stream.float(), weight, eps).to(stream.dtype), stream


def add_norm_fp8(
    update: Update | None,
    residual: Tensor,  # [tokens, width]
    weight: Tensor,  # [width]
    eps: float,
    keep: bool,
) -> tuple[Quantized, Tensor]:
    """`add_norm`, then FP8 quantisation. With `keep`, the unquantised result is in `.plain`."""
    normed, stream = add_norm(update, residual, weight, eps)
    return Quantized(*quantize(normed), normed.dtype, normed if keep else None), stream


def silu_mul(
    gate_up: Tensor,  # [tokens, 2 * width]
    limit: float = 0.0,
    slope: float = 1.0,
    cubic: float = 0.0,
) -> Tensor:  # [tokens, width]
    """silu(gate) * up. A `limit` gives gpt-oss's variant, which clamps both and adds 1 to up."""
    gate, up = gate_up.float().chunk(2, 1)
    if limit:
        gate, up = gate.clamp(max=limit), up.clamp(-limit, limit) + 1
    bent = gate + cubic * gate**3 if cubic else gate
    return (gate * (bent * slope).sigmoid() * up).to(gate_up.dtype)


def silu_mul_fp8(
    gate_up: Tensor,  # [tokens, 2 * width]
    limit: float = 0.0,
    slope: float = 1.0,
    cubic: float = 0.0,
) -> Quantized:
    """`silu_mul`, then FP8 quantisation with power-of-two scales, as row-parallel layers use."""
    product = silu_mul(gate_up, limit, slope, cubic)
    return Quantized(*quantize(product, power_of_two=True), gate_up.dtype)


def gate_heads(
    x: Tensor,  # [tokens, heads, head_dim]
    gate: Tensor,  # [tokens, heads, head_dim], with any strides but the last
    weight: Tensor | None = None,  # [head_dim]
    eps: float = 0.0,
) -> Tensor:  # [tokens, heads, head_dim]
    """x * sigmoid(gate), as in gated attention. With a `weight`, RMSNorm(x) * silu(gate)."""
    wide = x.float() if weight is None else _normed(x.float(), weight, eps) * gate
    return (wide * gate.float().sigmoid()).to(x.dtype)


def soft_cap(
    logits: Tensor,  # [rows, vocab]
    cap: float,
) -> Tensor:
    """cap * tanh(logits / cap). It may overwrite `logits`."""
    return logits.float().div_(cap).tanh_().mul_(cap).to(logits.dtype)


def rotary_table(
    positions: Tensor,  # [tokens] int64
    frequencies: Tensor,  # [rotated / 2]
    factor: float,
) -> Tensor:  # [tokens, rotated] float32: cosines, then sines
    angles = positions[:, None].float() * frequencies.float()
    return torch.cat([angles.cos(), angles.sin()], 1) * factor


def rotate_and_store(
    qkv: Tensor,  # [tokens, all heads, head_dim]
    rotation: Tensor,  # [tokens, rotated] float32, for that many of a head's first features
    norms: Tensor | None,  # [2, head_dim]: the weights of the query norm and the key norm
    eps: float,
    key_cache: Tensor | None,  # [pages, kv_heads, PAGE_SIZE, head_dim]; None for queries alone
    value_cache: Tensor | None,  # likewise
    slot_mapping: Tensor,  # [tokens] int64
    layout: HeadLayout = PLAIN_HEADS,
) -> Tensor:  # [tokens, heads, head_dim]
    """Apply the rotary embedding, store the keys and values, and return the queries."""
    cos, sin = rotation[:, None].chunk(2, 2)

    def rotate(x: Tensor, which: int) -> Tensor:
        x = x.float() if norms is None else _normed(x.float(), norms[which], eps)
        low, high, rest = x.tensor_split([cos.shape[2], 2 * cos.shape[2]], 2)
        return torch.cat([low * cos - high * sin, high * cos + low * sin, rest], 2).to(qkv.dtype)

    kv_heads, step = 0 if key_cache is None else key_cache.shape[1], 1 + layout.gated
    keys_from = step * layout.count_queries(qkv.shape[1], kv_heads)
    if key_cache is not None and value_cache is not None:
        key, value = rotate(qkv[:, keys_from : keys_from + kv_heads], 1), qkv[:, -kv_heads:]
        if layout.norms_values:
            value = _normed(value.float(), 1.0, eps).to(qkv.dtype)
        write_kv(key, value, key_cache, value_cache, slot_mapping)
    return rotate(qkv[:, :keys_from:step], 0)


def _normed(x: Tensor, weight: Tensor | float, eps: float) -> Tensor:
    return x * (x.square().mean(-1, keepdim=True) + eps).rsqrt() * weight
