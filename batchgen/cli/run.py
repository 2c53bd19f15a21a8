"""`batchgen run`."""

import os
import sys
from typing import Any

import click

from batchgen.cli.console import reporting
from batchgen.cli.options import build_job, job_options
from batchgen.cluster.placement import Task, reconcile_visible_devices
from batchgen.config import Job
from batchgen.errors import EXIT_STOPPED, Failure, Refusal
from batchgen.process.child import Assignment
from batchgen.process.signals import StopSignal
from batchgen.process.supervisor import Supervisor

ENTRY = "batchgen.run:run_job"


@click.command()
@job_options
def run(**flags: Any) -> None:
    """Generate a completion for each prompt.

    The same command again resumes, and several at once share the work.
    """
    job, stop = build_job(**flags), StopSignal()
    reconcile_visible_devices(os.environ)
    task = Task.from_environment(os.environ)
    with stop.installed(), reporting():
        failures = Supervisor(Assignment(ENTRY, job, task), stop).run()
        _conclude(job, task, failures)


def _conclude(job: Job, task: Task, failures: list[Failure]) -> None:
    """Only the files decide whether the job is complete: other workers may have finished it."""
    from batchgen.job.early import check_early_samples
    from batchgen.job.folder import OutputFolder
    from batchgen.job.manifest import read_manifest
    from batchgen.job.status import read_status

    if refusals := [failure for failure in failures if isinstance(failure, Refusal)]:
        raise refusals[0]
    folder = OutputFolder(job.output)
    manifest = read_manifest(folder)
    if manifest is not None and manifest.is_complete(folder):
        if task.rank == 0:
            click.echo(f"{read_status(folder)}\nOutput: {job.output}")
        check_early_samples(folder, manifest, job.safeguards)
    elif failures:
        raise failures[0]
    else:
        # No full summary: it reads every part's footer, and a signal leaves only seconds.
        done = f"{len(folder.parts()):,} of {manifest.chunks:,}" if manifest else "no"
        click.echo(f"Stopped with {done} parts written. Run the same command again to resume.")
        sys.exit(EXIT_STOPPED)
