"""Jobs from Python. Each keyword is a flag of `batchgen run`, with underscores for dashes."""

import difflib
import inspect
import json
import logging
import os
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from contextlib import contextmanager
from dataclasses import field, fields
from numbers import Number
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, ParamSpec, Self, TypeVar, get_args

import pyarrow as pa
import pyarrow.parquet as pq

from batchgen.errors import Refusal, file_errors
from batchgen.inputs.cells import is_json
from batchgen.inputs.json_rows import python_table
from batchgen.inputs.json_values import COMPANION, without_companions
from batchgen.pipeline.definition import read_pipeline
from batchgen.pipeline.folder import PipelineFolder
from batchgen.pipeline.run import complete_pipeline
from batchgen.pipeline.status import status_of
from batchgen.process.signals import StopSignal
from batchgen.process.supervisor import IdleWorkers
from batchgen.runtime.run import build_job, complete_job, one_path, output_path
from batchgen.settings import (
    DEFAULT_MODEL,
    EDITION,
    PathLike,
    Precision,
    Safeguards,
    SpeedSettings,
    TextSettings,
)
from batchgen.settings.declaration import Setting, declared, settings_class
from batchgen.settings.files import expand_home, read_job_file
from batchgen.store.folder import OutputFolder
from batchgen.store.manifest import read_manifest

log = logging.getLogger(__name__)

P = ParamSpec("P")
Result = TypeVar("Result")
MODEL_SETTINGS = ("model", "revision", "load_format", "max_model_len")


@settings_class
class _Keywords(Safeguards, SpeedSettings, TextSettings):
    job: PathLike | None = None
    stages: Sequence[Mapping[str, Any]] | None = None
    export: Mapping[str, Any] | None = None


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
    """Run or resume a job or a pipeline, and return its output folder once that is complete.

    Raises Refusal for bad settings or input, and Failure if the job can't be finished.
    """
    return _run({"input": input, "output": output, **flags})


def _given(flags: Mapping[str, Any]) -> dict[str, Any]:
    known = {argument.name: argument.default for argument in fields(_RunArguments)}
    given: dict[str, Any] = {}
    for name, value in flags.items():
        if name not in known:
            nearest = difflib.get_close_matches(name, known, n=1, cutoff=0)[0]
            raise Refusal(f"There is no setting {name!r}. The nearest is {nearest!r}.")
        # None and an empty list leave a value to the job file, except that [] keeps no columns.
        empty = isinstance(value, list | tuple) and not value and name != "keep_columns"
        if value is not None and not empty:
            given[name] = bool(value) if getattr(known[name], "is_switch", False) else value
    return given


def _run(flags: Mapping[str, Any], idle: IdleWorkers | None = None) -> Path:
    given = _given(flags)
    from_file = (
        read_job_file(one_path("job", expand_home("job", given["job"]))) if "job" in given else {}
    )
    keywords = from_file | {name: expand_home(name, v) for name, v in given.items()}
    job = build_job(keywords)
    with file_errors():
        # With no handler installed, Ctrl-C saves the work and raises KeyboardInterrupt.
        if (pipeline := read_pipeline(keywords, given)) is None:
            complete_job(job, StopSignal(), log.info, idle)
        elif idle is not None:
            raise Refusal("Stages load their own models. Give them to `batchgen.run`.")
        else:
            complete_pipeline(pipeline, StopSignal(), log.info)
    return job.output


@_takes(_GenerateArguments)
def generate(prompts: Any, output: PathLike | None = None, **flags: Any) -> Any:
    """Complete a list of texts, chats or rows, giving a list of rows; or a Dataset, giving one.

    With `output`, the work is kept in that folder, and the same call resumes it.
    """
    return _generate(prompts, output, flags)


def _generate(
    prompts: Any, output: PathLike | None, flags: Mapping[str, Any], idle: IdleWorkers | None = None
) -> Any:
    if "input" in flags:
        raise Refusal("`generate` takes its input as `prompts`. `batchgen.run` reads files.")
    is_dataset = hasattr(prompts, "with_format")
    _check_prompts(prompts, is_dataset)
    with TemporaryDirectory() as temporary, file_errors():
        source, output = Path(temporary, "prompts.parquet"), output or Path(temporary, "out")
        # A job that is resumed must be given the same file as when it began.
        begun = read_manifest(OutputFolder(build_job({"input": source, "output": output}).output))
        edition = begun.recipe.edition if begun else EDITION
        table = prompts.with_format("arrow")[:] if is_dataset else _table(prompts, edition)
        _write_input(table, source)
        root = _run({"input": source, "output": output, **flags}, idle)
        outline = PipelineFolder(root).read()
        samples = _read_output(OutputFolder(root / outline.names[-1] if outline else root))
    if not is_dataset:
        return _own_rows(samples)
    from datasets import Dataset

    return Dataset(samples.replace_schema_metadata())


class LoadedModel:
    """A model that stays on its devices between calls, until `close` or the end of a `with`."""

    def __init__(self, flags: Mapping[str, Any]) -> None:
        self._flags, self._idle, self._lock = _given(flags), IdleWorkers(), threading.Lock()
        self._close = weakref.finalize(self, self._idle.close)
        if named := self._flags.keys() & {"input", "output", "job", "stages", "export"}:
            raise Refusal(f"`load` takes no {min(named)!r}. Give it to the model's `run`.")
        names = {*MODEL_SETTINGS, *(s.name for s in declared(Precision, SpeedSettings))}
        of_model = {name: value for name, value in self._flags.items() if name in names}
        try:
            _generate(
                ["Hi"], None, of_model | {"max_tokens": 1, "no_chat_template": True}, self._idle
            )
        except BaseException:
            self.close()
            raise

    def generate(self, prompts: Any, output: PathLike | None = None, **flags: Any) -> Any:
        """As `batchgen.generate`. The keywords of `load` are the defaults."""
        with self._in_use() as idle:
            return _generate(prompts, output, self._flags | flags, idle)

    def run(self, input: Any = None, output: PathLike | None = None, **flags: Any) -> Path:
        """As `batchgen.run`, but without stages."""
        with self._in_use() as idle:
            return _run({"input": input, "output": output} | self._flags | flags, idle)

    def close(self) -> None:
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    @contextmanager
    def _in_use(self) -> Iterator[IdleWorkers]:
        with self._lock:
            if not self._close.alive:
                raise Refusal("This model has been closed. Call `batchgen.load` again.")
            yield self._idle


def load(model: PathLike = DEFAULT_MODEL, **flags: Any) -> LoadedModel:
    """Load a model for several calls. Its precision and speed settings are then fixed."""
    return LoadedModel({"model": model, **flags})


def status(output: PathLike) -> dict[str, Any]:
    """What `batchgen status --json` prints."""
    with file_errors():
        return status_of(output_path(output)).to_record()


def _check_prompts(prompts: Any, is_dataset: bool) -> None:
    if is_dataset and isinstance(prompts, Mapping):
        hint = f"Choose one of its splits: {', '.join(map(repr, prompts))}."
    elif is_dataset and not isinstance(prompts, Sized):
        hint = "Pass `list(prompts.take(n))`, or give the dataset's name to `batchgen.run`."
    elif hasattr(prompts, "columns"):
        hint = 'Pass its rows, as from `to_dict("records")` or `to_pylist()`.'
    elif isinstance(prompts, str | bytes | Mapping):
        hint = "Put a single prompt in a list."
    elif isinstance(prompts, os.PathLike):
        hint = "`batchgen.run` reads files."
    elif not (isinstance(prompts, Iterable) or hasattr(prompts, "__getitem__")):
        hint = "Its items are texts, chats or rows."
    else:
        return
    kind = type(prompts).__name__
    raise Refusal(f"`prompts` must be a list or a datasets.Dataset, not {kind}. {hint}")


def _table(prompts: Iterable[Any], edition: int) -> pa.Table:
    if not (items := list(prompts)):
        raise Refusal("`prompts` is empty.")
    if all(item is None or isinstance(item, Number) for item in items):
        raise Refusal(f"`prompts` must hold texts, chats or rows, and it begins with {items[0]!r}.")
    rows = [dict(item) if isinstance(item, Mapping) else {"prompt": item} for item in items]
    return python_table(rows, edition)


def _write_input(table: pa.Table, path: Path) -> None:
    # Arrow is given open files, since it would read a name such as s3:x as a URI.
    try:
        with path.open("wb") as file:
            pq.write_table(table.replace_schema_metadata(), file)
    except pa.ArrowNotImplementedError as error:
        raise Refusal(f"`prompts` has a column that Parquet can't hold: {error}") from error


def _read_output(folder: OutputFolder) -> pa.Table:
    tables = []
    for chunk in sorted(folder.parts()):
        with folder.part(chunk).open("rb") as file:
            tables.append(pq.ParquetFile(file).read(use_threads=False))
    return pa.concat_tables(tables)


def _own_rows(samples: pa.Table) -> list[dict[str, Any]]:
    """The samples as dicts. Kept columns hold the values that were passed, and JSON is parsed."""
    names = without_companions(samples.column_names)
    rows = samples.select(names).to_pylist()
    for name in names:
        if parse := _json_parser(samples.schema.field(name).type):
            for row in rows:
                row[name] = parse(row[name])
        if name + COMPANION in samples.column_names:
            for row, text in zip(rows, samples[name + COMPANION].to_pylist(), strict=True):
                row[name] = row[name] if text is None else json.loads(text)
    return rows


def _json_parser(kind: pa.DataType) -> Callable[[Any], Any] | None:
    """Parses what a value has of Arrow's JSON type, which comes as text. None if it has none."""
    if is_json(kind):
        return lambda text: text and json.loads(text)
    if pa.types.is_list(kind) and (each := _json_parser(kind.value_type)):
        return lambda items: items and list(map(each, items))
    members = kind if pa.types.is_struct(kind) else ()
    if parsers := {f.name: parse for f in members if (parse := _json_parser(f.type))}:
        return lambda value: value and value | {k: parse(value[k]) for k, parse in parsers.items()}
    return None
