"""What can be known about the GPU path without a GPU."""

import os
import re
import subprocess
import sys

import pytest

from batchgen.device.sampler import SamplingRules
from batchgen.engine.capacity import Capacity
from batchgen.errors import Failure
from batchgen.model.loader.load import make_paged
from batchgen.tuning.trials import check_kernels
from batchgen_kernels import REFERENCE, Kernels
from batchgen_kernels.cpu import CPU_KERNELS
from command import ROOT
from compile_kernels import compile_for, compile_self_drafting, kernel_names
from random_models import VOCAB, random_model

SHARED_MEMORY = {"gfx90a": 65536, "gfx942": 65536, "gfx950": 163840, "sm_90": 232448}
WITH_MATMULS = {
    f"{name}_kernel"
    for name in (
        "paged_attention",
        "prefix_attention",
        "matmul",
        "fold_log",
        "delta_decode",
        "delta_solve",
        "delta_scan",
    )
}


def python(*arguments, folders=(), **environment):
    paths = os.pathsep.join(str(ROOT / name) for name in ("", "kernels", "benchmarks", *folders))
    environment = os.environ | {"PYTHONPATH": paths} | environment
    done = subprocess.run([sys.executable, *arguments], env=environment, capture_output=True)
    assert done.returncode == 0, (done.stdout + done.stderr).decode()
    return done.stdout.decode()


@pytest.mark.parametrize(
    "target",
    [
        "gfx90a",
        "gfx942",
        *(pytest.param(t, marks=pytest.mark.exhaustive) for t in ("gfx950", "sm_90")),
    ],
)
@pytest.mark.slow
def test_a_step_never_waits_on_the_host_and_its_kernels_compile(child, target):
    kernels = child(compile_for, target)
    assert {kernel.name for kernel in kernels} == kernel_names(target)
    fp8_matrix = re.compile(r"v_mfma\w*(fp8|f8f6f4)|mma\S*e4m3")
    assert any(fp8_matrix.search(kernel.assembly) for kernel in kernels) == (target != "gfx90a")
    for kernel in kernels:
        assert kernel.shared_bytes <= SHARED_MEMORY[target], kernel
        has_matrix = "v_mfma" in kernel.assembly or "mma." in kernel.assembly
        assert has_matrix == (kernel.name in WITH_MATMULS), kernel
        assert kernel.spills == 0, kernel


@pytest.mark.parametrize("target", SHARED_MEMORY)
@pytest.mark.exhaustive
@pytest.mark.slow
def test_self_drafting_compiles_for_more_models(child, target):
    kernels = child(compile_self_drafting, target)
    assert "choose_pages_kernel" in {kernel.name for kernel in kernels}
    assert max(kernel.shared_bytes for kernel in kernels) <= SHARED_MEMORY[target]
    # On gfx942, decoding over FP8 KV is one register short when it can note scores.
    assert sum(kernel.spills for kernel in kernels) <= (target == "gfx942")


@pytest.mark.slow
def test_the_gpu_check_passes_its_dry_run():
    report = python(
        ROOT / "benchmarks/gpu_check.py",
        "--dry-run",
        folders=("tests/support", "tests/support/startup"),
    )
    assert "All checks passed" in report and report.count("(goal ") == 4


def test_the_start_up_check_passes_right_kernels_and_stops_on_a_wrong_one():
    def reads_one_block(query, keys, values, table, starts, context, scale, *_):
        return REFERENCE.paged_attention(query, keys, values, table, starts, context, scale, 64)

    capacity = Capacity(slots=8, step_tokens=64, pages=9, page_size=16, context=64, drafts=2)
    check_kernels(make_paged(random_model(), CPU_KERNELS, VOCAB), capacity)
    # The load-time comparison is too short to notice this.
    wrong = make_paged(random_model(), Kernels(paged_attention=reads_one_block), VOCAB)
    with pytest.raises(Failure, match="differs from its reference"):
        check_kernels(wrong, capacity)


def test_a_wrong_mask_kernel_stops_only_the_jobs_that_need_it():
    capacity = Capacity(slots=8, step_tokens=64, pages=9, page_size=16, context=64, drafts=0)
    wrong = make_paged(random_model(), Kernels(restrict=lambda *_: None), VOCAB)
    check_kernels(wrong, capacity, SamplingRules().has_logits_processors)
    with pytest.raises(Failure, match="differs from its reference"):
        check_kernels(wrong, capacity, SamplingRules(grammar=object()).has_logits_processors)
