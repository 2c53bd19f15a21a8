"""The kernels' compiled AMD code, run in the emulator in bfloat16 and FP8."""

import subprocess
import sys

import pytest
import torch

import amd_cases
import amd_check
from batchgen_kernels.emulator import Fault
from compile_kernels import kernel_names
from random_models import byte_tokenizer, random_model

pytestmark = pytest.mark.slow

TARGETS = ("gfx90a", "gfx942", "gfx950")
# What attention ran at commit 5a22eb0 for 64 keys of a KV head of Llama 3 8B, with or without
# drafts: vector instructions with bfloat16 KV and with FP8 KV. Over 2 GiB it ran more.
FIRST_VECTOR = {
    "child": {"gfx90a": (1908, 5248), "gfx942": (1920, 2632), "gfx950": (1328, 1708)},
    "old_triton_child": {"gfx90a": (2332, 5396), "gfx942": (2356, 3036), "gfx950": (1580, 2008)},
}
FIRST_MULTIPLY_ADDS = 1_310_720


@pytest.mark.parametrize("target", TARGETS)
def test_every_kernel_matches_its_reference(child, target):
    assert child(amd_cases.check_every_kernel, target) >= kernel_names(target)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("triton", FIRST_VECTOR)
def test_decode_attention_does_a_fraction_of_the_first_release_s_work(request, triton, target):
    work, compiled = request.getfixturevalue(triton)(amd_cases.count_attention, target)
    for (fed, fp8, far), counts in work.items():
        share = {1: 1 / 4, 5: 2 / 5}[fed]
        assert 0 < counts["vector"] <= share * FIRST_VECTOR[triton][target][fp8], (fed, fp8, far)
        assert 0 < counts["matrix multiply-adds"] <= share * FIRST_MULTIPLY_ADDS
    prefill = [kernel for kernel in compiled if kernel.constexprs.get("IS_PREFILL")]
    assert min(kernel.waves_per_simd for kernel in prefill) >= 2
    assert not [kernel for kernel in compiled if kernel.spills]


@pytest.mark.parametrize(
    "check",
    [("attention", 4, 1, 128, amd_cases.REQUESTS), ("sampling", 1, 700)],
    ids=lambda c: c[0],
)
def test_a_kernel_without_its_barriers_fails(child, check):
    with pytest.raises(Fault, match="races in shared memory"):
        child(amd_cases.run_without_barriers, *check)


def test_a_job_on_the_gfx942_code_gives_the_reference_s_tokens(monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "0")
    monkeypatch.setenv("TRITON_DISABLE_LINE_INFO", "1")
    done = subprocess.run([sys.executable, amd_check.__file__], capture_output=True, text=True)
    assert done.returncode == 0 and "The gfx942 code passed" in done.stdout, done


def test_that_job_s_check_explains_no_unlikely_token_as_a_near_tie():
    model, tokens = random_model(), []
    prompt = byte_tokenizer().encode(amd_check.ROWS[0][0])
    for place in range(4):
        logits = model(torch.tensor([prompt + tokens])).logits[0, -1]
        tokens.append(int(logits.argsort()[-20 if place == 2 else -1]))
    assert amd_check.unexplained(model, 0, tokens) == [2]
