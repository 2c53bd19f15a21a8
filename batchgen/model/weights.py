"""What a loaded model's matrices cost a step."""

from typing import NamedTuple

from torch import nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from batchgen.model.experts import Experts
from batchgen.model.linear import Projection
from batchgen_kernels.matmul import MatmulShape, Matrix


class Weights(NamedTuple):
    """Of one rank."""

    body: int  # how many a token is multiplied by
    head: int
    dense_bytes: int
    expert_bytes: int
    expert_share: float  # of the experts, that one token uses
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
    used = sum(map(_count, dense)) + share * sum(map(_count, stacked))
    return Weights(
        body=int(used) - head,
        head=head,
        dense_bytes=sum(map(_bytes, dense)),
        expert_bytes=sum(map(_bytes, stacked)),
        expert_share=share,
        narrows_inputs=any(m.narrows_inputs for m in dense + stacked),
    )


def _count(matrix: Matrix) -> int:
    return matrix.weight.shape[:-1].numel() * matrix.inputs


def _bytes(matrix: Matrix) -> int:
    """MXFP4's scales add a sixteenth. FP8's are too few to count."""
    if matrix.scale is not None and matrix.format == "mxfp4":
        return matrix.weight.nbytes + matrix.scale.nbytes
    return matrix.weight.nbytes


def matmul_shapes(module: nn.Module) -> list[MatmulShape]:
    """Of a model that runs its layers as they are, with nothing merged."""
    shapes: list[MatmulShape] = []
    for child in module.modules():
        if isinstance(child, Projection):
            shapes.append(child.shape)
        elif isinstance(child, nn.Linear | Conv1D):
            weight = child.weight if isinstance(child, nn.Linear) else child.weight.T
            shapes.append(MatmulShape.of(Matrix(weight, None, child.bias)))
    return shapes
