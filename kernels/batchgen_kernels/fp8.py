"""FP8 numbers, held as e4m3fn's bytes with no negative zero.

Every chip can read those bytes: as e4m3fn, as e4m3fnuz at half the value, or with integer
operations. A tensor of uint8 holds them for a chip that can't compute in FP8.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

LARGEST = 448.0
LEAST_PEAK = 1e-20
NEGATIVE_ZERO = 0x80


@dataclass(frozen=True)
class Quantized:
    """A matmul's inputs, as `quantize` gives them."""

    bits: Tensor  # [rows, width] uint8
    scale: Tensor  # [rows, 1] float32
    dtype: torch.dtype  # what they were, and what the matmul's output will be
    plain: Tensor | None = None  # [rows, width]: as they were, where a router needs them too

    def __len__(self) -> int:
        return len(self.bits)

    def __getitem__(self, rows: Tensor) -> "Quantized":
        return Quantized(self.bits[rows], self.scale[rows], self.dtype)


def encode(x: Tensor) -> Tensor:  # uint8
    """Round to the nearest number, and saturate."""
    return clean(x.float().clamp(-LARGEST, LARGEST).to(torch.float8_e4m3fn))


def clean(values: Tensor) -> Tensor:  # uint8
    """From e4m3fn. Its negative zero would be NaN in e4m3fnuz."""
    bits = values.view(torch.uint8)
    return bits.masked_fill(bits == NEGATIVE_ZERO, 0)


def decode(values: Tensor) -> Tensor:  # float32
    """The values of any float tensor, or of bytes."""
    return (values.view(torch.float8_e4m3fn) if values.dtype == torch.uint8 else values).float()


def reinterpret(bits: Tensor, scale: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Weights in a chip's own format, and their scale for a matmul.

    In e4m3fnuz, both the weights' bytes and the inputs' are read at half their value. The weights'
    scale makes up for both, which is exact and leaves a step nothing to do.
    """
    if dtype != torch.float8_e4m3fnuz:
        return bits.view(dtype), scale
    # e4m3fn's two NaNs would be read as the largest numbers.
    return bits.masked_fill(bits & 0x7F == 0x7F, NEGATIVE_ZERO).view(dtype), 4 * scale


def quantize(
    x: Tensor,  # [rows, width]
    power_of_two: bool = False,
) -> tuple[Tensor, Tensor]:  # [rows, width] uint8, [rows, 1] float32
    """Scale each row so that its largest number, which matters most, is exact.

    A scale that is a power of two gives that up. It moves only the exponent, so a number rounds
    alike in any rank's share of its row, and one with few digits stays exact.
    """
    scale = x.abs().amax(1, keepdim=True).float().clamp(min=LEAST_PEAK) * (1 / LARGEST)
    if power_of_two:
        scale = ((scale.view(torch.int32) + 0x7FFFFF) & 0x7F800000).view(torch.float32)
    return encode(x * scale.reciprocal()), scale
