"""The commands that take a whole job: `run` and `plan`."""

import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from batchgen.cli.options import GPU_OPTION, build_job, job_options, reporting
from batchgen.cluster.placement import Task, reconcile_visible_devices
from batchgen.errors import Refusal, Stopped
from batchgen.process.child import Assignment
from batchgen.process.signals import StopSignal
from batchgen.process.supervisor import Supervisor
from batchgen.settings import Job

ENTRY = "batchgen.runtime.prepare:run_job"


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
    from batchgen.job.early_stop import check_early_samples
    from batchgen.store.folder import OutputFolder
    from batchgen.store.manifest import read_manifest
    from batchgen.store.status import read_status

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


@click.command()
@GPU_OPTION
@click.option(
    "--bench",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="The output of `batchgen bench --json`, to estimate GPU hours and output size.",
)
@click.option(
    "--show", type=click.IntRange(0), default=3, show_default=True, help="Prompts to print."
)
@job_options
def plan(gpu: str | None, bench: Path | None, show: int, **flags: Any) -> None:
    """Check a job before it is run. No weights are loaded, and the output is not touched."""
    from batchgen.measure.plan import plan_job

    job = build_job(**flags)
    with reporting():
        for paragraph in plan_job(job, gpu, bench, show):
            click.echo(f"{paragraph}\n")
