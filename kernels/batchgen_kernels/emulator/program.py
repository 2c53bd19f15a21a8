"""A kernel's assembly, decoded into Python functions, and the loop that runs its waves."""

import re
from collections import Counter
from functools import lru_cache
from itertools import product

import numpy as np

from batchgen_kernels.emulator import lds, matrix, memory, scalar, vector
from batchgen_kernels.emulator.machine import (
    AT_BARRIER,
    FP16_OVERFLOW,
    LANES,
    Allocation,
    Fault,
    GlobalMemory,
    SharedMemory,
    Step,
    Wave,
)
from batchgen_kernels.emulator.operands import parse

# Decoders by the prefix of an instruction's name. The first match is used.
DECODERS = (
    ("s_", scalar.decode),
    ("v_mfma", matrix.decode),
    ("v_", vector.decode),
    ("ds_", lds.decode),
    ("", memory.decode),
)
# The kernel descriptor's settings that make up the MODE register, with their first bits.
MODE_FIELDS = {
    "float_denorm_mode_32": 4,
    "float_denorm_mode_16_64": 6,
    "dx10_clamp": 8,
    "ieee_mode": 9,
    "fp16_overflow": FP16_OVERFLOW.bit_length() - 1,
}
# Matches the sequence for a jump of over 128 KiB, which adds a label's distance to the PC.
LONG_JUMP = re.compile(r"s_getpc_b64.*\n.*:\n.*\((\.\w+)-\.Lpost_getpc.*\n.*\n\s*s_setpc_b64.*")


class UnknownInstruction(NotImplementedError):
    """A kernel has instructions, or forms of them, that the emulator lacks."""


@lru_cache(maxsize=1 << 16)
def _decode(line: str, target: str) -> Step:
    decode = next(decode for prefix, decode in DECODERS if line.startswith(prefix))
    return decode(parse(line, target))


def _work(name: str) -> dict[str, int]:
    """What one execution of an instruction by one wave adds to `take_counts`."""
    if name.startswith("v_mfma"):
        return {"matrix multiply-adds": matrix.multiply_adds(name.removesuffix("_e64"))}
    if name.startswith(("global_", "buffer_")):
        return {"memory": 1, "loads": int("_load_" in name)}
    kind = {"v": "vector", "s": "scalar", "ds": "shared memory"}.get(name.split("_")[0])
    return {kind: 1} if kind else {}


class Program:
    def __init__(self, assembly: str, name: str, target: str) -> None:
        self.name = name
        # The kernel descriptor, which says what the registers hold at the start.
        self.settings = Counter(
            {key: int(value) for key, value in re.findall(r"\.amdhsa_(\w+) (\d+)\n", assembly)}
        )
        self.lines: list[str] = []
        labels = {}
        body = assembly.split(f"\n{name}:")[1].split(".amdhsa_kernel")[0]
        for line in LONG_JUMP.sub(r"s_branch \1", body).splitlines():
            line = line.split(";")[0].strip()
            if line.endswith(":"):
                labels[line[:-1]] = len(self.lines)
            elif line and not line.startswith("."):
                self.lines.append(line)
        self.steps: list[Step] = []
        unknown = {}
        for line in self.lines:
            mnemonic, *operands = line.split()
            try:
                if mnemonic in scalar.BRANCHES:
                    self.steps.append(scalar.branch(mnemonic, labels[operands[0]]))
                else:
                    self.steps.append(_decode(line, target))
            except (NotImplementedError, LookupError, ValueError) as error:
                unknown[mnemonic] = f"\n  {line}: {error}"
        if unknown:
            raise UnknownInstruction(
                f"Can't emulate {name} on {target}:{''.join(unknown.values())}"
            )
        self._hits = [0] * len(self.steps)  # how often a wave has run each line
        self._bytes_loaded = 0

    def launch(
        self,
        grid: tuple[int, ...],
        warps: int,
        shared_bytes: int,
        arguments: Allocation,
        tensors: list[Allocation],
        backwards: bool,
    ) -> None:
        """Run the workgroups in turn. Within one, each wave runs to the next barrier in turn."""
        races: Counter[tuple[str, int]] = Counter()
        global_memory = GlobalMemory([*tensors, arguments])
        waves = [Wave(index, global_memory) for index in range(warps)]
        shared_bytes += self.settings["group_segment_fixed_size"]
        order = -1 if backwards else 1
        for z, y, x in product(*(range(size)[::order] for size in reversed(grid))):
            shared = SharedMemory(shared_bytes, warps, races)
            for index, wave in enumerate(waves):
                self._start(wave, index, (x, y, z), shared, arguments.start)
            running = waves[::order]
            with np.errstate(all="ignore"):
                while running:
                    running = [wave for wave in running if self._run(wave, (x, y, z)) == AT_BARRIER]
                    shared.barrier()
        self._bytes_loaded += sum(tensor.bytes_loaded for tensor in tensors)
        if races:
            found = "".join(f"\n  {kind} at `{self.lines[pc]}`" for kind, pc in list(races)[:8])
            raise Fault(f"{self.name} has races in shared memory:{found}")

    def take_counts(self) -> Counter[str]:
        counts = Counter({"bytes loaded": self._bytes_loaded})
        for line, hits in zip(self.lines, self._hits, strict=True):
            if hits:
                for kind, amount in _work(line.split()[0]).items():
                    counts[kind] += hits * amount
        self._hits, self._bytes_loaded = [0] * len(self.steps), 0
        return +counts

    def _start(
        self, wave: Wave, index: int, group: tuple[int, ...], shared: SharedMemory, arguments: int
    ) -> None:
        """Set the registers as the dispatcher does."""
        settings = self.settings
        mode = sum(settings[name] << shift for name, shift in MODE_FIELDS.items())
        wave.start(shared, settings["private_segment_fixed_size"], mode)
        first = 4 * settings["user_sgpr_private_segment_buffer"]
        if first:
            wave.set_scalar(0, 2, memory.SCRATCH_BASE)
        first += 2 * settings["user_sgpr_dispatch_ptr"] + 2 * settings["user_sgpr_queue_ptr"]
        wave.set_scalar(first, 2, arguments)
        ids = [group[i] for i in range(3) if settings[f"system_sgpr_workgroup_id_{'xyz'[i]}"]]
        # The SGPR after the workgroup ids is the wave's offset in scratch memory.
        for register, value in enumerate([*ids, 0], settings["user_sgpr_count"]):
            wave.sgprs[register] = value
        wave.vgprs[0] = 64 * index + LANES

    def _run(self, wave: Wave, group: tuple[int, ...]) -> int:
        """Run a wave to its next barrier or its end, and return AT_BARRIER or ENDED."""
        steps, hits, stop, pc = self.steps, self._hits, None, wave.pc
        try:
            while stop is None:
                pc = wave.pc
                hits[pc] += 1
                wave.pc = pc + 1
                stop = steps[pc](wave)
        except Exception as error:
            where = f"{self.name}, workgroup {group}, at `{self.lines[pc]}`"
            if isinstance(error, Fault):
                raise Fault(f"{where}: {error}") from None
            if isinstance(error, NotImplementedError):
                raise UnknownInstruction(f"{where}: {error}") from None
            error.add_note(f"While emulating {where}")
            raise
        return stop
