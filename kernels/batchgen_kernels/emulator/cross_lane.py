"""Moves between the lanes of a wave: DPP modifiers, lane reads and writes, swaps and permutes."""

from typing import Any

import numpy as np

from batchgen_kernels.emulator.formats import Array, u32
from batchgen_kernels.emulator.machine import LANES, Step, Wave
from batchgen_kernels.emulator.operands import (
    Instruction,
    Reader,
    registers,
    require,
    scalar_reader,
)

# A row is 16 lanes, and a bank is four lanes of each row.
ROW_START, IN_ROW = LANES & ~15, LANES & 15
# For each data-parallel primitive (DPP), the lane that each lane reads, or -1 for none.
SOURCE_LANES: dict[str, Any] = {
    "quad_perm": lambda picks: LANES & ~3 | np.array(picks)[LANES & 3],
    "row_shr": lambda n: np.where(n <= IN_ROW, LANES - n, -1),
    "row_shl": lambda n: np.where(IN_ROW + n < 16, LANES + n, -1),
    "row_ror": lambda n: ROW_START | (IN_ROW - n) & 15,
    "row_mirror": lambda _: LANES ^ 15,
    "row_half_mirror": lambda _: LANES ^ 7,
    "row_newbcast": lambda n: ROW_START | n,
    "row_bcast": lambda n: ROW_START - 1 if n == 15 else np.where(LANES >= 32, 31, -1),
    "wave_shr": lambda _: LANES - 1,
    "wave_shl": lambda _: np.where(LANES < 63, LANES + 1, -1),
    "wave_ror": lambda _: (LANES - 1) & 63,
    "wave_rol": lambda _: (LANES + 1) & 63,
}
DPP = (*SOURCE_LANES, "row_mask", "bank_mask", "bound_ctrl")
SWAP_DISTANCES = {"v_swap_b32": 0, "v_permlane16_swap_b32": 16, "v_permlane32_swap_b32": 32}
# These use the LDS unit's crossbar, but none of its memory.
PERMUTES = ("ds_bpermute_b32", "ds_permute_b32", "ds_swizzle_b32")


def data_parallel(read: Reader, modifiers: dict[str, Any]) -> tuple[Reader, Reader]:
    """Apply DPP. Return a reader of the permuted source, and one of the mask of lanes to write."""
    (pattern,) = modifiers.keys() & SOURCE_LANES.keys()
    lanes = SOURCE_LANES[pattern](modifiers[pattern])
    exists = lanes >= 0
    unmasked = modifiers["row_mask"] >> (LANES >> 4) & modifiers["bank_mask"] >> (IN_ROW >> 2) & 1
    unmasked = unmasked.astype(bool)

    def moved(wave: Wave) -> Array:
        values = read(wave)[lanes]
        values[~(exists & wave.live[lanes])] = 0
        return values

    # A lane whose source is missing or inactive reads zero with bound_ctrl, and is skipped without.
    if "bound_ctrl" in modifiers:
        return moved, lambda wave: unmasked & wave.live
    return moved, lambda wave: unmasked & exists & wave.live[lanes] & wave.live


def decode(instruction: Instruction) -> Step:
    name, operands, _, _ = instruction
    if name in PERMUTES:
        return _permute(instruction)
    known = ("v_readfirstlane_b32", "v_readlane_b32", "v_writelane_b32", *SWAP_DISTANCES)
    require(name in known, "this instruction")
    instruction.allow()
    to = registers(operands[0]).first
    if name == "v_writelane_b32":
        value, lane = scalar_reader(operands[1]), scalar_reader(operands[2])
        return lambda wave: wave.vgprs[to].put(lane(wave) & 63, u32(value(wave)))
    source = registers(operands[1]).first
    if name == "v_readfirstlane_b32":
        return lambda wave: wave.set_scalar(to, 1, int(wave.vgprs[source, wave.live.argmax()]))
    if name == "v_readlane_b32":
        lane = scalar_reader(operands[2])
        return lambda wave: wave.set_scalar(to, 1, int(wave.vgprs[source, lane(wave) & 63]))
    return _swap(to, source, SWAP_DISTANCES[name])


def _swap(first: int, second: int, distance: int) -> Step:
    """The upper lanes of one register trade places with the lower lanes of the other."""
    partner, is_upper = LANES ^ distance, LANES & distance != 0

    def step(wave: Wave) -> None:
        x, y = wave.vgprs[[first, second]]
        wave.set_vector(first, np.where(is_upper, y[partner], x) if distance else y)
        wave.set_vector(second, np.where(is_upper, y, x[partner]))

    return step


def _permute(instruction: Instruction) -> Step:
    instruction.allow("offset")
    to, *_, data = indices = [registers(operand).first for operand in instruction.operands]
    offset = instruction.modifiers.get("offset", 0)
    if instruction.name == "ds_swizzle_b32":
        lanes = _swizzle(offset)
        return lambda wave: wave.set_vector(to, (wave.vgprs[data] * wave.live)[lanes])

    def other_lanes(wave: Wave) -> Array:
        return wave.vgprs[indices[1]] + offset >> 2 & 63

    def pull(wave: Wave) -> None:
        wave.set_vector(to, (wave.vgprs[data] * wave.live)[other_lanes(wave)])

    def push(wave: Wave) -> None:
        received = np.zeros(64, u32)
        # Of several lanes that send to the same one, the highest wins.
        received[other_lanes(wave)[wave.live]] = wave.vgprs[data][wave.live]
        wave.set_vector(to, received)

    return pull if instruction.name == "ds_bpermute_b32" else push


def _swizzle(pattern: str) -> Array:
    """The lane that each lane reads, under a pattern such as `swizzle(SWAP,16)`."""
    match str(pattern).removeprefix("swizzle(").removesuffix(")").split(","):
        case ["SWAP", size]:
            return LANES ^ int(size)
        case ["REVERSE", size]:
            return LANES ^ int(size) - 1
        case ["BROADCAST", size, lane]:
            return LANES & -int(size) | int(lane)
        case ["QUAD_PERM", *picks]:
            return SOURCE_LANES["quad_perm"]([int(pick) for pick in picks])
        case ["BITMASK_PERM", rules]:
            # Each of the lane number's low five bits is cleared, set, preserved or inverted.
            bits = {"0": LANES & 0, "1": LANES | 31, "p": LANES, "i": ~LANES}
            return LANES & 32 | sum(bits[rule] & 16 >> i for i, rule in enumerate(rules.strip('"')))
    raise NotImplementedError("this swizzle is not emulated")
