"""The commands that work on a job's output folder."""

import json
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import FrameType
from typing import Any

import click

from batchgen.cli.options import output_argument, reporting
from batchgen.errors import Failure, Refusal
from batchgen.process.signals import SIGNALS
from batchgen.settings.declaration import COUNT, one_of, size


@contextmanager
def _unwinding_on_signals() -> Iterator[None]:
    """Python's default is to die at once, without running the code that cleans up."""

    def leave(number: int, frame: FrameType | None) -> None:
        # Slurm sends SIGTERM twice.
        signal.signal(number, signal.SIG_IGN)
        sys.exit(128 + number)

    fatal = [s for s in (*SIGNALS, signal.SIGHUP) if signal.getsignal(s) is signal.SIG_DFL]
    for number in fatal:
        signal.signal(number, leave)
    try:
        yield
    finally:
        for number in fatal:
            signal.signal(number, signal.SIG_DFL)


@click.command()
@output_argument
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
def status(output: Path, as_json: bool) -> None:
    """Show the progress, speed and failures of the job in OUT."""
    from batchgen.store.folder import OutputFolder
    from batchgen.store.status import read_status

    with reporting():
        state = read_status(OutputFolder(output))
    click.echo(json.dumps(state.to_record()) if as_json else state)


@click.command()
@output_argument
def verify(output: Path) -> None:
    """Read every part in OUT, and exit 0 only if each sample is there exactly once."""
    from batchgen.store.folder import OutputFolder
    from batchgen.store.manifest import require_manifest
    from batchgen.store.verify import find_problems

    with reporting():
        folder, problems = OutputFolder(output), 0
        manifest = require_manifest(folder)
        for problem in find_problems(folder, manifest):
            click.echo(problem)
            problems += 1
        if problems:
            raise Failure(f"{output} is not whole. Problems found: {problems:,}.")
    click.echo(f"Each of the {manifest.samples:,} samples is there exactly once.")


@click.command()
@output_argument
@click.option("--errors", is_flag=True, help="Regenerate the failed samples. The default.")
@click.option("--truncated", is_flag=True, help="Continue the samples that were cut at the limit.")
@click.option("--max-tokens", type=COUNT, metavar="N", help="The new limit, for --truncated.")
def retry(output: Path, errors: bool, truncated: bool, max_tokens: int | None) -> None:
    """Reopen samples of the finished job in OUT, for the next `run` or `submit`."""
    from batchgen.store import rounds
    from batchgen.store.folder import OutputFolder

    if truncated != (max_tokens is not None):
        raise click.UsageError("--truncated and --max-tokens go together.")
    with reporting():
        count = rounds.retry(OutputFolder(output), errors or not truncated, max_tokens)
    if count:
        click.echo(f"Samples reopened: {count:,}. Run the job's command again to generate them.")
    else:
        click.echo("No sample needs this, so nothing was reopened.")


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


@click.command()
@output_argument
@click.argument("destination", metavar="DEST", type=click.Path(file_okay=False, path_type=Path))
@click.option(
    "--form",
    type=one_of("messages", "text"),
    default="messages",
    show_default=True,
    help="Chats as TRL trains on them, or the completions alone, with pieces rejoined.",
)
@click.option("--format", type=one_of("parquet", "jsonl"), default="parquet", show_default=True)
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
@click.option(
    "--inline-thinking", is_flag=True, help="Put the thinking, in its tags, before the answer."
)
@click.option("--partial", is_flag=True, help="Export what an unfinished job has so far.")
def export(output: Path, destination: Path, keep_columns: str, **flags: Any) -> None:
    """Write the samples in OUT to DEST as a dataset with a card, ready to train on or share.

    Errors and empty completions are always left out.
    """
    from batchgen.results.export import export_dataset
    from batchgen.results.records import Selection
    from batchgen.store.folder import OutputFolder

    columns = tuple(dict.fromkeys(filter(None, map(str.strip, keep_columns.split(",")))))
    selection = Selection(keep_columns=columns, **flags)
    with reporting(), _unwinding_on_signals():
        counts = export_dataset(OutputFolder(output), destination, selection)
    click.echo(f"Wrote {counts.written:,} records to {destination}.\n{counts.describe_dropped()}")
