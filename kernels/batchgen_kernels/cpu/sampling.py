"""The sampler and log probabilities for CPUs, in C. Each falls back to its reference."""

import ctypes

import torch
from torch import Tensor

from batchgen_kernels import sampling
from batchgen_kernels.cpu.compiler import call, compile_library
from batchgen_kernels.sampling import BLOCK_LEVEL, NO_TOKEN, TOKEN_LEVEL, VOCAB_BLOCK, SamplingTable


def _library(logits: Tensor) -> ctypes.CDLL | None:
    if logits.dtype not in (torch.float32, torch.bfloat16):
        return None
    assert logits.stride(1) == 1
    return compile_library(
        "sampling.c",
        BFLOAT16=logits.dtype == torch.bfloat16,
        VOCAB_BLOCK=VOCAB_BLOCK,
        NO_TOKEN=NO_TOKEN,
        BLOCK_LEVEL=BLOCK_LEVEL,
        TOKEN_LEVEL=TOKEN_LEVEL,
    )


def sample(logits: Tensor, slots: Tensor, positions: Tensor, table: SamplingTable) -> Tensor:
    if (library := _library(logits)) is None:
        return sampling.sample(logits, slots, positions, table)
    assert slots.dtype == positions.dtype == torch.int64
    tokens = logits.new_empty(len(logits), dtype=torch.int32)
    sizes = (*logits.shape, logits.stride(0))
    call(library, "sample", tokens, logits, slots, positions, *table, *sizes)
    return tokens


def sample_draft(
    logits: Tensor,
    slots: Tensor,
    positions: Tensor,
    table: SamplingTable,
    ids: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    if (library := _library(logits)) is None:
        return sampling.sample_draft(logits, slots, positions, table, ids)
    assert slots.dtype == positions.dtype == torch.int64
    if ids is not None:
        assert ids.dtype == torch.int32 and ids.is_contiguous() and len(ids) == logits.shape[1]
    tokens = logits.new_empty(len(logits), dtype=torch.int32)
    probabilities = logits.new_empty(len(logits), dtype=torch.float32)
    inputs = (ids, logits, slots, positions, *table, *logits.shape, logits.stride(0))
    call(library, "sample_draft", tokens, probabilities, *inputs)
    return tokens, probabilities


def logprobs(logits: Tensor, tokens: Tensor) -> Tensor:
    if (library := _library(logits)) is None:
        return sampling.logprobs(logits, tokens)
    assert tokens.dtype == torch.int32
    output = logits.new_empty(len(logits), dtype=torch.float32)
    call(library, "logprobs", output, logits, tokens.contiguous(), *logits.shape, logits.stride(0))
    return output
