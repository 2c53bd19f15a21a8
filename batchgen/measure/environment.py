"""What a bug report needs to know about this process: versions, and where it is bound."""

import os
import platform
from contextlib import suppress
from importlib import import_module

import psutil
import torch

PACKAGES = ("batchgen", "torch", "triton", "transformers", "numpy", "pyarrow")
VARIABLES = (
    *("ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES"),
    *("HSA_NO_SCRATCH_RECLAIM", "HSA_OVERRIDE_GFX_VERSION"),
    *("SLURM_LOCALID", "OMP_NUM_THREADS", "TRITON_INTERPRET"),
)


def describe_environment() -> list[str]:
    lines = [
        f"Python {platform.python_version()} on {platform.platform()}",
        ", ".join(f"{name} {_version(name)}" for name in PACKAGES),
        f"ROCm {torch.version.hip or 'none'}, CUDA {torch.version.cuda or 'none'}",
        f"CPU: {torch.backends.cpu.get_cpu_capability()}, {torch.get_num_threads()} threads",
    ]
    # macOS has no affinity.
    with suppress(AttributeError):
        lines.append(f"Bound to cores {psutil.Process().cpu_affinity()}")
    for number in range(torch.cuda.device_count()):
        gpu = torch.cuda.get_device_properties(number)
        chip = gpu.gcnArchName if torch.version.hip else f"sm_{gpu.major}{gpu.minor}"
        memory = gpu.total_memory / 2**30
        lines.append(f"cuda:{number}: {gpu.name}, {chip}, {memory:.0f} GiB, {gpu.uuid}")
    return lines + [f"{name}={os.environ[name]}" for name in VARIABLES if name in os.environ]


def _version(name: str) -> str:
    """From the module, since ROCm's Triton is installed under another name."""
    try:
        return str(import_module(name).__version__)
    except ImportError:
        return "missing"
