"""How much of a row the sampler's compiled gfx942 code reads, at Qwen3's vocabulary in bfloat16."""

import pytest
import torch

from batchgen_kernels import REFERENCE, triton_kernels
from batchgen_kernels.emulator import Emulator
from batchgen_kernels.sampling import SamplingTable

pytestmark = pytest.mark.slow

VOCAB, STRIDE = 151_669, 151_936
LANES, WIDE = 64, 16


def make_row(shape):
    generator = torch.Generator().manual_seed(0)
    x = 2.5 * torch.randn(1, STRIDE, generator=generator)
    if shape == "peaked":
        likely = (VOCAB * torch.rand(60, generator=generator) ** 3).long()
        x[0, likely] = 24 - 2 * torch.arange(1, 61).log()
    if shape == "tied":
        # The worst for top-k 20: 19 blocks to search, and all the others tie at the cut.
        x = torch.full_like(x, -1.0)
        x[0, : 19 * 256 : 256] = 1
    x[:, VOCAB:] = torch.nan
    return x.bfloat16()[:, :VOCAB]


def emulate(operation, logits, *inputs):
    with Emulator("gfx942") as emulator:
        result = getattr(triton_kernels(), operation)(logits, *inputs)
    return result, emulator.reads(logits)


def assert_few_and_wide(reads, most_passes):
    assert 2 * VOCAB <= reads.bytes <= most_passes * 2 * VOCAB
    # A wave's load of 8 bytes a lane or fewer could not reach this, even with every lane live.
    assert reads.bytes / reads.loads > 0.75 * LANES * WIDE


@pytest.mark.parametrize(
    ("shape", "temperature", "top_k", "top_p", "min_p", "most_passes"),
    [
        ("peaked", 0.6, 20, 0.95, 0.0, 1.5),
        ("flat", 0.7, 20, 0.8, 0.0, 1.5),
        ("tied", 0.6, 20, 0.95, 0.0, 4),
        ("peaked", 0.0, 0, 1.0, 0.0, 1.01),
        ("flat", 1.0, 0, 1.0, 0.0, 1.01),
        ("peaked", 1.0, 0, 1.0, 0.05, 1.1),
        ("peaked", 0.6, 0, 0.9, 0.0, 1.1),
    ],
)
def test_the_sampler_draws_the_references_token_in_few_wide_reads(
    child, shape, temperature, top_k, top_p, min_p, most_passes
):
    table = SamplingTable(*(torch.tensor([x]) for x in (77, temperature, top_k, top_p, min_p)))
    table = table._replace(top_k=table.top_k.int())
    inputs = (make_row(shape), torch.tensor([0]), torch.tensor([5]), table)
    token, reads = child(emulate, "sample", *inputs)
    assert token == REFERENCE.sample(*inputs)
    assert_few_and_wide(reads, most_passes)


def test_logprobs_read_a_row_once(child):
    logits, token = make_row("peaked"), torch.tensor([VOCAB - 1], dtype=torch.int32)
    found, reads = child(emulate, "logprobs", logits, token)
    assert found.item() == pytest.approx(logits.double().log_softmax(1)[0, -1].item(), abs=1e-4)
    assert_few_and_wide(reads, 1.001)
