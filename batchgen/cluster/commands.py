"""Calls to Slurm's own commands."""

import getpass
import re
import shutil
import subprocess
from pathlib import Path

from batchgen.errors import Refusal


def has_slurm() -> bool:
    """Whether `sbatch` is on the path, which it isn't inside most containers."""
    return shutil.which("sbatch") is not None


def sbatch(script: Path) -> str:
    """Submit the script, and return the new job's id."""
    return _call("sbatch", "--parsable", str(script)).strip().partition(";")[0]


def queued_jobs(name: str) -> list[str]:
    """The ids of this user's jobs of that name."""
    return _call("squeue", "--noheader", "--format=%i", *_selection(name)).split()


def cancel_jobs(name: str) -> list[str]:
    ids = queued_jobs(name)
    # Cancel pending jobs first, or the end of a running job would start them.
    _call("scancel", "--state=PENDING", *_selection(name))
    _call("scancel", *_selection(name))
    return ids


def _selection(name: str) -> tuple[str, str]:
    return f"--name={name}", f"--user={getpass.getuser()}"


def gpus_per_node(partition: str | None) -> int:
    """The number of GPUs that the nodes of a partition, or of the default one, all have."""
    counts = set()
    for line in _call("sinfo", "--noheader", "--exact", "--format=%P %G").splitlines():
        name, _, resources = line.partition(" ")
        if name.rstrip("*") in partition.split(",") if partition else name.endswith("*"):
            found = re.findall(r"\bgpu(?::[^:,(]+)?:(\d+)(?![^(,])", resources.strip())
            counts.add(sum(map(int, found)))
    counts.discard(0)
    if len(counts) != 1:
        raise Refusal(
            f"Slurm shows {'several kinds of' if counts else 'no'} GPU nodes in "
            f"{partition or 'the default partition'}. Give --partition or --gpus-per-node."
        )
    return counts.pop()


def _call(*command: str) -> str:
    done = subprocess.run(command, capture_output=True, text=True, stdin=subprocess.DEVNULL)
    if done.returncode:
        raise Refusal(f"{command[0]} failed: {done.stderr.strip()}")
    return done.stdout
