"""A model as the engine sees it: a body that runs on every fed token, and a head on a few."""

from collections.abc import Sequence
from typing import Protocol

from torch import Tensor
from transformers import PreTrainedModel

from batchgen.model.attention import Batch
from batchgen.model.cache import KVCache
from batchgen.model.fused import FusedDecoder, can_fuse
from batchgen.model.ranks import ALONE, Ranks
from batchgen.model.stock import StockDecoder
from batchgen.model.support import survey_layers
from batchgen.model.weights import count_weights
from batchgen_kernels import Kernels
from batchgen_kernels.products import MatmulShape


class Decoder(Protocol):
    widths: tuple[int, ...]  # of the tensors that pass from the body to the head
    matmuls: list[MatmulShape]  # all that a step launches

    def body(self, batch: Batch, taps: Sequence[int]) -> tuple[list[Tensor], list[Tensor]]:
        """The head's inputs, and the inputs of the layers in `taps`. All are [tokens, width]."""

    def head(self, carried: Sequence[Tensor]) -> Tensor:
        """[rows, vocab] logits from some rows of the body's tensors."""


class PagedModel:
    """Takes `module` apart. `vocab` is the number of real tokens; logits past it are dropped."""

    def __init__(
        self, module: PreTrainedModel, kernels: Kernels, vocab: int, ranks: Ranks = ALONE
    ) -> None:
        self.config = module.config
        self.kernels, self.ranks = kernels, ranks
        self.device, self.dtype = module.device, module.dtype
        self.embedding = module.get_input_embeddings()
        self.vocab: int = min(vocab, self.embedding.num_embeddings)
        self.cache = KVCache(survey_layers(module), kernels, self.dtype, self.device)
        self.weights = count_weights(module)
        self.decoder: Decoder = (
            FusedDecoder(module, self.cache, ranks)
            if can_fuse(module)
            else StockDecoder(module, self.cache)
        )
        # Each distinct one, as this rank launches it.
        self.matmuls = tuple(dict.fromkeys(self.decoder.matmuls))

    def body(self, batch: Batch, taps: Sequence[int] = ()) -> tuple[list[Tensor], list[Tensor]]:
        # A drafter's table may lack the last few tokens of the target's.
        tokens = batch.tokens.clamp(max=self.embedding.num_embeddings - 1)
        return self.decoder.body(batch._replace(tokens=tokens), taps)

    def head(self, carried: Sequence[Tensor]) -> Tensor:  # [rows, vocab]
        return self.decoder.head(carried)[:, : self.vocab]
