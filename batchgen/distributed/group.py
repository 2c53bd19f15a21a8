"""The collectives between the ranks of one model."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, distributed

from batchgen.distributed.orders import Order

CPU = torch.device("cpu")
# torch 2.13 renamed it.
_all_gather = getattr(distributed, "all_gather_single", distributed.all_gather_into_tensor)


@dataclass(frozen=True)
class Ranks:
    """A tensor-parallel group. With more than one rank, it is torch's default process group."""

    rank: int = 0
    size: int = 1
    device: torch.device = CPU
    send: Callable[[Order], None] = lambda order: None  # from rank 0 to all others

    def sum(self, x: Tensor) -> Tensor:
        """All-reduce, in place."""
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
        """The minimum over the ranks. Unlike the collectives above, it makes the host wait."""
        if self.size == 1:
            return number
        tensor = torch.tensor([number], device=self.device)
        distributed.all_reduce(tensor, distributed.ReduceOp.MIN)
        return int(tensor)

    def agree(self, holds: bool) -> bool:
        """Whether it holds on every rank."""
        return bool(self.least(int(holds)))


SINGLE_RANK = Ranks()
