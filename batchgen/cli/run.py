"""`batchgen run`."""

import os
import sys
from typing import Any

import click

from batchgen.cli.console import reporting
from batchgen.cli.options import build_job, job_options
from batchgen.device.visibility import reconcile_visible_devices
from batchgen.errors import EXIT_STOPPED
from batchgen.signals import StopSignal


@click.command()
@job_options
def run(**flags: Any) -> None:
    """Generate a completion for each prompt. The same command again resumes."""
    job, stop = build_job(**flags), StopSignal()
    reconcile_visible_devices(os.environ)
    with stop.installed(), reporting():
        # On a shared file system, importing torch can take minutes.
        from transformers.utils.logging import disable_progress_bar

        from batchgen.run import run_job

        if not sys.stderr.isatty():
            disable_progress_bar()
        status = run_job(job, stop)
        click.echo(f"{status}\nOutput: {job.output}")
        if not status.complete:
            click.echo("Stopped with work left. Run the same command again to resume.", err=True)
            sys.exit(EXIT_STOPPED)
