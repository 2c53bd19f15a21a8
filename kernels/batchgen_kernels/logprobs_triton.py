"""The log probabilities of chosen tokens in Triton. The reference is in sampling.py."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from batchgen_kernels.launch_table import LaunchTable
from batchgen_kernels.logits_triton import (
    LOG2_E,
    VOCAB_BLOCK,
    configs_for,
    layout_of,
    load_blocks,
    weigh,
)


@triton.jit
def add_tile(x: tl.tensor, maxima: tl.tensor, masses: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """A step of the online softmax. A NaN gets into `masses`, and stays."""
    raised = tl.maximum(maxima, tl.max(tl.max(x, 2), 1))
    base = tl.where(raised == float("-inf"), 0.0, raised)
    added = tl.sum(tl.sum(weigh(x, base[:, None, None], LOG2_E), 2), 1)
    return raised, masses * weigh(maxima, base, LOG2_E) + added


@triton.jit(do_not_specialize=["stride_in_loads"])
def logprobs_kernel(
    output: tl.tensor,
    logits: tl.tensor,
    tokens: tl.tensor,
    stride_in_loads: tl.tensor,
    LAYOUT: tl.constexpr,
) -> None:
    """One program reads one row of logits once, and gives its token's log probability."""
    index = tl.program_id(0).to(tl.int64)
    row = logits + index * stride_in_loads * LAYOUT.vector
    TILE: tl.constexpr = LAYOUT.tile
    WHOLE: tl.constexpr = LAYOUT.vocab // VOCAB_BLOCK // TILE * TILE
    maxima = tl.full((TILE,), float("-inf"), tl.float32)
    masses = tl.zeros((TILE,), tl.float32)
    for first in range(0, WHOLE, TILE):
        x = load_blocks(row, first + tl.arange(0, TILE), 4, False, LAYOUT)
        maxima, masses = add_tile(x, maxima, masses)
    if LAYOUT.blocks > WHOLE:
        x = load_blocks(row, tl.arange(0, TILE) + WHOLE, 4, True, LAYOUT)
        maxima, masses = add_tile(x, maxima, masses)
    peak = tl.max(maxima)
    total = tl.sum(masses * weigh(maxima, peak, LOG2_E))
    logit = tl.load(row + tl.maximum(tl.load(tokens + index), 0)).to(tl.float32)
    tl.store(output + index, logit - peak - tl.log(total))


def logprobs(logits: Tensor, tokens: Tensor, *, launches: LaunchTable) -> Tensor:
    config = configs_for(launches.chip(logits.device))[0]
    layout = layout_of(logits, config)
    output = logits.new_empty(len(logits), dtype=torch.float32)
    stride = logits.stride(0) // layout.vector
    logprobs_kernel[(len(logits),)](
        output, logits, tokens.contiguous(), stride, layout, num_warps=config.warps
    )
    return output
