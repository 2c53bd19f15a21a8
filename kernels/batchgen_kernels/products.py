"""The twins of the products with FP8 weights, and with the weights of many experts."""

from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from batchgen_kernels import fp8


class Matrix(NamedTuple):
    """A layer's weights. For experts, each tensor has one more dimension in front.

    Weights of uint8 are FP8 that is widened for the product. With an FP8 dtype, the inputs are
    quantised too.
    """

    weight: Tensor  # [outputs, inputs]
    scale: Tensor | None = None  # [outputs, equal groups of inputs] float32, for FP8 weights
    bias: Tensor | None = None  # [outputs]

    @property
    def narrows_inputs(self) -> bool:
        return self.scale is not None and self.weight.dtype != torch.uint8


class Routing(NamedTuple):
    """The (token, choice) pairs of a batch, numbered token by token, and sorted by expert."""

    order: Tensor  # [pairs] int64
    starts: Tensor  # [experts + 1] int32: expert e has order[starts[e]] to [e + 1]


def route(
    chosen: Tensor,  # [tokens, choices] int64
    experts: int,
) -> Routing:
    ranked, order = chosen.flatten().sort(stable=True)
    numbers = torch.arange(experts + 1, device=chosen.device)
    return Routing(order, torch.searchsorted(ranked, numbers, out_int32=True))


def product(
    x: Tensor,  # [rows, inputs]
    matrix: Matrix,
    split: bool = False,
) -> Tensor:  # [rows, outputs]
    """`split` marks a layer whose inputs are shared out whenever there are several ranks."""
    weight, scale, bias = matrix
    if scale is None:
        return torch.nn.functional.linear(x, weight, bias)
    wide = fp8.decode(weight).unflatten(1, (scale.shape[1], -1)).mul_(scale[..., None]).flatten(1)
    inputs = x.float()
    if matrix.narrows_inputs:
        bits, row_scale = fp8.quantize(x, power_of_two=split)
        inputs = fp8.decode(bits) * row_scale
    output = inputs @ wide.T
    return (output if bias is None else output + bias).to(x.dtype)


def expert_product(
    x: Tensor,  # [tokens or pairs, inputs]
    matrix: Matrix,
    routing: Routing,
    split: bool = False,
) -> Tensor:  # [pairs, outputs]
    """Multiply each pair's row by its expert's weights."""
    output = x.new_empty((len(routing.order), matrix.weight.shape[1]))
    for expert, (start, stop) in enumerate(pairwise(routing.starts.tolist())):
        if start < stop:
            own = Matrix._make(part if part is None else part[expert] for part in matrix)
            pairs = routing.order[start:stop]
            output[pairs] = product(x[pairs // (len(output) // len(x))], own, split)
    return output
