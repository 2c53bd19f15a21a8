"""`batchgen export`."""

from pathlib import Path
from typing import Any

import click

from batchgen.cli.console import reporting
from batchgen.cli.options import choice, output_argument, size


@click.command()
@output_argument
@click.argument("destination", metavar="DEST", type=click.Path(file_okay=False, path_type=Path))
@click.option(
    "--form",
    type=choice("messages", "text"),
    default="messages",
    show_default=True,
    help="Chats as TRL trains on them, or the completions alone, with pieces rejoined.",
)
@click.option("--format", type=choice("parquet", "jsonl"), default="parquet", show_default=True)
@click.option("--keep-truncated", is_flag=True, help="Keep samples that hit the limit or looped.")
@click.option("--keep-duplicates", is_flag=True, help="Keep records that repeat an earlier one.")
@click.option("--keep-columns", default="", metavar="A,B", help="Columns of OUT to carry over.")
@click.option(
    "--max-shard-size",
    type=size,
    default="500M",
    show_default=True,
    help="About the most bytes in a file, before compression.",
)
@click.option("--partial", is_flag=True, help="Export what an unfinished job has so far.")
def export(output: Path, destination: Path, keep_columns: str, **flags: Any) -> None:
    """Write the samples in OUT to DEST as a dataset with a card, ready to train on or share.

    Errors and empty completions are always left out.
    """
    from batchgen.job.folder import OutputFolder
    from batchgen.results.export import export_dataset
    from batchgen.results.records import Selection

    columns = tuple(dict.fromkeys(filter(None, map(str.strip, keep_columns.split(",")))))
    selection = Selection(keep_columns=columns, **flags)
    with reporting():
        counts = export_dataset(OutputFolder(output), destination, selection)
    click.echo(f"Wrote {counts.written:,} records to {destination}.\n{counts.describe_dropped()}")
