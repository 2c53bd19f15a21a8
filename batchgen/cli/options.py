"""What the commands share: their flags, and how they log and fail."""

import sys
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import click
from click.core import ParameterSource

from batchgen.cluster.gpus import GPUS
from batchgen.errors import Failure, Refusal, file_errors
from batchgen.process.logs import logging_to_stderr
from batchgen.settings import JOB_GROUPS
from batchgen.settings.declaration import declared, text

if TYPE_CHECKING:
    from batchgen.pipeline.definition import Pipeline

Command = TypeVar("Command", bound=Callable[..., Any])


# Flags that one may expect to add up. Any other is repeated only to override it.
INPUT_FLAGS = (
    *("--job", "--prompt-template", "--prompt-column", "--system-prompt", "--tools-column"),
    *("--chat-template-kwargs", "--json-schema", "--regex", "--keep-columns"),
    *("--input-dataset-split", "--input-dataset-config", "--where", "--prompt-variants"),
    *("--system-template", "--rollout"),
)


class Commands(click.Group):
    """Warns if one of INPUT_FLAGS is repeated, since click silently keeps only the last."""

    def resolve_command(self, ctx: click.Context, args: list[str]) -> Any:
        name, command, rest = super().resolve_command(ctx, args)
        if command is not None:
            lenient = click.Context(command, ctx, resilient_parsing=True)
            for option, times in Counter(
                command.make_parser(lenient).parse_args(rest[:])[2]
            ).items():
                if times > 1 and option.opts[0] in INPUT_FLAGS:
                    click.echo(
                        f"Warning: {option.opts[0]} is given {times} times, and only the last "
                        "counts. Join the values into one, or run a job for each.",
                        err=True,
                    )
        return name, command, rest


def setting_options(*groups: type, without: str = "", **shown: str) -> Callable[[Command], Command]:
    """Give a command a flag for each setting of these groups. `shown` spells some defaults."""

    def decorate(command: Command) -> Command:
        for setting in reversed([s for s in declared(*groups) if s.name != without]):
            names = filter(None, (setting.flag, setting.alias))
            style: dict[str, Any] = {"is_flag": True}
            if not setting.is_switch:
                style = {"type": setting.kind, "metavar": setting.metavar, "show_default": True}
            default = shown.get(setting.name, setting.default)
            style |= {"default": default, "multiple": setting.repeats, "help": setting.help}
            command = click.option(*names, **style)(command)
        return command

    return decorate


def _load_job_file(context: click.Context, option: click.Parameter, path: Path | None) -> None:
    """Make the file's values the command's defaults, so that the command line wins."""
    if path is not None:
        from batchgen.settings.files import read_job_file

        try:
            context.default_map = values = read_job_file(path)
        except Refusal as refusal:
            raise click.BadParameter(str(refusal)) from refusal
        if "stages" in values and all(p.name != "stages" for p in context.command.params):
            raise click.BadParameter(
                f"{path} has stages, and `{context.command.name}` takes one job. Give one "
                "stage's settings as flags."
            )


job_file_option = click.option(
    "--job",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    is_eager=True,
    expose_value=False,
    callback=_load_job_file,
    help="A YAML file with flags as its keys. The command line wins.",
)
input_option = click.option(
    "--input",
    type=text,
    multiple=True,
    metavar="PATH",
    help="Parquet, JSONL, CSV, TSV or documents, as a file, a folder or a glob; a save_to_disk "
    "folder; or a Hub dataset. May be repeated. Required, unless --rows is given.",
)
output_option = click.option(
    "--output",
    type=click.Path(path_type=Path),
    help="The folder to write. Default: <input's name>-completions.",
)
gpu_option = click.option(
    "--gpu",
    type=click.Choice(list(GPUS), case_sensitive=False),
    help="Check that the model fits this GPU, and advise on -tp.",
)


def _expand_output(context: click.Context, argument: click.Parameter, name: str) -> Path:
    from batchgen.runtime.run import output_path

    return output_path(name)


output_argument = click.argument(
    "output", metavar="OUT", type=click.Path(file_okay=False), callback=_expand_output
)


def job_options(command: Command) -> Command:
    # A job file gives these as mappings, and a batch script as JSON.
    for flag in ("--stages", "--export"):
        repeats = flag == "--stages"
        command = click.option(flag, type=click.UNPROCESSED, multiple=repeats, hidden=True)(command)
    return job_file_option(input_option(output_option(setting_options(*JOB_GROUPS)(command))))


def given_pipeline() -> "Pipeline | None":
    """The pipeline that the current command's `job_options` describe. None for a plain job."""
    from batchgen.pipeline.definition import read_pipeline

    context = click.get_current_context()
    sources = {name: context.get_parameter_source(name) for name in context.params}
    given = {k: v for k, v in context.params.items() if sources[k] != ParameterSource.DEFAULT}
    return read_pipeline(given, [k for k in given if sources[k] == ParameterSource.COMMANDLINE])


@contextmanager
def reporting() -> Iterator[None]:
    """Log to standard error, and turn a Failure into its message and exit code."""
    try:
        with logging_to_stderr(), file_errors():
            yield
    except Failure as failure:
        click.echo(f"Error: {failure}", err=True)
        sys.exit(failure.exit_code)
