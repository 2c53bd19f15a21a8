import logging

import numpy as np
import pytest
import torch

from batchgen.model.linear import Linear
from batchgen_kernels import REFERENCE, Kernels
from batchgen_kernels.attention import Mask
from batchgen_kernels.checks import Checks
from batchgen_kernels.cpu import CPU_KERNELS, matmul
from batchgen_kernels.cpu.compiler import compile_library
from batchgen_kernels.delta_rule import DeltaShape
from batchgen_kernels.layers import HeadLayout
from batchgen_kernels.ngrams import BUCKETS
from gpu import TRITON, checks_for, has_gpu

CPU = torch.device("cpu")
REQUESTS = [(1, 1), (0, 5), (1, 70), (5, 33), (16, 16), (50, 50), (0, 0), (70, 150)]


@pytest.fixture(
    params=[
        (TRITON, torch.float32),
        (TRITON, torch.float16),
        *[(TRITON, torch.bfloat16)] * has_gpu(),
        (CPU_KERNELS, torch.float32),
        (CPU_KERNELS, torch.bfloat16),
    ],
    ids=lambda param: f"{param[0].name}-{param[1]}",
)
def checks(request, caplog):
    kernels, dtype = request.param
    yield checks_for(kernels, dtype)
    assert not caplog.get_records("call"), "a C kernel fell back to its reference"


@pytest.mark.parametrize(
    ("heads", "kv_heads", "head_dim", "window", "softcap"),
    [(6, 2, 64, 0, 0.0), (2, 2, 24, 20, 5.0), (8, 1, 16, 1, 0.0), (7, 1, 128, 66, 0.0)],
)
def test_attention_matches_its_reference(checks, heads, kv_heads, head_dim, window, softcap):
    checks.attention(heads, kv_heads, head_dim, REQUESTS, window, softcap)


def test_attention_with_sinks_matches_its_reference(checks):
    checks.attention(4, 2, 16, [(1, 1), (5, 33), (40, 50), (2, 600)], window=400, has_sinks=True)


@pytest.mark.parametrize(
    ("mask", "window"), [(Mask.BLOCK, 0), (Mask.BLOCK, 70), (Mask.CAUSAL_BLOCK, 20)]
)
def test_a_block_of_drafts_attends_as_in_the_reference(checks, mask, window):
    checks.attention(8, 1, 16, [(1, 1), (0, 5), (4, 33), (16, 16), (9, 300)], window, mask=mask)


def test_attention_notes_each_page_s_highest_score(checks):
    checks.attention(6, 2, 16, [*REQUESTS, (3, 600)], softcap=5.0, scored=True)


@pytest.mark.parametrize(("heads", "kv_heads"), [(6, 2), (1, 1)])
def test_a_sparse_pass_reads_the_reference_s_pages(checks, heads, kv_heads):
    checks.chosen_pages(heads, kv_heads)
    checks.sparse_attention(heads, kv_heads, 16)


def test_attention_over_shared_prefixes_matches_its_reference(checks):
    requests = [(1, 290), (3, 260), (1, 20), (1, 257), (0, 300), (2, 300)]
    features = {"softcap": 5.0, "has_sinks": True, "scored": True}
    checks.attention(4, 1, 16, requests, prefixes=[((0, 1, 3, 4, 5), 16)], **features)


def test_a_cache_may_have_gaps_between_its_pages(checks):
    checks.page_spacing = 2
    checks.attention(4, 2, 16, REQUESTS[:5])
    checks.head_layout(5, 4, 2, 16, 16, HeadLayout())


@pytest.mark.parametrize(
    "case",
    [
        (3, 2, 32, 8, HeadLayout(gated=True)),
        (4, 2, 24, 12, HeadLayout(norms_values=True)),
        (18, 2, 16, 16, HeadLayout(values_are_keys=True, norms_values=True)),
        (4, 0, 16, 16, HeadLayout()),
        (0, 2, 16, 8, HeadLayout()),
    ],
)
def test_each_layout_of_heads_is_rotated_and_stored_as_in_the_reference(checks, case):
    checks.head_layout(5, *case)


def test_gates_and_sandwich_norms_match_their_references(checks):
    checks.gates_and_sandwiches(3, 4200, 3, 24)


@pytest.mark.parametrize(
    "shape", [DeltaShape(1, 2, 16, 64, 4), DeltaShape(2, 2, 24, 8, 3)], ids=str
)
def test_gated_delta_net_matches_its_reference(checks, shape):
    checks.delta_rule(shape)


@pytest.mark.parametrize(("window", "longest"), [(0, 600), (300, 2100)])
@pytest.mark.slow
def test_few_requests_with_long_contexts_match_the_reference(window, longest):
    """Triton splits these contexts, and searches for the few slots that feed."""
    requests = [(0, 0)] * 40 + [(3, longest), (0, 9), (20, 140), (5, 258), (1, 1)]
    checks_for(TRITON, torch.float32).attention(2, 1, 16, requests, window)


def test_sampling_matches_its_reference(checks):
    checks.sampling(rows=48, vocab=4500)


def test_penalties_and_masks_match_their_references(checks):
    checks.logits_processors(rows=9, vocab=4500, width=1200)


@pytest.mark.parametrize("kernels", [TRITON, CPU_KERNELS], ids=lambda kernels: kernels.name)
def test_lookup_and_the_ngram_table_match_their_references(kernels):
    checks_for(kernels, torch.float32).lookup(slots=24, width=1500, count=5)
    checks_for(kernels, torch.float32).ngram_table(slots=6, length=110, count=5)


@pytest.mark.parametrize("shape", [(64, 96, 4, 2, 16), (72, 2100, 14, 2, 24)], ids=str)
def test_fused_layers_match_their_references(checks, shape):
    checks.layers(18, *shape)


@pytest.mark.parametrize("tokens", [1, 5, 6, 7, 97, 200])
@pytest.mark.parametrize(
    ("outputs", "inputs"), [(16, 3), (112, 769), (208, 1600), (30, 8), (64, 3), (320, 769)]
)
def test_packed_matmul_match_torch(tokens, outputs, inputs):
    x, weight, bias = (
        torch.randn(1, tokens, 2 * inputs),
        torch.randn(outputs, inputs),
        torch.randn(outputs),
    )
    expected = torch.nn.functional.linear(x[..., :inputs], weight, bias)
    torch.testing.assert_close(Linear(weight, bias)(x[..., :inputs]), expected, rtol=0, atol=1e-3)


@pytest.mark.parametrize("tokens", [1, 7, 8, 9, 97, 200])
@pytest.mark.parametrize(("outputs", "inputs"), [(32, 2), (224, 1600), (64, 7), (48, 8)])
def test_packed_matmul_in_bfloat16_round_once(tokens, outputs, inputs):
    shapes = ((tokens, 2 * inputs), (outputs, inputs), (outputs,))
    x, weight, bias = (torch.randn(shape).bfloat16() for shape in shapes)
    exact = torch.nn.functional.linear(x[:, inputs:].double(), weight.double(), bias.double())
    found = Linear(weight, bias)(x[:, inputs:])
    torch.testing.assert_close(found.double(), exact, rtol=2**-8, atol=1e-3)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_row_s_neighbours_change_no_bit_of_its_matmul(dtype):
    shapes = ((200, 1600), (192, 1600), (192,))
    x, weight, bias = (torch.randn(shape).to(dtype) for shape in shapes)
    if not matmul.can_multiply(weight):
        pytest.skip("this processor leaves the dtype to oneDNN")
    linear = Linear(weight, bias)
    pieces = x.split([1, 5, 8, 9, 177])
    assert torch.equal(linear(x), torch.cat([linear(piece) for piece in pieces]))


def test_the_table_drafts_what_usually_followed_in_other_slots():
    table = torch.zeros(2**12, dtype=torch.int64)
    one = torch.ones(1, dtype=torch.int32)
    for row in ([9, 1, 2, 3, 4], [8, 1, 2, 3, 4], [7, 1, 2, 5, 6]):
        REFERENCE.learn(table, torch.tensor([row], dtype=torch.int32), 5 * one, 4 * one)
    nothing = torch.zeros((1, 5), dtype=torch.int32)
    tokens = torch.tensor([[0, 1]], dtype=torch.int32)
    drafts, buckets = REFERENCE.guess(table, tokens, 2 * one, nothing, 0 * one, torch.ones(BUCKETS))
    assert drafts[buckets > 0].tolist() == [2, 3, 4]


def untouched_kv(pages, kv_heads, head_dim, dtype, device):
    shape = (2, pages, kv_heads, 16, head_dim)
    return tuple(torch.from_numpy(np.zeros(shape, np.float16)))


@pytest.mark.parametrize(
    ("kernels", "dtype"),
    [
        (Kernels(**vars(TRITON) | {"allocate_kv": untouched_kv}), torch.float16),
        (CPU_KERNELS, torch.bfloat16),
    ],
    ids=["triton", "C"],
)
def test_pages_past_two_billion_elements_read_right(kernels, dtype):
    skipped = 2**31 // (2 * 16 * 64)
    checks_for(kernels, dtype).attention(4, 2, 64, [(3, 20), (40, 40)], skipped_pages=skipped)


def test_the_checks_notice_a_wrong_kernel():
    def ignores_window(*arguments):
        return REFERENCE.paged_attention(*arguments[:7])

    def ignores_top_p(logits, slots, positions, table):
        return REFERENCE.sample(logits, slots, positions, table._replace(top_p=table.top_p * 0 + 1))

    def ignores_ends(sampled, logprobs, logit_start, end_tokens, *rest):
        return REFERENCE.accept(sampled, logprobs, logit_start, end_tokens[:1], *rest)

    wrong = Kernels(paged_attention=ignores_window, sample=ignores_top_p, accept=ignores_ends)
    checks = Checks(wrong, CPU, torch.bfloat16)
    with pytest.raises(AssertionError):
        checks.attention(4, 2, 16, REQUESTS, window=40)
    with pytest.raises(AssertionError):
        checks.sampling(200, 5000)
    with pytest.raises(AssertionError):
        checks.acceptance(64, 5)


def test_without_a_compiler_the_references_run_with_a_warning(monkeypatch, caplog):
    monkeypatch.setenv("CC", "no-such-compiler")
    monkeypatch.setattr("batchgen_kernels.cpu.compile_library", compile_library.__wrapped__)
    with caplog.at_level(logging.WARNING):
        Checks(CPU_KERNELS, CPU, torch.float32).attention(4, 2, 16, REQUESTS)
    assert "Could not compile attention.c" in caplog.text


def test_lookup_prefers_the_longest_then_the_latest_match_and_continues_loops():
    rows = [[1, 2, 3, 4, 9, 2, 8, 1, 2], [2, 5, 6, 7, 2, 8, 9, 4, 2], [9] * 4 + [1, 2, 1, 2, 1]]
    tokens = torch.tensor([*rows, list(range(9))], dtype=torch.int32)
    drafts, match = REFERENCE.lookup(tokens, torch.full((4,), 9), 3)
    assert drafts.tolist() == [[3, 4, 9], [8, 9, 4], [2, 1, 2], [0, 0, 0]]
    assert match.tolist() == [2, 1, 3, 0]
