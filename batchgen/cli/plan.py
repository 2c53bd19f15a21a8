"""`batchgen plan`."""

from pathlib import Path
from typing import Any

import click

from batchgen.cli.console import reporting
from batchgen.cli.options import GPU_OPTION, build_job, job_options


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
