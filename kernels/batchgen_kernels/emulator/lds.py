"""Instructions on LDS, the shared memory (`ds_*`): reads, writes and atomics."""

import re

import numpy as np

from batchgen_kernels.emulator import cross_lane
from batchgen_kernels.emulator.formats import Array, nibbles, u8, u16, u32
from batchgen_kernels.emulator.machine import Step, Wave
from batchgen_kernels.emulator.memory import atomic, register_reader, register_writer
from batchgen_kernels.emulator.operands import Instruction, registers

TRANSFER = re.compile(
    r"ds_(?P<access>read|write)(?P<twice>2|2st64)?_[biu](?P<bits>\d+)"
    r"(?:_d16(?:_hi)?|_tr_b(?P<transposed>4|8|16))?"
)
ATOMIC = re.compile(r"ds_(?P<update>\w+?)(?P<returns>_rtn)?_(?P<kind>[biuf](?:32|64)|b?f16)")


def decode(instruction: Instruction) -> Step:
    if instruction.name in cross_lane.PERMUTES:
        return cross_lane.decode(instruction)
    if match := TRANSFER.fullmatch(instruction.name):
        return _transfer(instruction, match)
    if match := ATOMIC.fullmatch(instruction.name):
        return _atomic(instruction, match)
    raise NotImplementedError("this instruction is not emulated")


def _transfer(instruction: Instruction, match: re.Match[str]) -> Step:
    name, operands, modifiers, _ = instruction
    size, is_read = int(match["bits"]) // 8, match["access"] == "read"
    if match["twice"]:  # two accesses per lane, with offsets in units of 1 or 64 elements
        instruction.allow("offset0", "offset1")
        unit = size * (64 if match["twice"] == "2st64" else 1)
        offsets = np.array([modifiers.get(key, 0) * unit for key in ("offset0", "offset1")], u32)
    else:
        instruction.allow("offset")
        offsets = np.array([modifiers.get("offset", 0)], u32)
    firsts = [registers(operand).first for operand in operands]
    base, lane_bytes = firsts.pop(1 if is_read else 0), size * len(offsets)
    write = register_writer(name, firsts[0], lane_bytes)
    readers = [register_reader(name, first, size) for first in firsts]
    transposed = int(match["transposed"] or 0)

    def addresses(wave: Wave) -> Array:
        bases = wave.vgprs[base] if wave.all_live else wave.vgprs[base][wave.live]
        return (bases[:, None] + offsets).ravel().astype(np.intp)

    def load(wave: Wave) -> None:
        data = wave.lds.load(wave, addresses(wave), size).reshape(-1, lane_bytes)
        if not wave.all_live:
            loaded, data = data, np.zeros((64, lane_bytes), u8)
            data[wave.live] = loaded
        write(wave, _transpose(data, transposed) if transposed else data)

    def store(wave: Wave) -> None:
        data = np.concatenate([read(wave) for read in readers], axis=1)
        data = data if wave.all_live else data[wave.live]
        wave.lds.store(wave, addresses(wave), data.reshape(-1, size))

    return load if is_read else store


def _transpose(data: Array, bits: int) -> Array:
    """A transposing read: the data of 16 lanes is a matrix, and each lane gets one column."""
    elements = nibbles(data) if bits == 4 else data.view(u16 if bits == 16 else u8)
    columns = np.ascontiguousarray(elements.reshape(4, -1, 16).transpose(0, 2, 1)).reshape(64, -1)
    return columns[:, ::2] | columns[:, 1::2] << 4 if bits == 4 else columns.view(u8)


def _atomic(instruction: Instruction, match: re.Match[str]) -> Step:
    instruction.allow("offset")
    update, kind = match["update"], match["kind"]
    if kind.endswith("16"):
        update, kind = f"{update}_{kind}", "b32"
    operation = atomic({"wrxchg": "swap", "cmpst": "cmpswap"}.get(update, update), kind)
    firsts = [registers(operand).first for operand in instruction.operands]
    destination = firsts.pop(0) if match["returns"] else None
    # ds_cmpst has the expected value before the new one, the reverse of global memory's order.
    base, sources = firsts[0], firsts[:0:-1]
    offset, size = instruction.modifiers.get("offset", 0), operation.size

    def step(wave: Wave) -> None:
        addresses = (wave.vgprs[base] + offset)[wave.live].astype(np.intp)
        data = np.concatenate([wave.get_bytes(first, size // 4) for first in sources], axis=1)
        wave.lds.begin_atomic(wave, addresses, size)
        found = np.zeros((64, size), u8)
        found[wave.live] = operation.apply(wave.lds.bytes, addresses, data[wave.live])
        if destination is not None:
            wave.set_bytes(destination, found)

    return step
