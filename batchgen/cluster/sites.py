"""Site profiles: what a cluster wants in a batch script."""

import re
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, NamedTuple

from batchgen.cluster.commands import minutes
from batchgen.cluster.gpus import GPUS
from batchgen.errors import Refusal
from batchgen.settings.files import read_mapping

# A wheel carries the checkout's slurm/ folder inside this package.
_PACKAGED = Path(__file__).with_name("slurm")
SLURM_FILES = _PACKAGED if _PACKAGED.is_dir() else Path(__file__).parents[2] / "slurm"


class Limit(NamedTuple):
    """In this partition, a job of up to so many nodes may last so long."""

    partition: str
    nodes: int
    minutes: int


@dataclass(frozen=True)
class Site:
    """A cluster's profile. Slurm options may use {nodes}, {gpus}, {tasks} or, say, {gpus*7}."""

    gpus_per_node: int | None = None
    gpu: str = ""
    partition: str | None = None
    needs_account: bool = False
    account_suffix: str = ""
    offline: bool = False
    sbatch: tuple[str, ...] = ()
    srun: tuple[str, ...] = ()
    node_srun: tuple[str, ...] = ()  # replaces `srun` with -tp, where a node has a single task
    setup: str = ""
    task_setup: str = ""
    container_setup: str = ""
    container_command: str = "singularity exec"
    limits: tuple[Limit, ...] = ()
    node_hour_cost: tuple[float, str] | None = None  # how many of which unit are billed


def load_site(name: str) -> Site:
    """A profile that ships with batchgen, or a user's own by its path."""
    shipped = {path.stem: path for path in sorted(SLURM_FILES.glob("*.yaml"))}
    path = shipped.get(name, Path(name))
    if not path.is_file():
        raise Refusal(f"--site {name} is neither a file nor one of {', '.join(shipped)}.")
    settings: dict[str, Any] = {}
    for key, value in read_mapping(path, [f.name.replace("_", "-") for f in fields(Site)]).items():
        try:
            settings[key.replace("-", "_")] = _convert(key, value)
        except ValueError as error:
            raise Refusal(f"{path}: `{key}` {error}.") from error
    return Site(**settings)


def _convert(key: str, value: str | list[str]) -> Any:
    if key in ("sbatch", "srun", "node-srun"):
        if isinstance(value, str) or any("\n" in option for option in value):
            raise ValueError("takes a list of options, one a line")
        return tuple(value)
    if key == "limits":
        return tuple(sorted(map(_limit, [value] if isinstance(value, str) else value)))
    if isinstance(value, list):
        raise ValueError("takes one value, not a list")
    if key == "gpus-per-node":
        if not value.isdecimal() or not int(value):
            raise ValueError("takes a number from 1 up")
        return int(value)
    if key == "gpu":
        if value.lower() not in GPUS:
            raise ValueError(f"takes one of {', '.join(GPUS)}")
        return value.lower()
    if key == "node-hour-cost":
        if not (cost := re.fullmatch(r"(\d+(?:\.\d+)?) +(\S.*)", value)):
            raise ValueError("takes a number and a unit, such as `512 service units`")
        return float(cost[1]), cost[2]
    if key in ("needs-account", "offline"):
        if value.lower() not in ("true", "false"):
            raise ValueError("takes true or false")
        return value.lower() == "true"
    return value


def _limit(line: str) -> Limit:
    try:
        partition, nodes, time = line.split()
        return Limit(partition, int(nodes), minutes(time))
    except ValueError:
        raise ValueError("takes lines of a partition, its most nodes and their time") from None
