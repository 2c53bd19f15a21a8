"""References for matmuls with FP8 or MXFP4 weights, and for the grouped matmul of experts."""

from itertools import pairwise
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from batchgen_kernels import fp8, mxfp4
from batchgen_kernels.fp8 import Quantized
from batchgen_kernels.routing import Routing, route

__all__ = ["MatmulShape", "Matrix", "expert_matmul", "matmul", "route"]

Format = Literal["plain", "fp8", "mxfp4"]


class Matrix(NamedTuple):
    """A linear layer's weights. For experts, each tensor has a leading dimension of experts.

    | Weight's dtype | Holds | Scale |
    | --- | --- | --- |
    | The model's | Unquantised values | None |
    | uint8 | FP8, dequantised for the matmul (W8A16) | float32, one per block of weights |
    | An FP8 dtype | FP8, with FP8 activations (W8A8) | The same, from `fp8.reinterpret` |
    | uint8 | MXFP4, dequantised for the matmul | uint8, one per 32 inputs of a row |
    """

    weight: Tensor  # [outputs, inputs], or [outputs, inputs / 2] for MXFP4
    scale: Tensor | None = None  # [blocks of outputs, blocks of inputs]
    bias: Tensor | None = None  # [outputs]

    @property
    def format(self) -> Format:
        if self.scale is None:
            return "plain"
        return "mxfp4" if self.scale.dtype == torch.uint8 else "fp8"

    @property
    def inputs(self) -> int:
        return self.weight.shape[-1] * (2 if self.format == "mxfp4" else 1)

    @property
    def quantizes_inputs(self) -> bool:  # whether the activations are quantised to FP8 too
        return self.scale is not None and self.weight.dtype.is_floating_point


class MatmulShape(NamedTuple):
    """Everything that selects a matmul's kernel, except the number of tokens and the dtype."""

    outputs: int
    inputs: int
    format: Format = "plain"
    block: tuple[int, int] | None = None  # (outputs, inputs) per FP8 scale; None if not FP8
    has_bias: bool = False
    split: bool = False  # as in `matmul`. For experts, the input also has a row per pair
    experts: int = 0
    choices: int = 1  # experts per token

    @classmethod
    def of(cls, matrix: Matrix, split: bool = False, choices: int = 1) -> "MatmulShape":
        weight, scale, bias = matrix
        outputs, inputs, block = weight.shape[-2], matrix.inputs, None
        if scale is not None and matrix.format == "fp8":
            block = (outputs // scale.shape[-2], inputs // scale.shape[-1])
        experts = len(weight) if weight.dim() == 3 else 0
        return cls(outputs, inputs, matrix.format, block, bias is not None, split, experts, choices)

    @property
    def is_library(self) -> bool:
        """Whether it always runs as torch's own matmul rather than as a Triton kernel."""
        return self.format == "plain" and not self.experts

    @property
    def has_block_scales(self) -> bool:
        """Whether the FP8 scale changes along a row."""
        return self.block is not None and self.block[1] < self.inputs

    def __str__(self) -> str:
        scales = ""
        if self.block is not None:
            by_row = self.block == (1, self.inputs)
            scales = " by row" if by_row else " in {}x{} blocks".format(*self.block)
        experts = f"{self.experts} experts of " * bool(self.experts)
        return f"{experts}{self.outputs}x{self.inputs} {self.format}{scales}"


def matmul(
    x: Tensor | Quantized,  # [rows, inputs]. It may be `Quantized` only if `quantizes_inputs`
    matrix: Matrix,
    split: bool = False,
) -> Tensor:  # [rows, outputs]
    """`split` marks a row-parallel layer, whose FP8 activations get power-of-two scales."""
    weight, scale, bias = matrix
    if scale is None or matrix.format == "mxfp4":
        assert isinstance(x, Tensor)
        wide = weight if scale is None else mxfp4.decode(weight, scale).to(x.dtype)
        return torch.nn.functional.linear(x, wide, bias)
    blocks = fp8.decode(weight).view(len(scale), len(weight) // len(scale), scale.shape[1], -1)
    wide = blocks.mul_(scale[:, None, :, None]).view(weight.shape)
    if matrix.quantizes_inputs:
        bits, row_scale = fp8.quantize(x, split) if isinstance(x, Tensor) else (x.bits, x.scale)
        inputs = bits.view(weight.dtype).float() * row_scale
    else:
        assert isinstance(x, Tensor)
        inputs = x.float()
    output = inputs @ wide.T
    return (output if bias is None else output + bias).to(x.dtype)


def expert_matmul(
    x: Tensor | Quantized,  # [tokens or pairs, inputs]
    matrix: Matrix,
    routing: Routing,
    split: bool = False,
) -> Tensor:  # [pairs, outputs]
    """Multiply the input row of each (token, expert) pair by that expert's weights."""
    shape = (len(routing.order), matrix.weight.shape[1])
    output = torch.empty(shape, dtype=x.dtype, device=matrix.weight.device)
    for expert, (start, stop) in enumerate(pairwise(routing.starts.tolist())):
        if start < stop:
            own = Matrix._make(part if part is None else part[expert] for part in matrix)
            pairs = routing.order[start:stop]
            output[pairs] = matmul(x[pairs // (len(output) // len(x))], own, split)
    return output
