"""`bench`, `doctor`, and random weights."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from batchgen.engine.capacity import Capacity
from batchgen.engine.request import Request, Sample
from batchgen.measure.limit import Machine, Work, count_work, find_bound
from batchgen.settings import Sampling
from batchgen_kernels.cpu import CPU_KERNELS
from command import ids, invoke, refused, run
from engines import paged
from random_models import random_model


@pytest.fixture(autouse=True)
def short_trials(monkeypatch):
    monkeypatch.setattr("batchgen.measure.limit.TRIALS", 1)
    monkeypatch.setattr("batchgen.measure.limit.CPU_BYTES", 2**22)


def test_bench_generates_what_run_does(tiny, prompts, tmp_path):
    rows = run(tiny, prompts, tmp_path)
    flags = ("--model", tiny, "--input", prompts, "--max-tokens=24", "--dtype=float32")
    result = json.loads(invoke("bench", *flags, "--json").stdout)
    assert result["output_tokens"] == sum(row["completion_tokens"] for row in rows)
    assert result["prompt_tokens"] == sum(row["prompt_tokens"] for row in rows)
    shares = result["kernel_shares"]
    assert sum(shares.values()) == pytest.approx(1)
    assert all(
        shares[kind] for kind in ("attention", "matrix products", "fused layers", "sampling")
    )


def test_bench_needs_only_a_config(tiny, tmp_path):
    shutil.copy(Path(tiny) / "config.json", tmp_path)
    flags = ("--model", tmp_path, "--load-format=dummy", "--max-examples=3", "--max-tokens=9")
    report = invoke("bench", *flags, "--input-len=20").stdout
    assert "3 samples, 60 prompt tokens, 27 output tokens" in report and "of the limit" in report
    assert "Bound by " in report and "speculation could give" in report
    assert "at most 256" in invoke("bench", *flags, code=2).stderr


def test_random_weights_are_never_mixed_into_a_real_job(tiny, prompts, tmp_path):
    real = run(tiny, prompts, tmp_path / "real", "--max-examples=2")
    assert "other weights" in refused(
        tiny, prompts, tmp_path / "real", "--max-examples=2", "--load-format=dummy"
    )
    first, second = (
        run(tiny, prompts, tmp_path / name, "--max-examples=2", "--load-format=dummy")
        for name in "ab"
    )
    assert ids(first) == ids(second) and len(first) == len(real)


def test_the_limit_counts_the_flops_that_torch_counts_and_the_bytes_by_hand():
    module = random_model()
    with FlopCounterMode(display=False) as counter:
        module(torch.zeros((1, 40), dtype=torch.long), logits_to_keep=11)
    # Eager attention also computes the half of the scores that is masked.
    masked = 2 * 4 * 64 * (40 * 39 // 2)
    request = Request(0, 0, np.zeros(30, np.int32), 11, Sampling(), 0, Sample([1] * 11))
    capacity = Capacity(slots=4, step_tokens=64, pages=9, page_size=16, context=64, drafts=0)
    prefill, decode = count_work(paged(module), capacity, [request])
    assert prefill.flops + decode.flops == pytest.approx(counter.get_total_flops() - masked, 1e-3)
    weights = 2 * (2 * 64 * 64 + 2 * 64 * 32 + 3 * 64 * 96) + 64 * 259
    assert decode.bytes == 10 * 4 * weights + sum(range(31, 41)) * 2 * 2 * 32 * 4
    assert decode.cache_bytes == sum(range(31, 41)) * 2 * 2 * 32 * 4
    assert decode.attention_flops == sum(range(31, 41)) * 2 * 4 * 64


@pytest.mark.parametrize(
    ("requests", "context", "prompt_seconds", "shares", "ceiling"),
    [
        # A step takes 4 ms for the weights. A request takes 0.025 ms in the matmuls, and for each
        # 1,000 tokens of context 0.025 ms to read KV, beside 0.001 ms of arithmetic.
        (1, 1000, 0, [4, 0.025, 0], 4.025 / 0.026),
        (1000, 200, 0, [0, 5, 25], 30 / 25.2),
        (200, 8000, 0, [0, 40, 5], 45 / 6.6),
        (200, 8000, 0.055, [0, 40, 60], 100 / 61.6),
    ],
)
def test_the_bound_and_the_ceiling_are_those_worked_out_by_hand(
    requests, context, prompt_seconds, shares, ceiling
):
    machine, pairs = Machine(bytes_per_second=4e12, flops=640e12), requests * context
    cache, attention = 100e3 * pairs, 640e3 * pairs
    decode = Work(16e9 + cache, 16e9 * requests + attention, cache, attention)
    bound = find_bound(Work(0, prompt_seconds * machine.flops), decode, machine)
    assert list(bound.shares) == ["weights", "KV", "arithmetic"]
    assert list(bound.shares.values()) == pytest.approx(np.array(shares) / sum(shares))
    assert bound.speculation_ceiling == pytest.approx(ceiling)


@pytest.mark.slow
def test_doctor_passes_here_and_names_a_wrong_kernel(monkeypatch):
    report = invoke("doctor").stdout
    assert "computes correctly" in report and torch.__version__ in report

    wrong = replace(CPU_KERNELS, silu_mul=lambda x: 1.2 * CPU_KERNELS.silu_mul(x))
    monkeypatch.setattr("batchgen.device.backend.CPU_KERNELS", wrong)
    report = invoke("doctor", code=1).stdout
    assert "FAIL fused layers" in report and "ok   attention" in report
    assert "FAIL tiny model" in report and report.count("```") == 2


def test_doctor_reports_a_missing_gpu():
    assert "FAIL device binding" in invoke("doctor", "--device=cuda:99", code=1).stdout
