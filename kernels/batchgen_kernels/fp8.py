"""FP8 values, stored as the bytes of e4m3fn, but never with a negative zero.

Every chip can read those bytes: as e4m3fn, as e4m3fnuz at half the value, or with integer
operations. They are kept in a uint8 tensor unless a chip's FP8 matmul is to read them.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

LARGEST = 448.0
MIN_AMAX = 1e-20  # keeps the scale of an all-zero row above 0
NEGATIVE_ZERO = 0x80


@dataclass(frozen=True)
class Quantized:
    """A matmul's activations in FP8, with one scale per row, as `quantize` returns them."""

    bits: Tensor  # [rows, width] uint8
    scale: Tensor  # [rows, 1] float32
    dtype: torch.dtype  # the dtype before quantisation, which the matmul's output will have
    plain: Tensor | None = None  # [rows, width]: the unquantised values, if a router needs them

    def __len__(self) -> int:
        return len(self.bits)

    def __getitem__(self, rows: Tensor) -> "Quantized":
        return Quantized(self.bits[rows], self.scale[rows], self.dtype)


def encode(x: Tensor) -> Tensor:  # any shape -> the same shape, uint8
    """Round to the nearest FP8 value, saturating at the largest."""
    return clean(x.float().clamp(-LARGEST, LARGEST).to(torch.float8_e4m3fn))


def clean(values: Tensor) -> Tensor:  # any shape, e4m3fn -> the same shape, uint8
    """Replace negative zero by zero, because e4m3fnuz would read it as NaN."""
    bits = values.view(torch.uint8)
    return bits.masked_fill(bits == NEGATIVE_ZERO, 0)


def decode(values: Tensor) -> Tensor:  # any shape -> the same shape, float32
    """Convert any float tensor to float32. A uint8 tensor is read as FP8."""
    return (values.view(torch.float8_e4m3fn) if values.dtype == torch.uint8 else values).float()


def reinterpret(
    bits: Tensor,  # [..., outputs, inputs] uint8
    scale: Tensor,  # [..., blocks of outputs, blocks of inputs] float32
    dtype: torch.dtype,
) -> tuple[Tensor, Tensor]:
    """View weights in a chip's native FP8 `dtype`, and return them with the scale to use.

    e4m3fnuz reads both the weights and the activations at half their value. Multiplying the
    weights' scale by 4 corrects both exactly, and costs nothing at run time.
    """
    if dtype != torch.float8_e4m3fnuz:
        return bits.view(dtype), scale
    # e4m3fnuz would read e4m3fn's two NaNs as its largest values, so they become its own NaN.
    return bits.masked_fill(bits & 0x7F == 0x7F, NEGATIVE_ZERO).view(dtype), 4 * scale


def quantize(
    x: Tensor,  # [rows, width]
    power_of_two: bool = False,
) -> tuple[Tensor, Tensor]:  # [rows, width] uint8, [rows, 1] float32
    """Quantise with one scale per row, chosen so that the row's largest magnitude is exact.

    `power_of_two` rounds the scale up to a power of two instead. That changes only exponents, so a
    value rounds the same way in any rank's shard of the row, and one with few digits stays exact.
    """
    scale = x.abs().amax(1, keepdim=True).float().clamp(min=MIN_AMAX) * (1 / LARGEST)
    if power_of_two:
        scale = ((scale.view(torch.int32) + 0x7FFFFF) & 0x7F800000).view(torch.float32)
    return encode(x * scale.reciprocal()), scale
