"""`batchgen status`."""

import json
from pathlib import Path

import click

from batchgen.cli.console import reporting
from batchgen.cli.options import output_argument
from batchgen.config import Safeguards


@click.command()
@output_argument
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
def status(output: Path, as_json: bool) -> None:
    """Show the progress, speed and failures of the job in OUT."""
    from batchgen.job.folder import OutputFolder
    from batchgen.job.status import read_status

    with reporting():
        state = read_status(OutputFolder(output))
    click.echo(json.dumps(state.to_record()) if as_json else state)


@click.command(hidden=True)
@output_argument
@click.option("--max-error-share", type=float, required=True)
@click.option("--max-truncated-share", type=float, required=True)
def progress(output: Path, **shares: float) -> None:
    """For batch scripts: print `complete`, `failing`, or a word that changes as work is done."""
    from batchgen.job.early import MostlyFailing, check_early_samples
    from batchgen.job.folder import OutputFolder
    from batchgen.job.manifest import read_manifest
    from batchgen.job.tally import saved_work

    folder = OutputFolder(output)
    with reporting():
        if (manifest := read_manifest(folder)) is None:
            click.echo("0-0")
            return
        try:
            check_early_samples(folder, manifest, Safeguards(**shares))
        except MostlyFailing as failure:
            click.echo(failure, err=True)
            click.echo("failing")
            return
        click.echo("complete" if manifest.is_complete(folder) else saved_work(folder, manifest))
