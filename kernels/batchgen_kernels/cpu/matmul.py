"""A C matmul for the processors on which oneDNN is slow.

In float32, oneDNN stays well below their peak at a batch's few dozen rows. In bfloat16 it generates
new code for each token count, and the count changes at most steps of a job.
"""

import ctypes
from functools import cache

import torch
from torch import Tensor

from batchgen_kernels.cpu.compiler import call, compile_library

WORD_BYTES = 4


@cache
def _panel(dtype: torch.dtype) -> int | None:
    """How many output columns the kernel computes together, or None if oneDNN should be used."""
    if dtype == torch.float32:
        return {"AVX2": 16, "AVX512": 64}.get(torch.backends.cpu.get_cpu_capability())
    # With AMX, oneDNN has far faster instructions.
    suits = torch.cpu._is_avx512_bf16_supported() and not torch.cpu._is_amx_tile_supported()
    return 32 if dtype == torch.bfloat16 and suits else None


def _library(dtype: torch.dtype, panel: int) -> ctypes.CDLL | None:
    # vectors.h picks a vector width that divides HEAD_DIM, so a panel is at least two vectors.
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
) -> Tensor:  # [panels, words, outputs per panel] int32
    words = weight.contiguous().view(torch.int32)
    return words.unflatten(0, (-1, _panel(weight.dtype))).transpose(1, 2).contiguous()


def multiply(inputs: Tensor, panels: Tensor, bias: Tensor | None) -> Tensor:
    """Like `torch.nn.functional.linear`, its reference, with the weights from `pack_panels`."""
    count, words, panel = panels.shape
    library = _library(inputs.dtype, panel)
    assert library is not None and _panel(inputs.dtype) == panel
    assert inputs.shape[-1] * inputs.itemsize == words * WORD_BYTES
    output = inputs.new_empty((*inputs.shape[:-1], count * panel))
    if tokens := output.numel() // (count * panel):
        call(library, "multiply", output, inputs.contiguous(), panels, bias, tokens, words, count)
    return output
