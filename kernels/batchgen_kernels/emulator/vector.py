"""Decodes element-wise vector instructions (`v_*`): their operands, modifiers and packed forms."""

from collections.abc import Callable
from typing import Any

import numpy as np

from batchgen_kernels.emulator import conversions, cross_lane
from batchgen_kernels.emulator.formats import MASK32, TYPES, Array, f32, i64, u32
from batchgen_kernels.emulator.machine import Step, Wave, lane_mask
from batchgen_kernels.emulator.operands import (
    FIELDS,
    Instruction,
    Reader,
    bind,
    constant,
    find_registers,
    registers,
    require,
    vector_reader,
)
from batchgen_kernels.emulator.vector_table import OPERATIONS, Function, Operation, fma

# Substrings that mark instructions which write a carry, and those which add to their destination.
WITH_CARRY = ("_co_", "div_scale", "mad_u64", "mad_i64")
ACCUMULATING = ("mac_", "dot2c", "dot4c")
SDWA = ("src0_sel", "src1_sel", "dst_sel", "dst_unused")


def decode(instruction: Instruction) -> Step:
    name = instruction.name
    if name == "v_nop":
        return lambda wave: None
    if name.startswith("v_pk_"):
        return _packed(instruction)
    if name.startswith("v_fma_mix"):
        return _mixed_precision(instruction)
    if name.startswith("v_bitop3"):
        table = instruction.modifiers.pop("bitop3", 0)
        return _elementwise(instruction, Operation(name[-3:], [name[-3:]] * 3, _bit_op(table)))
    if name in OPERATIONS:
        return _elementwise(instruction, OPERATIONS[name])
    return (conversions if name.startswith("v_cvt_") else cross_lane).decode(instruction)


def _bit_op(table: int) -> Function:
    """Any function of three bits, given by its truth table."""
    rows = [row for row in range(8) if table >> row & 1]

    def function(a: Array, b: Array, c: Array) -> Array:
        result, x, y, z = a ^ a, (~a, a), (~b, b), (~c, c)
        for row in rows:
            result |= x[row >> 2] & y[row >> 1 & 1] & z[row & 1]
        return result

    return function


def _compute(instruction: Instruction, operation: Operation, readers: list[Reader]) -> Reader:
    """Apply the operation, with the `clamp` modifier or with MODE's float16 saturation."""
    result, _, function = operation
    if "clamp" not in instruction.modifiers:
        if result == "f16":
            return conversions.float16_result(function, readers)
        return bind(function, readers)
    if result[0] == "f":
        return bind(lambda *xs: np.clip(np.nan_to_num(function(*xs)), 0, 1), readers)
    require(instruction.name.count("_") <= 2 + instruction.name.startswith("v_pk_"), "this clamp")
    limits = np.iinfo(TYPES[result])
    return bind(
        lambda *xs: np.clip(function(*(x.astype(i64) for x in xs)), limits.min, limits.max), readers
    )


def _elementwise(instruction: Instruction, operation: Operation) -> Step:
    instruction.allow("clamp", "op_sel", *SDWA, *cross_lane.DPP)
    name, (destination, *sources), modifiers, _ = instruction
    carry = registers(sources.pop(0)).first if any(part in name for part in WITH_CARRY) else None
    if any(part in name for part in ACCUMULATING):
        sources.append(destination)
    require(len(sources) == len(operation.sources), "this number of operands")
    high_halves = modifiers.get("op_sel", [0] * 4)
    readers = [
        vector_reader(source, kind, modifiers.get(f"src{i}_sel", "WORD_1" if high else "DWORD"))
        for i, (source, kind, high) in enumerate(
            zip(sources, operation.sources, high_halves, strict=False)
        )
    ]
    enabled = None
    if "row_mask" in modifiers:
        require(carry is None and operation.result != "mask", "DPP with a mask as result")
        readers[0], enabled = cross_lane.data_parallel(readers[0], modifiers)
    compute, first = _compute(instruction, operation, readers), registers(destination).first
    if operation.result == "mask":
        return lambda wave: wave.set_scalar(first, 2, lane_mask(compute(wave)) & wave.exec)
    if carry is not None:
        compute = _with_carry(compute, carry)
    dtype, field = TYPES[operation.result], modifiers.get("dst_sel", "DWORD")
    require(modifiers.get("dst_unused") != "UNUSED_SEXT", "UNUSED_SEXT")
    keeps_rest = modifiers.get("dst_unused") == "UNUSED_PRESERVE"
    if operation.result.endswith("16") and "dst_sel" not in modifiers:
        # Most 16-bit instructions zero the upper half.
        is_high = high_halves[len(sources)]
        if is_high or name in ("v_fma_f16", "v_mad_u16", "v_mad_i16"):
            field, keeps_rest = f"WORD_{is_high}", True
    if field != "DWORD" or operation.result.endswith("16"):
        compute, dtype = _in_field(compute, dtype, first, field, keeps_rest), u32
    return _write(compute, dtype, first, enabled)


def _with_carry(compute: Callable[[Wave], Any], carry: int) -> Reader:
    def result(wave: Wave) -> Array:
        value, flags = compute(wave)
        wave.set_scalar(carry, 2, lane_mask(flags) & wave.exec)
        return value

    return result


def _in_field(compute: Reader, dtype: Any, register: int, field: str, keeps_rest: bool) -> Reader:
    """Return a reader of a VGPR's new bits, for a result that goes to only one field of it."""
    (shift, width), unsigned = FIELDS[field], f"u{np.dtype(dtype).itemsize}"
    mask = (1 << width) - 1 << shift

    def bits(wave: Wave) -> Array:
        result = compute(wave).astype(dtype, copy=False)
        value: Array = result.view(unsigned).astype(u32, copy=False)
        if width < 32:
            value = value << shift & mask
        return value | wave.vgprs[register] & (MASK32 ^ mask) if keeps_rest else value

    return bits


def _write(compute: Reader, dtype: Any, first: int, enabled: Reader | None) -> Step:
    def write_32(wave: Wave) -> None:
        if wave.all_live:
            wave.views[dtype][first][...] = compute(wave)
        else:
            np.copyto(wave.views[dtype][first], compute(wave), "unsafe", wave.live)

    def write_64(wave: Wave) -> None:
        halves = compute(wave).astype(dtype, copy=False).view(u32).reshape(64, 2).T
        live = enabled(wave) if enabled else wave.all_live or wave.live
        np.copyto(wave.vgprs[first : first + 2], halves, where=live)

    if np.dtype(dtype).itemsize == 8:
        return write_64
    if enabled:
        return lambda wave: np.copyto(
            wave.views[dtype][first], compute(wave), "unsafe", enabled(wave)
        )
    return write_32


def _half_reader(operand: str, kind: str, is_high: int, negated: int) -> Reader:
    """Half of a packed operand: 16 bits of a register, or one register of a pair."""
    field, found = "DWORD", find_registers(operand)
    if kind.endswith("16"):
        field = "WORD_1" if is_high else "DWORD"
    elif found:
        operand = f"{found.file}{found.first + is_high}"
    else:
        require(not is_high or constant(operand, kind) == 0, "the upper half of a constant")
    return vector_reader(f"neg({operand})" if negated else operand, kind, field)


def _packed(instruction: Instruction) -> Step:
    """Two operations at once. For each, `op_sel` or `op_sel_hi` picks a half of every source."""
    instruction.allow("op_sel", "op_sel_hi", "neg_lo", "neg_hi", "clamp")
    name, (destination, *sources), modifiers, _ = instruction
    first, zeros = registers(destination).first, [0, 0, 0]
    if name == "v_pk_mov_b32":
        picks = modifiers.get("op_sel", zeros)
        result, (low, high) = "b32", (_half_reader(sources[i], "b32", picks[i], 0) for i in (0, 1))
    else:
        require(name.replace("pk_", "") in OPERATIONS, "this instruction")
        operation = OPERATIONS[name.replace("pk_", "")]
        result, kinds = operation.result, [operation.result] * 3
        if "fmac" in name:
            sources.append(destination)
        low, high = (
            _compute(instruction, operation, list(map(_half_reader, sources, kinds, picks, signs)))
            for picks, signs in (
                (modifiers.get("op_sel", zeros), modifiers.get("neg_lo", zeros)),
                (modifiers.get("op_sel_hi", [1, 1, 1]), modifiers.get("neg_hi", zeros)),
            )
        )
    dtype = TYPES[result]

    def step_16(wave: Wave) -> None:
        halves = np.empty((64, 2), dtype)
        halves[:, 0], halves[:, 1] = low(wave), high(wave)
        wave.set_vector(first, halves.view(u32)[:, 0])

    def step_32(wave: Wave) -> None:
        pair = np.array((low(wave), high(wave)), dtype)
        wave.set_vector(slice(first, first + 2), pair.view(u32))

    return step_16 if result.endswith("16") else step_32


def _mixed_precision(instruction: Instruction) -> Step:
    """A float32 multiply-add, in which `op_sel_hi` marks the sources that are float16."""
    instruction.allow("op_sel", "op_sel_hi", "clamp")
    name, (destination, *sources), modifiers, _ = instruction
    picks, narrow = (modifiers.get(key, [0, 0, 0]) for key in ("op_sel", "op_sel_hi"))
    readers = [
        _half_reader(source, "f16", pick, 0) if is_narrow else vector_reader(source, "f32")
        for source, pick, is_narrow in zip(sources, picks, narrow, strict=True)
    ]
    first = registers(destination).first
    if name == "v_fma_mix_f32":
        return _write(_compute(instruction, Operation("f32", [], fma), readers), f32, first, None)
    require(name in ("v_fma_mixlo_f16", "v_fma_mixhi_f16"), "this instruction")
    operation = Operation("f16", [], lambda a, b, c: fma(a, b, c).astype(f32))
    compute, field = _compute(instruction, operation, readers), f"WORD_{int('mixhi' in name)}"
    return _write(_in_field(compute, TYPES["f16"], first, field, True), u32, first, None)
