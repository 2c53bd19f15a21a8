"""The `run` command."""

import sys
from typing import Any

import click

from batchgen.cli.options import given_pipeline, job_options, reporting
from batchgen.errors import Stopped
from batchgen.process.signals import StopSignal


@click.command()
@job_options
def run(**flags: Any) -> None:
    """Generate a completion for each prompt.

    The same command again resumes, and several at once share the work. A job file may have stages.
    """
    stop = StopSignal()
    with stop.installed(), reporting():
        from batchgen.pipeline.run import complete_pipeline
        from batchgen.runtime.run import build_job, complete_job

        try:
            if (pipeline := given_pipeline()) is None:
                complete_job(build_job(flags), stop, click.echo)
            else:
                complete_pipeline(pipeline, stop, click.echo)
        except Stopped as stopped:
            click.echo(stopped)
            sys.exit(stopped.exit_code)
