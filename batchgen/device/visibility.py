"""Repairs GPU visibility variables that would hide a task's GPU. Call it before torch loads."""

from collections.abc import MutableMapping


def reconcile_visible_devices(environment: MutableMapping[str, str]) -> None:
    """ROCR_VISIBLE_DEVICES filters first, and the other two index what it leaves.

    Slurm can set them all to the same physical numbers, which then point past the end.
    """
    if physical := environment.get("ROCR_VISIBLE_DEVICES"):
        for name in ("HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES"):
            if environment.get(name) == physical:
                environment[name] = ",".join(map(str, range(physical.count(",") + 1)))
