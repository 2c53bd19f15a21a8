"""Products with FP8 weights and with experts, in Triton. Their twins are in products.py."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from batchgen_kernels.chips import chip_for
from batchgen_kernels.fp8 import reinterpret_finite
from batchgen_kernels.fp8_triton import quantize, widen
from batchgen_kernels.products import Matrix, Routing

# The most rows an expert that each tile suits: (rows, outputs, bytes of an input row).
TILES = ((16, (16, 64, 256)), (256, (64, 128, 128)), (math.inf, (128, 128, 128)))


@triton.jit(do_not_specialize=["rows"])
def product_kernel(
    output: tl.tensor,
    x: tl.tensor,
    x_scale: tl.tensor,
    weight: tl.tensor,
    scale: tl.tensor,
    bias: tl.tensor,
    order: tl.tensor,
    starts: tl.tensor,
    rows: tl.tensor,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    GROUPS: tl.constexpr,
    EXPERTS: tl.constexpr,
    CHOICES: tl.constexpr,
    BLOCK_E: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """One program computes BLOCK_N outputs for a tile of rows that have the same expert.

    Tiles are numbered over the experts that have rows, so an idle expert's weights are not read.
    """
    tile = tl.program_id(0)
    columns = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    # Past an edge, a tile repeats the last row or column, so that loads need no mask.
    lines = tl.minimum(columns, OUTPUTS - 1).to(tl.int64)
    if order is None:
        places = tile * BLOCK_M + tl.arange(0, BLOCK_M)
        real = places < rows
        pairs = tl.minimum(places, rows - 1).to(tl.int64)
    else:
        experts = tl.arange(0, BLOCK_E)
        counts = tl.load(starts + experts + 1, experts < EXPERTS, other=0)
        counts -= tl.load(starts + experts, experts < EXPERTS, other=0)
        ends = tl.cumsum(tl.cdiv(counts, BLOCK_M))
        expert = tl.sum((ends <= tile).to(tl.int32))
        if expert >= EXPERTS:
            return
        within = tile - tl.max(tl.where(ends <= tile, ends, 0))
        places = tl.load(starts + expert) + within * BLOCK_M + tl.arange(0, BLOCK_M)
        stop = tl.load(starts + expert + 1)
        real = places < stop
        pairs = tl.load(order + tl.minimum(places, stop - 1))
        lines += expert * OUTPUTS

    sources, dims = pairs // CHOICES, tl.arange(0, BLOCK_K)
    left = x + sources[:, None] * INPUTS + dims[None, :]
    right = weight + lines[None, :] * INPUTS + dims[:, None]
    sums = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for first in range(0, INPUTS, BLOCK_K):
        if INPUTS % BLOCK_K:
            a = tl.load(left + first, dims[None, :] < INPUTS - first, other=0.0)
            b = tl.load(right + first, dims[:, None] < INPUTS - first, other=0.0)
        else:
            a, b = tl.load(left + first), tl.load(right + first)
        b = widen(b, a.dtype, "")
        if GROUPS > 1:
            factors = tl.load(scale + lines * GROUPS + first // (INPUTS // GROUPS))
            sums += tl.dot(a, b, input_precision="ieee") * factors[None, :]
        else:
            sums = tl.dot(a, b, sums, input_precision="ieee")

    if GROUPS == 1:
        sums *= tl.load(scale + lines)[None, :]
    if x_scale is not None:
        sums *= tl.load(x_scale + sources)[:, None]
    if bias is not None:
        sums += tl.load(bias + lines).to(tl.float32)[None, :]
    target = output + pairs[:, None] * OUTPUTS + columns[None, :]
    tl.store(target, sums.to(output.dtype.element_ty), real[:, None] & (columns < OUTPUTS)[None, :])


def product(x: Tensor, matrix: Matrix, split: bool = False) -> Tensor:
    """The maker's library takes the cases that it has a tuned kernel for."""
    weight, scale, bias = matrix
    if scale is None:
        return torch.nn.functional.linear(x, weight, bias)
    plain = scale.shape[1] == 1 and not any(size % 16 for size in weight.shape)
    if matrix.narrows_inputs and plain and x.dtype == torch.bfloat16 and not x.is_cpu:
        narrowed, x_scale = _narrowed(x, weight.dtype, split)
        row = scale.view(1, -1)
        return torch._scaled_mm(narrowed, weight.T, x_scale, row, bias, out_dtype=x.dtype)
    return _launch(x, matrix, None, split)


def expert_product(x: Tensor, matrix: Matrix, routing: Routing, split: bool = False) -> Tensor:
    return _launch(x, matrix, routing, split)


def _narrowed(x: Tensor, dtype: torch.dtype, split: bool) -> tuple[Tensor, Tensor]:
    return reinterpret_finite(*quantize(x.contiguous(), power_of_two=split), dtype)


def _launch(x: Tensor, matrix: Matrix, routing: Routing | None, split: bool) -> Tensor:
    weight, scale, _ = matrix
    assert all(part is None or part.is_contiguous() for part in matrix)
    rows, experts = (len(x), 1) if routing is None else (len(routing.order), len(weight))
    (outputs, inputs), groups = weight.shape[-2:], 0 if scale is None else scale.shape[-1]
    output, chip = x.new_empty((rows, outputs)), chip_for(x.device)
    x, x_scale = (
        _narrowed(x, weight.dtype, split) if matrix.narrows_inputs else (x.contiguous(), None)
    )
    block_m, block_n, row_bytes = next(tile for most, tile in TILES if rows / experts <= most)
    block_k = row_bytes // x.element_size()
    if groups > 1:
        # Each block has a product of its own beside the sums, in as many registers again.
        block_m, block_k = min(block_m, 64), math.gcd(block_k, inputs // groups)
    # Each expert but the last may leave a tile nearly empty.
    tiles = triton.cdiv(rows, block_m) + min(experts, rows) - 1
    product_kernel[(tiles, triton.cdiv(outputs, block_n))](
        *(output, x, x_scale, *matrix, *(routing or (None, None)), rows),
        OUTPUTS=outputs,
        INPUTS=inputs,
        GROUPS=groups,
        EXPERTS=experts,
        CHOICES=rows // len(x),
        BLOCK_E=triton.next_power_of_2(experts),
        BLOCK_M=block_m,
        BLOCK_N=block_n,
        BLOCK_K=block_k,
        num_warps=chip.prompt_warps if block_m > 64 else 4,
        num_stages=chip.stages,
    )
    return output
