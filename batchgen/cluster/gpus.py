"""The GPUs that a job can be planned for, and which ones a Slurm task uses."""

import errno
import hashlib
import logging
import socket
from collections.abc import Iterator, Mapping, MutableMapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Self

log = logging.getLogger(__name__)

GIB = 2**30

NVIDIA_DRIVER = Path("/dev/nvidiactl")


class Gpu(NamedTuple):
    """One device as torch sees it, which on an MI250X is one of its two dies."""

    name: str
    memory: int
    bandwidth: float  # bytes a second
    flops: float  # in bfloat16
    has_fp8: bool
    link: float  # bytes a second to the other GPUs, in one direction
    mesh: bool = False  # whether it has such a link to each of them


GPUS = {
    gpu.name.lower(): gpu
    for gpu in (
        Gpu("MI250X", 64 * GIB, 1.6e12, 191e12, False, 100e9),
        Gpu("MI210", 64 * GIB, 1.6e12, 181e12, False, 50e9),
        Gpu("MI300X", 192 * GIB, 5.3e12, 1307e12, True, 64e9, mesh=True),
        Gpu("MI325X", 256 * GIB, 6e12, 1307e12, True, 64e9, mesh=True),
        Gpu("MI355X", 288 * GIB, 8e12, 2500e12, True, 77e9, mesh=True),
        Gpu("H100", 79 * GIB, 3.35e12, 989e12, True, 450e9),
        Gpu("H200", 139 * GIB, 4.8e12, 989e12, True, 450e9),
    )
}


@dataclass(frozen=True)
class Task:
    """One task of an `srun` step. The defaults describe a `run` on its own."""

    index: int = 0
    tasks: int = 1
    local_index: int = 0
    nodes: int = 1

    @classmethod
    def from_environment(cls, environment: Mapping[str, str]) -> Self:
        """Read srun's variables. Outside srun they are ignored, as the command then runs alone."""
        if "SLURM_STEP_ID" not in environment:
            return cls()
        index = int(environment.get("SLURM_PROCID", 0))
        tasks = int(environment.get("SLURM_STEP_NUM_TASKS") or environment.get("SLURM_NTASKS", "1"))
        local_index = int(environment.get("SLURM_LOCALID", 0))
        nodes = int(environment.get("SLURM_STEP_NUM_NODES", 1))
        return cls(index, max(tasks, index + 1), local_index, nodes)

    def devices(self, wanted: str, gpus: int, ranks: int = 1) -> list[str]:
        """Return a device for each of this task's workers: the first of its `ranks` GPUs.

        A node's only task takes every GPU that it sees. With several tasks, each has one worker.
        """
        if wanted not in ("auto", "cuda"):
            return [wanted]
        if not gpus:
            return ["cpu" if wanted == "auto" else wanted]
        workers = max(gpus // ranks, 1)
        numbers = range(workers) if self.tasks == self.nodes else [self.local_index % workers]
        return [f"cuda:{number * ranks}" for number in numbers]


@contextmanager
def warn_if_shared(gpu: str | None, environment: Mapping[str, str]) -> Iterator[None]:
    """Warn if another worker of this Slurm step is on the GPU with this UUID.

    Each worker holds a name in Linux's abstract socket namespace, which a node's containers share
    and which is freed when the process dies. Nothing is sent or received.
    """
    if gpu is None or "SLURM_STEP_ID" not in environment:
        yield
        return
    identity = f"{environment.get('SLURM_JOB_ID')}.{environment['SLURM_STEP_ID']} {gpu}"
    with socket.socket(socket.AF_UNIX) as holder:
        try:
            holder.bind(f"\0batchgen-{hashlib.sha256(identity.encode()).hexdigest()}")
        except OSError as error:
            if error.errno == errno.EADDRINUSE:
                log.warning(
                    "Warning: two tasks on %s share the GPU %s, so they compete for its memory "
                    "while another GPU may be idle. Give srun --gpus-per-task=1 "
                    "--gpu-bind=per_task:1, in the site's profile or your script",
                    socket.gethostname(),
                    gpu,
                )
        yield


def reconcile_visible_devices(environment: MutableMapping[str, str]) -> None:
    """Renumber HIP_ and CUDA_VISIBLE_DEVICES from 0 if Slurm set them to ROCR's numbers.

    ROCR_VISIBLE_DEVICES filters first and the other two index what it leaves, so physical numbers
    would point past the end. CUDA ignores ROCR's, so on NVIDIA's GPUs nothing is changed.
    """
    physical = environment.get("ROCR_VISIBLE_DEVICES")
    if physical and not NVIDIA_DRIVER.exists():
        for name in ("HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES"):
            if environment.get(name) == physical:
                environment[name] = ",".join(map(str, range(physical.count(",") + 1)))
