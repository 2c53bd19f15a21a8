"""Jobs from Python. Each keyword is a flag of `batchgen run`, with underscores for dashes."""

import difflib
import json
import logging
import os
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import click
import pyarrow as pa
import pyarrow.parquet as pq

from batchgen.cli import main
from batchgen.cli.generate import complete_job
from batchgen.cli.generate import run as run_command
from batchgen.cli.options import build_job
from batchgen.errors import Refusal, file_errors
from batchgen.inputs.json_rows import table_of
from batchgen.process.signals import StopSignal
from batchgen.settings import Job
from batchgen.store.folder import OutputFolder
from batchgen.store.status import read_status

log = logging.getLogger(__name__)

PathLike = str | os.PathLike[str]


def run(
    input: PathLike | Sequence[PathLike] | None = None,
    output: PathLike | None = None,
    **flags: Any,
) -> Path:
    """Run or resume a job, and return its output folder once that is complete.

    Raises Refusal for bad settings or input, and Failure if the job can't be finished.
    """
    job = _parse({"input": input, "output": output} | flags)
    with file_errors():
        # With no handler installed, Ctrl-C saves the work and raises KeyboardInterrupt.
        complete_job(job, StopSignal(), log.info)
    return job.output


def generate(prompts: Any, output: PathLike | None = None, **flags: Any) -> Any:
    """Complete a list of texts, chats or rows, giving a list of rows; or a Dataset, giving one.

    With `output`, the work is kept in that folder, and the same call resumes it.
    """
    is_dataset = hasattr(prompts, "with_format")
    table = prompts.with_format("arrow")[:] if is_dataset else _table(prompts)
    with TemporaryDirectory() as temporary:
        source = Path(temporary, "prompts.parquet")
        pq.write_table(table.replace_schema_metadata(), source)
        samples = pq.read_table(run(source, output or Path(temporary, "out"), **flags))
    if not is_dataset:
        return samples.to_pylist()
    from datasets import Dataset

    return Dataset(samples.replace_schema_metadata())


def status(output: PathLike) -> dict[str, Any]:
    """What `batchgen status --json` prints."""
    with file_errors():
        return read_status(OutputFolder(Path(output))).to_record()


def _table(prompts: Any) -> pa.Table:
    if isinstance(prompts, str | dict) or hasattr(prompts, "columns"):
        raise Refusal("`prompts` must be a list or a datasets.Dataset.")
    if not (rows := [item if isinstance(item, dict) else {"prompt": item} for item in prompts]):
        raise Refusal("`prompts` is empty.")
    return table_of(rows)


def _parse(values: dict[str, Any]) -> Job:
    """Through the command's own parser, so that the checks and the defaults are the same."""
    options = {p.opts[0][2:].replace("-", "_"): p for p in run_command.params}
    arguments: list[str] = []
    switches: dict[str, Any] = {}
    for name, value in values.items():
        if (option := options.get(name)) is None:
            nearest = difflib.get_close_matches(name, options, n=1, cutoff=0)[0]
            raise Refusal(f"There is no setting {name!r}. The nearest is {nearest!r}.")
        if value is None:
            continue
        if getattr(option, "is_flag", False):
            switches[name] = bool(value)
            continue
        items = list(value) if isinstance(value, list | tuple) else [value]
        if name == "keep_columns":
            items = [",".join(items)]
        if len(items) != 1 and not option.multiple:
            raise Refusal(f"{name!r} takes one value, not a list.")
        arguments += [
            f"{option.opts[0]}={json.dumps(v) if isinstance(v, dict) else v}" for v in items
        ]
    try:
        # A job file may hold keys of `submit`, which its loader looks for on the parent.
        with run_command.make_context("run", arguments, parent=click.Context(main)) as context:
            return build_job(**context.params | switches)
    except click.UsageError as error:
        raise Refusal(error.format_message()) from error
