import numpy as np
import pytest
import torch
from scipy.stats import chisquare
from transformers import MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from batchgen.engine.request import noise_key
from batchgen_kernels import TWINS, triton_kernels
from batchgen_kernels.cpu import CPU_KERNELS
from batchgen_kernels.noise import gumbel, philox
from batchgen_kernels.verification import SamplingTable

ALL_KERNELS = [TWINS, CPU_KERNELS, triton_kernels()]


def draw(kernels, logits, keys, positions, temperature=1.0, top_k=0, top_p=1.0, min_p=0.0):
    count = len(keys)
    table = SamplingTable(
        keys,
        torch.full((count,), temperature),
        torch.full((count,), top_k, dtype=torch.int32),
        torch.full((count,), top_p),
        torch.full((count,), min_p),
    )
    return kernels.sample(logits.expand(count, -1), torch.arange(count), positions, table)


@pytest.mark.parametrize("kernels", ALL_KERNELS[:2], ids=lambda kernels: kernels.name)
@pytest.mark.parametrize("varied", ["key", "position"])
@pytest.mark.parametrize(
    "cuts",
    [{}, {"top_p": 0.9}, {"top_k": 40}, {"min_p": 0.02}, {"top_k": 90, "top_p": 0.8}],
    ids=str,
)
def test_samples_follow_the_softmax(kernels, varied, cuts):
    draws = 20_000
    logits = 1.5 * torch.randn(1, 700, generator=torch.Generator().manual_seed(1))
    scores = logits / 0.8
    for name, warper in [
        ("top_k", TopKLogitsWarper),
        ("top_p", TopPLogitsWarper),
        ("min_p", MinPLogitsWarper),
    ]:
        scores = warper(cuts[name])(None, scores) if name in cuts else scores
    expected = scores[0].double().softmax(0).numpy() * draws

    counter, fixed = torch.arange(draws), torch.full((draws,), 7)
    keys, positions = (counter, fixed) if varied == "key" else (fixed, counter)
    counts = np.bincount(draw(kernels, logits, keys, positions, 0.8, **cuts), minlength=700)

    assert not counts[expected == 0].any()
    # Rare tokens are pooled, which also tests the tail's total.
    bins = np.where(expected >= 5, np.arange(700) + 1, 0)
    observed, wanted = np.bincount(bins, counts), np.bincount(bins, expected)
    assert chisquare(observed[wanted > 0], wanted[wanted > 0]).pvalue > 1e-3


@pytest.mark.parametrize("kernels", ALL_KERNELS, ids=lambda kernels: kernels.name)
@pytest.mark.parametrize("cuts", [{"top_k": 2}, {"top_p": 0.4}], ids=str)
def test_a_cut_keeps_ties(kernels, cuts):
    logits = torch.tensor([[-0.7, -0.5, -0.7, -0.8, -0.7]])
    drawn = draw(kernels, logits, torch.arange(24), torch.zeros(24, dtype=torch.int64), **cuts)
    assert set(drawn.tolist()) == {0, 1, 2, 4}


@pytest.mark.parametrize(
    ("key", "counter", "expected"),
    [
        (0, [0] * 4, [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]),
        (-1, [0xFFFFFFFF] * 4, [0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD]),
        (
            0x299F31D0_A4093822,
            [0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344],
            [0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1],
        ),
    ],
)
def test_philox_gives_the_random123_test_vectors(key, counter, expected):
    assert [int(word) for word in philox(torch.tensor(key), torch.tensor(counter))] == expected


def test_the_noise_is_precise_where_rare_tokens_win():
    zero, index = torch.zeros(1, 1, dtype=torch.int64), torch.arange(10**6)[None]
    u = (philox(zero, (zero, zero, index, zero))[0].double() + 0.5) / 2**32
    exact = -torch.log(-torch.log1p(-u))
    assert exact.max() > 12
    assert (gumbel(zero, zero, 0, index) - exact)[exact > 0].abs().max() < 2e-6


# Golden values. Stored jobs were drawn with this noise, so these must never be regenerated.
GOLDEN_KEYS = [4207651967963339271, -4801503776918437868]
GOLDEN_TOKENS = [521, 360, 831, 743, 305, 279, 293, 254]


def test_the_noise_key_never_changes():
    prompt = np.array([1, 22, 333], np.int32)
    assert [noise_key(0, 0, 0, prompt), noise_key(-5, 2**33, 3, prompt)] == GOLDEN_KEYS


@pytest.mark.parametrize("kernels", ALL_KERNELS, ids=lambda kernels: kernels.name)
def test_the_noise_layout_never_changes(kernels):
    logits = (torch.arange(1000) % 7 / 4)[None]
    keys = torch.tensor([0, 1, -1, 2**62] * 2)
    assert draw(kernels, logits, keys, torch.tensor([0] * 4 + [900] * 4)).tolist() == GOLDEN_TOKENS
