"""Scalar instructions (`s_*`): arithmetic on Python integers, branches, waits and scalar loads."""

import operator
import re
from collections.abc import Callable
from typing import Any

from batchgen_kernels.emulator.formats import MASK32, MASK64, signed
from batchgen_kernels.emulator.machine import (
    AT_BARRIER,
    ENDED,
    EXEC,
    FP16_OVERFLOW,
    VCC,
    Step,
    Wave,
)
from batchgen_kernels.emulator.operands import Instruction, bind, registers, require, scalar_reader

Table = dict[str, Callable[..., Any]]
LOGIC: Table = {
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "andn2": lambda a, b: a & ~b,
    "orn2": lambda a, b: a | ~b,
    "nand": lambda a, b: ~(a & b),
    "nor": lambda a, b: ~(a | b),
    "xnor": lambda a, b: ~(a ^ b),
}
BRANCHES: dict[str, Callable[[Wave], object]] = {
    "s_branch": lambda wave: True,
    "s_cbranch_scc0": lambda wave: not wave.scc,
    "s_cbranch_scc1": lambda wave: wave.scc,
    "s_cbranch_execz": lambda wave: not wave.exec,
    "s_cbranch_execnz": lambda wave: wave.exec,
    "s_cbranch_vccz": lambda wave: not wave.sgprs[VCC] | wave.sgprs[VCC + 1],
    "s_cbranch_vccnz": lambda wave: wave.sgprs[VCC] | wave.sgprs[VCC + 1],
}


def _operations(bits: int, is_signed: bool) -> tuple[Table, Table, Table]:
    """Return a type's operations in three tables, by how they treat SCC, the condition code."""
    last = bits - 1

    def extract(a: int, b: int) -> int:
        width = b >> 16 & 127
        field = a >> (b & last) & (1 << width) - 1
        return signed(field, width) if is_signed and width else field

    def overflow(x: int) -> tuple[int, bool]:
        return x, x != (signed(x, 32) if is_signed else x & MASK32)

    keep_scc: Table = {
        "mov": lambda a: a,
        "mul": operator.mul,
        "mul_hi": lambda a, b: a * b >> 32,
        "brev": lambda a: int(f"{a:0{bits}b}"[::-1], 2),
        "sext_i32": lambda a: a,
        "bfm": lambda a, b: (1 << (a & last)) - 1 << (b & last),
        "bitset0": lambda a, b: a & ~(1 << (b & last)),
        "bitset1": lambda a, b: a | 1 << (b & last),
        "ff1_i32": lambda a: (a & -a).bit_length() - 1,
        "flbit_i32": lambda a: bits - a.bit_length() if a else -1,
        "flbit": lambda a: -1 if a in (0, -1) else bits - max(a, ~a).bit_length(),
        "pack_ll_b32": lambda a, b: a & 0xFFFF | b << 16,
        "pack_lh_b32": lambda a, b: a & 0xFFFF | b & 0xFFFF0000,
        "pack_hh_b32": lambda a, b: a >> 16 | b & 0xFFFF0000,
    }
    scc_if_nonzero: Table = {
        **LOGIC,
        "not": operator.invert,
        "lshl": lambda a, b: a << (b & last),
        "lshr": lambda a, b: a >> (b & last),
        "ashr": lambda a, b: a >> (b & last),
        "abs": abs,
        "bfe": extract,
        "bcnt1_i32": int.bit_count,
    }
    # These take SCC after their operands, and return it after their result.
    with_scc: Table = {
        "add": lambda a, b, scc: overflow(a + b),
        "sub": lambda a, b, scc: overflow(a - b),
        "addc": lambda a, b, scc: overflow(a + b + scc),
        "subb": lambda a, b, scc: overflow(a - b - scc),
        "min": lambda a, b, scc: (min(a, b), a < b),
        "max": lambda a, b, scc: (max(a, b), a > b),
        "cselect": lambda a, b, scc: (a if scc else b, scc),
        **{f"lshl{n}_add": lambda a, b, scc, n=n: overflow((a << n) + b) for n in (1, 2, 3, 4)},
    }
    return keep_scc, scc_if_nonzero, with_scc


def decode(instruction: Instruction) -> Step:
    name = instruction.name
    if name.startswith("s_load_dword"):
        return _load(instruction)
    instruction.allow()
    if name in ("s_nop", "s_setprio", "s_sleep"):
        return lambda wave: None
    if name == "s_barrier":
        return lambda wave: AT_BARRIER
    if name == "s_endpgm":
        return lambda wave: ENDED
    if name == "s_waitcnt":
        return _wait(instruction)
    if name.startswith(("s_setreg_", "s_getreg_")):
        return _mode_register(instruction)
    if name.endswith("_saveexec_b64"):
        return _save_exec(instruction)
    return _arithmetic(instruction)


def branch(name: str, destination: int) -> Step:
    is_taken = BRANCHES[name]

    def step(wave: Wave) -> None:
        if is_taken(wave):
            wave.pc = destination

    return step


def _reader(operand: str, kind: str) -> Callable[[Wave], int]:
    read, bits = scalar_reader(operand, kind), int(kind[1:])
    return (lambda wave: signed(read(wave), bits)) if kind[0] == "i" else read


def _arithmetic(instruction: Instruction) -> Step:
    name, _, kind = instruction.name[2:].rpartition("_")
    require(re.fullmatch(r"[biu]\d+", kind), "this instruction")
    operands, bits = instruction.operands, 64 if kind.endswith("64") else 32
    if name.startswith(("movk", "addk", "mulk", "cmpk")):  # with a 16-bit immediate
        name, immediate = name.replace("k", "", 1), int(operands[1], 0)
        operands = [operands[0], str(signed(immediate, 16) if kind == "i32" else immediate)]
    if instruction.name.startswith(("s_addk", "s_mulk", "s_bitset")):  # in place
        operands = [operands[0], *operands]
    if "cmp" in name:
        return _compare(name, bits, [_reader(operand, kind) for operand in operands])
    keep_scc, scc_if_nonzero, with_scc = _operations(bits, kind[0] == "i")
    require(name in keep_scc | scc_if_nonzero | with_scc, "this instruction")
    _, first, size = registers(operands[0])
    readers = [_reader(operand, kind) for operand in operands[1:]]
    if name in keep_scc:
        compute = bind(keep_scc[name], readers)
        return lambda wave: wave.set_scalar(first, size, compute(wave))
    if name in with_scc:
        compute = bind(with_scc[name], [*readers, scalar_reader("scc")])
    else:
        plain, mask = bind(scc_if_nonzero[name], readers), (1 << bits) - 1

        def compute(wave: Wave) -> tuple[int, bool]:
            value = plain(wave) & mask
            return value, value != 0

    def step(wave: Wave) -> None:
        value, scc = compute(wave)
        wave.scc = int(scc)
        wave.set_scalar(first, size, value)

    return step


def _compare(name: str, bits: int, readers: list[Callable[[Wave], int]]) -> Step:
    tests: Table = {
        **{f"cmp_{test}": getattr(operator, test) for test in ("eq", "lt", "le", "gt", "ge")},
        "cmp_lg": operator.ne,
        "bitcmp0": lambda a, b: not a >> b % bits & 1,
        "bitcmp1": lambda a, b: a >> b % bits & 1,
    }
    require(name in tests, "this instruction")
    test = bind(tests[name], readers)

    def step(wave: Wave) -> None:
        wave.scc = int(test(wave))

    return step


def _save_exec(instruction: Instruction) -> Step:
    name = instruction.name[2:].removesuffix("_saveexec_b64")
    require(name in LOGIC, "this instruction")
    combine, saved = LOGIC[name], registers(instruction.operands[0]).first
    read = scalar_reader(instruction.operands[1], "b64")

    def step(wave: Wave) -> None:
        before = wave.exec
        wave.set_scalar(EXEC, 2, combine(read(wave), before) & MASK64)
        wave.set_scalar(saved, 2, before)
        wave.scc = int(wave.exec != 0)

    return step


def _load(instruction: Instruction) -> Step:
    instruction.allow("offset", "glc")
    _, first, size = registers(instruction.operands[0])
    parts = [scalar_reader(operand, "b64") for operand in instruction.operands[1:]]
    offset = instruction.modifiers.get("offset", 0)

    def step(wave: Wave) -> None:
        address = (sum(read(wave) for read in parts) + offset) & MASK64 & ~3
        allocation = wave.memory.find(address, 4 * size)
        data = allocation.data[address - allocation.start :][: 4 * size]
        wave.set_scalar(first, size, int.from_bytes(data.tobytes(), "little"))

    return step


def _wait(instruction: Instruction) -> Step:
    """Loads into LDS complete as late as s_waitcnt allows, so a missing wait causes a fault."""
    counters = dict(re.findall(r"(\w+)\((\d+)\)", " ".join(instruction.operands)))
    require(counters, "a wait given as a number")
    if "vmcnt" not in counters:
        return lambda wave: None
    allowed = int(counters["vmcnt"])

    def step(wave: Wave) -> None:
        while len(wave.outstanding) > allowed:
            if complete := wave.outstanding.popleft():
                complete()

    return step


def _mode_register(instruction: Instruction) -> Step:
    is_read = instruction.name == "s_getreg_b32"
    field, other = instruction.operands[:: -1 if is_read else 1]
    match = re.fullmatch(r"hwreg\(HW_REG_(?:WAVE_)?MODE(?:, *(\d+), *(\d+))?\)", field)
    if not match:
        raise NotImplementedError("of the hardware registers, only MODE is emulated")
    shift = int(match[1] or 0)
    mask = (1 << int(match[2] or 32)) - 1 << shift
    if is_read:
        first = registers(other).first
        return lambda wave: wave.set_scalar(first, 1, (wave.mode & mask) >> shift)
    read = scalar_reader(other)

    def step(wave: Wave) -> None:
        changed = (wave.mode ^ read(wave) << shift) & mask
        require(not changed & ~FP16_OVERFLOW, "a change of the rounding or denormal mode")
        wave.mode ^= changed

    return step
