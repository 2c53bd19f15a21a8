"""Which GPUs a `run` uses, and its index among the Slurm tasks that started with it."""

from collections.abc import Mapping, MutableMapping
from dataclasses import dataclass
from pathlib import Path
from typing import Self

NVIDIA_DRIVER = Path("/dev/nvidiactl")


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
