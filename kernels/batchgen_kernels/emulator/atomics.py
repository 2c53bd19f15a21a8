"""Atomic operations, for both global memory and LDS."""

from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from batchgen_kernels.emulator.formats import TYPES, Array, f16, from_bf16, to_bf16, u8, u16
from batchgen_kernels.emulator.machine import Fault, LaneMemory
from batchgen_kernels.emulator.operands import require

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
