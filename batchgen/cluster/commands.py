"""Calls to Slurm's own commands, and the forms that they read."""

import getpass
import os
import re
import shutil
import subprocess
from collections.abc import Sequence

from batchgen.cluster.environment import FILTERS
from batchgen.errors import Refusal


def minutes(text: str) -> int:
    """Slurm's forms: M, M:S, H:M:S, D-H, D-H:M and D-H:M:S. Seconds round up."""
    match = re.fullmatch(r"(?:(\d+)-)?(\d+(?::\d+){0,2})", text)
    if match is not None:
        numbers = [int(number) for number in match[2].split(":")]
        if match[1] is None and len(numbers) < 3:
            numbers.insert(0, 0)
        hours, whole, seconds = (*numbers, 0, 0)[:3]
        if total := (int(match[1] or 0) * 24 + hours) * 60 + whole - (-seconds // 60):
            return total
    raise ValueError(f"{text!r} is not a time such as 90, 2:00:00 or 1-12:00:00.")


def has_slurm() -> bool:
    """Whether `sbatch` is on the path, which it isn't inside most containers."""
    return shutil.which("sbatch") is not None


def sbatch(arguments: Sequence[str], without: Sequence[str]) -> str:
    """Submit a script without these environment variables, and return the new job's id."""
    return _call("sbatch", "--parsable", *arguments, without=without).strip().partition(";")[0]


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


def _call(*command: str, without: Sequence[str] = ()) -> str:
    kept = {k: v for k, v in os.environ.items() if k not in without and not k.startswith(FILTERS)}
    done = subprocess.run(
        command, capture_output=True, text=True, stdin=subprocess.DEVNULL, env=kept
    )
    if done.returncode:
        raise Refusal(f"{command[0]} failed: {done.stderr.strip()}")
    return done.stdout
