"""MXFP4 weights: 4-bit floats (E2M1), in blocks of 32 that share a power-of-two scale (E8M0)."""

import torch
from torch import Tensor

BLOCK = 32
MAGNITUDES = (0, 0.5, 1, 1.5, 2, 3, 4, 6)
EXPONENT_BIAS = 127


def decode(
    pairs: Tensor,  # [outputs, inputs / 2] uint8: two values per byte, the low nibble first
    exponents: Tensor,  # [outputs, inputs / BLOCK] uint8
) -> Tensor:  # [outputs, inputs] float32
    magnitudes = torch.tensor(MAGNITUDES, device=pairs.device)
    codes = torch.stack([pairs & 0xF, pairs >> 4], 2).view(*exponents.shape, BLOCK).int()
    factors = torch.exp2(exponents.float() - EXPONENT_BIAS)
    return (torch.cat([magnitudes, -magnitudes])[codes] * factors[..., None]).flatten(1)
