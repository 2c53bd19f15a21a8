"""Compiles kernels for a GPU that isn't present, and reports their registers and occupancy."""

import os
import re
import subprocess
import tempfile
import traceback
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

# Saved at import, so that a nested emulator doesn't compile through the outer one's patch.
TRITON_RUN = JITFunction.run
TRITON_VERSION = tuple(map(int, triton.__version__.split(".")[:2]))


class Target(NamedTuple):
    triton: GPUTarget
    shared_bytes: int  # of a compute unit, or of NVIDIA's multiprocessor
    shared_granule: int  # shared memory is allocated in multiples of this
    max_waves: int  # per SIMD
    shared_overhead: int = 0  # bytes that the system takes for each workgroup


TARGETS = {
    "gfx90a": Target(GPUTarget("hip", "gfx90a", 64), 64 * 1024, 512, 8),
    "gfx942": Target(GPUTarget("hip", "gfx942", 64), 64 * 1024, 512, 8),
    "gfx950": Target(GPUTarget("hip", "gfx950", 64), 160 * 1024, 1280, 8),
    "sm_90": Target(GPUTarget("cuda", 90, 32), 228 * 1024, 128, 16, shared_overhead=1024),
}
# On every target a compute unit has four SIMDs, with 512 registers per lane, allocated 8 at a time.
SIMDS, REGISTERS, REGISTER_GRANULE = 4, 512, 8


@dataclass(frozen=True)
class Compiled:
    """One specialization of a kernel."""

    name: str
    # This includes the arguments that Triton specialized to constants: None, and integers of 1.
    constexprs: dict[str, Any]
    warps: int
    shared_bytes: int
    registers: int  # VGPRs and AGPRs per lane
    # Spilled VGPRs, or else dwords of scratch memory. On sm_90, bytes of stack.
    spills: int
    # The occupancy: the waves of as many whole workgroups as registers and LDS allow, per SIMD.
    waves_per_simd: float
    assembly: str = field(repr=False)  # PTX on sm_90


def compile_launch(function: Any, args: tuple[Any, ...], options: dict[str, Any]) -> Any:
    """Compile a launch of a JITFunction for the active driver's target, without running it."""
    if TRITON_VERSION >= (3, 9):
        return TRITON_RUN(function, *args, grid=None, warmup=True, **options)
    # Triton sets `function.compile` on first use of a device, so trigger that before replacing it.
    function.device_caches[triton.runtime.driver.active.get_current_device()]
    function.compile = _compile_in_child
    try:
        return TRITON_RUN(function, *args, grid=None, warmup=True, **options)
    finally:
        function.compile = triton.compile


def _compile_in_child(source: Any, **options: Any) -> Any:
    """Triton 3.6 chooses its FP8 conversions once in a process, for the first AMD target it sees.

    For a later target it then fails, or emits other code than a GPU's process would. So a child
    process compiles each kernel, and this one only finds it in Triton's cache on disk.
    """
    child = os.fork()
    if not child:
        status = 1
        try:
            triton.compile(source, **options)
            status = 0
        except triton.CompilationError:
            status = 0  # This precedes lowering, so the parent can safely raise it again itself.
        except Exception:
            traceback.print_exc()
        finally:
            os._exit(status)
    if os.waitpid(child, 0)[1]:
        raise RuntimeError(f"Triton failed to compile {source.name}. Its error is printed above.")
    return triton.compile(source, **options)


def describe(kernel: Any, target: Target) -> Compiled:
    """Read the resource usage of Triton's CompiledKernel, and work out its occupancy."""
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
