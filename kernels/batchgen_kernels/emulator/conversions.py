"""Conversions to and from FP8 and FP4, and to 16 bits. The MODE register decides on overflow."""

import re
from collections.abc import Callable

import numpy as np

from batchgen_kernels.emulator.formats import (
    MASK32,
    Array,
    f16,
    f32,
    f64,
    from_bf16,
    from_e8m0,
    join_halves,
    small_float,
    to_bf16,
    u16,
    u32,
)
from batchgen_kernels.emulator.machine import FP16_OVERFLOW, Step, Wave
from batchgen_kernels.emulator.operands import (
    Instruction,
    Reader,
    registers,
    require,
    vector_reader,
)

LARGEST_F16, LARGEST_BF16 = f16(65504), f32(2.0**128 - 2.0**120)


def decode(instruction: Instruction) -> Step:
    name = instruction.name
    if name in ("v_cvt_pk_f16_f32", "v_cvt_pk_bf16_f32"):
        return _to_16_bits(instruction)
    if match := re.fullmatch(r"v_cvt_(?:scalef32_)?(?:pk_)?(f32|b?f16)_(fp8|bf8|fp4)", name):
        return _widen(instruction, match[1], match[2])
    if match := re.fullmatch(r"v_cvt_(?:scalef32_)?pk_(fp8|bf8|fp4)_(f32|b?f16)", name):
        return _narrow(instruction, match[2], match[1])
    raise NotImplementedError("this instruction is not emulated")


def float16_result(function: Callable[..., Array], readers: list[Reader]) -> Reader:
    """Under FP16_OVERFLOW, finite sources whose result overflows give the largest float16."""

    def compute(wave: Wave) -> Array:
        sources = [read(wave) for read in readers]
        result = function(*sources).astype(f16)
        if wave.mode & FP16_OVERFLOW:
            finite = np.all([np.isfinite(source) for source in sources], axis=0)
            result = np.where(finite, np.clip(result, -LARGEST_F16, LARGEST_F16), result)
        return result

    return compute


def _to_16_bits(instruction: Instruction) -> Step:
    instruction.allow()
    first, is_bf16 = registers(instruction.operands[0]).first, "bf16" in instruction.name
    readers = [vector_reader(source, "f32") for source in instruction.operands[1:]]
    largest = LARGEST_BF16 if is_bf16 else LARGEST_F16

    def step(wave: Wave) -> None:
        pair = np.array([read(wave) for read in readers])
        if wave.mode & FP16_OVERFLOW:
            pair = np.where(np.isfinite(pair), np.clip(pair, -largest, largest), pair)
        halves = to_bf16(pair) if is_bf16 else pair.astype(f16).view(u16)
        wave.set_vector(first, join_halves(*halves))

    return step


def _scale_reader(instruction: Instruction) -> Callable[[Wave], Array | float]:
    """gfx950's scaled conversions use only the exponent of their last operand, a float32."""
    if "scalef32" not in instruction.name:
        return lambda wave: 1.0
    read = vector_reader(instruction.operands[-1], "f32")
    return lambda wave: from_e8m0(read(wave).view(u32) >> 23 & 255)


def _widen(instruction: Instruction, wide: str, small: str) -> Step:
    """Convert one or two FP8 or FP4 values, from the source bits that `op_sel` or SDWA picks."""
    instruction.allow("op_sel", "src0_sel")
    name, operands, modifiers, target = instruction
    count, bits = 2 if "_pk_" in name else 1, int(small[-1])
    require(count == 2 or wide == "f32", "this instruction")
    picks = modifiers.get("op_sel", [0, 0])
    start = count * bits * (picks[0] + 2 * picks[1])
    shifts = (start + bits * np.arange(count, dtype=u32))[:, None]
    read = vector_reader(operands[1], "b32", modifiers.get("src0_sel", "DWORD"))
    first, scale = registers(operands[0]).first, _scale_reader(instruction)
    values = small_float(small, target).values

    def step(wave: Wave) -> None:
        x = (values[read(wave) >> shifts & (1 << bits) - 1] * scale(wave)).astype(f32)
        if wide == "f32":
            wave.set_vector(slice(first, first + count), x.view(u32))
        else:
            halves = to_bf16(x) if wide == "bf16" else x.astype(f16).view(u16)
            wave.set_vector(first, join_halves(*halves))

    return step


def _narrow(instruction: Instruction, wide: str, small: str) -> Step:
    """Convert a pair to FP8 or FP4, into the bits that `op_sel` picks. The other bits are kept."""
    instruction.allow("op_sel")
    _, operands, modifiers, target = instruction
    if wide == "f32":
        readers = [vector_reader(source, "f32") for source in operands[1:3]]
    else:
        kind = "f16" if wide == "f16" else "b16"
        readers = [vector_reader(operands[1], kind, field) for field in ("WORD_0", "WORD_1")]
    bits, picks = int(small[-1]), modifiers.get("op_sel", [0] * 4)
    require(not any(picks[:2]), "op_sel on a source")
    shift = 8 * (picks[2] + 2 * picks[3]) if small == "fp4" else 16 * picks[-1]
    kept = MASK32 ^ (1 << 2 * bits) - 1 << shift
    first, scale = registers(operands[0]).first, _scale_reader(instruction)
    encode = small_float(small, target).encode

    def step(wave: Wave) -> None:
        pair = np.array([read(wave) for read in readers])
        pair = (from_bf16(pair) if wide == "bf16" else pair).astype(f64) / scale(wave)
        low, high = encode(pair, bool(wave.mode & FP16_OVERFLOW))
        wave.set_vector(first, wave.vgprs[first] & kept | (low | high << bits) << shift)

    return step
