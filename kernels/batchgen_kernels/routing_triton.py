"""Expert routing in Triton. The references are in routing.py.

Grouping is a counting sort without atomics. The first kernel fills an [experts, tokens] table, and
the second scans each expert's row of it. So the work is proportional to experts * tokens.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from batchgen_kernels import routing
from batchgen_kernels.routing import Mixture, Routing

LEAST_TOTAL = tl.constexpr(routing.LEAST_TOTAL)
# A table entry is LOWER * (how many of the token's experts have a lower index than this one), plus
# 1 + the index of the choice if the token chose this expert.
LOWER = tl.constexpr(128)
# The table's rows are padded to a multiple of this many tokens, so that loads are vectorised.
ROW_ALIGNMENT = tl.constexpr(16)


@triton.jit(do_not_specialize=["tokens"])
def choose_experts_kernel(
    table: tl.tensor,
    shares: tl.tensor,
    logits: tl.tensor,
    scales: tl.tensor,
    bias: tl.tensor,
    tokens: tl.tensor,
    EXPERTS: tl.constexpr,
    CHOICES: tl.constexpr,
    RENORMALIZE: tl.constexpr,
    BLOCK_T: tl.constexpr,
    BLOCK_E: tl.constexpr,
    BLOCK_C: tl.constexpr,
) -> None:
    """One program chooses the experts of BLOCK_T tokens. Of equal logits, the first wins."""
    rows = tl.program_id(0) * BLOCK_T + tl.arange(0, BLOCK_T)[:, None]
    experts, choices = tl.arange(0, BLOCK_E)[None, :], tl.arange(0, BLOCK_C)[None, :]
    real = (rows < tokens) & (experts < EXPERTS)
    scores = tl.load(logits + rows * EXPERTS + experts, real, other=-float("inf")).to(tl.float32)
    if bias is not None:
        sigmoids = tl.sigmoid(scores)
        scores = sigmoids + tl.load(bias + experts, experts < EXPERTS, other=-float("inf"))
    # A padding token's logits may be NaN, which equals nothing, yet it needs distinct experts.
    scores = tl.where(scores == scores, scores, float("inf"))

    entries = tl.zeros((BLOCK_T, BLOCK_E), tl.int32)
    top = tl.full((BLOCK_T, BLOCK_C), -float("inf"), tl.float32)
    factors = tl.full((BLOCK_T, BLOCK_C), 1.0, tl.float32)
    for choice in range(CHOICES):
        free = entries % LOWER == 0
        best = tl.max(tl.where(free, scores, -float("inf")), 1, keep_dims=True)
        chosen = tl.min(tl.where(free & (scores == best), experts, BLOCK_E), 1, keep_dims=True)
        entries += tl.where(experts == chosen, choice + 1, tl.where(experts > chosen, LOWER, 0))
        if bias is not None:
            best = tl.sum(tl.where(experts == chosen, sigmoids, 0.0), 1, keep_dims=True)
        top = tl.where(choices == choice, best, top)
        if scales is not None:
            factors = tl.where(choices == choice, tl.load(scales + chosen), factors)
    stride = tl.cdiv(tokens, ROW_ALIGNMENT) * ROW_ALIGNMENT
    # The padding at the end of each row is written too, as tokens that choose no expert.
    entries = tl.where(rows < tokens, entries, 0).to(tl.int16)
    tl.store(table + experts * stride + rows, entries, (rows < stride) & (experts < EXPERTS))

    if bias is None:
        max_logit = tl.max(top, 1, keep_dims=True)
        total = tl.sum(tl.exp((top if RENORMALIZE else scores) - max_logit), 1, keep_dims=True)
        weights = tl.exp(top - max_logit) / total
    else:
        weights = tl.where(choices < CHOICES, top, 0.0)
        if RENORMALIZE:
            weights /= tl.sum(weights, 1, keep_dims=True) + LEAST_TOTAL
    weights = (weights * factors).to(shares.dtype.element_ty)
    tl.store(shares + rows * CHOICES + choices, weights, (rows < tokens) & (choices < CHOICES))


@triton.jit(do_not_specialize=["tokens"])
def group_pairs_kernel(
    order: tl.tensor,
    starts: tl.tensor,
    table: tl.tensor,
    tokens: tl.tensor,
    CHOICES: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """One program lists one expert's pairs, after counting those of the lower experts."""
    expert, lanes = tl.program_id(0), tl.arange(0, BLOCK)
    stride = tl.cdiv(tokens, ROW_ALIGNMENT) * ROW_ALIGNMENT
    row = table + expert * stride
    lower = tl.zeros((BLOCK,), tl.int32)
    for first in range(0, stride, BLOCK):
        lower += tl.load(row + first + lanes, first + lanes < stride, other=0).to(tl.int32) // LOWER
    offset = tl.sum(lower)
    tl.store(starts + expert, offset)
    for first in range(0, stride, BLOCK):
        choice = tl.load(row + first + lanes, first + lanes < stride, other=0).to(tl.int32) % LOWER
        chose = (choice > 0).to(tl.int32)
        pairs = (first + lanes) * CHOICES + choice - 1
        tl.store(order + offset + tl.cumsum(chose) - 1, pairs.to(tl.int64), choice > 0)
        offset += tl.sum(chose)
    if expert == tl.num_programs(0) - 1:
        tl.store(starts + expert + 1, offset)


@triton.jit
def weighted_sum(
    outputs: tl.tensor,
    shares: tl.tensor,
    shared: tl.tensor,
    shared_gate: tl.tensor,
    token: tl.tensor,
    dims: tl.tensor,
    CHOICES: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    """Return features `dims` of the weighted sum of a token's experts, added in choice order."""
    total = tl.zeros(dims.shape, tl.float32)
    for choice in tl.static_range(CHOICES):
        pair = token * CHOICES + choice
        output = tl.load(outputs + pair * WIDTH + dims, dims < WIDTH, other=0.0)
        total += tl.load(shares + pair).to(tl.float32) * output.to(tl.float32)
    if shared is not None:
        output = tl.load(shared + token * WIDTH + dims, dims < WIDTH, other=0.0).to(tl.float32)
        if shared_gate is not None:
            output *= tl.sigmoid(tl.load(shared_gate + token).to(tl.float32))
        total += output
    return total.to(outputs.dtype.element_ty)


@triton.jit
def combine_kernel(
    combined: tl.tensor,
    outputs: tl.tensor,
    shares: tl.tensor,
    shared: tl.tensor,
    shared_gate: tl.tensor,
    CHOICES: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """One program sums the expert outputs for BLOCK features of one token."""
    token = tl.program_id(0).to(tl.int64)
    dims = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = weighted_sum(outputs, shares, shared, shared_gate, token, dims, CHOICES, WIDTH)
    tl.store(combined + token * WIDTH + dims, total, dims < WIDTH)


def choose_experts(
    logits: Tensor,
    choices: int,
    renormalize: bool,
    scales: Tensor | None = None,
    bias: Tensor | None = None,
) -> tuple[Routing, Tensor]:
    tokens, experts = logits.shape
    assert logits.is_contiguous() and choices <= experts and choices < LOWER.value
    stride = triton.cdiv(tokens, ROW_ALIGNMENT.value) * ROW_ALIGNMENT.value
    table = logits.new_empty((experts, stride), dtype=torch.int16)
    shares = logits.new_empty((tokens, choices))
    block_e = triton.next_power_of_2(experts)
    # One wave, so that the reductions need no shared memory.
    block_t = max(min(512 // block_e, 16), 1)
    choose_experts_kernel[(triton.cdiv(stride, block_t),)](
        *(table, shares, logits, scales, bias, tokens, experts, choices, renormalize),
        BLOCK_T=block_t,
        BLOCK_E=block_e,
        BLOCK_C=triton.next_power_of_2(choices),
        num_warps=1,
    )
    order = logits.new_empty(tokens * choices, dtype=torch.int64)
    starts = logits.new_empty(experts + 1, dtype=torch.int32)
    group_pairs_kernel[(experts,)](order, starts, table, tokens, choices, BLOCK=1024)
    return Routing(order, starts), shares


def combine(update: Tensor | Mixture) -> Tensor:
    if not isinstance(update, Mixture):
        return update
    tokens, choices, width = update.outputs.shape
    assert all(tensor is None or tensor.is_contiguous() for tensor in update)
    combined = update.outputs.new_empty((tokens, width))
    combine_kernel[(tokens, triton.cdiv(width, 2048))](
        combined, *update, choices, width, BLOCK=2048
    )
    return combined
