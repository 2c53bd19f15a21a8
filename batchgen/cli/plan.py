"""The `plan` command."""

from pathlib import Path
from typing import Any

import click

from batchgen.cli.options import gpu_option, job_options, reporting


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
