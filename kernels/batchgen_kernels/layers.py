"""References for the fused layers. Each computes in float32 and rounds once."""

import torch
from torch import Tensor

from batchgen_kernels.attention import write_kv
from batchgen_kernels.fp8 import Quantized, quantize
from batchgen_kernels.routing import Mixture, combine


def add_norm(
    update: Tensor | Mixture | None,  # [tokens, width]
    residual: Tensor,  # [tokens, width]
    weight: Tensor,  # [width]
    eps: float,
) -> tuple[Tensor, Tensor]:  # [tokens, width] each
    """Fused add and RMSNorm. Return RMSNorm(residual + update), and residual + update."""
    stream = residual if update is None else residual + combine(update)
    return _normed(stream.float(), weight, eps).to(stream.dtype), stream


def add_norm_fp8(
    update: Tensor | Mixture | None,  # [tokens, width]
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
) -> Tensor:  # [tokens, width]
    """silu(gate) * up. A `limit` gives gpt-oss's variant, which clamps both and adds 1 to up."""
    gate, up = gate_up.float().chunk(2, 1)
    if limit:
        gate, up = gate.clamp(max=limit), up.clamp(-limit, limit) + 1
    return (gate * (gate * slope).sigmoid() * up).to(gate_up.dtype)


def silu_mul_fp8(
    gate_up: Tensor,  # [tokens, 2 * width]
    limit: float = 0.0,
    slope: float = 1.0,
) -> Quantized:
    """`silu_mul`, then FP8 quantisation with power-of-two scales, as row-parallel layers use."""
    return Quantized(*quantize(silu_mul(gate_up, limit, slope), power_of_two=True), gate_up.dtype)


def rotary_table(
    positions: Tensor,  # [tokens] int64
    frequencies: Tensor,  # [head_dim / 2]
    factor: float,
) -> Tensor:  # [tokens, head_dim] float32: cosines, then sines
    angles = positions[:, None].float() * frequencies.float()
    return torch.cat([angles.cos(), angles.sin()], 1) * factor


def rotate_and_store(
    qkv: Tensor,  # [tokens, heads + 2 * kv_heads, head_dim]
    rotation: Tensor,  # [tokens, head_dim] float32: cosines, then sines
    norms: Tensor | None,  # [2, head_dim]: the weights of the query norm and the key norm
    eps: float,
    key_cache: Tensor,  # [pages, kv_heads, PAGE_SIZE, head_dim]
    value_cache: Tensor,  # [pages, kv_heads, PAGE_SIZE, head_dim]
    slot_mapping: Tensor,  # [tokens] int64
) -> Tensor:  # [tokens, heads, head_dim]
    """Apply the rotary embedding, store the keys and values, and return the queries."""
    kv_heads = key_cache.shape[1]
    *heads, value = qkv.split([qkv.shape[1] - 2 * kv_heads, kv_heads, kv_heads], 1)
    cos, sin = rotation[:, None].chunk(2, 2)
    for which, x in enumerate(heads):
        x = x.float() if norms is None else _normed(x.float(), norms[which], eps)
        low, high = x.chunk(2, 2)
        heads[which] = torch.cat([low * cos - high * sin, high * cos + low * sin], 2).to(qkv.dtype)
    write_kv(heads[1], value, key_cache, value_cache, slot_mapping)
    return heads[0]


def _normed(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return x * (x.square().mean(-1, keepdim=True) + eps).rsqrt() * weight
