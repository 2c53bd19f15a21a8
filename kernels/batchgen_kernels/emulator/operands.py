"""Parses a line of assembly, and turns each operand into a function that reads it from a wave."""

import re
from collections.abc import Callable
from functools import cache, lru_cache
from typing import Any, NamedTuple

import numpy as np

from batchgen_kernels.emulator.formats import MASK32, MASK64, TYPES, Array, i32, u16, u32, u64
from batchgen_kernels.emulator.machine import EXEC, FIRST_AGPR, M0, VCC, Wave, lane_flags

Reader = Callable[[Wave], Array]
# Modifiers that are a bare word. The others are `name:value`.
CACHE_HINTS = ("sc0", "sc1", "nt", "glc", "slc")
FLAGS = {"offen", "idxen", "lds", "gds", "clamp", "row_mirror", "row_half_mirror", *CACHE_HINTS}
# The parts of a register that sub-dword addressing (SDWA) selects, as (first bit, bits).
FIELDS = {f"BYTE_{i}": (8 * i, 8) for i in range(4)}
FIELDS |= {"WORD_0": (0, 16), "WORD_1": (16, 16), "DWORD": (0, 32)}


class Instruction(NamedTuple):
    name: str  # without the suffix that names its encoding
    operands: list[str]
    modifiers: dict[str, Any]
    target: str

    def allow(self, *modifiers: str) -> None:
        """Refuse every other modifier, because ignoring one would give a wrong result."""
        require(self.modifiers.keys() <= set(modifiers), "a modifier")


def require(condition: object, what: str) -> None:
    if not condition:
        raise NotImplementedError(f"{what} is not emulated")


def parse(line: str, target: str) -> Instruction:
    name, *words = re.findall(r"(?:[^\s,(\[]|\([^)]*\)|\[[^\]]*\])+", line)
    operands = []
    modifiers: dict[str, Any] = {}
    for word in words:
        if match := re.fullmatch(r"(\w+):(.+)", word):
            key, value = match.groups()
            if value[0] == "[":
                modifiers[key] = [int(item) for item in value[1:-1].split(",")]
            else:
                modifiers[key] = value if value[0].isalpha() else int(value, 0)
        elif word in FLAGS:
            modifiers[word] = 1
        else:
            operands.append(word)
    return Instruction(re.sub(r"_(e32|e64|sdwa|dpp)$", "", name), operands, modifiers, target)


class Registers(NamedTuple):
    file: str  # "s" for scalar or "v" for vector
    first: int
    size: int


NAMED_REGISTERS = {"m0": Registers("s", M0, 1)} | {
    name + part: Registers("s", first + offset, size)
    for name, first in (("vcc", VCC), ("exec", EXEC), ("flat_scratch", 102))
    for part, offset, size in (("", 0, 2), ("_lo", 0, 1), ("_hi", 1, 1))
}


@cache
def find_registers(operand: str) -> Registers | None:
    """Parse an operand such as `v3`, `s[4:7]`, `a0` or `vcc`. Return None for a constant."""
    match = re.fullmatch(r"([vsa])(?:(\d+)|\[(\d+):(\d+)\])", operand)
    if not match:
        return NAMED_REGISTERS.get(operand)
    first, last = int(match[2] or match[3]), int(match[2] or match[4])
    base = FIRST_AGPR if match[1] == "a" else 0
    return Registers("s" if match[1] == "s" else "v", base + first, last - first + 1)


def registers(operand: str) -> Registers:
    found = find_registers(operand)
    if found is None:
        raise NotImplementedError(f"the operand {operand} is not emulated")
    return found


def constant(operand: str, kind: str) -> int:
    """The bits of a constant, where an instruction expects the type `kind`, such as "f32"."""
    is_wide = kind.endswith("64")
    if "." in operand:
        size = 8 if is_wide else 2 if kind == "f16" else 4
        return int(np.array(float(operand), f"f{size}").view(f"u{size}"))
    value = int(operand, 0)
    if kind == "f64" and "x" in operand and value <= MASK32:
        return value << 32  # A literal has 32 bits, which are a double's upper half.
    return value & (MASK64 if is_wide else MASK32)


@cache
def scalar_reader(operand: str, kind: str = "b32") -> Callable[[Wave], int]:
    """Return a function that reads the bits of an SGPR, an SGPR pair or a constant."""
    if operand in ("scc", "src_scc"):
        return lambda wave: wave.scc
    found = find_registers(operand)
    if found is None:
        value = constant(operand, kind)
        return lambda wave: value
    file, first, size = found
    require(file == "s", "a vector register in place of a scalar")
    if size == 2:
        return lambda wave: wave.sgprs[first] | wave.sgprs[first + 1] << 32
    return lambda wave: wave.sgprs[first]


@lru_cache(maxsize=4096)
def _broadcast(bits: int, dtype: Any) -> Array:
    lanes = np.full(64, bits, f"u{np.dtype(dtype).itemsize}").view(dtype)
    lanes.flags.writeable = False
    return lanes


def _whole_reader(operand: str, kind: str, dtype: Any) -> Reader:
    """Reads all 32 or 64 bits of an operand in each lane, viewed as `dtype`."""
    found = find_registers(operand)
    if found and found.file == "v":
        first = found.first
        if kind.endswith("64"):
            return lambda wave: wave.vgprs[first : first + 2].T.ravel().view(dtype)
        return lambda wave: wave.views[dtype][first]
    if found or "scc" in operand:
        read = scalar_reader(operand)
        return lambda wave: _broadcast(read(wave), dtype)
    lanes = _broadcast(constant(operand, kind), dtype)
    return lambda wave: lanes


def _then(read: Reader, change: Callable[[Array], Array]) -> Reader:
    return lambda wave: change(read(wave))


@cache
def vector_reader(operand: str, kind: str = "b32", field: str = "DWORD") -> Reader:
    """Reads a field of an operand in each lane as the type `kind`, after `-x`, `|x|` or `sext(x)`.

    The result may be a view of the register. The kind "mask" reads a lane mask as booleans.
    """
    if kind == "mask":
        read_mask = scalar_reader(operand, "b64")
        return lambda wave: lane_flags(read_mask(wave))
    negated, absolute = bool(re.match(r"neg\(|-[|a-z]", operand)), "|" in operand
    extended = operand.startswith("sext(")
    operand = re.sub(r"^(neg|sext)\(|\)$|\||^-(?=[|a-z])", "", operand)
    dtype, bits, (shift, width) = TYPES[kind], int(kind[1:]), FIELDS[field]
    if bits > 16 and width == 32 and not negated and not absolute:
        return _whole_reader(operand, kind, dtype)
    read = _whole_reader(operand, kind, u64 if bits == 64 else u32)
    if width < 32 and extended:
        read = _then(read, lambda x: ((x << 32 - shift - width).view(i32) >> 32 - width).view(u32))
    elif width < 32:
        read = _then(read, lambda x: x >> shift & (1 << width) - 1)
    sign = 1 << bits - 1
    if absolute:
        read = _then(read, lambda x: x & sign - 1)
    if negated:
        read = _then(read, lambda x: x ^ sign)
    if bits == 16:
        return lambda wave: read(wave).astype(u16).view(dtype)
    return lambda wave: read(wave).view(dtype)


def bind(function: Callable[..., Any], readers: list[Any]) -> Callable[[Wave], Any]:
    """Calls `function` on what the readers read. Common arities are unrolled for speed."""
    match readers:
        case [a]:
            return lambda wave: function(a(wave))
        case [a, b]:
            return lambda wave: function(a(wave), b(wave))
        case [a, b, c]:
            return lambda wave: function(a(wave), b(wave), c(wave))
    return lambda wave: function(*[read(wave) for read in readers])
