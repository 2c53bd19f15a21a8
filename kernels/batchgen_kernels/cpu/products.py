"""Matrix products for the processors on which oneDNN is slow.

With AVX2 it stays well below their peak. In bfloat16 it builds new code for each count of tokens,
and a job has a new count at most steps.
"""

import ctypes
from functools import cache

import torch
from torch import Tensor

from batchgen_kernels.cpu.compiler import call, compile_library

# The outputs in a panel, which fill two vectors.
PANELS = {torch.float32: 16, torch.bfloat16: 32}
WORD_BYTES = 4


@cache
def _library(dtype: torch.dtype) -> ctypes.CDLL | None:
    if dtype == torch.bfloat16:
        # With AMX, oneDNN has far faster instructions.
        suits = torch.cpu._is_avx512_bf16_supported() and not torch.cpu._is_amx_tile_supported()
    else:
        suits = dtype == torch.float32 and torch.backends.cpu.get_cpu_capability() == "AVX2"
    if not suits:
        return None
    # HEAD_DIM sets the width of a vector.
    vector = PANELS[dtype] // 2
    return compile_library("products.c", BFLOAT16=dtype == torch.bfloat16, HEAD_DIM=vector)


def can_multiply(weight: Tensor) -> bool:
    if not weight.is_cpu or _library(weight.dtype) is None:
        return False
    outputs, inputs = weight.shape
    return outputs % PANELS[weight.dtype] == inputs * weight.itemsize % WORD_BYTES == 0


def pack_panels(
    weight: Tensor,  # [outputs, inputs]
) -> Tensor:  # [panels, words, outputs a panel] int32
    words = weight.contiguous().view(torch.int32)
    return words.unflatten(0, (-1, PANELS[weight.dtype])).transpose(1, 2).contiguous()


def multiply(inputs: Tensor, panels: Tensor, bias: Tensor | None) -> Tensor:
    """As `torch.nn.functional.linear`, which is its twin."""
    count, words, panel = panels.shape
    library = _library(inputs.dtype)
    assert library is not None and PANELS[inputs.dtype] == panel
    assert inputs.shape[-1] * inputs.itemsize == words * WORD_BYTES
    output = inputs.new_empty((*inputs.shape[:-1], count * panel))
    if tokens := output.numel() // (count * panel):
        call(library, "multiply", output, inputs.contiguous(), panels, bias, tokens, words, count)
    return output
