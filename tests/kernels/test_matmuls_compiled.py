"""The compiled AMD code of the matmuls, and of the kernels that route and quantise their inputs."""

import pytest
import torch

import matmul_cases

pytestmark = pytest.mark.slow

# By the OCP microscaling specification.
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])


@pytest.mark.parametrize("target", ["gfx90a", "gfx942", "gfx950"])
def test_mxfp4_is_widened_exactly_under_every_scale_that_leaves_normal_numbers(child, target):
    exponents = torch.arange(2, 253)[:, None]
    codes = (torch.arange(32) + exponents) % 16
    pairs = (codes[:, ::2] | codes[:, 1::2] << 4).to(torch.uint8)
    x = torch.eye(32, dtype=torch.bfloat16)
    found = child(matmul_cases.multiply_mxfp4, target, x, pairs, exponents.to(torch.uint8))
    assert torch.equal(found.T.double(), E2M1[codes] * 2.0 ** (exponents.double() - 127))


@pytest.mark.parametrize("target", ["gfx942", "gfx950"])
def test_quantising_inside_the_norm_and_silu_changes_no_bit(child, target):
    child(matmul_cases.compare_fused_with_separate_quantising, target)


def test_a_wave_loads_a_block_s_scale_once(child):
    assert child(matmul_cases.count_scale_loads, "gfx942", 512) <= 4 * 512 // 128


def test_a_token_s_neighbours_change_no_bit_of_its_mixture_even_if_they_are_nan(child):
    torch.manual_seed(0)
    x, logits, weight = (torch.randn(size).bfloat16() for size in ((12, 64), (12, 3), (3, 32, 64)))
    together = child(matmul_cases.mix, "gfx942", x, logits, weight)
    x[:5] = logits[:5] = torch.nan
    assert torch.equal(child(matmul_cases.mix, "gfx942", x, logits, weight)[5:], together[5:])
    alone = child(matmul_cases.mix, "gfx942", x[9:10].clone(), logits[9:10].clone(), weight)
    assert torch.equal(alone, together[9:10])
