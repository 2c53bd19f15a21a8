"""The `export` command."""

import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import FrameType
from typing import Any

import click
from click.core import ParameterSource

from batchgen.cli.options import output_argument, reporting, setting_options
from batchgen.process.signals import SIGNALS
from batchgen.settings.export import ExportSettings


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


def _with_job_file(output: Path, flags: dict[str, Any]) -> ExportSettings:
    """A pipeline's `export` gives the defaults, less its push and what another --form can't use."""
    from batchgen.pipeline.folder import PipelineFolder
    from batchgen.results.layout import FORM_ROLES, ROLES

    outline = PipelineFolder(output).read()
    source_of = click.get_current_context().get_parameter_source
    given = {k: v for k, v in flags.items() if source_of(k) is not ParameterSource.DEFAULT}
    form = given.get("form", "")
    unused = {"push_to_hub", "public", *ROLES} - {*FORM_ROLES.get(form, ROLES)}
    export = (outline and outline.export) or {}
    saved = {k: v for k, v in export.items() if k not in unused}
    # A table has no answer, but its samples must still compete as the answer's did.
    writer = (export.get("assistant") or export.get("messages") or "").partition(".")[0]
    if outline and form == "table" and "best_by" in saved and writer in outline.names:
        saved.setdefault("group_by", f"{writer}_row_index")
    return ExportSettings.select(saved | given)


@click.command()
@output_argument
@click.argument("destination", metavar="DEST", type=click.Path(file_okay=False, path_type=Path))
@setting_options(ExportSettings, form="messages", keep_columns="", max_shard_size="500M")
def export(output: Path, destination: Path, **flags: Any) -> None:
    """Write the samples in OUT to DEST as a dataset with a card, ready to train on or share.

    OUT is a job or a pipeline. Errors and empty completions are always left out.
    """
    from batchgen.pipeline.output import last_stage
    from batchgen.results.export import export_dataset
    from batchgen.store.folder import OutputFolder

    with reporting(), _unwinding_on_signals():
        folder = OutputFolder(last_stage(output, destination))
        counts = export_dataset(folder, destination, _with_job_file(output, flags))
    click.echo(f"Wrote {counts.written:,} records to {destination}.\n{counts.describe_dropped()}")
