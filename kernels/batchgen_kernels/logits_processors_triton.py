"""Penalties and a grammar's mask in Triton. Their references are in logits_processors.py."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from batchgen_kernels.logits_processors import Penalties

HISTORY_BLOCK, VOCAB_BLOCK = 512, 2048
ROW_ALIGNMENT = 16


@triton.jit
def penalize_kernel(
    output: tl.tensor,
    logits: tl.tensor,
    tokens: tl.tensor,
    slots: tl.tensor,
    starts: tl.tensor,
    ends: tl.tensor,
    output_stride: tl.tensor,
    logits_stride: tl.tensor,
    tokens_stride: tl.tensor,
    vocab: tl.tensor,
    repetition: tl.tensor,
    penalty: tl.tensor,
    IN_PROMPT: tl.constexpr,
    EACH_TIME: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """One program penalises, in one logit row, the tokens of its prompt or of its completion.

    Repeats of a token store the same value or add the same amount, so their order doesn't matter.
    """
    row = tl.program_id(0).to(tl.int64)
    history = tokens + tl.load(slots + row) * tokens_stride
    start = tl.load(starts + row)
    first = start * 0 if IN_PROMPT else start
    last = start if IN_PROMPT else tl.load(ends + row)
    while first < last:
        positions = first + tl.arange(0, BLOCK)
        real = positions < last
        token = tl.minimum(tl.maximum(tl.load(history + positions, real, other=0), 0), vocab - 1)
        targets = output + row * output_stride + token
        if EACH_TIME:
            tl.atomic_add(targets, tl.zeros((BLOCK,), tl.float32) - penalty, real, sem="relaxed")
        else:
            x = tl.load(logits + row * logits_stride + token, real, other=0.0).to(tl.float32)
            tl.store(targets, tl.where(x < 0, x * repetition, x / repetition) - penalty, real)
        first += BLOCK


@triton.jit
def restrict_kernel(
    logits: tl.tensor,
    allowed: tl.tensor,
    logits_stride: tl.tensor,
    allowed_stride: tl.tensor,
    vocab: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """One program masks BLOCK tokens of one logit row."""
    row = tl.program_id(0).to(tl.int64)
    token = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    word = tl.load(allowed + row * allowed_stride + token // 32, token < vocab, other=-1)
    banned = ((word >> (token % 32)) & 1) == 0
    minus_inf = tl.full((BLOCK,), float("-inf"), tl.float32).to(logits.dtype.element_ty)
    tl.store(logits + row * logits_stride + token, minus_inf, banned)


def penalize(
    logits: Tensor,
    tokens: Tensor,
    slots: Tensor,
    starts: Tensor,
    ends: Tensor,
    penalties: Penalties,
) -> Tensor:
    rows, vocab = logits.shape
    # The sampler's wide loads need aligned rows.
    padded = logits.new_empty((rows, vocab + -vocab % ROW_ALIGNMENT), dtype=torch.float32)
    output = padded[:, :vocab].copy_(logits)
    tensors = (output, logits, tokens, slots, starts, ends)
    sizes = (output.stride(0), logits.stride(0), tokens.stride(0), vocab)
    repetition, presence, frequency = map(float, penalties)
    # Each pass must see all stores of the pass before it, so each is a separate launch.
    for wanted, in_prompt, each_time, penalty in (
        (repetition != 1, True, False, 0.0),
        (repetition != 1 or presence, False, False, presence),
        (frequency, False, True, frequency),
    ):
        if wanted:
            penalize_kernel[(rows,)](
                *tensors, *sizes, repetition, penalty, in_prompt, each_time, HISTORY_BLOCK
            )
    return output


def restrict(logits: Tensor, allowed: Tensor) -> None:
    rows, vocab = logits.shape
    restrict_kernel[(rows, triton.cdiv(vocab, VOCAB_BLOCK))](
        logits, allowed, logits.stride(0), allowed.stride(0), vocab, VOCAB_BLOCK
    )
