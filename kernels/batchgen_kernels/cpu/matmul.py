"""Matrix products for the processors on which oneDNN is slow.

In float32 it stays well below their peak at a batch's few dozen rows. In bfloat16 it builds new
code for each count of tokens, and a job has a new count at most steps.
"""

import ctypes
from functools import cache

import torch
from torch import Tensor

from batchgen_kernels.cpu.compiler import call, compile_library

WORD_BYTES = 4


@cache
def _panel(dtype: torch.dtype) -> int | None:
    """The outputs that are summed together, if this processor suits the kernel."""
    if dtype == torch.float32:
        return {"AVX2": 16, "AVX512": 64}.get(torch.backends.cpu.get_cpu_capability())
    # With AMX, oneDNN has far faster instructions.
    suits = torch.cpu._is_avx512_bf16_supported() and not torch.cpu._is_amx_tile_supported()
    return 32 if dtype == torch.bfloat16 and suits else None


def _library(dtype: torch.dtype, panel: int) -> ctypes.CDLL | None:
    # HEAD_DIM limits the width of a vector, so that a panel fills at least two.
    return compile_library(
        "matmul.c", BFLOAT16=dtype == torch.bfloat16, PANEL=panel, HEAD_DIM=panel // 2
    )


def can_multiply(weight: Tensor) -> bool:
    outputs, inputs = weight.shape
    panel = _panel(weight.dtype) if weight.is_cpu else None
    if panel is None or outputs % panel or inputs * weight.itemsize % WORD_BYTES:
        return False
    return _library(weight.dtype, panel) is not None


def pack_panels(
    weight: Tensor,  # [outputs, inputs]
) -> Tensor:  # [panels, words, outputs a panel] int32
    words = weight.contiguous().view(torch.int32)
    return words.unflatten(0, (-1, _panel(weight.dtype))).transpose(1, 2).contiguous()


def multiply(inputs: Tensor, panels: Tensor, bias: Tensor | None) -> Tensor:
    """As `torch.nn.functional.linear`, which is its reference."""
    count, words, panel = panels.shape
    library = _library(inputs.dtype, panel)
    assert library is not None and _panel(inputs.dtype) == panel
    assert inputs.shape[-1] * inputs.itemsize == words * WORD_BYTES
    output = inputs.new_empty((*inputs.shape[:-1], count * panel))
    if tokens := output.numel() // (count * panel):
        call(library, "multiply", output, inputs.contiguous(), panels, bias, tokens, words, count)
    return output
