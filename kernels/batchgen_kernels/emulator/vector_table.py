"""What each element-wise vector instruction computes, as a function of arrays of 64 lanes.

To add an instruction, call `define` with its types and a function. The result is cast to the first
type, so the function may compute in a wider one. One with a carry returns (result, carry).
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from batchgen_kernels.emulator.formats import (
    MASK32,
    TYPES,
    Array,
    f16,
    f32,
    f64,
    from_bf16,
    i8,
    i32,
    i64,
    join_halves,
    u8,
    u16,
    u32,
    u64,
)
from batchgen_kernels.emulator.machine import LANES

Function = Callable[..., Any]


class Operation(NamedTuple):
    result: str  # a key of TYPES, or "mask" for one bit per lane
    sources: list[str]
    function: Function


OPERATIONS: dict[str, Operation] = {}
NO_LANES = LANES < 0


def define(types: str, suffix: str = "", /, **functions: Function) -> None:
    """Register `v_<name><suffix>` for each function. `types` lists the result, then sources."""
    result, *sources = types.split()
    for name, function in functions.items():
        OPERATIONS[f"v_{name.rstrip('_')}{suffix}"] = Operation(result, sources, function)


def fma(a: Array, b: Array, c: Array) -> Array:
    return a.astype(f64) * b + c


def _same(a: Array) -> Array:
    return a


def _wide(a: Array) -> Array:
    return a.astype(i64)


def _int24(a: Array) -> Array:
    return _wide((a << 8).view(i32) >> 8)


def _pair(high: Array, low: Array) -> Array:
    return high.astype(u64) << 32 | low


def _carry(x: Array) -> tuple[Array, Array]:
    return x, x >> 32 != 0


def _truncate(a: Array, low: int, high: int) -> Array:
    return np.clip(np.nan_to_num(np.trunc(a.astype(f64))), low, high).astype(i64)


def _bit_length(a: Array) -> Array:
    return np.frexp(a.astype(f64))[1]


def _bytes(a: Array, dtype: Any = u8) -> Array:
    return np.ascontiguousarray(a).view(dtype).reshape(64, 4)


def _count_ones(a: Array) -> Array:
    return np.unpackbits(_bytes(a.astype(u32)), axis=1).sum(1, dtype=u32)


def _flush(a: Array) -> Array:
    return np.where(np.abs(a) < 2.0**-126, a * 0, a)


def _transcendental(function: Function) -> Function:
    """The transcendental unit flushes float32 denormals. Its rounding error is not modelled."""
    return lambda a: _flush(function(_flush(a.astype(f64))))


def _mad(a: Array, b: Array, c: Array) -> Array:
    """gfx90a's older multiply-add, which rounds twice and flushes denormals."""
    return _flush(_flush(_flush(a) * _flush(b)) + _flush(c))


def _permute_bytes(a: Array, b: Array, selectors: Array) -> Array:
    """Selectors 0 to 7 pick a byte of a:b, 8 to 11 a 16-bit sign, 12 zeros, and the rest ones."""
    choices = np.empty((64, 14), u8)
    choices[:, :4], choices[:, 4:8], choices[:, 12:] = _bytes(b), _bytes(a), (0, 255)
    choices[:, 8:12] = choices[:, 1:8:2].view(i8) >> 7
    return choices[LANES[:, None], np.minimum(_bytes(selectors), 13)].view(u32)[:, 0]


def _signed_field(a: Array, shift: Array, width: Array) -> Array:
    limit = 1 << _wide(width & 31)
    field = _wide(a) >> _wide(shift & 31) & limit - 1
    return field - (field << 1 & limit)


def _is_in_class(a: Array, classes: Array) -> Array:
    """Bits 0 and 1 are NaNs, and 2 to 9 run from -inf through normal, denormal and zero to inf."""
    info, size = np.finfo(a.dtype), np.abs(a)
    rank = (size > 0).astype(i64) + (size >= info.tiny) + np.isinf(a)
    is_quiet = _wide(a.view(f"u{a.itemsize}") >> info.nmant - 1 & 1)
    bit = np.where(a != a, is_quiet, np.where(np.signbit(a), 5 - rank, 6 + rank))
    return _wide(classes) >> bit & 1 == 1


def _f16_toward_zero(a: Array) -> Array:
    nearest = a.astype(f16)
    return nearest.view(u16) - (np.abs(nearest.astype(f32)) > np.abs(a)).astype(u16)


def _dot2(widen: Function) -> Function:
    return lambda a, b, c: fma(widen(a), widen(b), fma(widen(a >> 16), widen(b >> 16), c))


def _dot4(dtype: Any) -> Function:
    return lambda a, b, c: (_wide(_bytes(a, dtype)) * _bytes(b, dtype)).sum(1) + c


def _define_for_every_type(t: str) -> None:
    low, high = (np.fmin, np.fmax) if t[0] == "f" else (np.minimum, np.maximum)
    define(f"{t} {t}", f"_{t}", mov=_same)
    define(f"{t} {t} {t}", f"_{t}", add=np.add, sub=np.subtract, subrev=lambda a, b: b - a)
    define(f"{t} {t} {t}", f"_{t}", mul=np.multiply, mul_lo=np.multiply, min=low, max=high)
    define(
        f"{t} {t} {t} {t}",
        f"_{t}",
        min3=lambda a, b, c: low(low(a, b), c),
        max3=lambda a, b, c: high(high(a, b), c),
        # With a NaN among its sources, the median is their minimum.
        med3=lambda a, b, c: np.where(
            (a != a) | (b != b) | (c != c), low(low(a, b), c), high(low(a, b), low(high(a, b), c))
        ),
    )
    tests: dict[str, Function] = {
        "eq": np.equal,
        "lt": np.less,
        "le": np.less_equal,
        "gt": np.greater,
        "ge": np.greater_equal,
        "lg": lambda a, b: (a < b) | (a > b),
    }
    for name, test in list(tests.items()):
        tests[f"n{name}"] = lambda a, b, test=test: ~test(a, b)
    tests["ne"] = np.not_equal
    tests["o"], tests["u"] = lambda a, b: (a == a) & (b == b), lambda a, b: (a != a) | (b != b)
    define(f"mask {t} {t}", f"_{t}", **{f"cmp_{name}": test for name, test in tests.items()})


def _define_for_integers(t: str) -> None:
    last = np.full(64, int(t[1:]) - 1, u32)
    define(f"{t} {t} {t}", f"_{t}", and_=np.bitwise_and, or_=np.bitwise_or, xor=np.bitwise_xor)
    define(f"{t} {t} {t}", f"_{t}", xnor=lambda a, b: ~(a ^ b))
    define(
        f"{t} u32 {t}",
        f"_{t}",
        lshlrev=lambda a, b: b << (a & last),
        lshrrev=lambda a, b: b >> (a & last),
        ashrrev=lambda a, b: b >> (a & last),
    )


def _define_for_floats(t: str) -> None:
    define(f"{t} {t}", f"_{t}", floor=np.floor, ceil=np.ceil, trunc=np.trunc, rndne=np.rint)
    define(
        f"{t} {t}",
        f"_{t}",
        fract=lambda a: a - np.floor(a),
        frexp_mant=lambda a: np.frexp(a)[0],
        exp=_transcendental(np.exp2),
        log=_transcendental(np.log2),
        rcp=_transcendental(np.reciprocal),
        rcp_iflag=_transcendental(np.reciprocal),
        sqrt=_transcendental(np.sqrt),
        rsq=_transcendental(lambda a: 1 / np.sqrt(a)),
    )
    define(f"{t} {t} i32", f"_{t}", ldexp=lambda a, b: np.ldexp(a.astype(f64), b))
    define(f"{t} {t} {t} {t}", f"_{t}", fma=fma, fmac=fma, fmaak=fma, fmamk=fma)
    define(
        f"{t} {t} {t} {t}",
        f"_{t}",
        maximum3=lambda a, b, c: np.maximum(np.maximum(a, b), c),
        minimum3=lambda a, b, c: np.minimum(np.minimum(a, b), c),
        # The steps of a division are not emulated: div_fixup just returns the rounded quotient.
        div_scale=lambda a, b, c: (a, NO_LANES),
        div_fmas=fma,
        div_fixup=lambda a, b, c: c / b,
    )
    define(f"mask {t} u32", f"_{t}", cmp_class=_is_in_class)
    define(f"i32 {t}", f"_{t}", frexp_exp_i32=lambda a: np.frexp(a)[1])
    define(f"i32 {t}", f"_{t}", cvt_i32=lambda a: _truncate(a, -(2**31), 2**31 - 1))
    define(f"u32 {t}", f"_{t}", cvt_u32=lambda a: _truncate(a, 0, MASK32))
    define(f"i16 {t}", f"_{t}", cvt_i16=lambda a: _truncate(a, -(2**15), 2**15 - 1))
    define(f"u16 {t}", f"_{t}", cvt_u16=lambda a: _truncate(a, 0, 2**16 - 1))
    for source in ("f16", "f32", "f64", "i16", "i32", "u16", "u32"):
        define(f"{t} {source}", f"_{t}_{source}", cvt=_same)


for _type in TYPES:
    _define_for_every_type(_type)
    (_define_for_floats if _type[0] == "f" else _define_for_integers)(_type)

define(
    "u32 u32",
    accvgpr_read_b32=_same,
    accvgpr_write_b32=_same,
    accvgpr_mov_b32=_same,
    not_b32=np.invert,
    bfrev_b32=lambda a: np.packbits(np.unpackbits(_bytes(a)[:, ::-1]), bitorder="little").view(u32),
    ffbh_u32=lambda a: np.where(a == 0, -1, 32 - _bit_length(a)),
    ffbl_b32=lambda a: _bit_length(a & -a) - 1,
)
define("i32 i32", ffbh_i32=lambda a: np.where(a == a >> 31, -1, 32 - _bit_length(a ^ a >> 31)))
define(
    "u32 u32 u32",
    bcnt_u32_b32=lambda a, b: _count_ones(a) + b,
    mbcnt_lo_u32_b32=lambda a, b: _count_ones(a & (1 << np.minimum(LANES, 32)) - 1) + b,
    mbcnt_hi_u32_b32=lambda a, b: _count_ones(a & (1 << np.maximum(LANES - 32, 0)) - 1) + b,
    bfm_b32=lambda a, b: (1 << _wide(a & 31)) - 1 << (b & 31),
    mul_hi_u32=lambda a, b: a.astype(u64) * b >> 32,
    mul_u32_u24=lambda a, b: (a & 0xFFFFFF) * (b & 0xFFFFFF),
    mul_i32_i24=lambda a, b: _int24(a) * _int24(b),
    mul_hi_u32_u24=lambda a, b: _wide(a & 0xFFFFFF) * (b & 0xFFFFFF) >> 32,
    mul_hi_i32_i24=lambda a, b: _int24(a) * _int24(b) >> 32,
    add_co_u32=lambda a, b: _carry(_wide(a) + b),
    sub_co_u32=lambda a, b: _carry(_wide(a) - b),
    subrev_co_u32=lambda a, b: _carry(_wide(b) - a),
    cvt_pk_u16_u32=lambda a, b: join_halves(np.minimum(a, 0xFFFF), np.minimum(b, 0xFFFF)),
)
define(
    "u32 u32 u32 mask",
    addc_co_u32=lambda a, b, c: _carry(_wide(a) + b + c),
    subb_co_u32=lambda a, b, c: _carry(_wide(a) - b - c),
    subbrev_co_u32=lambda a, b, c: _carry(_wide(b) - a - c),
)
define(
    "u32 u32 u32 u32",
    add3_u32=lambda a, b, c: a + b + c,
    or3_b32=lambda a, b, c: a | b | c,
    and_or_b32=lambda a, b, c: a & b | c,
    xad_u32=lambda a, b, c: (a ^ b) + c,
    sad_u32=lambda a, b, c: np.maximum(a, b) - np.minimum(a, b) + c,
    lshl_or_b32=lambda a, b, c: a << (b & 31) | c,
    lshl_add_u32=lambda a, b, c: (a << (b & 31)) + c,
    add_lshl_u32=lambda a, b, c: a + b << (c & 31),
    bfi_b32=lambda a, b, c: a & b | ~a & c,
    bfe_u32=lambda a, b, c: a >> (b & 31) & (1 << (c & 31)) - 1,
    perm_b32=_permute_bytes,
    alignbit_b32=lambda a, b, c: _pair(a, b) >> (c & 31),
    alignbyte_b32=lambda a, b, c: _pair(a, b) >> (c & 3) * 8,
    mad_u32_u24=lambda a, b, c: _wide(a & 0xFFFFFF) * (b & 0xFFFFFF) + c,
    dot4_u32_u8=_dot4(u8),
)
define("i32 u32 u32 i32", mad_i32_i24=lambda a, b, c: _int24(a) * _int24(b) + c)
define("i32 u32 u32 i32", dot4_i32_i8=_dot4(i8), dot4c_i32_i8=_dot4(i8))
define("i32 i32 i32", mul_hi_i32=lambda a, b: _wide(a) * b >> 32)
define("i32 i32 u32 u32", bfe_i32=_signed_field)
define("u16 u16 u16 u16", mad_u16=lambda a, b, c: a * b + c)
define("u16 u16 u16 u16", mad_legacy_u16=lambda a, b, c: a * b + c)
define("i16 i16 i16 i16", mad_i16=lambda a, b, c: a * b + c)
define("u32 u16 u16 u32", mad_u32_u16=lambda a, b, c: _wide(a) * b + c)
define("i32 i16 i16 i32", mad_i32_i16=lambda a, b, c: _wide(a) * b + c)
define("u64 u32 u32 u64", mad_u64_u32=lambda a, b, c: (x := a.astype(u64) * b + c, x < c))
define("i64 i32 i32 i64", mad_i64_i32=lambda a, b, c: (_wide(a) * b + c, NO_LANES))
define("u64 u64 u32 u64", lshl_add_u64=lambda a, b, c: (a << (b & 7)) + c)
define("f32 f32 f32 f32", "_f32", mad=_mad, mac=_mad, madak=_mad, madmk=_mad)
# Typed as floats, because its sources can be negated.
define("f32 f32 f32 mask", cndmask_b32=lambda a, b, mask: np.where(mask, b, a))
define("f32 u32", **{f"cvt_f32_ubyte{n}": lambda a, n=n: _bytes(a)[:, n] for n in range(4)})
define("f32 u16", cvt_f32_bf16=from_bf16)
define("u32 f16 f16", pack_b32_f16=lambda a, b: join_halves(a.view(u16), b.view(u16)))
define(
    "u32 f32 f32",
    cvt_pkrtz_f16_f32=lambda a, b: join_halves(_f16_toward_zero(a), _f16_toward_zero(b)),
)
for _type, _widen in (("bf16", from_bf16), ("f16", lambda a: a.astype(u16).view(f16))):
    define("f32 u32 u32 f32", f"_f32_{_type}", dot2=_dot2(_widen), dot2c=_dot2(_widen))
