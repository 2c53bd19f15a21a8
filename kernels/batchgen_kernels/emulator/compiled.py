"""The targets that kernels can be compiled for, and what a compiled kernel takes of one."""

import re
import subprocess
import tempfile
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import triton
from triton.backends.compiler import GPUTarget


class Target(NamedTuple):
    triton: GPUTarget
    shared_bytes: int  # of a compute unit, or of NVIDIA's multiprocessor
    shared_granule: int  # shared memory is allocated in multiples of this
    max_waves: int  # on a SIMD
    shared_overhead: int = 0  # bytes that the system takes for each workgroup


TARGETS = {
    "gfx90a": Target(GPUTarget("hip", "gfx90a", 64), 64 * 1024, 512, 8),
    "gfx942": Target(GPUTarget("hip", "gfx942", 64), 64 * 1024, 512, 8),
    "gfx950": Target(GPUTarget("hip", "gfx950", 64), 160 * 1024, 1280, 8),
    "sm_90": Target(GPUTarget("cuda", 90, 32), 228 * 1024, 128, 16, shared_overhead=1024),
}
# On all of them a compute unit has four SIMDs, with 512 registers a lane, allocated in eights.
SIMDS, REGISTERS, REGISTER_GRANULE = 4, 512, 8


@dataclass(frozen=True)
class Compiled:
    """One specialization of a kernel."""

    name: str
    # With the arguments that Triton made constant: None, and integers equal to 1.
    constexprs: dict[str, Any]
    warps: int
    shared_bytes: int
    registers: int  # vector and accumulation registers of a lane
    # Spilled vector registers, or else dwords of scratch memory. On sm_90, bytes of stack.
    spills: int
    # As many whole workgroups as registers and shared memory allow, averaged over the SIMDs.
    waves_per_simd: float
    assembly: str = field(repr=False)  # PTX on sm_90


def describe(kernel: Any, target: Target) -> Compiled:
    """`kernel` is Triton's CompiledKernel."""
    if target.triton.backend == "hip":
        assembly = kernel.asm["amdgcn"]
        registers = _number(r"\.vgpr_count:", assembly)
        scratch_bytes = _number(r"\.private_segment_fixed_size:", assembly)
        spills = _number(r"\.vgpr_spill_count:", assembly) or scratch_bytes // 4
    else:
        assembly, usage = kernel.asm["ptx"], _resource_usage(kernel.asm["cubin"])
        registers, spills = _number("REG:", usage), _number("STACK:", usage)
    warps, shared = kernel.metadata.num_warps, kernel.metadata.shared
    waves = min(target.max_waves, REGISTERS // _round_up(max(registers, 1), REGISTER_GRANULE))
    workgroups = SIMDS * waves // warps
    if allocated := _round_up(shared + target.shared_overhead, target.shared_granule):
        workgroups = min(workgroups, target.shared_bytes // allocated)
    names = kernel.src.fn.arg_names
    constexprs = {
        names[index] + "".join(f"[{item}]" for item in path): getattr(value, "value", value)
        for (index, *path), value in kernel.src.constants.items()
    }
    occupancy = workgroups * warps / SIMDS
    return Compiled(kernel.name, constexprs, warps, shared, registers, spills, occupancy, assembly)


def _number(label: str, text: str) -> int:
    return int(re.findall(label + r"\s*(\d+)", text)[0])


def _round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


def _resource_usage(cubin: bytes) -> str:
    with tempfile.NamedTemporaryFile() as file:
        file.write(cubin)
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name]
        return subprocess.check_output(command, text=True)
