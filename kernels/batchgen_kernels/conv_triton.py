"""Gated DeltaNet's short convolution in Triton. Its reference is in delta_rule.py."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from batchgen_kernels import delta_rule
from batchgen_kernels.delta_rule import DeltaState

NORM_EPS = tl.constexpr(delta_rule.NORM_EPS)
CHANNELS_A_PROGRAM = 2048


@triton.jit
def of_slot(tensor: tl.tensor, slot: tl.tensor, stride: tl.tensor) -> tl.tensor:
    """The address of a slot's part of a state tensor."""
    return tl.multiple_of(tensor + slot.to(tl.int64) * stride, 16)


@triton.jit
def load_tile(pointers: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """`mask` is None for a whole tile. On AMD, a masked load from the states would be a branch."""
    if mask is None:
        return tl.load(pointers)
    else:
        return tl.load(pointers, mask, other=0.0)


@triton.jit(do_not_specialize=["inputs", "query_start", "context", "slots"])
def causal_conv_kernel(
    output: tl.tensor,
    x: tl.tensor,
    weight: tl.tensor,
    inputs: tl.tensor,
    owners: tl.tensor,
    query_start: tl.tensor,
    context: tl.tensor,
    x_stride: tl.tensor,
    inputs_stride: tl.tensor,
    slots: tl.tensor,
    KEY_HEADS: tl.constexpr,
    VALUE_HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    TAPS: tl.constexpr,
    RING: tl.constexpr,
    BLOCK_H: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    """One program convolves BLOCK_H heads of one token.

    That of a slot's first token takes all the tokens that read the ring, and then writes the ring.
    """
    CHANNELS: tl.constexpr = 2 * KEY_HEADS * KEY_DIM + VALUE_HEADS * VALUE_DIM
    token = tl.program_id(0)
    heads = tl.program_id(1) * BLOCK_H + tl.arange(0, BLOCK_H)[:, None]
    dims = tl.arange(0, BLOCK_D)[None, :]
    is_value = heads >= 2 * KEY_HEADS
    channels = heads * KEY_DIM + tl.maximum(heads - 2 * KEY_HEADS, 0) * (VALUE_DIM - KEY_DIM) + dims
    if KEY_DIM == BLOCK_D and VALUE_DIM == BLOCK_D:
        mask = None
    else:
        mask = dims < tl.where(is_value, VALUE_DIM, KEY_DIM)

    slot = tl.load(owners + token)
    if slot == slots:
        tl.store(output + token.to(tl.int64) * CHANNELS + channels, 0.0, mask)
    else:
        start = tl.load(query_start + slot)
        fed = tl.load(query_start + slot + 1) - start
        first, offset = tl.load(context + slot) - fed, token - start
        ring, rows = of_slot(inputs, slot, inputs_stride), x + start.to(tl.int64) * x_stride
        count = tl.where(offset == 0, tl.minimum(fed, TAPS - 1), (offset >= TAPS - 1).to(tl.int32))
        for index in range(offset, offset + count):
            total = tl.zeros((BLOCK_H, BLOCK_D), tl.float32)
            for tap in tl.static_range(TAPS):
                source = index + tap - (TAPS - 1)
                if source >= 0:
                    raw = load_tile(rows + tl.cast(source, tl.int64) * x_stride + channels, mask)
                else:
                    row = ring + (first + source + RING) % RING * CHANNELS
                    raw = load_tile(row + channels, mask)
                value = tl.where(first + source >= 0, raw.to(tl.float32), 0.0)
                total += value * load_tile(weight + tap * CHANNELS + channels, mask).to(tl.float32)
            total *= tl.sigmoid(total)
            scale = tl.rsqrt(tl.sum(total * total, 1, keep_dims=True) + NORM_EPS)
            total *= tl.where(is_value, 1.0, scale)
            tl.store(output + (start + index).to(tl.int64) * CHANNELS + channels, total, mask)
        if offset == 0:
            tl.debug_barrier()
            for index in range(tl.maximum(fed - RING, 0), fed):
                kept = load_tile(rows + tl.cast(index, tl.int64) * x_stride + channels, mask)
                tl.store(ring + (first + index) % RING * CHANNELS + channels, kept, mask)


def token_owners(
    query_start: Tensor, tokens: int, schedules: dict[object, object] | None
) -> Tensor:  # [tokens] int32
    """Each token's slot, or the number of slots for padding. The layers of a pass share it."""
    schedules = {} if schedules is None else schedules
    if not isinstance(owners := schedules.get("owners"), Tensor):
        indices = torch.arange(tokens, dtype=torch.int32, device=query_start.device)
        owners = torch.searchsorted(query_start[1:], indices, right=True, out_int32=True)
        schedules["owners"] = owners
    return owners


def causal_conv(
    x: Tensor,
    weight: Tensor,
    state: DeltaState,
    query_start: Tensor,
    context: Tensor,
    schedules: dict[object, object] | None = None,
) -> Tensor:
    shape, output = state.shape, x.new_empty(x.shape)
    assert x.stride(1) == 1 and weight.is_contiguous() and shape.taps > 1
    heads = 2 * shape.key_heads + shape.value_heads
    block_d = triton.next_power_of_2(max(shape.key_dim, shape.value_dim))
    # The largest power of two that divides the heads, so that no load needs a mask.
    block_h = max(min(heads & -heads, CHANNELS_A_PROGRAM // block_d), 1)
    causal_conv_kernel[(len(x), heads // block_h)](
        *(output, x, weight, state.inputs, token_owners(query_start, len(x), schedules)),
        *(query_start, context, x.stride(0), state.inputs.stride(0), len(context), *shape),
        RING=state.inputs.shape[1],
        BLOCK_H=block_h,
        BLOCK_D=block_d,
        num_warps=max(block_h * block_d // 512, 1),
    )
    return output
