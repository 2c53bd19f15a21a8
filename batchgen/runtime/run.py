"""`run`, as the command and the Python API both call it. It never imports torch."""

import os
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from batchgen.cluster.gpus import Task, reconcile_visible_devices
from batchgen.errors import Refusal, Stopped
from batchgen.inputs.files import FILE_KINDS, uncompressed
from batchgen.job.early_stop import check_early_samples
from batchgen.process.child import Assignment
from batchgen.process.signals import StopSignal
from batchgen.process.supervisor import Supervisor
from batchgen.settings import Job, Safeguards, SpeedSettings, TextSettings
from batchgen.settings.declaration import items_of
from batchgen.store.folder import OutputFolder
from batchgen.store.manifest import read_manifest
from batchgen.store.status import read_status

# What each worker process calls. It is given by name, so that only those import torch.
ENTRY = "batchgen.runtime.prepare:run_job"


def build_job(keywords: Mapping[str, Any]) -> Job:
    """From `input`, `output` and the settings, by their Python names. Other keys are ignored."""
    inputs = tuple(map(str, items_of("input", keywords.get("input") or (), many=True)))
    if not inputs or not all(inputs):
        raise Refusal("--input is missing or empty.")
    output = keywords.get("output")
    return Job(
        inputs=inputs,
        output=_default_output(inputs[0]) if output is None else one_path("output", output),
        text=TextSettings.select(keywords),
        speed=SpeedSettings.select(keywords),
        safeguards=Safeguards.select(keywords),
    )


def one_path(name: str, value: Any) -> Path:
    return Path(str(items_of(name, value)[0]))


def _default_output(first_input: str) -> Path:
    """Named after the file or the folder. A glob takes the name of the folder that it is in."""
    path = Path(os.path.abspath(first_input))  # noqa: PTH100 (`resolve` would follow links)
    while not path.exists() and re.search(r"[*?[]", str(path)):
        path = path.parent
    is_file = path.is_file() or path.suffix.lower() in FILE_KINDS
    return Path(f"{uncompressed(path).stem if is_file else path.name}-completions")


def complete_job(job: Job, stop: StopSignal, show: Callable[[str], None]) -> None:
    """Run this node's workers, and return if the job is then complete. Otherwise raise.

    The files decide that, not the workers' exit codes, since other nodes may have finished it.
    """
    reconcile_visible_devices(os.environ)
    task, folder = Task.from_environment(os.environ), OutputFolder(job.output)
    before = read_manifest(folder)
    finished_round = before.round if before and before.is_complete(folder) else None
    failures = Supervisor(Assignment(ENTRY, job, task), stop).run()
    if refusals := [failure for failure in failures if isinstance(failure, Refusal)]:
        raise refusals[0]

    manifest = read_manifest(folder)
    # The job was complete already, and this command may have been meant to add rows to it. A
    # worker that failed or was stopped may not have got far enough to find that out.
    unsure = manifest and manifest.round == finished_round and (failures or stop.received)
    if manifest is not None and manifest.is_complete(folder) and not unsure:
        if task.index == 0:
            show(f"{read_status(folder)}\nOutput: {job.output}")
        check_early_samples(folder, manifest, job.safeguards)
    elif failures:
        raise failures[0]
    else:
        # A full summary would read every part's footer, and a signal leaves only seconds.
        done = "no"
        if manifest:
            done = f"{len(manifest.bind(folder).finished()):,} of {manifest.chunks:,}"
        raise Stopped(f"Stopped with {done} parts written. Run the same command again to resume.")
