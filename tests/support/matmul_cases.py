"""What test_matmuls_compiled.py runs in the emulator, in a process without Triton's interpreter."""

import torch
from torch.testing import assert_close

from batchgen_kernels import fp8_triton, triton_kernels
from batchgen_kernels.chips import CHIPS
from batchgen_kernels.emulator import Emulator
from batchgen_kernels.fp8 import reinterpret
from batchgen_kernels.matmul import Matrix
from batchgen_kernels.routing import Mixture


def multiply_mxfp4(target, x, pairs, exponents):
    with Emulator(target):
        return triton_kernels(CHIPS[target]).matmul(x, Matrix(pairs, exponents))


def compare_fused_with_separate_quantising(target):
    torch.manual_seed(0)
    update, residual, weight = torch.randn(3, 3, 288).bfloat16()
    gate_up = (4 * torch.randn(1, 2 * 8192)).bfloat16()
    with Emulator(target):
        kernels = triton_kernels(CHIPS[target])
        operands = (update, residual, weight[0], 0.1)
        normed, gated = kernels.add_norm(*operands)[0], kernels.silu_mul(gate_up)
        fused = (kernels.add_norm_fp8(*operands, False)[0], kernels.silu_mul_fp8(gate_up))
        separate = [fp8_triton.quantize(normed), fp8_triton.quantize(gated, power_of_two=True)]
    assert_close([(x.bits, x.scale) for x in fused], separate, rtol=0, atol=0)


def count_scale_loads(target, inputs):
    """Of the 4 waves of one program, whose 64 x 128 tile lies within blocks of 128 x 128."""
    bits = torch.ones((128, inputs), dtype=torch.uint8)
    matrix = Matrix(*reinterpret(bits, torch.ones(1, inputs // 128), CHIPS[target].fp8))
    with Emulator(target) as emulator:
        triton_kernels(CHIPS[target]).matmul(torch.ones(17, inputs).bfloat16(), matrix)
    return emulator.reads(matrix.scale).loads


def mix(target, x, logits, weight):
    """Each token's mixture of two experts."""
    with Emulator(target, backwards=len(x) % 2):
        kernels = triton_kernels(CHIPS[target])
        routing, shares = kernels.choose_experts(logits, 2, True)
        outputs = kernels.expert_matmul(x, Matrix(weight), routing)
        return kernels.combine(Mixture(outputs.unflatten(0, shares.shape), shares))
