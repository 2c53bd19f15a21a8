"""`batchgen status`."""

import json
from pathlib import Path

import click

from batchgen.cli.console import reporting


@click.command()
@click.argument("output", metavar="OUT", type=click.Path(file_okay=False, path_type=Path))
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
def status(output: Path, as_json: bool) -> None:
    """Show the progress, speed and failures of the job in OUT."""
    from batchgen.job.folder import OutputFolder
    from batchgen.job.status import read_status

    with reporting():
        state = read_status(OutputFolder(output))
    click.echo(json.dumps(state.to_record()) if as_json else state)
