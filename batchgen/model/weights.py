"""Counts a loaded model's parameters and bytes, which decide what a step costs."""

from typing import NamedTuple

from torch import nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from batchgen.model.experts import Experts
from batchgen.model.linear import Projection
from batchgen_kernels.matmul import MatmulShape, Matrix


class Weights(NamedTuple):
    """The size of one rank's matrices."""

    body: int  # active parameters per token, without the LM head
    head: int  # parameters of the LM head
    dense_bytes: int
    expert_bytes: int
    expert_share: float  # the fraction of a layer's experts that one token uses
    quantizes_inputs: bool  # whether any matmul quantises its inputs to FP8

    @property
    def used(self) -> int:
        return self.body + self.head


def count_weights(module: PreTrainedModel) -> Weights:
    dense = [m.matrix for m in module.modules() if isinstance(m, Projection)]
    dense += [Matrix(m.weight) for m in module.modules() if isinstance(m, nn.Linear | Conv1D)]
    layers = [m for m in module.modules() if isinstance(m, Experts)]
    stacked = [matrix for layer in layers for matrix in layer.matrices]
    fraction = layers[0].active_fraction if layers else 0.0
    head = module.get_output_embeddings().weight.numel()
    used = sum(map(_count, dense)) + fraction * sum(map(_count, stacked))
    return Weights(
        body=int(used) - head,
        head=head,
        dense_bytes=sum(map(_bytes, dense)),
        expert_bytes=sum(map(_bytes, stacked)),
        expert_share=fraction,
        quantizes_inputs=any(m.quantizes_inputs for m in dense + stacked),
    )


def _count(matrix: Matrix) -> int:
    return matrix.weight.shape[:-1].numel() * matrix.inputs


def _bytes(matrix: Matrix) -> int:
    """A matrix's size. MXFP4's scales add a sixteenth, and FP8's are too few to count."""
    if matrix.scale is not None and matrix.format == "mxfp4":
        return matrix.weight.nbytes + matrix.scale.nbytes
    return matrix.weight.nbytes


def matmul_shapes(module: nn.Module) -> list[MatmulShape]:
    """List the matmul shapes of a model that runs its stock layers, with nothing merged."""
    shapes: list[MatmulShape] = []
    for child in module.modules():
        if isinstance(child, Projection):
            shapes.append(child.shape)
        elif isinstance(child, nn.Linear | Conv1D):
            weight = child.weight if isinstance(child, nn.Linear) else child.weight.T
            shapes.append(MatmulShape.of(Matrix(weight, None, child.bias)))
    return shapes
