"""Stands in for Triton's driver, so that a launch compiles for a GPU and runs in the emulator."""

import ctypes
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Self

import numpy as np
import torch
import triton
from torch.multiprocessing.reductions import StorageWeakRef
from triton.runtime.jit import JITFunction, TensorWrapper

from batchgen_kernels.emulator.compiled import TARGETS, Compiled, compile_launch, describe
from batchgen_kernels.emulator.formats import Array, u8
from batchgen_kernels.emulator.machine import Allocation, Fault
from batchgen_kernels.emulator.program import Program

FLOATS = {"fp16": torch.half, "bf16": torch.bfloat16, "fp32": torch.float, "fp64": torch.double}
# The compiler may widen a scalar load past the last argument.
PADDING = 64


def flatten(kind: Any, value: Any) -> Iterator[tuple[str, Any]]:
    """The values that an argument passes at run time, each with its type in Triton's signature."""
    if isinstance(kind, tuple):
        for item_kind, item in zip(kind, value, strict=True):
            yield from flatten(item_kind, item)
    elif kind != "constexpr":
        yield kind, value.base if isinstance(value, TensorWrapper) else value


class ArgumentLayout:
    """Where each argument goes, according to the metadata at the end of a kernel's assembly."""

    def __init__(self, assembly: str) -> None:
        args = re.findall(r"\.offset:\s+(\d+)\s+\.size:\s+(\d+)\s+\.value_kind:\s+(\w+)", assembly)
        self.size = int(re.findall(r"\.kernarg_segment_size:\s+(\d+)", assembly)[0])
        self.explicit = [(int(at), int(n)) for at, n, kind in args if "hidden" not in kind]
        self.hidden = {kind: (int(at), int(n)) for at, n, kind in args if "hidden" in kind}

    def pack(self, passed: list[tuple[str, Any]], grid: tuple[int, ...], warps: int) -> Array:
        # Triton appends pointers to its global and profiling scratch memory, which stay null.
        fields = list(zip(self.explicit[:-2], passed, strict=True))
        for axis, groups, lanes in zip("xyz", grid, (64 * warps, 1, 1), strict=True):
            for name, value in (("block_count", groups), ("group_size", lanes)):
                if entry := self.hidden.get(f"hidden_{name}_{axis}"):
                    fields.append((entry, ("u32", value)))
        block = np.zeros(self.size + PADDING, u8)
        for (offset, size), (kind, value) in fields:
            block[offset : offset + size] = _to_bytes(kind, value, size)
        return block


def _to_bytes(kind: str, value: Any, size: int) -> Array:
    if kind in FLOATS:
        return torch.tensor([value], dtype=FLOATS[kind], device="cpu").view(torch.uint8).numpy()
    number = value.data_ptr() if isinstance(value, torch.Tensor) else int(value)
    return np.frombuffer((number % 256**size).to_bytes(size, "little"), u8)


class Reads(NamedTuple):
    bytes: int  # summed over the active lanes
    loads: int  # load instructions that a wave ran with at least one active lane


def without_barriers(assembly: str) -> str:
    """An `edit` that removes all barriers, to test that the race check then reports a fault."""
    return re.sub(r"(?m)^\s*s_barrier\b.*$", "", assembly)


class AbsentDriver:
    """The part of a Triton driver that compiling needs, for a GPU that isn't present."""

    def __init__(self, target: str) -> None:
        self.target = target

    def get_current_target(self) -> Any:
        return TARGETS[self.target].triton

    def get_current_device(self) -> str:
        # Triton caches kernels by device, so each target must look like a device of its own.
        return self.target

    def get_current_stream(self, device: str) -> int:
        return 0


class Emulator:
    """A context manager in which Triton launches compile for `target` and run on CPU tensors.

    A launch with a meta tensor is only compiled, which is all that "sm_90" allows. `backwards`
    reverses the order of workgroups and of their waves, on which no result should depend. `edit`
    changes each kernel's assembly before it runs.
    """

    def __init__(
        self, target: str, backwards: bool = False, edit: Callable[[str], str] | None = None
    ) -> None:
        if target not in TARGETS:
            raise ValueError(f"Unknown target {target!r}. Choose from {', '.join(TARGETS)}.")
        self.target, self.backwards, self.edit = target, backwards, edit
        self.launches: list[str] = []  # kernel names in order, including launches on meta tensors
        self._kernels: dict[str, Any] = {}  # this and the next two are keyed by kernel hash
        self._described: dict[str, Compiled] = {}
        self._programs: dict[str, tuple[Program, ArgumentLayout]] = {}
        self._reads: dict[StorageWeakRef, Reads] = {}
        self._replaced: list[tuple[Any, Any]] = []

    def install(self) -> Self:
        """Take over Triton's launches for the rest of the process."""
        if triton.knobs.runtime.interpret or not isinstance(triton.language.sum, JITFunction):
            raise RuntimeError(
                "The emulator runs compiled kernels, but Triton's interpreter is on. "
                "Use a process in which TRITON_INTERPRET is unset or 0 when Triton is imported."
            )

        def run(function: Any, /, *args: Any, grid: Any, warmup: bool, **options: Any) -> Any:
            return self._launch(function, args, options, grid, warmup)

        # Reading `driver.active` would look for a GPU.
        self._replaced.append((triton.runtime.driver._active, JITFunction.run))
        triton.runtime.driver.set_active(AbsentDriver(self.target))
        JITFunction.run = run
        return self

    def __enter__(self) -> Self:
        return self.install()

    def __exit__(self, *exception: object) -> None:
        driver, JITFunction.run = self._replaced.pop()
        triton.runtime.driver.set_active(driver)

    @property
    def compiled(self) -> list[Compiled]:
        """Every kernel compiled so far, in the order of their first launches."""
        for key in self._kernels.keys() - self._described.keys():
            self._described[key] = describe(self._kernels[key], TARGETS[self.target])
        return [self._described[key] for key in self._kernels]

    def take_counts(self) -> dict[str, Counter[str]]:
        """Return, for each kernel name, what all its waves have executed since the last call.

        "vector", "scalar" (with waits and branches), "memory" and "shared memory" are instructions.
        Matrix instructions count as their "matrix multiply-adds". "loads" are the loads among
        "memory", and "bytes loaded" is what their active lanes fetched.
        """
        counts: dict[str, Counter[str]] = defaultdict(Counter)
        for program, _ in self._programs.values():
            counts[program.name] += program.take_counts()
        return {name: count for name, count in counts.items() if count}

    def reads(self, tensor: torch.Tensor) -> Reads:
        """How much of the tensor's storage all vector loads so far have read."""
        return self._reads.get(StorageWeakRef(tensor.untyped_storage()), Reads(0, 0))

    def _launch(
        self, function: Any, args: tuple[Any, ...], options: dict[str, Any], grid: Any, warmup: bool
    ) -> Any:
        values = {param.name: param.default for param in function.params if param.has_default}
        values |= dict(zip(function.arg_names, args, strict=False)) | options
        if not warmup:
            grid = (*map(int, grid(values) if callable(grid) else grid), 1, 1)[:3]
            if 0 in grid:
                return None
        kernel = compile_launch(function, args, options)
        self._kernels[kernel.hash] = kernel
        if not warmup:
            self.launches.append(kernel.name)
            signature = kernel.src.signature.items()
            passed = [item for name, kind in signature for item in flatten(kind, values[name])]
            tensors = [value for _, value in passed if isinstance(value, torch.Tensor)]
            if not any(tensor.is_meta for tensor in tensors):
                self._run(kernel, grid, passed, tensors)
        return kernel

    def _run(
        self,
        kernel: Any,
        grid: tuple[int, ...],
        passed: list[tuple[str, Any]],
        tensors: list[torch.Tensor],
    ) -> None:
        target, warps, shared = (
            TARGETS[self.target],
            kernel.metadata.num_warps,
            kernel.metadata.shared,
        )
        if target.triton.backend != "hip":
            raise RuntimeError(f"Nothing can run for {self.target}. Compile with meta tensors.")
        if not all(tensor.is_cpu for tensor in tensors):
            raise RuntimeError(f"The emulator needs CPU tensors, and {kernel.name} got others.")
        if shared > target.shared_bytes:
            raise Fault(f"{kernel.name} needs {shared} bytes of LDS, more than {self.target} has")
        if kernel.hash not in self._programs:
            assembly = self.edit(kernel.asm["amdgcn"]) if self.edit else kernel.asm["amdgcn"]
            program = Program(assembly, kernel.name, self.target)
            self._programs[kernel.hash] = program, ArgumentLayout(assembly)
        program, layout = self._programs[kernel.hash]
        storages = [tensor.untyped_storage() for tensor in tensors]
        # A weak reference tells a storage from a later one at the same address.
        allocations = {StorageWeakRef(s): _allocation(s) for s in storages if s.nbytes()}
        arguments = Allocation(layout.pack(passed, grid, warps))
        program.launch(grid, warps, shared, arguments, list(allocations.values()), self.backwards)
        for storage, allocation in allocations.items():
            before = self._reads.get(storage, Reads(0, 0))
            self._reads[storage] = Reads(
                before.bytes + allocation.bytes_loaded, before.loads + allocation.loads
            )


def _allocation(storage: torch.UntypedStorage) -> Allocation:
    """Wrap the storage's bytes without copying or touching them."""
    data = (ctypes.c_char * storage.nbytes()).from_address(storage.data_ptr())
    return Allocation(np.frombuffer(memoryview(data), np.uint8))
