"""Copies between the host and the device, and timings, that never make the host wait."""

import time
from itertools import pairwise
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor


def upload(array: NDArray[Any], device: torch.device) -> Tensor:
    tensor = torch.from_numpy(array)
    # torch's pinned allocator keeps a block from reuse until the copies from it are done.
    return (tensor.pin_memory() if device.type == "cuda" else tensor).to(device, non_blocking=True)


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
    """Times work where it runs, which on a GPU is later than its launch."""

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
