"""`batchgen cancel`."""

import time
from pathlib import Path

import click

from batchgen.cli.console import reporting
from batchgen.cli.options import output_argument
from batchgen.errors import Refusal


@click.command()
@output_argument
def cancel(output: Path) -> None:
    """Stop the chain of Slurm jobs that writes OUT, keeping all progress."""
    from batchgen.cluster import commands
    from batchgen.cluster.script import chain_folder, job_name

    with reporting():
        # A script from --dry-run may be queued before its output folder exists.
        ids = commands.cancel_jobs(job_name(output)) if commands.has_slurm() else []
        if ids:
            click.echo(f"Cancelled jobs {', '.join(ids)}. Submit again to resume.")
            return
        if not any(output.glob(".batchgen*")):
            raise Refusal(f"No job has begun in {output}. Name the --output folder of a chain.")
        # The chain watches this file, which reaches it from a container or under another name.
        chain_folder(output).mkdir(exist_ok=True)
        (chain_folder(output) / "cancelled").write_text(f"{int(time.time())}\n")
        # The mark applies to all that was submitted up to and in this second.
        time.sleep(1)
    click.echo(
        "The chain is marked as cancelled: a running job stops within seconds, and a waiting "
        "one as soon as it starts. Submit again to resume."
    )
