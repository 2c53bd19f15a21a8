"""Linear layers with fixed weights: packed for the CPU, in FP8, sharded, or merged."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from batchgen.errors import Refusal
from batchgen_kernels import Kernels
from batchgen_kernels.cpu import matmul
from batchgen_kernels.fp8 import Quantized
from batchgen_kernels.matmul import MatmulShape, Matrix

Layer = Callable[[Tensor], Tensor]


class Linear(nn.Module):
    """An unquantised linear layer. On a CPU it packs its weight once, which is much faster."""

    def __init__(self, weight: Tensor, bias: Tensor | None = None) -> None:
        super().__init__()
        self._weight, self._bias = weight.detach(), None if bias is None else bias.detach()
        self._in_panels = matmul.can_multiply(weight)
        if self._in_panels:
            self._weight = matmul.pack_panels(self._weight)
        elif can_pack(weight):
            self._weight = torch.ops.mkldnn._reorder_linear_weight(self._weight.contiguous())

    def forward(self, inputs: Tensor) -> Tensor:
        operands = (inputs, self._weight, self._bias)
        if self._in_panels:
            return matmul.multiply(*operands)
        if self._weight.is_mkldnn:
            return torch.ops.mkldnn._linear_pointwise(*operands, "none", [], "")
        return nn.functional.linear(*operands)


class Projection(nn.Module):
    """Replaces an `nn.Linear` whose weight is in FP8 or sharded over ranks.

    `join` is the all-reduce or all-gather of the ranks' outputs. `split` marks a layer that is
    row-parallel whenever there are several ranks.
    """

    weight: Tensor
    scale: Tensor | None
    bias: Tensor | None

    def __init__(
        self, matrix: Matrix, kernels: Kernels, join: Layer | None = None, split: bool = False
    ) -> None:
        super().__init__()
        for name, tensor in matrix._asdict().items():
            self.register_buffer(name, tensor)
        self.in_features = matrix.weight.shape[1]
        self.shape = MatmulShape.of(matrix, split)
        self._join = join
        self._multiply: Layer = partial(kernels.matmul, matrix=matrix, split=split)

    @property
    def matrix(self) -> Matrix:
        return Matrix(self.weight, self.scale, self.bias)

    def pack(self) -> None:
        if self.scale is None:
            self._multiply = Linear(self.weight, self.bias).forward
        del self.weight

    def forward(self, inputs: Tensor) -> Tensor:
        output = self._multiply(inputs.reshape(-1, self.in_features))
        return (self._join(output) if self._join else output).unflatten(0, inputs.shape[:-1])


class Matmul:
    """One of the fused layers' matmuls. If `quantizes_inputs`, it also takes FP8 inputs."""

    def __init__(self, matrix: Matrix, kernels: Kernels, split: bool = False) -> None:
        self.shape, self.quantizes_inputs = MatmulShape.of(matrix, split), matrix.quantizes_inputs
        self._multiply: Callable[..., Tensor] = (
            Linear(matrix.weight, matrix.bias).forward
            if matrix.scale is None
            else partial(kernels.matmul, matrix=matrix, split=split)
        )

    def __call__(self, x: Tensor | Quantized) -> Tensor:  # [rows, inputs] to [rows, outputs]
        if isinstance(x, Quantized) and not self.quantizes_inputs:
            return self._multiply(x.plain)
        return self._multiply(x)


def combine(matrices: Sequence[Matrix], how: Callable[[list[Tensor]], Tensor]) -> Matrix:
    """Join matrices by applying `how` (cat or stack) to their weights, scales and biases."""
    if len({matrix.weight.dtype for matrix in matrices}) > 1:
        raise Refusal(
            "Only some of a layer's query, key and value weights, or of its gate and up weights "
            "or experts, are in FP8. batchgen needs them alike. Choose another checkpoint."
        )
    # Not every build of torch can copy FP8 tensors together.
    weight = how([matrix.weight.view(torch.uint8) for matrix in matrices])
    _, *others = zip(*_with_equal_blocks(matrices), strict=True)
    scale, bias = (None if parts[0] is None else how(list(parts)) for parts in others)
    return Matrix(weight.view(matrices[0].weight.dtype), scale, bias)


def _with_equal_blocks(matrices: Sequence[Matrix]) -> Iterator[Matrix]:
    """Repeat rows of scales so that all the matrices' blocks have the same height."""
    heights = [0 if m.scale is None else len(m.weight) // len(m.scale) for m in matrices]
    common = math.gcd(*heights)
    for matrix, height in zip(matrices, heights, strict=True):
        if matrix.scale is not None and height > common:
            matrix = matrix._replace(scale=matrix.scale.repeat_interleave(height // common, 0))
        yield matrix


def take_rows(matrix: Matrix, ranges: Sequence[range]) -> Matrix:
    """The matrix that has these ranges of rows, in this order."""
    weight, scale, bias = matrix
    height = 1 if scale is None else len(weight) // len(scale)
    block = math.gcd(height, *(edge for rows in ranges for edge in (rows.start, rows.stop)))
    rows = torch.tensor([row for rows in ranges for row in rows], device=weight.device)
    return Matrix(
        weight.view(torch.uint8)[rows].view(weight.dtype),
        None if scale is None else scale[rows[::block] // height],
        None if bias is None else bias[rows],
    )


def matrix_named(weights: Mapping[str, Tensor], name: str) -> Matrix:
    return Matrix._make(weights.get(f"{name}.{field}") for field in Matrix._fields)


def merged(
    weights: Mapping[str, Tensor], kernels: Kernels, *names: str, split: bool = False
) -> Matmul:
    """Build one matmul for the named layers, such as Q, K and V, with outputs concatenated."""
    parts = [matrix_named(weights, name) for name in names]
    return Matmul(combine(parts, torch.cat) if len(parts) > 1 else parts[0], kernels, split)


def can_pack(weight: Tensor) -> bool:
    if not (weight.is_cpu and torch.backends.mkldnn.is_available()):
        return False
    if weight.dtype == torch.bfloat16:
        return bool(torch.ops.mkldnn._is_mkldnn_bf16_supported())
    return weight.dtype == torch.float32


def pack_linear_layers(module: nn.Module) -> None:
    """Pack the linear layers for the CPU one at a time, so the model is never held twice."""
    for name in [name for name, _ in module.named_children()]:
        child = getattr(module, name)
        if type(child) in (nn.Linear, Conv1D) and can_pack(child.weight):
            weight = child.weight if type(child) is nn.Linear else child.weight.T
            setattr(module, name, Linear(weight, child.bias))
        elif isinstance(child, Projection):
            child.pack()
        else:
            pack_linear_layers(child)
