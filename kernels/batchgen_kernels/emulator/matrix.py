"""Matrix instructions (`v_mfma_*`), which compute D = A @ B + C with all 64 lanes together.

With a result of n x n, the lanes form 64 / n groups. Lane i of a group holds a part of row i of A,
and of column i of B, C and D. Each group holds a slice of the K dimension of A and B. The rows of C
and D go round-robin to the groups, four at a time. In the 4 x 4 instructions, each group is a
separate matmul. The emulator sums in float64 and rounds once. The EXEC mask is ignored.
"""

import re
from collections.abc import Callable
from typing import Any

import numpy as np

from batchgen_kernels.emulator.formats import (
    TYPES,
    Array,
    f16,
    f32,
    f64,
    from_bf16,
    from_e8m0,
    i8,
    i64,
    nibbles,
    small_float,
    u16,
    u32,
)
from batchgen_kernels.emulator.machine import Step, Wave
from batchgen_kernels.emulator.operands import (
    Instruction,
    Reader,
    find_registers,
    registers,
    require,
    vector_reader,
)

NAME = re.compile(
    r"v_mfma_(?:scale_)?(?P<result>f32|i32)_(?P<n>4|16|32)x(?P=n)x(?P<k>\d+)(?:_16b)?_?"
    r"(?P<inputs>bf16|f16|x?f32|i8|(?:fp8|bf8)_(?:fp8|bf8)|f8f6f4)(?:_1k)?"
)
# Each converts a lane's bytes to its values.
DECODERS: dict[str, Callable[[Array], Array]] = {
    "bf16": lambda data: from_bf16(data.view(u16)),
    "f16": lambda data: data.view(f16),
    "f32": lambda data: data.view(f32),
    "xf32": lambda data: (data.view(u32) & 0xFFFFE000).view(f32),
    "i8": lambda data: data.view(i8),
}
# The f8f6f4 instructions give A's format in `cbsz`, and B's in `blgp`.
FORMAT_CODES = {0: "fp8", 1: "bf8", 4: "fp4"}


def multiply_adds(name: str) -> int:
    match = NAME.fullmatch(name)
    assert match
    n = int(match["n"])
    return n * n * int(match["k"]) * (16 if n == 4 else 1)


def decode(instruction: Instruction) -> Step:
    match = NAME.fullmatch(instruction.name)
    if not match:
        raise NotImplementedError("this instruction is not emulated")
    n, k, result = int(match["n"]), int(match["k"]), match["result"]
    modifiers = instruction.modifiers
    _, first, size = registers(instruction.operands[0])
    require(size == max(n * n // 64, 4), "this number of blocks")
    if match["inputs"] == "f8f6f4":
        instruction.allow("cbsz", "blgp", "op_sel", "op_sel_hi")
        read_a, read_b = (_mx_reader(instruction, side, n) for side in (0, 1))
    else:
        instruction.allow(*(("cbsz", "abid") if n == 4 else ()))
        kinds = match["inputs"].split("_")
        read_a = _lane_reader(instruction.operands[1], kinds[0], instruction.target)
        read_b = _lane_reader(instruction.operands[2], kinds[-1], instruction.target)
    # Every 2 ** cbsz consecutive groups share the A of the one among them that `abid` names.
    a_groups = np.arange(16) & -(1 << modifiers.get("cbsz", 0)) | modifiers.get("abid", 0)
    dtype = TYPES[result]
    read_c = _accumulator_reader(instruction.operands[3], result)

    def step(wave: Wave) -> None:
        a, b = read_a(wave), read_b(wave)
        if n == 4:
            a, b = a.reshape(16, 4, k)[a_groups], b.reshape(16, 4, k)
            d = (a @ b.transpose(0, 2, 1)).transpose(1, 0, 2)
        else:
            a, b = (x.reshape(64 // n, n, -1).transpose(1, 0, 2).reshape(n, k) for x in (a, b))
            d = (a @ b.T).reshape(size // 4, 64 // n, 4, n).transpose(0, 2, 1, 3)
        d = d.reshape(size, 64) + read_c(wave)
        wave.vgprs[first : first + size].view(dtype)[...] = d if result == "f32" else d.astype(i64)

    return step


def _accumulator_reader(operand: str, kind: str) -> Reader:
    found, dtype = find_registers(operand), TYPES[kind]
    if found is None:
        return vector_reader(operand, kind)
    rows = slice(found.first, found.first + found.size)
    return lambda wave: wave.vgprs[rows].view(dtype)


def _lane_reader(operand: str, kind: str, target: str) -> Reader:
    """Reads A or B as [64, values in a lane] float64."""
    _, first, size = registers(operand)
    if kind in DECODERS:
        to_values = DECODERS[kind]
        return lambda wave: to_values(wave.get_bytes(first, size)).astype(f64)
    values = small_float(kind, target).values.astype(f64)
    if kind == "fp4":
        return lambda wave: values[nibbles(wave.get_bytes(first, 4))]
    return lambda wave: values[wave.get_bytes(first, size)]


def _mx_reader(instruction: Instruction, side: int, n: int) -> Reader:
    """Reads A or B of an f8f6f4 instruction, with one block of 32 scaled values in each lane."""
    name, operands, modifiers, target = instruction
    code = modifiers.get(("cbsz", "blgp")[side], 0)
    require(code in FORMAT_CODES, "FP6")
    read = _lane_reader(operands[1 + side], FORMAT_CODES[code], target)
    scales: Any = None
    if "scale" in name:
        require(find_registers(operands[4 + side]), "a constant as scale")
        low, high = modifiers.get("op_sel", [0, 0]), modifiers.get("op_sel_hi", [1, 1])
        scales = vector_reader(operands[4 + side], "b32", f"BYTE_{low[side] + 2 * high[side]}")

    def blocks(wave: Wave) -> Array:
        values = read(wave)
        if FORMAT_CODES[code] != "fp4":
            # With 8-bit values, a lane holds 16 from each half of the K dimension.
            runs = values.reshape(64 // n, n, 2, 16).transpose(1, 2, 0, 3)
            values = runs.reshape(n, 64 // n, 32).transpose(1, 0, 2).reshape(64, 32)
        return values * from_e8m0(scales(wave))[:, None] if scales else values

    return blocks
