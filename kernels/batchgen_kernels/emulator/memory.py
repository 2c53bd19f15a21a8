"""Vector memory instructions: `global_*`, `buffer_*` and `scratch_*` loads, stores and atomics."""

import re
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np

from batchgen_kernels.emulator.formats import (
    TYPES,
    Array,
    f16,
    from_bf16,
    i64,
    to_bf16,
    u8,
    u16,
    u32,
)
from batchgen_kernels.emulator.machine import LANES, M0, Allocation, Fault, LaneMemory, Step, Wave
from batchgen_kernels.emulator.operands import (
    CACHE_HINTS,
    Instruction,
    registers,
    require,
    scalar_reader,
    vector_reader,
)

# On gfx90a, spills go through a buffer descriptor. This base address marks it.
SCRATCH_BASE = 0x5C000000
CACHE_CONTROL = (
    "buffer_wbl2",
    "buffer_inv",
    "buffer_invl2",
    "buffer_wbinvl1",
    "buffer_wbinvl1_vol",
)
TRANSFER = re.compile(
    r"(?:global|buffer|scratch)_(?P<access>load|store)_(?P<to_lds>lds_)?"
    r"(?:[us]?(?P<part>byte|short)|dword(?:x(?P<dwords>\d))?)(?:_d16(?:_hi)?)?"
)
ATOMIC = re.compile(
    r"(?:global|buffer)_atomic_(?:(?P<sign>[su])(?=min|max))?"
    r"(?P<update>\w+?)(?:_(?P<float>f32|f64)|(?P<wide>_x2))?"
)
# For each memory that an instruction accesses: an index of the lanes, and their offsets in it.
Accesses = Iterable[tuple[LaneMemory, Any, Array]]

# Each computes the new value from the old one and the instruction's data.
UPDATES: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "sub": np.subtract,
    "min": np.fmin,
    "max": np.fmax,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "inc": lambda old, limit: np.where(old >= limit, 0, old + 1),
    "dec": lambda old, limit: np.where((old == 0) | (old > limit), limit, old - 1),
    "swap": lambda old, new: new,
    "cmpswap": lambda old, new, expected: np.where(old == expected, new, old),
    "pk_add_f16": lambda old, x: (old.view(f16) + x.view(f16)).view(old.dtype),
    "pk_add_bf16": lambda old, x: (
        to_bf16(from_bf16(old.view(u16)) + from_bf16(x.view(u16))).astype(u16).view(old.dtype)
    ),
}


def decode(instruction: Instruction) -> Step:
    name = instruction.name
    instruction.allow("offset", "offen", "lds", *CACHE_HINTS)
    if name in CACHE_CONTROL:
        return lambda wave: None
    if match := ATOMIC.fullmatch(name):
        return _atomic(instruction, match)
    match = TRANSFER.fullmatch(name)
    if not match:
        raise NotImplementedError("this instruction is not emulated")
    size = {"byte": 1, "short": 2}.get(match["part"]) or 4 * int(match["dwords"] or 1)
    if match["access"] == "store":
        return _store(instruction, size)
    return _load(instruction, size, bool(match["to_lds"]) or "lds" in instruction.modifiers)


def register_writer(name: str, first: int, size: int) -> Callable[[Wave, Array], None]:
    """Return a function that puts the data of the load `name`, [64, size] uint8, in VGPRs."""
    if size >= 4:
        return lambda wave, data: wave.set_bytes(first, data)
    dtype = f"{'i' if re.search('_(sbyte|sshort|i8|i16)', name) else 'u'}{size}"

    def write(wave: Wave, data: Array) -> None:
        bits: Array = data.view(dtype)[:, 0].astype(u32)
        # These chips run with SRAM ECC, under which a d16 load zeroes the register's other half.
        if "d16" in name:
            bits = bits << 16 if "d16_hi" in name else bits & 0xFFFF
        wave.set_vector(first, bits)

    return write


def register_reader(name: str, first: int, size: int) -> Callable[[Wave], Array]:
    """Return a function that takes the data of the store `name`, [64, size] uint8, from VGPRs."""
    start, count = 2 if "d16_hi" in name else 0, (size + 3) // 4
    return lambda wave: wave.get_bytes(first, count)[:, start : start + size]


def _locator(
    instruction: Instruction, operands: list[str], size: int
) -> Callable[[Wave], Accesses]:
    """Return a function that resolves each active lane's address from the address operands."""
    offset, per_lane = instruction.modifiers.get("offset", 0), operands[0]
    is_wide = per_lane != "off" and registers(per_lane).size == 2
    read_lanes = vector_reader(per_lane.replace("off", "0"), "i64" if is_wide else "u32")
    read_base = scalar_reader(operands[-1].replace("off", "0"))

    def addresses(wave: Wave) -> Array:
        return read_lanes(wave).astype(i64, copy=False) + (read_base(wave) + offset)

    def in_global(wave: Wave, at: Array, live: Array) -> Accesses:
        lanes = live.nonzero()[0]
        for allocation, part, offsets in wave.memory.locate(at[lanes], size):
            yield allocation, lanes[part], offsets

    def in_scratch(wave: Wave, at: Array) -> Accesses:
        at, lane_bytes = at[wave.live], len(wave.scratch.data) // 64
        if ((at < 0) | (at + size > lane_bytes)).any():
            raise Fault("scratch access out of bounds")
        return [(wave.scratch, wave.live, at + LANES[wave.live] * lane_bytes)]

    if instruction.name.startswith("scratch"):
        return lambda wave: in_scratch(wave, addresses(wave))
    if instruction.name.startswith("global"):
        return lambda wave: in_global(wave, addresses(wave), wave.live)
    descriptor = registers(operands[1]).first

    def in_buffer(wave: Wave) -> Accesses:
        low, high, limit = wave.sgprs[descriptor : descriptor + 3]
        base = low | (high & 0xFFFF) << 32
        if base >> 24 == SCRATCH_BASE >> 24:
            # Here the scalar offset counts the bytes of all 64 lanes.
            return in_scratch(wave, read_lanes(wave).astype(i64) + read_base(wave) // 64 + offset)
        # Past the limit a load gives zero and a store is dropped, which is how Triton masks lanes.
        at = addresses(wave)
        return in_global(wave, at + base, wave.live & (at < limit))

    return in_buffer


def _load(instruction: Instruction, size: int, to_lds: bool) -> Step:
    operands, offset = instruction.operands, instruction.modifiers.get("offset", 0)
    locate = _locator(instruction, operands if to_lds else operands[1:], size)

    def fetch(wave: Wave) -> Array:
        data = np.zeros((64, size), u8)
        for memory, lanes, offsets in locate(wave):
            data[lanes] = memory.read(offsets, size)
            if isinstance(memory, Allocation):
                memory.loads += 1
                memory.bytes_loaded += size * len(offsets)
        return data

    def load_to_lds(wave: Wave) -> None:
        addresses = (wave.sgprs[M0] & 0x3FFFF) + offset + LANES[wave.live] * size
        wave.outstanding.append(wave.lds.begin_load(wave, addresses, fetch(wave)[wave.live]))

    if to_lds:
        require(size in (4, 16), "a load of this width into LDS")
        return load_to_lds
    write = register_writer(instruction.name, registers(operands[0]).first, size)

    def load(wave: Wave) -> None:
        write(wave, fetch(wave))
        wave.outstanding.append(None)

    return load


def _store(instruction: Instruction, size: int) -> Step:
    operands = list(instruction.operands)
    source = operands.pop(0 if instruction.name.startswith("buffer") else 1)
    read = register_reader(instruction.name, registers(source).first, size)
    locate = _locator(instruction, operands, size)

    def step(wave: Wave) -> None:
        data = read(wave)
        for memory, lanes, offsets in locate(wave):
            memory.write(offsets, data[lanes])
        wave.outstanding.append(None)

    return step


def _atomic(instruction: Instruction, match: re.Match[str]) -> Step:
    integer = ("i" if match["sign"] == "s" else "u") + ("64" if match["wide"] else "32")
    operation = atomic(match["update"], match["float"] or integer)
    # On an atomic, this cache hint asks for the old value.
    returns = bool({"sc0", "glc"} & instruction.modifiers.keys())
    operands = list(instruction.operands)
    if instruction.name.startswith("buffer"):
        destination = source = registers(operands.pop(0))
    else:
        source = registers(operands.pop(-2))
        destination = registers(operands.pop(0)) if returns else source
    locate = _locator(instruction, operands, operation.size)

    def step(wave: Wave) -> None:
        data, found = wave.get_bytes(source.first, source.size), np.zeros((64, operation.size), u8)
        for memory, lanes, offsets in locate(wave):
            found[lanes] = operation.apply(memory, offsets, data[lanes])
        if returns:
            wave.set_bytes(destination.first, found)
        wave.outstanding.append(None)

    return step


class Atomic(NamedTuple):
    update: Callable[..., Array]
    dtype: Any
    size: int  # in bytes

    def apply(self, memory: LaneMemory, addresses: Array, data: Array) -> Array:
        """Update memory in lane order, and return the old bytes that each lane saw.

        `data` is [lanes, size] uint8, or twice as wide for compare-and-swap.
        """
        if (addresses % self.size).any():
            raise Fault("misaligned atomic")
        # Lanes with different addresses run together. Lanes that share an address take turns.
        seen: Counter[int] = Counter()
        turns = np.empty(len(addresses), int)
        for lane, address in enumerate(addresses.tolist()):
            turns[lane] = seen[address]
            seen[address] += 1
        found = np.empty((len(addresses), self.size), u8)
        for turn in range(max(seen.values(), default=0)):
            lanes = np.flatnonzero(turns == turn)
            found[lanes] = old = memory.read(addresses[lanes], self.size)
            values = data[lanes].view(self.dtype).T.copy()
            new = self.update(old.view(self.dtype)[:, 0], *values).astype(self.dtype)
            memory.write(addresses[lanes], new.view(u8).reshape(-1, self.size))
        return found


def atomic(name: str, kind: str) -> Atomic:
    require(name in UPDATES, "this instruction")
    return Atomic(UPDATES[name], TYPES[kind], int(kind[1:]) // 8)
