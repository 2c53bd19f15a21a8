"""Copies between the host and the device, and timings, that never make the host wait."""

import math
import time
from collections.abc import Mapping
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from numpy.typing import DTypeLike, NDArray
from torch import Tensor

DTYPES = {np.int32: torch.int32, np.int64: torch.int64, np.float32: torch.float32}
# Triton compiles a kernel anew for a pointer that is not a multiple of this.
ALIGNMENT = 16


class Layout:
    """Named arrays in one block of bytes, so that one copy moves them all."""

    def __init__(self, arrays: Mapping[str, tuple[tuple[int, ...], DTypeLike]]) -> None:
        self.bytes = 0
        self._parts: dict[str, tuple[slice, tuple[int, ...], np.dtype[Any]]] = {}
        for name, (shape, kind) in arrays.items():
            dtype = np.dtype(kind)
            size = math.prod(shape) * dtype.itemsize
            self._parts[name] = (slice(self.bytes, self.bytes + size), shape, dtype)
            self.bytes += size + -size % ALIGNMENT

    def arrays(self, block: NDArray[np.uint8]) -> dict[str, NDArray[Any]]:
        return {
            name: block[span].view(dtype).reshape(shape)
            for name, (span, shape, dtype) in self._parts.items()
        }

    def tensors(self, block: Tensor) -> dict[str, Tensor]:
        return {
            name: block[span].view(DTYPES[dtype.type]).view(shape)
            for name, (span, shape, dtype) in self._parts.items()
        }


def upload(array: NDArray[Any], device: torch.device) -> Tensor:
    return _pinned(array, device).to(device, non_blocking=True)


def upload_into(tensor: Tensor, array: NDArray[Any]) -> None:
    tensor.copy_(_pinned(array, tensor.device), non_blocking=True)


def upload_together(arrays: Mapping[str, NDArray[Any]], device: torch.device) -> dict[str, Tensor]:
    layout = Layout({name: (array.shape, array.dtype) for name, array in arrays.items()})
    block = torch.empty(layout.bytes, dtype=torch.uint8, pin_memory=device.type == "cuda")
    for name, room in layout.arrays(block.numpy()).items():
        room[...] = arrays[name]
    return layout.tensors(block.to(device, non_blocking=True))


def _pinned(array: NDArray[Any], device: torch.device) -> Tensor:
    """torch's pinned allocator keeps a block from reuse until the copies from it are done."""
    tensor = torch.from_numpy(array)
    return tensor.pin_memory() if device.type == "cuda" else tensor


class Download:
    """Copies to the host that are under way."""

    def __init__(self, *tensors: Tensor) -> None:
        self._done = None
        if tensors[0].is_cuda:
            self._copies = [tensor.to("cpu", non_blocking=True) for tensor in tensors]
            self._done = torch.cuda.current_stream(tensors[0].device).record_event()
        else:
            self._copies = [tensor.clone() for tensor in tensors]

    def wait(self) -> list[NDArray[Any]]:
        if self._done is not None:
            self._done.synchronize()
        return [copy.numpy() for copy in self._copies]


class Stopwatch:
    """Times work on the device that runs it: with events on a GPU, which runs behind the host."""

    def __init__(self, device: torch.device) -> None:
        self._on_gpu = device.type == "cuda"
        self._marks: list[Any] = []
        self.lap()

    def lap(self) -> None:
        if self._on_gpu:
            self._marks.append(torch.cuda.Event(enable_timing=True))
            self._marks[-1].record()
        else:
            self._marks.append(time.perf_counter())

    def laps(self) -> list[float]:
        """In seconds. The work must be done."""
        if self._on_gpu:
            return [start.elapsed_time(end) / 1000 for start, end in pairwise(self._marks)]
        return [end - start for start, end in pairwise(self._marks)]
