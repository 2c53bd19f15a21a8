"""Which GPUs a `run` uses, and its rank among the workers that started with it."""

from collections.abc import Mapping, MutableMapping
from dataclasses import dataclass
from pathlib import Path
from typing import Self

NVIDIA_DRIVER = Path("/dev/nvidiactl")


@dataclass(frozen=True)
class Task:
    rank: int = 0
    tasks: int = 1
    local_rank: int = 0
    nodes: int = 1

    @classmethod
    def from_environment(cls, environment: Mapping[str, str]) -> Self:
        """A plain command in a batch script sees the job's task count, though it runs alone."""
        if "SLURM_STEP_ID" not in environment:
            return cls()
        rank = int(environment.get("SLURM_PROCID", 0))
        tasks = int(environment.get("SLURM_STEP_NUM_TASKS") or environment.get("SLURM_NTASKS", "1"))
        local_rank = int(environment.get("SLURM_LOCALID", 0))
        nodes = int(environment.get("SLURM_STEP_NUM_NODES", 1))
        return cls(rank, max(tasks, rank + 1), local_rank, nodes)

    def devices(self, wanted: str, gpus: int, ranks: int = 1) -> list[str]:
        """The first of each engine's `ranks` neighbouring GPUs.

        A node's only task takes every GPU that it sees. One of several has one engine.
        """
        if wanted not in ("auto", "cuda"):
            return [wanted]
        if not gpus:
            return ["cpu" if wanted == "auto" else wanted]
        engines = max(gpus // ranks, 1)
        numbers = range(engines) if self.tasks == self.nodes else [self.local_rank % engines]
        return [f"cuda:{number * ranks}" for number in numbers]


def reconcile_visible_devices(environment: MutableMapping[str, str]) -> None:
    """ROCR_VISIBLE_DEVICES filters first, and the other two index what it leaves.

    Slurm can set them all to the same physical numbers, which then point past the end.
    CUDA ignores the first, so on NVIDIA's GPUs those numbers are right as they are.
    """
    physical = environment.get("ROCR_VISIBLE_DEVICES")
    if physical and not NVIDIA_DRIVER.exists():
        for name in ("HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES"):
            if environment.get(name) == physical:
                environment[name] = ",".join(map(str, range(physical.count(",") + 1)))
