"""Packs a launch's arguments into the kernarg segment, from which the kernel reads them."""

import re
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from triton.runtime.jit import TensorWrapper

from batchgen_kernels.emulator.formats import Array, u8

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
