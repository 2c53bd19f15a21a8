"""`batchgen retry`."""

from pathlib import Path

import click

from batchgen.cli.console import reporting
from batchgen.cli.options import COUNT, output_argument


@click.command()
@output_argument
@click.option("--errors", is_flag=True, help="Regenerate the failed samples. The default.")
@click.option("--truncated", is_flag=True, help="Continue the samples that were cut at the limit.")
@click.option("--max-tokens", type=COUNT, metavar="N", help="The new limit, for --truncated.")
def retry(output: Path, errors: bool, truncated: bool, max_tokens: int | None) -> None:
    """Reopen samples of the finished job in OUT, for the next `run` or `submit`."""
    from batchgen.job import rounds
    from batchgen.job.folder import OutputFolder

    if truncated != (max_tokens is not None):
        raise click.UsageError("--truncated and --max-tokens go together.")
    with reporting():
        count = rounds.retry(OutputFolder(output), errors or not truncated, max_tokens)
    if count:
        click.echo(f"Samples reopened: {count:,}. Run the job's command again to generate them.")
    else:
        click.echo("No sample needs this, so nothing was reopened.")
