"""The processes that share one model, and what passes between them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, distributed

CPU = torch.device("cpu")
# torch 2.13 renamed it.
_all_gather = getattr(distributed, "all_gather_single", distributed.all_gather_into_tensor)


def _nobody(*order: Any) -> None:
    pass


@dataclass(frozen=True)
class Ranks:
    """Above a size of 1, they are torch's default process group. Only `least` makes the host wait.

    On rank 0, `tell` names a method of `Follower` for the others to call.
    """

    rank: int = 0
    size: int = 1
    device: torch.device = CPU
    tell: Callable[..., None] = _nobody

    def sum(self, x: Tensor) -> Tensor:
        """In place."""
        if self.size > 1:
            distributed.all_reduce(x)
        return x

    def broadcast(self, x: Tensor) -> Tensor:
        """From rank 0, in place."""
        if self.size > 1:
            distributed.broadcast(x, 0)
        return x

    def gather(self, x: Tensor) -> Tensor:
        """Every rank's tensor, joined along the last dimension."""
        if self.size == 1:
            return x
        parts = x.new_empty((self.size, *x.shape))
        _all_gather(parts.flatten(0, 1), x.contiguous())
        return parts.movedim(0, -2).flatten(-2)

    def least(self, number: int) -> int:
        if self.size == 1:
            return number
        tensor = torch.tensor([number], device=self.device)
        distributed.all_reduce(tensor, distributed.ReduceOp.MIN)
        return int(tensor)

    def agree(self, holds: bool) -> bool:
        return bool(self.least(int(holds)))


SINGLE_RANK = Ranks()
