"""Jobs from Python. Each keyword is a flag of `batchgen run`, with underscores for dashes."""

import difflib
import inspect
import logging
from collections.abc import Callable, Sequence
from dataclasses import field, fields
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, ParamSpec, TypeVar, get_args

import pyarrow as pa
import pyarrow.parquet as pq

from batchgen.errors import Refusal, file_errors
from batchgen.inputs.json_rows import table_of
from batchgen.process.signals import StopSignal
from batchgen.runtime.run import build_job, complete_job, one_path
from batchgen.settings import PathLike, Safeguards, SpeedSettings, TextSettings
from batchgen.settings.declaration import Setting, settings_class
from batchgen.settings.files import read_job_file
from batchgen.store.folder import OutputFolder
from batchgen.store.status import read_status

log = logging.getLogger(__name__)

P = ParamSpec("P")
Result = TypeVar("Result")


@settings_class
class _Keywords(Safeguards, SpeedSettings, TextSettings):
    job: PathLike | None = None


@settings_class
class _RunArguments(_Keywords):
    input: PathLike | Sequence[PathLike] | None = field(default=None, kw_only=False)
    output: PathLike | None = field(default=None, kw_only=False)


@settings_class
class _GenerateArguments(_Keywords):
    prompts: Any = field(kw_only=False)
    output: PathLike | None = field(default=None, kw_only=False)


def _takes(arguments: Callable[P, Any]) -> Callable[[Callable[..., Result]], Callable[P, Result]]:
    """Show editors, type checkers and `help` a dataclass's fields as a function's parameters."""

    def decorate(function: Any) -> Any:
        shown = [
            p.replace(default=p.default.default, annotation=get_args(p.annotation)[0])
            if isinstance(p.default, Setting)
            else p
            for p in inspect.signature(arguments).parameters.values()
        ]
        function.__signature__ = inspect.signature(function).replace(parameters=shown)
        return function

    return decorate


@_takes(_RunArguments)
def run(input: Any = None, output: Any = None, **flags: Any) -> Path:
    """Run or resume a job, and return its output folder once that is complete.

    Raises Refusal for bad settings or input, and Failure if the job can't be finished.
    """
    known = {argument.name: argument.default for argument in fields(_RunArguments)}
    given: dict[str, Any] = {}
    for name, value in {"input": input, "output": output, **flags}.items():
        if name not in known:
            nearest = difflib.get_close_matches(name, known, n=1, cutoff=0)[0]
            raise Refusal(f"There is no setting {name!r}. The nearest is {nearest!r}.")
        # None and an empty list leave a value to the job file, except that [] keeps no columns.
        empty = isinstance(value, list | tuple) and not value and name != "keep_columns"
        if value is not None and not empty:
            given[name] = bool(value) if getattr(known[name], "is_switch", False) else value
    from_file = read_job_file(one_path("job", given["job"])) if "job" in given else {}
    job = build_job(from_file | given)
    with file_errors():
        # With no handler installed, Ctrl-C saves the work and raises KeyboardInterrupt.
        complete_job(job, StopSignal(), log.info)
    return job.output


@_takes(_GenerateArguments)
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
