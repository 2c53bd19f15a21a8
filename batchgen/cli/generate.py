"""The commands that take a whole job: `run` and `plan`."""

import sys
from pathlib import Path
from typing import Any

import click

from batchgen.cli.options import gpu_option, job_options, reporting
from batchgen.errors import Stopped
from batchgen.process.signals import StopSignal


@click.command()
@job_options
def run(**flags: Any) -> None:
    """Generate a completion for each prompt.

    The same command again resumes, and several at once share the work.
    """
    stop = StopSignal()
    with stop.installed(), reporting():
        from batchgen.runtime.run import build_job, complete_job

        try:
            complete_job(build_job(flags), stop, click.echo)
        except Stopped as stopped:
            click.echo(stopped)
            sys.exit(stopped.exit_code)


@click.command()
@gpu_option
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
    from batchgen.runtime.run import build_job

    with reporting():
        for paragraph in plan_job(build_job(flags), gpu, bench, show):
            click.echo(f"{paragraph}\n")
