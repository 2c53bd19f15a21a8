"""Compiles kernels for a GPU that isn't here, and describes what each takes of it."""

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

# Taken at import, so that an emulator inside another doesn't compile through the outer one.
TRITON_RUN = JITFunction.run
TRITON_VERSION = tuple(map(int, triton.__version__.split(".")[:2]))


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


def compile_launch(function: Any, args: tuple[Any, ...], options: dict[str, Any]) -> Any:
    """Triton's CompiledKernel for a launch of a JITFunction, on the active driver's target."""
    if TRITON_VERSION >= (3, 9):
        return TRITON_RUN(function, *args, grid=None, warmup=True, **options)
    # A function's first use on a device sets its `compile`, so that must come before the swap.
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
            status = 0  # It comes before any lowering, so the parent can safely meet it too.
        except Exception:
            traceback.print_exc()
        finally:
            os._exit(status)
    if os.waitpid(child, 0)[1]:
        raise RuntimeError(f"Triton failed to compile {source.name}. Its error is printed above.")
    return triton.compile(source, **options)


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
