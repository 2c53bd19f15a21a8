"""Chooses the device, the dtype and the kernels."""

import os
from dataclasses import dataclass, replace

import torch

from batchgen.distributed.group import SINGLE_RANK, Ranks
from batchgen.errors import Refusal
from batchgen.settings import SpeedSettings
from batchgen_kernels import REFERENCE, Kernels, triton_kernels
from batchgen_kernels.cpu import CPU_KERNELS

EMULATED = "emulated"


@dataclass(frozen=True)
class Backend:
    device: torch.device
    dtype: torch.dtype
    kernels: Kernels
    ranks: Ranks = SINGLE_RANK

    @property
    def is_cpu(self) -> bool:
        return self.device.type == "cpu"

    @property
    def uuid(self) -> str | None:
        return None if self.is_cpu else str(torch.cuda.get_device_properties(self.device).uuid)

    def __str__(self) -> str:
        name = "the CPU" if self.is_cpu else torch.cuda.get_device_name(self.device)
        dtype = str(self.dtype).removeprefix("torch.")
        name += f" ({self.ranks.size} ranks)" * (self.ranks.size > 1)
        return f"{name} in {dtype}, with the {self.kernels.name} kernels"


def choose_backend(speed: SpeedSettings, rank: int = 0) -> Backend:
    """The ranks of a group take consecutive GPUs, from the one that `speed` names."""
    emulated = speed.kernels.startswith("gfx")
    if emulated and speed.device not in ("auto", "cpu"):
        raise Refusal(f"--kernels {speed.kernels} runs on the CPU, not on {speed.device}.")
    device = _choose_device("cpu" if emulated else speed.device, speed.tensor_parallel_size, rank)
    interpreted = device.type == "cpu" and speed.kernels == "triton"
    if speed.dtype != "auto":
        dtype = getattr(torch, speed.dtype)
    elif (
        device.type == "cuda"
        or emulated
        or (torch.cpu._is_avx512_bf16_supported() and not interpreted)
    ):
        dtype = torch.bfloat16
    else:
        dtype = torch.float32

    if interpreted and os.environ.get("TRITON_INTERPRET") != "1":
        raise Refusal("--kernels triton on a CPU needs TRITON_INTERPRET=1 in the environment.")
    if interpreted and dtype == torch.bfloat16:
        raise Refusal("Triton's interpreter computes bfloat16 wrongly. Use --dtype float32.")
    if emulated and os.environ.get("TRITON_INTERPRET") == "1":
        raise Refusal(f"--kernels {speed.kernels} runs compiled code. Unset TRITON_INTERPRET.")
    backend = Backend(device, dtype, _choose_kernels(speed.kernels, device))
    if device.type == "cuda":
        torch.cuda.set_device(device)
    return backend


def _choose_device(name: str, ranks: int, rank: int) -> torch.device:
    if name == "cpu" or (name == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    first = int(name.partition(":")[2] or 0)
    if first + ranks > torch.cuda.device_count():
        wanted = f"--device {name}" + f" with -tp {ranks}" * (ranks > 1)
        raise Refusal(
            f"{wanted}: torch {torch.__version__} sees {torch.cuda.device_count()} GPUs. "
            "Check that it is a ROCm or CUDA build, and that this task was given enough GPUs."
        )
    return torch.device("cuda", first + rank)


def _choose_kernels(name: str, device: torch.device) -> Kernels:
    if name == "torch":
        return REFERENCE
    if name == "auto" and device.type == "cpu":
        return CPU_KERNELS
    try:
        return _emulated_kernels(name) if name.startswith("gfx") else triton_kernels()
    except ImportError as error:
        raise Refusal(
            f"The Triton kernels can't be imported: {error}. A GPU build of torch brings Triton; "
            "on a CPU, install batchgen's `triton` extra."
        ) from error


def _emulated_kernels(target: str) -> Kernels:
    from batchgen_kernels.chips import CHIPS
    from batchgen_kernels.emulator import Emulator

    Emulator(target).install()
    return replace(triton_kernels(CHIPS[target]), name=f"{EMULATED} {target}")
