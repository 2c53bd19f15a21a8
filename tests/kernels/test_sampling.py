from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy.stats import chisquare
from transformers import MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from batchgen.engine.request import noise_key
from batchgen_kernels import REFERENCE, Kernels, triton_kernels
from batchgen_kernels.checks import Checks
from batchgen_kernels.cpu import CPU_KERNELS, sampling
from batchgen_kernels.logits_triton import Config
from batchgen_kernels.sampling import SamplingTable, gumbel, philox
from gpu import TRITON, checks_for

CPU = torch.device("cpu")
C = replace(
    CPU_KERNELS,
    sample=sampling.sample,
    sample_draft=sampling.sample_draft,
    logprobs=sampling.logprobs,
)
ALL_KERNELS = [REFERENCE, C, TRITON]
each_kernel = pytest.mark.parametrize(
    ("kernels", "dtype"),
    [(TRITON, torch.float32), (TRITON, torch.float16), (C, torch.float32), (C, torch.bfloat16)],
    ids=lambda value: getattr(value, "name", str(value)),
)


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
def test_a_threshold_keeps_ties(kernels, cuts):
    logits = torch.tensor([[-0.7, -0.5, -0.7, -0.8, -0.7]])
    drawn = draw(kernels, logits, torch.arange(24), torch.zeros(24, dtype=torch.int64), **cuts)
    assert set(drawn.tolist()) == {0, 1, 2, 4}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize(
    ("offset", "crowded", "top_k", "top_p"),
    [
        (9, False, 4, 1.0),
        (-9, True, 6, 0.7),
        (-3, False, 30, 1.0),
        (0, False, 0, 0.3),
        (0, True, 0, 0.8),
    ],
)
def test_a_threshold_keeps_its_last_token_and_drops_the_next(dtype, offset, crowded, top_k, top_p):
    """Few draws depend on the tokens at a cut, so this looks for noise with which they win."""
    logits = torch.randn(1, 2000, generator=torch.Generator().manual_seed(2)) + offset
    logits[0, 500:520] += 5 * crowded
    logits = logits.to(dtype)
    ranked = logits[0].double().sort(descending=True).values[: top_k or None]
    last = min(int(((ranked / 0.75).softmax(0).cumsum(0) < top_p).sum()), len(ranked) - 1)
    above, cut = logits > ranked[last], logits >= ranked[last]
    below = logits >= logits[~cut].max()

    keys, positions = torch.arange(1000), torch.zeros(1000, dtype=torch.int64)
    fewer, wanted, more = (
        draw(C, logits.float().where(kept, -torch.inf), keys, positions, 0.75)
        for kept in (above, cut, below)
    )
    telling = torch.stack([keys[fewer != wanted][0], keys[more != wanted][0]])
    found = draw(TRITON, logits, telling, positions[:2], 0.75, top_k, top_p)
    assert found.tolist() == wanted[telling].tolist()


@pytest.mark.parametrize(
    ("logits", "settings"),
    [
        ([3e38, -3e38, 2.9e38, -torch.inf], {"top_k": 3, "temperature": 1e37}),
        ([0.0, -0.0, -1.0, 0.0, -0.0], {"top_k": 1}),
        ([1.0, 2.0, 2.0, -torch.inf], {"temperature": 1e-40, "top_p": 0.9}),
        ([1.0, 9.0, 2.0, -torch.inf], {"temperature": 3e38}),
        ([1.0, 2.0, 2.0, 1.9], {"top_p": 0.0}),
        ([1.0, 2.0, 2.0, 1.9], {"top_p": 1 - 2**-24}),
        ([1.0, 2.0, 2.0, 1.9], {"min_p": 1.0}),
        ([-5.0], {"top_k": 1, "top_p": 0.5}),
    ],
    ids=str,
)
def test_extreme_logits_and_settings_give_the_reference_s_tokens(logits, settings):
    inputs = (torch.tensor([logits]), torch.arange(3), torch.arange(3))
    assert (
        draw(TRITON, *inputs, **settings).tolist() == draw(REFERENCE, *inputs, **settings).tolist()
    )


def test_other_configs_draw_the_reference_s_tokens_from_rows_of_many_tiles():
    kernels, case = triton_kernels(), "sampler, vocabulary 17001, float16"
    for config in (Config(16384, 8), Config(4096, 2)):
        kernels.launch_table.chosen[case] = repr(config)
        checks_for(kernels, torch.float16).sampling(5, 17001)
        assert repr(config) in kernels.launch_table.offered[case]


def test_more_blocks_than_get_their_noise_at_once_are_all_drawn_from():
    logits = torch.zeros(1, 140_000, dtype=torch.float16)
    inputs = (logits, torch.arange(4), torch.arange(4))
    wanted = draw(REFERENCE, *inputs)
    assert wanted.min() < 65536 < wanted.max()
    assert draw(TRITON, *inputs).tolist() == wanted.tolist()


def test_rows_may_have_any_stride():
    checks = checks_for(TRITON, torch.float16)
    checks.sampling(4, 1001, stride=1003)
    checks.logprobs(4, 1001, stride=1001)


@each_kernel
def test_drafts_from_a_heads_own_vocabulary_match_the_reference(kernels, dtype):
    rows = 9 if kernels is TRITON else 28
    # The first ids fill whole blocks, and the last ones leave blocks empty.
    vocab = 1500 if dtype == torch.float32 else 70_000
    checks_for(kernels, dtype).draft_sampling(rows, vocab, draft_vocab=1100)


@each_kernel
def test_drafts_from_the_whole_vocabulary_match_the_reference(kernels, dtype):
    checks_for(kernels, dtype).draft_sampling(3 if kernels is TRITON else 60, 700)


@each_kernel
def test_logprobs_match_the_reference(kernels, dtype):
    checks_for(kernels, dtype).logprobs(14, 17001)


def test_the_checks_notice_wrong_drafts_and_logprobs():
    def uses_the_columns_noise(*inputs):
        columns, probabilities = REFERENCE.sample_draft(*inputs[:4])
        return inputs[4][columns], probabilities

    def skips_the_last_logit(logits, tokens):
        return REFERENCE.logprobs(logits[:, :-1], tokens.clamp(max=logits.shape[1] - 2))

    wrong = Kernels(sample_draft=uses_the_columns_noise, logprobs=skips_the_last_logit)
    with pytest.raises(AssertionError):
        Checks(wrong, CPU, torch.bfloat16).draft_sampling(12, 5000, 1000)
    with pytest.raises(AssertionError):
        Checks(wrong, CPU, torch.bfloat16).logprobs(12, 5000)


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
