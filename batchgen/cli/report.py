"""The `report` command."""

from pathlib import Path

import click

from batchgen.cli.options import output_argument, reporting
from batchgen.errors import Refusal


@click.command()
@output_argument
@click.option(
    "--output",
    "page",
    type=click.Path(dir_okay=False, path_type=Path),
    help="The file to write. Default: <OUT's name>-report.html.",
)
def report(output: Path, page: Path | None) -> None:
    """Write one HTML page about the samples in OUT. The job may still be running."""
    from batchgen.results.report import render_report
    from batchgen.store.folder import OutputFolder

    page = page or Path(f"{output.resolve().name}-report.html")
    with reporting():
        if page.resolve().is_relative_to(output.resolve()):
            raise Refusal(f"{page} would be read as part of the dataset. Choose another --output.")
        page.write_text(render_report(OutputFolder(output)), encoding="utf-8")
    click.echo(page)
