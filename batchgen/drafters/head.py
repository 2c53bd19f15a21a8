"""A head: a drafter's few layers, which read the target's hidden states and use its ranks."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from batchgen.device.context import StepContext
from batchgen.device.forward import Phases, lay_out, pack
from batchgen.distributed.group import SINGLE_RANK, Ranks
from batchgen.model.attention import Batch, LayerShape
from batchgen.model.cache import KVCache
from batchgen.model.loader.matrices import MatrixReader
from batchgen.model.loader.streaming import fill
from batchgen.model.loader.tensors import Tensors
from batchgen.model.paged import PagedModel
from batchgen.settings import Precision


class Head:
    """All ranks call `store`, `forward`, `block` and `logits`. Each head has only some of them."""

    name: str  # in the statistics
    aux_layers: Sequence[int]
    width: int  # of the hidden states that it takes
    cache: KVCache
    weights: int  # how many a draft is multiplied by
    ranks: Ranks = SINGLE_RANK
    index = 0  # by which the other ranks know it
    # [columns] int32, rising: the token of each logit, if it has a vocabulary of its own.
    ids: Tensor | None = None
    shapes: Sequence[LayerShape] = ()  # of its attention, to be tuned and checked

    def mix(self, aux_states: Sequence[Tensor]) -> Tensor:  # [tokens, width]
        """On rank 0: its hidden states, from the target's aux hidden states."""
        return aux_states[0]

    def store(self, batch: Batch, hidden: Tensor) -> None:
        """Write the keys and values of tokens that the target has read."""
        raise NotImplementedError

    def forward(self, batch: Batch, hidden: Tensor) -> tuple[Tensor, Tensor]:
        """For one token of each slot: the next one's logits, and its hidden states."""
        raise NotImplementedError

    def block(self, batch: Batch) -> Tensor:  # [tokens, width]
        """For a block of tokens of each slot: the hidden states from which drafts are drawn."""
        raise NotImplementedError

    def logits(self, hidden: Tensor) -> Tensor:
        raise NotImplementedError


class HeadSource(ABC):
    """Where a head's weights are. It is sent to the other ranks, so it holds none."""

    @abstractmethod
    def skeleton(self, dtype: torch.dtype) -> PreTrainedModel:
        """One of transformers' models with the head's layers, and its other weights as children."""

    @abstractmethod
    def load(self, target: PagedModel, precision: Precision) -> Head:
        """Load the shard that goes with this rank's shard of the target."""

    def precision(self, target: Precision) -> Precision:
        return target.for_drafter


def add_children(module: nn.Module, **children: nn.Module | None) -> None:
    for name, child in children.items():
        setattr(module, name, child)


def fill_head(
    module: PreTrainedModel, tensors: Tensors, target: PagedModel, quantize: bool = False
) -> None:
    kernels, device = target.kernels, target.device
    reader = MatrixReader(tensors, device, target.dtype, kernels.fp8_dtype(device), quantize)
    fill(module.requires_grad_(False), reader, kernels, target.ranks, whole_embedding=False)


class HeadPhases(Phases):
    """Brings a head's inputs from rank 0 to the other ranks."""

    def __init__(self, ctx: StepContext, head: Head, dtype: torch.dtype) -> None:
        super().__init__(ctx, head.ranks, head.index, head.cache)
        self._head, self._dtype = head, dtype

    def batch(
        self,
        first: Tensor,  # [slots] int32: the position of each slot's first token
        fed: Tensor,  # [slots] int32
        size: int,
        shift: int = 0,  # as in `pack`
    ) -> Batch:
        """Only rank 0 knows the tokens. It may change them before it passes the batch on."""
        ctx, broadcast = self._ctx, self._ranks.broadcast
        return pack(ctx, broadcast(first), lay_out(ctx, broadcast(fed), size), shift)

    def store(self, batch: Batch, hidden: Tensor) -> None:
        self._head.store(self._shared(batch), self._ranks.broadcast(hidden))

    def draw(self, batch: Batch, hidden: Tensor) -> tuple[Tensor, Tensor]:
        return self._head.forward(self._shared(batch), self._ranks.broadcast(hidden))

    def block(self, batch: Batch) -> Tensor:
        return self._head.block(self._shared(batch))

    def logits(self, hidden: Tensor) -> Tensor:
        return self._head.logits(self._ranks.broadcast(hidden))

    def _shared(self, batch: Batch) -> Batch:
        self._ranks.broadcast(batch.tokens)
        return batch

    def _room(self, rows: int) -> Tensor:
        return self._first.new_empty((rows, self._head.width), dtype=self._dtype)

    def _follow_store(self, size: int) -> None:
        batch = self.batch(self._first, self._fed, size)
        self.store(batch, self._room(len(batch.tokens)))

    def _follow_draw(self, size: int) -> None:
        batch = self.batch(self._first, self._fed, size)
        self.draw(batch, self._room(len(batch.tokens)))

    def _follow_block(self, size: int) -> None:
        self.block(self.batch(self._first, self._fed, size))

    def _follow_logits(self, size: int) -> None:
        self.logits(self._room(size))
