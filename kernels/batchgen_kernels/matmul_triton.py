"""Matmuls with FP8 or MXFP4 weights and with experts, in Triton. References are in matmul.py."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from batchgen_kernels.fp8 import Quantized
from batchgen_kernels.fp8_triton import quantize, widen
from batchgen_kernels.launch_table import LaunchTable
from batchgen_kernels.matmul import MatmulShape, Matrix
from batchgen_kernels.matmul_configs import Tile, row_range_for, tiles_for
from batchgen_kernels.routing import Routing

SCALED_MM = "torch._scaled_mm"


@triton.jit
def _load_part(pointers: tl.tensor, offsets: tl.tensor, LIMIT: tl.constexpr) -> tl.tensor:
    """Load at `offsets`. If LIMIT is not None, offsets at or past it give zero."""
    if LIMIT is None:
        return tl.load(pointers + offsets)
    else:
        return tl.load(pointers + offsets, offsets < LIMIT, other=0.0)


@triton.jit
def _widen_mxfp4(
    pairs: tl.tensor,  # [outputs, inputs / 2] uint8
    exponents: tl.tensor,  # [outputs, inputs / 32] uint8
) -> tl.tensor:  # [outputs, inputs] float32
    codes = tl.interleave(pairs & 0xF, pairs >> 4).to(tl.uint16)
    # E2M1's fields, moved into a float16, give 2**-14 times the value, even for the subnormal 0.5.
    halves = (((codes & 8) << 12) | ((codes & 7) << 9)).to(tl.float16, bitcast=True)
    blocks = (halves.to(tl.float32) * 16384).reshape(pairs.shape[0], exponents.shape[1], 32)
    factors = (exponents.to(tl.int32) << 23).to(tl.float32, bitcast=True)
    return (blocks * factors[:, :, None]).reshape(codes.shape)


@triton.jit
def _multiply_add(
    acc: tl.tensor,  # [BLOCK_M, BLOCK_N]
    x_rows: tl.tensor,  # [BLOCK_M] pointers
    weight: tl.tensor,
    scale: tl.tensor,
    w_rows: tl.tensor,  # [BLOCK_N]: rows of the weights
    step: tl.tensor,
    INPUTS: tl.constexpr,
    MXFP4: tl.constexpr,
    BLOCK_K: tl.constexpr,
    RAGGED: tl.constexpr = False,
) -> tl.tensor:
    """One iteration of the K loop. The caller applies FP8 scales. RAGGED masks a partial block."""
    dims = step * BLOCK_K + tl.arange(0, BLOCK_K)
    a = _load_part(x_rows[:, None], dims[None, :], INPUTS if RAGGED else None)
    if MXFP4:
        offsets = step * (BLOCK_K // 2) + tl.arange(0, BLOCK_K // 2)[:, None]
        blocks = step * (BLOCK_K // 32) + tl.arange(0, BLOCK_K // 32)[None, :]
        weight += w_rows[None, :] * (INPUTS // 2)
        scale += w_rows[:, None] * (INPUTS // 32)
        pairs = _load_part(weight, offsets, INPUTS // 2 if RAGGED else None)
        exponents = _load_part(scale, blocks, INPUTS // 32 if RAGGED else None)
        if a.dtype == tl.bfloat16:
            # `dot_scaled` dequantises in the matrix unit's register layout, with the chip's own
            # conversions if it has any. `fast_math` only skips the test for a NaN scale.
            return tl.dot_scaled(a, None, "bf16", pairs, exponents, "e2m1", acc, fast_math=True)
        else:
            b = _widen_mxfp4(pairs.T, exponents).to(a.dtype).T
            return tl.dot(a, b, acc, input_precision="ieee")
    else:
        b = _load_part(weight + w_rows[None, :] * INPUTS, dims[:, None], INPUTS if RAGGED else None)
        return tl.dot(a, widen(b, a.dtype, ""), acc, input_precision="ieee")


@triton.jit(do_not_specialize=["rows"])
def matmul_kernel(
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
    SCALE_N: tl.constexpr,  # how many outputs (N) and inputs (K) share an FP8 scale, or 0
    SCALE_K: tl.constexpr,
    MXFP4: tl.constexpr,
    EXPERTS: tl.constexpr,
    CHOICES: tl.constexpr,
    BLOCK_E: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """One program computes a BLOCK_M x BLOCK_N output tile, whose rows all have the same expert.

    Only experts that have rows get tiles, so the weights of an unused expert are never read.
    """
    tile, first_column = tl.program_id(0), tl.program_id(1) * BLOCK_N
    # Past an edge, a tile repeats the last row or column, so that loads need no mask.
    w_rows = tl.arange(0, BLOCK_N)
    if OUTPUTS % BLOCK_N:
        w_rows = tl.minimum(w_rows, OUTPUTS - 1 - first_column)
    first_w_row = first_column.to(tl.int64)
    if order is None:
        offsets = tile * BLOCK_M + tl.arange(0, BLOCK_M)
        real = offsets < rows
        pairs = tl.minimum(offsets, rows - 1)
    else:
        experts = tl.arange(0, BLOCK_E)
        counts = tl.load(starts + experts + 1, experts < EXPERTS, other=0)
        counts -= tl.load(starts + experts, experts < EXPERTS, other=0)
        ends = tl.cumsum(tl.cdiv(counts, BLOCK_M))
        expert = tl.sum((ends <= tile).to(tl.int32))
        if expert >= EXPERTS:
            return
        within = tile - tl.max(tl.where(ends <= tile, ends, 0))
        offsets = tl.load(starts + expert) + within * BLOCK_M + tl.arange(0, BLOCK_M)
        stop = tl.load(starts + expert + 1)
        real = offsets < stop
        pairs = tl.load(order + tl.minimum(offsets, stop - 1)).to(tl.int32)
        first_w_row += expert * OUTPUTS

    # Only these base pointers need 64-bit arithmetic. Offsets from them stay within one tile.
    if MXFP4:
        weight += first_w_row * (INPUTS // 2)
        scale += first_w_row * (INPUTS // 32)
    else:
        weight += first_w_row * INPUTS
    if SCALE_N:
        if SCALE_N % BLOCK_N:
            scale += (first_w_row + w_rows[None, :]) // SCALE_N * (INPUTS // SCALE_K)
        else:
            # The tile lies within one block of outputs, so one scalar load serves all of it.
            scale += first_w_row // SCALE_N * (INPUTS // SCALE_K)

    sources = pairs // CHOICES
    x_rows = x + sources.to(tl.int64) * INPUTS
    acc = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    STEPS: tl.constexpr = INPUTS // BLOCK_K
    for step in range(STEPS):
        if SCALE_K > 0 and SCALE_K < INPUTS:
            zeros = tl.zeros_like(acc)
            part = _multiply_add(zeros, x_rows, weight, scale, w_rows, step, INPUTS, MXFP4, BLOCK_K)
            acc += part * tl.load(scale + step // (SCALE_K // BLOCK_K))
        else:
            acc = _multiply_add(acc, x_rows, weight, scale, w_rows, step, INPUTS, MXFP4, BLOCK_K)
    # The masked tail is outside the loop: on a tensor over 2 GiB, each masked load is a branch.
    if INPUTS % BLOCK_K:
        acc = _multiply_add(acc, x_rows, weight, scale, w_rows, STEPS, INPUTS, MXFP4, BLOCK_K, True)

    if SCALE_K == INPUTS:
        acc *= tl.load(scale)
    if x_scale is not None:
        acc *= tl.load(x_scale + sources)[:, None]
    if bias is not None:
        acc += tl.load(bias + first_w_row + w_rows).to(tl.float32)[None, :]
    columns = first_column + tl.arange(0, BLOCK_N)
    target = output + pairs.to(tl.int64)[:, None] * OUTPUTS + columns[None, :]
    tl.store(target, acc.to(output.dtype.element_ty), real[:, None] & (columns < OUTPUTS)[None, :])


def matmul(
    x: Tensor | Quantized, matrix: Matrix, split: bool = False, *, launches: LaunchTable
) -> Tensor:
    if matrix.scale is None:
        assert isinstance(x, Tensor)
        return torch.nn.functional.linear(x, matrix.weight, matrix.bias)
    return expert_matmul(x, matrix, None, split, launches=launches)


def expert_matmul(
    x: Tensor | Quantized,
    matrix: Matrix,
    routing: Routing | None,
    split: bool = False,
    *,
    launches: LaunchTable,
) -> Tensor:
    """With `routing=None`, this is an ordinary matmul with a single matrix."""
    assert all(part is None or part.is_contiguous() for part in matrix)
    weight, scale, bias = matrix
    if isinstance(x, Tensor) and matrix.quantizes_inputs:
        x = Quantized(*quantize(x.contiguous(), power_of_two=split), x.dtype)
    if isinstance(x, Tensor):
        inputs, x_scale = x.contiguous(), None
    else:
        assert matrix.quantizes_inputs
        inputs, x_scale = x.bits.view(weight.dtype), x.scale

    shape, rows = MatmulShape.of(matrix), len(x) if routing is None else len(routing.order)
    chip, row_range = launches.chip(weight.device), row_range_for(shape, rows)
    candidates: list[Tile | str] = [*tiles_for(chip, shape, row_range)]
    if x_scale is not None and x.dtype == torch.bfloat16 and _suits_library(shape, weight):
        candidates.insert(0, SCALED_MM)
    dtypes = " to ".join(dict.fromkeys(str(t.dtype).removeprefix("torch.") for t in (inputs, x)))
    tile = launches.pick(f"matmul, {shape}, {dtypes}, {row_range.name}", candidates)
    if isinstance(tile, str):
        assert x_scale is not None and scale is not None
        row = scale.view(1, -1)
        return torch._scaled_mm(inputs, weight.T, x_scale, row, bias, out_dtype=x.dtype)

    output = inputs.new_empty((rows, shape.outputs), dtype=x.dtype)
    experts, (scale_n, scale_k) = max(shape.experts, 1), shape.block or (0, 0)
    block_k = tile.input_bytes // inputs.element_size()
    # An upper bound, since each expert's last tile may be nearly empty. Surplus programs exit.
    tiles = triton.cdiv(rows, tile.rows) + min(experts, rows) - 1
    matmul_kernel[(tiles, triton.cdiv(shape.outputs, tile.outputs))](
        *(output, inputs, x_scale, *matrix, *(routing or (None, None)), rows),
        OUTPUTS=shape.outputs,
        INPUTS=shape.inputs,
        SCALE_N=scale_n,
        SCALE_K=scale_k,
        MXFP4=shape.format == "mxfp4",
        EXPERTS=experts,
        CHOICES=rows // len(x),
        BLOCK_E=triton.next_power_of_2(experts),
        BLOCK_M=tile.rows,
        BLOCK_N=tile.outputs,
        BLOCK_K=math.gcd(block_k, scale_k) if shape.has_block_scales else block_k,
        num_warps=tile.warps,
        num_stages=tile.stages,
    )
    return output


def _suits_library(shape: MatmulShape, weight: Tensor) -> bool:
    """Whether `torch._scaled_mm` applies: it needs one aligned GPU matrix with a scale per row."""
    aligned = shape.outputs % 16 == shape.inputs % 16 == 0
    return aligned and shape.block == (1, shape.inputs) and not (shape.experts or weight.is_cpu)
