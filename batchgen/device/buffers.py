"""The tensors that outlive a phase of a step. A graph reads and writes them in place."""

import torch
from torch import Tensor


class Buffers:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        # What a graph's replay is compared on: all that the rehearsal can change.
        self.watched: list[Tensor] = []
        self._all: list[Tensor] = []

    def zeros(self, *shape: int, dtype: torch.dtype = torch.int32, watch: bool = True) -> Tensor:
        """A large tensor should go unwatched, with the part that matters added to `watched`."""
        self._all.append(torch.zeros(shape, dtype=dtype, device=self.device))
        if watch:
            self.watched.append(self._all[-1])
        return self._all[-1]

    def clear(self) -> None:
        for tensor in self._all:
            tensor.zero_()
