"""`batchgen run`."""

import os
import sys
from collections.abc import Callable
from typing import Any

import click

from batchgen.cli.console import reporting
from batchgen.cli.options import build_job, job_options
from batchgen.cluster.placement import Task, reconcile_visible_devices
from batchgen.config import Job
from batchgen.errors import Refusal, Stopped
from batchgen.process.child import Assignment
from batchgen.process.signals import StopSignal
from batchgen.process.supervisor import Supervisor

ENTRY = "batchgen.wiring:run_job"


@click.command()
@job_options
def run(**flags: Any) -> None:
    """Generate a completion for each prompt.

    The same command again resumes, and several at once share the work.
    """
    job, stop = build_job(**flags), StopSignal()
    with stop.installed(), reporting():
        try:
            complete_job(job, stop, click.echo)
        except Stopped as stopped:
            click.echo(stopped)
            sys.exit(stopped.exit_code)


def complete_job(job: Job, stop: StopSignal, show: Callable[[str], None]) -> None:
    """Only the files decide whether the job is complete: other workers may have finished it."""
    from batchgen.job.early import check_early_samples
    from batchgen.job.folder import OutputFolder
    from batchgen.job.manifest import read_manifest
    from batchgen.job.status import read_status

    reconcile_visible_devices(os.environ)
    task, folder = Task.from_environment(os.environ), OutputFolder(job.output)
    before = read_manifest(folder)
    finished_round = before.round if before and before.is_complete(folder) else None
    failures = Supervisor(Assignment(ENTRY, job, task), stop).run()
    if refusals := [failure for failure in failures if isinstance(failure, Refusal)]:
        raise refusals[0]

    manifest = read_manifest(folder)
    # A finished job may have been meant to grow, which only an engine that got far enough knows.
    unsure = manifest and manifest.round == finished_round and (failures or stop.received)
    if manifest is not None and manifest.is_complete(folder) and not unsure:
        if task.rank == 0:
            show(f"{read_status(folder)}\nOutput: {job.output}")
        check_early_samples(folder, manifest, job.safeguards)
    elif failures:
        raise failures[0]
    else:
        # No full summary: it reads every part's footer, and a signal leaves only seconds.
        done = (
            f"{len(manifest.bind(folder).finished()):,} of {manifest.chunks:,}"
            if manifest
            else "no"
        )
        raise Stopped(f"Stopped with {done} parts written. Run the same command again to resume.")
