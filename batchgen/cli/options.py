"""What the commands share: their flags, and how they log and fail."""

import math
import os
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import fields
from pathlib import Path
from typing import Any, TypeVar

import click

from batchgen.cluster.gpus import GPUS
from batchgen.errors import Failure, file_errors
from batchgen.inputs.files import FILE_KINDS, uncompressed
from batchgen.process.logs import logging_to_stderr
from batchgen.settings import Job, Safeguards, SpeedSettings, TextSettings

Command = TypeVar("Command", bound=Callable[..., Any])
Settings = TypeVar("Settings", TextSettings, SpeedSettings, Safeguards)

DEFAULTS = vars(TextSettings()) | vars(SpeedSettings()) | vars(Safeguards())
COUNT = click.IntRange(1, 2**31 - 1)
SIZE_UNITS = {"": 1} | {
    letter: base**power
    for letters, base in (("kmgt", 1000), ("KMGT", 1024))
    for power, letter in enumerate(letters, 1)
}


class FiniteRange(click.FloatRange):
    name = "float"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        number = super().convert(value, param, ctx)
        if not math.isfinite(number):
            self.fail(f"{value} is not a finite number.", param, ctx)
        return number


def size(text: str) -> int:
    """As in vLLM, 4G is 4 * 2**30 and 4g is 4 * 10**9."""
    match = re.fullmatch(r"(\d+(?:\.\d+)?)([kmgtKMGT]?)", str(text))
    if match is None or (number := int(float(match[1]) * SIZE_UNITS[match[2]])) < 1:
        raise ValueError(f"{text!r} is not a size such as 500000, 512M or 4G.")
    return number


def size_or_zero(text: str) -> int:
    return 0 if str(text) == "0" else size(text)


def device(text: str) -> str:
    if not re.fullmatch(r"auto|cpu|cuda(:\d+)?", text):
        raise ValueError(f"{text!r} is not auto, cpu, cuda or cuda:N. AMD GPUs are cuda too.")
    return text


def text(value: str) -> str:
    if not value:
        raise ValueError("it can't be empty.")
    return value


def choice(*names: str) -> click.Choice[str]:
    return click.Choice(names)


def flag(
    name: str, kind: Any, description: str, *aliases: str, **more: Any
) -> Callable[[Command], Command]:
    default = DEFAULTS[name.removeprefix("--").replace("-", "_")]
    style = {"is_flag": True} if kind is bool else {"type": kind, "show_default": True}
    return click.option(name, *aliases, default=default, help=description, **style, **more)


FROM_MODEL = "Default: the model's generation_config.json, else"


def load_job_file(context: click.Context, option: click.Parameter, path: Path | None) -> None:
    """Make the file's values the command's defaults, so that the command line wins."""
    if path is None:
        return
    from batchgen.errors import Refusal
    from batchgen.settings.files import read_mapping

    # One file serves several commands, so each passes over the others' keys.
    root = context.find_root().command
    commands = root.commands.values() if isinstance(root, click.Group) else [root]
    options = {
        other.opts[0].removeprefix("--"): other
        for command in commands
        if option.name in (param.name for param in command.params)
        for other in command.params
        if other.expose_value
    }
    try:
        values = read_mapping(path, options)
    except Refusal as refusal:
        raise click.BadParameter(str(refusal)) from refusal

    defaults: dict[str, Any] = {}
    for key, value in values.items():
        param = options[key]
        if isinstance(value, list) and not param.multiple:
            raise click.BadParameter(f"{path}: `{key}` takes one value, not a list.")
        defaults[str(param.name)] = [value] if param.multiple and isinstance(value, str) else value
    context.default_map = defaults


JOB_FILE_OPTION = click.option(
    "--job",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    is_eager=True,
    expose_value=False,
    callback=load_job_file,
    help="A YAML file with flags as its keys. The command line wins.",
)
GPU_OPTION = click.option(
    "--gpu",
    type=click.Choice(list(GPUS), case_sensitive=False),
    help="Check that the model fits this GPU, and advise on -tp.",
)
PLACE_OPTIONS = [
    JOB_FILE_OPTION,
    click.option(
        "--input",
        "inputs",
        type=text,
        multiple=True,
        required=True,
        metavar="PATH",
        help="Parquet, JSONL, CSV, TSV or documents, as a file, a folder or a glob; a save_to_disk "
        "folder; or a Hub dataset. May be repeated.",
    ),
    click.option(
        "--output",
        type=click.Path(path_type=Path),
        help="The folder to write. Default: <input's name>-completions.",
    ),
]
TEXT_OPTIONS = [
    flag("--model", text, "A Hugging Face model's name, or a folder."),
    flag("--revision", text, "The model's branch, tag or commit."),
    flag("--load-format", choice("auto", "dummy"), "dummy makes random weights, for timing."),
    flag(
        "--quantization", choice("fp8"), "Hold the weights in FP8. An FP8 checkpoint needs no flag."
    ),
    flag("--kv-cache-dtype", choice("auto", "fp8"), "auto is --dtype."),
    flag("--input-dataset-config", text, "The config of a Hub dataset."),
    flag("--input-dataset-split", text, "Of a Hub or save_to_disk dataset. Default: train."),
    flag(
        "--prompt-column",
        text,
        "Default: the first of messages, conversations, prompt, instruction, question and text.",
    ),
    flag("--prompt-template", text, "Jinja over the row's columns, or a file that holds it."),
    flag("--system-prompt", text, "For each chat that has no system turn."),
    flag("--no-chat-template", bool, "Feed text as it is, not as a user's turn."),
    flag("--chat-template-kwargs", text, "Values for the chat template.", metavar="JSON"),
    flag("--continue-final-message", bool, "Continue a chat's final assistant turn."),
    flag("--drop-final-message", bool, "Write a chat's final assistant turn anew."),
    flag("--truncate-documents", bool, "Cut a long document to leave room for --max-tokens."),
    flag("--split-tokens", COUNT, "Split documents into pieces of at most N tokens.", metavar="N"),
    flag("--document-column", text, "The column to cut or split, if the template has several."),
    flag("--max-tokens", COUNT, "The longest completion.", metavar="N"),
    flag("--temperature", FiniteRange(0), f"0 is greedy. {FROM_MODEL} 1."),
    flag("--top-p", FiniteRange(0, 1, min_open=True), f"{FROM_MODEL} 1."),
    flag("--top-k", click.IntRange(-1), f"0 or -1 is off. {FROM_MODEL} off.", metavar="N"),
    flag("--min-p", FiniteRange(0, 1), f"{FROM_MODEL} 0."),
    flag("--repetition-penalty", FiniteRange(0, min_open=True), f"{FROM_MODEL} 1."),
    flag("--presence-penalty", FiniteRange(-2, 2), f"{FROM_MODEL} 0."),
    flag("--frequency-penalty", FiniteRange(-2, 2), f"{FROM_MODEL} 0."),
    flag("--min-tokens", click.IntRange(0, 2**31 - 1), "The shortest completion.", metavar="N"),
    flag("--json-schema", text, "Write JSON under this schema: a file, or the JSON itself."),
    flag("--regex", text, "Write text that matches this."),
    flag("--choice", text, "Write one of these. May be repeated.", multiple=True),
    flag("--seed", click.IntRange(-(2**63), 2**63 - 1), "Changes every sample.", metavar="N"),
    flag("--n", COUNT, "Samples for each row.", metavar="N"),
    flag("--stop", text, "End a sample at this string. May be repeated.", multiple=True),
    flag("--ignore-eos", bool, "Go on past the model's end tokens."),
    flag("--stop-on-loop", bool, "End a sample that keeps repeating itself."),
    flag("--max-tokens-column", text, "A column with each row's own --max-tokens."),
    flag("--temperature-column", text, "A column with each row's own --temperature."),
    flag("--seed-column", text, "A column with each row's own seed."),
    flag("--max-examples", click.IntRange(1), "Use only the first N rows.", metavar="N"),
    flag("--token-ids", bool, "Add the column completion_token_ids."),
    flag("--logprobs", bool, "Add the tokens and their log probabilities as columns."),
    flag("--reasoning", bool, "Put the model's thinking in the column reasoning."),
    flag("--reasoning-start", text, "The tag before the thinking."),
    flag("--reasoning-end", text, "The tag after it."),
    flag("--keep-columns", str, "The input's columns to keep. Default: all.", metavar="A,B"),
    flag("--max-model-len", size, "The longest prompt plus completion. Default: the model's."),
]
BACKEND_OPTIONS = [
    flag("--dtype", choice("auto", "bfloat16", "float16", "float32"), "Of weights and KV cache."),
    flag("--device", device, "auto, cpu, cuda or cuda:N. AMD GPUs are cuda too."),
    flag(
        "--kernels",
        choice("auto", "triton", "torch", "gfx90a", "gfx942", "gfx950"),
        "auto is Triton on a GPU, C on a CPU. A chip's name emulates its code, for tiny models.",
    ),
    flag(
        "--tune-cache",
        text,
        "Where tuned kernel settings are kept. Default: ~/.cache/batchgen/tuning.",
        metavar="DIR",
    ),
]
SPEED_OPTIONS = [
    flag(
        "--speculate",
        choice("auto", "off", "ngram", "draft", "eagle3"),
        "auto uses n-grams, and --draft-model too if one is given.",
    ),
    flag("--draft-model", text, "A small model with the same tokenizer, or an EAGLE-3 head."),
    flag(
        "--num-speculative-tokens",
        click.IntRange(0, 64),
        "Fix the draft length. Default: as many drafts as pay.",
        metavar="N",
    ),
    flag(
        "--ngram-table-bytes",
        size_or_zero,
        "The table that learns from all completions. 0 leaves only lookup within a request.",
        metavar="SIZE",
    ),
    *BACKEND_OPTIONS,
    flag(
        "--tensor-parallel-size",
        click.IntRange(1, 64),
        "GPUs of one node that share a model.",
        "-tp",
        metavar="N",
    ),
    flag("--enforce-eager", bool, "Launch each kernel from Python, without GPU graphs."),
    flag("--max-num-seqs", click.IntRange(1, 2**16), "The most requests at once.", metavar="N"),
    flag("--max-num-batched-tokens", size, "The most tokens in a step."),
    flag(
        "--gpu-memory-utilization",
        FiniteRange(0, 1, min_open=True),
        "The share of the GPU's memory to use.",
    ),
    flag("--kv-cache-memory-bytes", size, "The KV cache's size, such as 4G."),
    flag(
        "--tune-seconds",
        FiniteRange(0),
        "The most that start-up may spend on timing GPU kernel settings. 0 takes the defaults.",
        metavar="N",
    ),
]
FILE_OPTIONS = [
    flag("--rows-per-part", COUNT, "Input rows in each output file.", metavar="N"),
    flag(
        "--max-error-share",
        FiniteRange(0, 1),
        "Stop if more of the first 1,000 samples are errors. 1 never stops.",
    ),
    flag("--max-truncated-share", FiniteRange(0, 1), "The same for samples cut at the limit."),
    flag(
        "--step-timeout",
        FiniteRange(0, min_open=True),
        "Restart an engine whose step takes more seconds than this.",
    ),
]

output_argument = click.argument(
    "output", metavar="OUT", type=click.Path(file_okay=False, path_type=Path)
)


def options(declared: list[Any]) -> Callable[[Command], Command]:
    def decorate(command: Command) -> Command:
        for option in reversed(declared):
            command = option(command)
        return command

    return decorate


def job_options(command: Command) -> Command:
    return options(PLACE_OPTIONS + TEXT_OPTIONS + SPEED_OPTIONS + FILE_OPTIONS)(command)


def gather(settings: type[Settings], flags: dict[str, Any]) -> Settings:
    return settings(**{f.name: flags[f.name] for f in fields(settings) if f.name in flags})


def speed_settings(flags: dict[str, Any]) -> SpeedSettings:
    speed = gather(SpeedSettings, flags)
    if speed.speculate in ("draft", "eagle3") and speed.draft_model is None:
        raise click.UsageError(f"--speculate {speed.speculate} needs --draft-model.")
    return speed


def build_job(inputs: tuple[str, ...], output: Path | None, **flags: Any) -> Job:
    return Job(
        inputs=inputs,
        output=output or default_output(inputs[0]),
        text=gather(TextSettings, flags),
        speed=speed_settings(flags),
        safeguards=gather(Safeguards, flags),
    )


def default_output(first_input: str) -> Path:
    """Named after the file or the folder. A glob takes the name of the folder that it is in."""
    path = Path(os.path.abspath(first_input))  # noqa: PTH100 (`resolve` would follow links)
    while not path.exists() and re.search(r"[*?[]", str(path)):
        path = path.parent
    is_file = path.is_file() or path.suffix.lower() in FILE_KINDS
    return Path(f"{uncompressed(path).stem if is_file else path.name}-completions")


@contextmanager
def reporting() -> Iterator[None]:
    """Log to standard error, and turn a Failure into its message and exit code."""
    try:
        with logging_to_stderr(), file_errors():
            yield
    except Failure as failure:
        click.echo(f"Error: {failure}", err=True)
        sys.exit(failure.exit_code)


def leave_group(speed: SpeedSettings) -> None:
    """Exit at once from a command that led several GPUs. Its output must have been flushed."""
    # Tearing down RCCL can hang while graphs hold its collectives.
    if speed.tensor_parallel_size > 1 and speed.device != "cpu":
        os._exit(0)
