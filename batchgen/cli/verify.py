"""`batchgen verify`."""

from pathlib import Path

import click

from batchgen.cli.console import reporting
from batchgen.cli.options import output_argument
from batchgen.errors import Failure


@click.command()
@output_argument
def verify(output: Path) -> None:
    """Read every part in OUT, and exit 0 only if each sample is there exactly once."""
    from batchgen.job.folder import OutputFolder
    from batchgen.job.manifest import require_manifest
    from batchgen.job.verify import find_problems

    with reporting():
        folder, problems = OutputFolder(output), 0
        manifest = require_manifest(folder)
        for problem in find_problems(folder, manifest):
            click.echo(problem)
            problems += 1
        if problems:
            raise Failure(f"{output} is not whole. Problems found: {problems:,}.")
    click.echo(f"Each of the {manifest.samples:,} samples is there exactly once.")
