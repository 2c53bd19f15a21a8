"""`run`, as the command and the Python API both call it. It never imports torch."""

import logging
import os
import re
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from batchgen.cluster.gpus import Task, reconcile_visible_devices
from batchgen.errors import Failure, Refusal, Stopped
from batchgen.inputs.files import FILE_KINDS, uncompressed
from batchgen.job.early_stop import FEW_EARLY_CHUNKS, check_early_samples
from batchgen.job.worker import Membership
from batchgen.process.child import Assignment
from batchgen.process.signals import StopSignal
from batchgen.process.supervisor import IdleWorkers, Supervisor
from batchgen.settings import Job, Safeguards, SpeedSettings, TextSettings
from batchgen.settings.declaration import items_of
from batchgen.store.folder import OutputFolder, printable
from batchgen.store.identity import replaced
from batchgen.store.manifest import FEW_CHUNKS, Manifest, read_manifest, require_same_job
from batchgen.store.presence import marked_running
from batchgen.store.verify import confirm_complete

log = logging.getLogger(__name__)

# What each worker process calls. It is given by name, so that only those import torch.
ENTRY = "batchgen.runtime.prepare:run_job"


def build_job(keywords: Mapping[str, Any]) -> Job:
    """From `input`, `output` and the settings, by their Python names. Other keys are ignored."""
    inputs = tuple(map(str, items_of("input", keywords.get("input") or (), many=True)))
    text = TextSettings.select(keywords)
    if inputs and text.rows:
        raise Refusal("--rows makes rows in place of an --input, so give only one of the two.")
    if not (inputs or text.rows) or not all(inputs):
        raise Refusal("--input is missing or empty. For a job with no input, give --rows N.")
    inputs, output = tuple(map(_input_pattern, inputs)), keywords.get("output")
    return Job(
        inputs=inputs,
        output=_default_output(inputs) if output is None else output_path(output),
        text=text,
        speed=SpeedSettings.select(keywords),
        safeguards=Safeguards.select(keywords),
    )


def one_path(name: str, value: Any) -> Path:
    return Path(_input_pattern(str(items_of(name, value)[0])))


def output_path(value: Any) -> Path:
    """`~` is the home folder, unless the first release began this job in a folder named `~`."""
    name = str(items_of("output", value)[0])
    given, home = Path(name), Path(os.path.expanduser(name))  # noqa: PTH111 (no error if unknown)
    if home == given or not OutputFolder(given).state.exists():
        return home
    if OutputFolder(home).state.exists():
        log.warning("Using the job in %s. There is another in %s", home, given.absolute())
        return home
    log.warning("Using the job that was begun in %s. You can move it to %s", given.absolute(), home)
    return given.absolute()


def _input_pattern(pattern: str) -> str:
    """`~` is the home folder, unless only a folder named `~` has the file."""
    home = os.path.expanduser(pattern)  # noqa: PTH111
    is_literal = home == pattern or (os.path.lexists(pattern) and not os.path.lexists(home))
    return pattern if is_literal else home


def _default_output(inputs: tuple[str, ...]) -> Path:
    """Named after the file or the folder. A glob takes the name of the folder that it is in."""
    if not inputs:
        return Path("rows-completions")
    path = Path(os.path.abspath(inputs[0]))  # noqa: PTH100 (`resolve` would follow links)
    while not path.exists() and re.search(r"[*?[]", str(path)):
        path = path.parent
    is_file = path.is_file() or path.suffix.lower() in FILE_KINDS
    return Path(f"{uncompressed(path).stem if is_file else path.name}-completions")


def complete_job(
    job: Job, stop: StopSignal, show: Callable[[str], None], idle: IdleWorkers | None = None
) -> Manifest:
    """Run this node's workers, and return the manifest if the job is then complete, or else raise.

    The files decide that, not the workers' exit codes, since other nodes may have finished it.
    """
    reconcile_visible_devices(os.environ)
    task, folder = Task.from_environment(os.environ), OutputFolder(job.output)
    before = read_manifest(folder)
    finished_round = before.round if before and before.is_complete(folder) else None
    # What needs doing only once is left to the first task, since a job may have a thousand.
    first = task.index == 0
    stop.defer()
    with marked_running(folder, before) if first else nullcontext():
        outcomes = Supervisor(Assignment(ENTRY, job, task), stop, idle).run()
    failures = [outcome for outcome in outcomes if isinstance(outcome, Failure)]
    memberships = [outcome for outcome in outcomes if isinstance(outcome, Membership)]
    manifest = _own_manifest(folder, before, memberships)
    if refusals := [failure for failure in failures if isinstance(failure, Refusal)]:
        raise refusals[0]

    # Listing a large job's parts again would only repeat what a worker here has just done.
    relist = manifest is not None and (first or manifest.chunks <= FEW_CHUNKS)
    seen = manifest and not relist and Membership(manifest.identity, True) in memberships
    # The job was complete already, and this command may have been meant to add rows to it. A
    # worker that failed or was stopped may not have got far enough to find that out.
    unsure = manifest and manifest.round == finished_round and (failures or stop.received)
    if manifest is not None and (seen or manifest.is_complete(folder)) and not unsure:
        if first:
            show(printable(f"{confirm_complete(folder, manifest)}\nOutput: {job.output}"))
            check_early_samples(folder, manifest, job.safeguards)
        else:
            check_early_samples(folder, manifest, job.safeguards, FEW_EARLY_CHUNKS)
        return manifest
    if failures:
        raise failures[0]
    # A full summary would read every part's footer, and a signal leaves only seconds.
    done = "work left" if manifest else "no parts written"
    if manifest and relist:
        done = f"{len(manifest.bind(folder).finished()):,} of {manifest.chunks:,} parts written"
    raise Stopped(f"Stopped with {done}. Run the same command again to resume.")


def run_apart(assignment: Assignment, stop: StopSignal) -> None:
    """Call an entry that is no worker in a process of its own, and raise its Failure."""
    for outcome in Supervisor(assignment, stop).run():
        if isinstance(outcome, Failure):
            raise outcome


def _own_manifest(
    folder: OutputFolder, before: Manifest | None, memberships: list[Membership]
) -> Manifest | None:
    """The latest manifest of the job that the workers joined. Fails if it has been replaced."""
    identities = [joined.identity for joined in memberships or filter(None, [before])]
    if not identities:
        return read_manifest(folder)
    manifest = require_same_job(folder, identities[0])
    if not all(map(manifest.identity.continues, identities)):
        raise replaced(folder.root)
    return manifest
