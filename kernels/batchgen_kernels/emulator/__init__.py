"""Runs the code that Triton compiles for AMD's gfx90a, gfx942 and gfx950 on CPU tensors.

    with Emulator("gfx942") as emulator:
        kernel[grid](x, out)
    emulator.take_counts()["kernel"]["vector"]

Unlike Triton's interpreter, it executes the assembly that the GPU would, with its bfloat16, FP8 and
matrix instructions. It checks memory bounds, and races in LDS (shared memory). Registers and LDS
start out as NaNs, so that an uninitialised read shows in the result.

It does not model time, the matrix unit's inner rounding, the error of approximate instructions
such as `v_exp_f32`, or races between workgroups. It has not been compared with hardware.
"""

from batchgen_kernels.emulator.compiled import Compiled
from batchgen_kernels.emulator.launch import Emulator, Reads, without_barriers
from batchgen_kernels.emulator.machine import Fault
from batchgen_kernels.emulator.program import UnknownInstruction

__all__ = ["Compiled", "Emulator", "Fault", "Reads", "UnknownInstruction", "without_barriers"]
