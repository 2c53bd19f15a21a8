"""What a loaded model's matrices cost a step."""

from typing import NamedTuple

from torch import nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from batchgen.model.experts import Experts
from batchgen.model.linear import Projection
from batchgen_kernels.products import Matrix


class Weights(NamedTuple):
    """Of one rank."""

    body: int  # how many a token is multiplied by
    head: int
    dense_bytes: int
    expert_bytes: int
    expert_share: float  # of the experts, that one token uses
    # Those that need batchgen's own products: scales in a row, and whether they are experts'.
    kinds: frozenset[tuple[int, bool]]
    narrows_inputs: bool

    @property
    def used(self) -> int:
        return self.body + self.head


def count_weights(module: PreTrainedModel) -> Weights:
    dense = [m.matrix for m in module.modules() if isinstance(m, Projection)]
    dense += [Matrix(m.weight) for m in module.modules() if isinstance(m, nn.Linear | Conv1D)]
    layers = [m for m in module.modules() if isinstance(m, Experts)]
    stacked = [matrix for layer in layers for matrix in layer.matrices]
    share, head = layers[0].share if layers else 0.0, module.get_output_embeddings().weight.numel()
    used = sum(m.weight.numel() for m in dense) + share * sum(m.weight.numel() for m in stacked)
    special = [m for m in dense if m.scale is not None] + stacked
    return Weights(
        body=int(used) - head,
        head=head,
        dense_bytes=sum(m.weight.nbytes for m in dense),
        expert_bytes=sum(m.weight.nbytes for m in stacked),
        expert_share=share,
        kinds=frozenset(
            (0 if m.scale is None else min(m.scale.shape[-1], 2), m.weight.dim() == 3)
            for m in special
        ),
        narrows_inputs=any(m.narrows_inputs for m in special),
    )
