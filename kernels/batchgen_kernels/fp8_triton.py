"""FP8 in Triton. The references are in fp8.py."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from batchgen_kernels import fp8

LARGEST, MIN_AMAX = tl.constexpr(fp8.LARGEST), tl.constexpr(fp8.MIN_AMAX)
FORMATS = {torch.uint8: "", torch.float8_e4m3fn: "fn", torch.float8_e4m3fnuz: "fnuz"}


@triton.jit
def narrow(x: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Cast to DTYPE. uint8 means FP8, which is encoded with integer operations on every chip."""
    if DTYPE == tl.uint8:  # noqa: SIM300
        wide = x.to(tl.float32)
        magnitude = tl.minimum(tl.abs(wide), LARGEST)
        bits = magnitude.to(tl.int32, bitcast=True)
        normal = ((bits + 0x7FFFF + ((bits >> 20) & 1)) >> 20) - (120 << 3)
        # At 2**14, a float32 ulp is FP8's smallest subnormal, so the addition does the rounding.
        subnormal = (magnitude + 16384.0).to(tl.int32, bitcast=True) & 0xF
        code = tl.where(magnitude < 0.015625, subnormal, normal)
        return tl.where((wide < 0) & (code > 0), code | 0x80, code).to(tl.uint8)
    else:
        return x.to(DTYPE)


@triton.jit
def widen(x: tl.tensor, DTYPE: tl.constexpr, FORMAT: tl.constexpr) -> tl.tensor:
    """Decode FP8 bytes to DTYPE, at half the value if FORMAT is "fnuz". Others pass through."""
    if x.dtype != tl.uint8:
        return x
    elif FORMAT == "fn":
        return x.to(tl.float8e4nv, bitcast=True).to(DTYPE)
    elif FORMAT == "fnuz":
        return x.to(tl.float8e4b8, bitcast=True).to(DTYPE)
    else:
        # float16 has one more exponent bit, so FP8's fields in it give 2**-8 times the value.
        bits = (x.to(tl.int8, bitcast=True).to(tl.int16) << 7) & ~0x4000
        wide = bits.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32) * 256
        if DTYPE == tl.bfloat16:  # noqa: SIM300
            # Truncating is exact here, and gfx90a has no instruction that rounds to bfloat16.
            return wide.to(DTYPE, fp_downcast_rounding="rtz")
        else:
            return wide.to(DTYPE)


@triton.jit
def store_scale(target: tl.tensor, amax: tl.tensor, POWER_OF_TWO: tl.constexpr) -> tl.tensor:
    """Store the scale of a row whose largest magnitude is `amax`, and return its inverse."""
    scale = tl.maximum(amax, MIN_AMAX) * (1 / LARGEST)
    if POWER_OF_TWO:
        power = (scale.to(tl.int32, bitcast=True) + 0x7FFFFF) & 0x7F800000
        scale = power.to(tl.float32, bitcast=True)
    tl.store(target, scale)
    # Divide exactly: 16-bit inputs often land on a rounding tie, which any error would tip.
    return tl.math.div_rn(tl.full((), 1, tl.float32), scale)


@triton.jit
def quantize_kernel(
    output: tl.tensor,
    scales: tl.tensor,
    x: tl.tensor,
    POWER_OF_TWO: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """One program quantises one row. It reads the row twice: for the scale, then to encode it.

    The loops are unrolled. In a real loop, Triton 3.6 gives the store a negative buffer offset plus
    a positive immediate, and an AMD GPU may drop such a store as out of bounds.
    """
    row, dims = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    maxima = tl.zeros((BLOCK,), tl.float32)
    for first in tl.static_range(0, WIDTH, BLOCK):
        part = tl.load(x + row * WIDTH + first + dims, first + dims < WIDTH, other=0.0)
        maxima = tl.maximum(maxima, tl.abs(part.to(tl.float32)))
    inverse = store_scale(scales + row, tl.max(maxima), POWER_OF_TWO)
    for first in tl.static_range(0, WIDTH, BLOCK):
        part = tl.load(x + row * WIDTH + first + dims, first + dims < WIDTH, other=0.0)
        bits = narrow(part.to(tl.float32) * inverse, tl.uint8)
        tl.store(output + row * WIDTH + first + dims, bits, first + dims < WIDTH)


def quantize(x: Tensor, power_of_two: bool = False) -> tuple[Tensor, Tensor]:
    assert x.is_contiguous()
    output = torch.empty_like(x, dtype=torch.uint8)
    scales = x.new_empty((len(x), 1), dtype=torch.float32)
    quantize_kernel[(len(x),)](output, scales, x, power_of_two, WIDTH=x.shape[1], BLOCK=2048)
    return output, scales
