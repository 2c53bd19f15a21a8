"""What can be known about the GPU path without a GPU."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from batchgen.device.visibility import reconcile_visible_devices

ROOT = Path(__file__).parents[1]
SHARED_MEMORY = {"gfx90a": 65536, "gfx942": 65536, "gfx950": 163840, "sm_90": 232448}


def python(*arguments, **environment):
    environment = os.environ | {"PYTHONPATH": str(ROOT / "benchmarks")} | environment
    done = subprocess.run([sys.executable, *arguments], env=environment, capture_output=True)
    assert done.returncode == 0, (done.stdout + done.stderr).decode()
    return done.stdout.decode()


@pytest.mark.parametrize("target", SHARED_MEMORY)
def test_a_step_never_waits_on_the_host_and_its_kernels_compile(target):
    kernels = json.loads(python(ROOT / "tests/compile_kernels.py", target, TRITON_INTERPRET="0"))
    assert {kernel["name"] for kernel in kernels} == {
        "write_kv_kernel",
        "paged_attention_kernel",
        "sample_kernel",
        "accept_kernel",
        "lookup_kernel",
    }
    for kernel in kernels:
        assert kernel["shared"] <= SHARED_MEMORY[target], kernel
        assert kernel["matrix"] == (kernel["name"] == "paged_attention_kernel"), kernel
        # For NVIDIA, the assembly does not show spills.
        assert target == "sm_90" or kernel["spills"] == 0, kernel


def test_the_gpu_check_passes_its_rehearsal():
    assert "All checks passed" in python(ROOT / "benchmarks/gpu_check.py", "--rehearse")


@pytest.mark.parametrize(
    ("rocr", "cuda", "expected"),
    [("3", "3", "0"), ("2,3", "2,3", "0,1"), ("2,3", "1", "1"), ("", "3", "3")],
)
def test_a_task_finds_its_gpu_when_slurm_sets_both_variables(rocr, cuda, expected):
    environment = {"ROCR_VISIBLE_DEVICES": rocr, "CUDA_VISIBLE_DEVICES": cuda}
    reconcile_visible_devices(environment)
    assert environment == {"ROCR_VISIBLE_DEVICES": rocr, "CUDA_VISIBLE_DEVICES": expected}
