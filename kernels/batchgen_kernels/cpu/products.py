"""A float32 matrix product for AVX2 processors, where oneDNN stays well below their peak."""

import torch
from torch import Tensor

from batchgen_kernels.cpu.compiler import call, compile_library

PANEL = 16


def can_multiply(weight: Tensor) -> bool:
    suits = weight.is_cpu and weight.dtype == torch.float32 and len(weight) % PANEL == 0
    avx2 = torch.backends.cpu.get_cpu_capability() == "AVX2"
    # HEAD_DIM sets the width of a vector.
    return suits and avx2 and compile_library("products.c", BFLOAT16=0, HEAD_DIM=8) is not None


def pack_panels(
    weight: Tensor,  # [outputs, inputs]
) -> Tensor:  # [outputs / PANEL, inputs, PANEL]
    return weight.unflatten(0, (-1, PANEL)).transpose(1, 2).contiguous()


def multiply(inputs: Tensor, panels: Tensor) -> Tensor:
    """As `torch.nn.functional.linear`, which is its twin."""
    rows = inputs.reshape(-1, panels.shape[1]).contiguous()
    output = inputs.new_empty((*inputs.shape[:-1], len(panels) * PANEL))
    library = compile_library("products.c", BFLOAT16=0, HEAD_DIM=8)
    assert library is not None and inputs.dtype == torch.float32
    if len(rows):
        sizes = (*rows.shape, len(panels), rows.stride(0))
        call(library, "multiply", output, rows, panels, *sizes)
    return output
