"""Number formats: numpy's under short names, and bfloat16, FP8 and FP4, which numpy lacks."""

from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
u8, u16, u32, u64 = np.uint8, np.uint16, np.uint32, np.uint64
i8, i16, i32, i64 = np.int8, np.int16, np.int32, np.int64
f16, f32, f64 = np.float16, np.float32, np.float64
# numpy's types by the suffix of an instruction's name. "b" stands for untyped bits.
TYPES: dict[str, Any] = {
    f"{kind}{bits}": np.dtype(f"{kind.replace('b', 'u')}{bits // 8}").type
    for kind in "buif"
    for bits in (16, 32, 64)
}
MASK32, MASK64 = 2**32 - 1, 2**64 - 1


def signed(value: int, bits: int) -> int:
    return (value & (1 << bits) - 1) - ((value >> bits - 1 & 1) << bits)


def to_bf16(x: Array) -> Array:
    """The bits of float32 values rounded to the nearest bfloat16, ties to even."""
    bits = x.view(u32)
    return np.where(x != x, bits >> 16 | 0x40, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16)


def from_bf16(bits: Array) -> Array:
    return (bits.astype(u32) << 16).view(f32)


def from_e8m0(exponent: Array) -> Array:
    """The power of two that scales a block of an MX format."""
    return np.where(exponent == 255, np.nan, np.ldexp(1.0, exponent.astype(i32) - 127))


def join_halves(low: Array, high: Array) -> Array:
    return low.astype(u32) & 0xFFFF | high.astype(u32) << 16


def nibbles(data: Array) -> Array:
    """Each byte along the last axis as two values, the low four bits first."""
    return np.stack([data & 15, data >> 4], -1).reshape(*data.shape[:-1], -1)


class SmallFloat(NamedTuple):
    """A float of 8 or 4 bits."""

    values: Array  # [codes] float32
    midpoints: Array  # between neighbouring magnitudes; a value past the last overflows
    overflow: int  # the code, without its sign, that an overflow gives
    nan: int

    def encode(self, x: Array, saturate: bool) -> Array:
        """Round to nearest, ties to even. With `saturate`, an overflow gives the largest value."""
        size, largest, sign = np.abs(x), len(self.midpoints) - 1, len(self.values) // 2
        below, above = (np.searchsorted(self.midpoints, size, side) for side in ("left", "right"))
        code = np.where(below % 2 == 0, below, above)
        code = np.where(code > largest, largest if saturate else self.overflow, code)
        # The FNUZ formats have their NaN where negative zero would be.
        negative = np.signbit(x) & ((code != 0) | (self.nan != sign))
        return np.where(x != x, self.nan, code | negative * sign).astype(u32)


@cache
def small_float(name: str, target: str) -> SmallFloat:
    """AMD's "fp8" is E4M3, "bf8" is E5M2 and "fp4" is E2M1. gfx942 has the FNUZ variants."""
    exponent_bits, mantissa_bits = {"fp8": (4, 3), "bf8": (5, 2), "fp4": (2, 1)}[name]
    fnuz, sign = target == "gfx942", 1 << exponent_bits + mantissa_bits
    exponent, mantissa = np.divmod(np.arange(sign + 1), 1 << mantissa_bits)
    bias = 2 ** (exponent_bits - 1) - 1 + fnuz
    sizes = ((exponent > 0) + mantissa / 2**mantissa_bits) * 2.0 ** (np.maximum(exponent, 1) - bias)
    values = np.concatenate([sizes[:-1], -sizes[:-1]]).astype(f32)
    if name == "fp4":
        finite, overflow, nan = sign, sign - 1, sign - 1
    elif fnuz:
        finite = overflow = nan = sign
        values[sign] = np.nan
    else:
        finite = overflow = 127 if name == "fp8" else 124
        nan = 127
        values.reshape(2, sign)[:, finite:] = np.nan
        if name == "bf8":
            values[[finite, sign + finite]] = np.inf, -np.inf
    return SmallFloat(values, (sizes[:finite] + sizes[1 : finite + 1]) / 2, overflow, nan)
