"""The state that instructions act on: a wavefront's registers, LDS and global memory."""

from collections import Counter, deque
from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import Any

import numpy as np

from batchgen_kernels.emulator.formats import MASK32, MASK64, Array, f32, i32, u8, u16, u32

LANES: Array = np.arange(64)
# The special SGPRs, at their numbers in the instruction encoding.
VCC, M0, EXEC = 106, 124, 126
# AGPRs (accumulation registers) are stored after the VGPRs, so a0 has this index.
FIRST_AGPR = 256
# The initial value of registers. It is NaN as a float, and far out of bounds as an offset.
POISON = 0xFFFFBAD1
# When this bit of the MODE register is set, float16 and FP8 overflows saturate.
FP16_OVERFLOW = 1 << 23


class Fault(Exception):
    """The kernel did something that is an error, or undefined, on a GPU."""


@lru_cache(maxsize=4096)
def lane_flags(mask: int) -> Array:
    """A 64-bit lane mask as 64 booleans."""
    flags = np.unpackbits(np.frombuffer(mask.to_bytes(8, "little"), u8), bitorder="little")
    flags.flags.writeable = False
    return flags.view(bool)


def lane_mask(flags: Array) -> int:
    return int.from_bytes(np.packbits(flags, bitorder="little").tobytes(), "little")


class LaneMemory:
    """An array in which each lane reads or writes a run of consecutive elements, at any address.

    It is indexed through a view whose items are whole, overlapping runs, so an access takes one
    index per lane. Nothing else is touched, so the array may be huge and mostly unmapped.
    """

    def __init__(self, data: Array) -> None:
        self.data = data
        self._views: dict[int, Array] = {}

    def read(self, addresses: Array, size: int) -> Array:  # [lanes] -> [lanes, size]
        return self._runs(size)[addresses].view(self.data.dtype).reshape(-1, size)

    def write(self, addresses: Array, values: Array) -> None:  # [lanes], [lanes, size]
        runs = self._runs(values.shape[1])
        runs[addresses] = values.ravel().view(runs.dtype)

    def _runs(self, size: int) -> Array:
        if size not in self._views:
            count, step = max(len(self.data) - size + 1, 0), self.data.itemsize
            self._views[size] = np.ndarray(count, f"V{size * step}", self.data.data, 0, (step,))
        return self._views[size]


class Allocation(LaneMemory):
    """The bytes of one tensor's storage, and how much vector loads have read of them."""

    def __init__(self, data: Array) -> None:
        super().__init__(data)
        self.start: int = data.ctypes.data
        self.end = self.start + len(data)
        self.loads = self.bytes_loaded = 0


class GlobalMemory:
    """The allocations that a launch's arguments point into. Any other address is a fault."""

    def __init__(self, allocations: list[Allocation]) -> None:
        self.allocations = allocations

    def find(self, address: int, size: int) -> Allocation:
        for allocation in self.allocations:
            if allocation.start <= address <= allocation.end - size:
                return allocation
        raise Fault(f"{size} bytes at {address:#x} are out of bounds of every argument")

    def locate(self, addresses: Array, size: int) -> Iterator[tuple[Allocation, Any, Array]]:
        """Yield each accessed allocation, an index of the lanes that access it, and offsets."""
        if not len(addresses):
            return
        listed = addresses.tolist()
        allocation = self.find(min(listed), size)
        if max(listed) <= allocation.end - size:
            yield allocation, slice(None), addresses - allocation.start
            return
        starts = np.array([self.find(address, size).start for address in listed])
        for start in set(starts.tolist()):
            yield self.find(start, size), starts == start, addresses[starts == start] - start


class SharedMemory:
    """A workgroup's LDS. To find races, it tracks who used each byte since the last barrier."""

    def __init__(self, size: int, waves: int, races: Counter[tuple[str, int]]) -> None:
        self.bytes = LaneMemory(np.full(size, 0xFF, u8))
        self.races = races  # by kind and instruction
        self.alone = waves == 1
        # For each byte, a bitmask of the waves that have read, written or atomically updated it.
        self.readers, self.writers, self.updaters = (
            LaneMemory(np.zeros(size, u16)) for _ in range(3)
        )
        # The union of those masks over all bytes, which lets most accesses skip most checks.
        self.any_readers = self.any_writers = self.any_updaters = 0
        self.in_flight = LaneMemory(np.zeros(size, bool))
        self.loads_in_flight = 0

    def load(self, wave: "Wave", addresses: Array, size: int) -> Array:
        self._check(wave, addresses, size, "read")
        if self.any_writers & ~wave.bit:
            writers = self.writers.read(addresses, size)
            if ((writers != 0) & (writers & wave.bit == 0)).any():
                self.races["read after write", wave.pc - 1] += 1
        self._check_atomics(wave, addresses, size)
        self.any_readers |= self._mark(self.readers, wave, addresses, size)
        return self.bytes.read(addresses, size)

    def store(self, wave: "Wave", addresses: Array, data: Array) -> None:
        size = data.shape[1]
        self._check(wave, addresses, size, "write")
        if (self.any_readers | self.any_writers) & ~wave.bit:
            contested = self._used_by_others(wave, addresses, size)
            # Storing the value that is already there is no race: several waves may hold a copy.
            if contested.any() and (contested & (self.bytes.read(addresses, size) != data)).any():
                self.races["write after access", wave.pc - 1] += 1
        self._check_atomics(wave, addresses, size)
        self.any_writers |= self._mark(self.writers, wave, addresses, size)
        self.bytes.write(addresses, data)

    def begin_atomic(self, wave: "Wave", addresses: Array, size: int) -> None:
        """Atomics race with other waves' loads and stores, but not with each other."""
        self._check(wave, addresses, size, "atomic")
        if self._used_by_others(wave, addresses, size).any():
            self.races["atomic after access", wave.pc - 1] += 1
        self.any_updaters |= self._mark(self.updaters, wave, addresses, size)

    def begin_load(self, wave: "Wave", addresses: Array, data: Array) -> Callable[[], None]:
        """Start a load from global memory directly into LDS. Return its completion callback."""
        self.store(wave, addresses, np.full_like(data, 0xFF))
        self.in_flight.write(addresses, np.ones(data.shape, bool))
        self.loads_in_flight += 1

        def complete() -> None:
            self.loads_in_flight -= 1
            self.in_flight.write(addresses, np.zeros(data.shape, bool))
            self.store(wave, addresses, data)

        return complete

    def barrier(self) -> None:
        for waves in (self.readers, self.writers, self.updaters):
            waves.data.fill(0)
        self.any_readers = self.any_writers = self.any_updaters = 0

    def _check(self, wave: "Wave", addresses: Array, size: int, access: str) -> None:
        if max(addresses.tolist(), default=-size) + size > len(self.bytes.data):
            raise Fault(f"LDS {access} out of bounds")
        if self.loads_in_flight and self.in_flight.read(addresses, size).any():
            self.races[f"{access} during a load in flight", wave.pc - 1] += 1

    def _check_atomics(self, wave: "Wave", addresses: Array, size: int) -> None:
        others = self.any_updaters & ~wave.bit
        if others and (self.updaters.read(addresses, size) & others).any():
            self.races["access after atomic", wave.pc - 1] += 1

    def _used_by_others(self, wave: "Wave", addresses: Array, size: int) -> Array:
        users = self.readers.read(addresses, size) | self.writers.read(addresses, size)
        return users & (0xFFFF ^ wave.bit) != 0

    def _mark(self, waves: LaneMemory, wave: "Wave", addresses: Array, size: int) -> int:
        if self.alone:
            return 0
        waves.write(addresses, waves.read(addresses, size) | wave.bit)
        return wave.bit


class Wave:
    """A wavefront: 64 lanes that run in lockstep. The object is reused for every workgroup."""

    def __init__(self, index: int, memory: GlobalMemory) -> None:
        self.bit = 1 << index
        self.memory = memory
        self.vgprs: Array = np.empty((2 * FIRST_AGPR, 64), u32)
        # Cached views of each VGPR in each 32-bit type. Making a view costs as much as an add.
        self.views: dict[Any, list[Array]] = {t: list(self.vgprs.view(t)) for t in (u32, i32, f32)}

    def start(self, lds: SharedMemory, scratch_bytes: int, mode: int) -> None:
        self.lds = lds
        self.scratch = LaneMemory(np.full(64 * scratch_bytes, 0xFF, u8))  # lane after lane
        self.vgprs.fill(POISON)
        self.sgprs = [POISON] * 128
        self.pc = self.scc = 0
        self.mode = mode
        # The vector memory instructions that s_waitcnt has not yet waited for, oldest first. A load
        # into LDS has a callback here. The others take effect at once, and have None.
        self.outstanding: deque[Callable[[], None] | None] = deque()
        self.set_scalar(EXEC, 2, MASK64)

    def set_scalar(self, first: int, count: int, value: int) -> None:
        for index in range(count):
            self.sgprs[first + index] = value >> 32 * index & MASK32
        if first + count > EXEC:
            self.exec = self.sgprs[EXEC] | self.sgprs[EXEC + 1] << 32
            self.live, self.all_live = lane_flags(self.exec), self.exec == MASK64

    def set_vector(self, register: int | slice, bits: Array) -> None:
        """Write the lanes that are active in the EXEC mask (`live`). `bits` is uint32."""
        if self.all_live:
            self.vgprs[register] = bits
        else:
            np.copyto(self.vgprs[register], bits, where=self.live)

    def get_bytes(self, first: int, count: int) -> Array:
        """Consecutive registers as memory would hold them: [64, 4 * count] uint8."""
        return np.ascontiguousarray(self.vgprs[first : first + count].T).view(u8)

    def set_bytes(self, first: int, data: Array) -> None:  # [64, 4 * count] uint8
        self.set_vector(slice(first, first + data.shape[1] // 4), data.view(u32).T)


# A decoded instruction. It returns AT_BARRIER or ENDED if the wave stops there, else None.
Step = Callable[[Wave], int | None]
AT_BARRIER, ENDED = 1, 2
