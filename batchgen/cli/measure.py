"""The commands that measure a device: `bench`, `tune` and `doctor`."""

import json
import os
import sys
import time
from typing import Any

import click
from click.core import ParameterSource

from batchgen.cli.options import job_file_option, reporting, setting_options
from batchgen.cluster.gpus import reconcile_visible_devices
from batchgen.errors import Refusal
from batchgen.settings import JOB_GROUPS, BackendSettings, SpeedSettings, TextSettings
from batchgen.settings.declaration import COUNT

TUNE_SECONDS = 1800


@click.command()
@click.option("--input", multiple=True, metavar="PATH", help="Rows to run, as for `run`.")
@click.option(
    "--input-len",
    type=COUNT,
    default=1024,
    show_default=True,
    metavar="N",
    help="Without --input, each prompt is this many random tokens.",
)
@click.option("--json", is_flag=True, help="Print one JSON object.")
@job_file_option
@setting_options(TextSettings, SpeedSettings, without="rows_per_part")
def bench(**flags: Any) -> None:
    """Measure one device, and a model's speed on it. Nothing is written.

    It runs --max-examples rows, by default one full batch.
    """
    reconcile_visible_devices(os.environ)
    from batchgen.measure import bench

    with reporting():
        text, speed = TextSettings.select(flags), SpeedSettings.select(flags)
        result = bench.bench(flags["input"], flags["input_len"], text, speed)
    click.echo(json.dumps(result) if flags["json"] else bench.describe(result))
    _exit_without_teardown(speed)


@click.command()
@click.option("--input", multiple=True, hidden=True)
@click.option("--output", hidden=True)
@job_file_option
@setting_options(*JOB_GROUPS)
@click.pass_context
def tune(context: click.Context, /, **flags: Any) -> None:
    """Search for the fastest kernels for one model on this GPU. Later runs find the result.

    It takes a run's flags, and reads no input. It searches for up to half an hour, unless
    --tune-seconds is on the command line.
    """
    if context.get_parameter_source("tune_seconds") != ParameterSource.COMMANDLINE:
        flags["tune_seconds"] = TUNE_SECONDS
    elif not flags["tune_seconds"]:
        raise click.UsageError("--tune-seconds 0 leaves no time to tune.")
    reconcile_visible_devices(os.environ)
    from batchgen.measure import bench

    with reporting():
        text, speed = TextSettings.select(flags), SpeedSettings.select(flags)
        summary, folder = bench.tune(text, speed)
    for name, result in summary.items():
        click.echo(f"{name}: {result}")
    click.echo(f"Kept in {folder}")
    _exit_without_teardown(speed)


def _exit_without_teardown(speed: SpeedSettings) -> None:
    """Tearing down RCCL can hang while graphs hold its collectives. Output must be flushed."""
    if speed.tensor_parallel_size > 1 and speed.device != "cpu":
        os._exit(0)


@click.command()
@setting_options(BackendSettings)
def doctor(**flags: Any) -> None:
    """Check that this machine computes correctly. It needs no network."""
    reconcile_visible_devices(os.environ)
    from batchgen.device.backend import choose_backend
    from batchgen.measure.doctor import describe_environment, describe_tuning, list_checks

    # Line by line, so that a check that takes the process down leaves a report too.
    click.echo("\n".join(["```", *describe_environment(), ""]))
    failed, checks, tuning = [], [], []
    try:
        backend = choose_backend(speed := SpeedSettings.select(flags))
        checks, tuning = list(list_checks(backend)), describe_tuning(backend, speed)
    except Refusal as refusal:
        failed.append("device binding")
        click.echo(f"FAIL device binding: {refusal}")
    for title, check in checks:
        started = time.monotonic()
        try:
            remark = check() or f"{time.monotonic() - started:.0f} s"
            click.echo(f"ok   {title} ({remark})")
        except Exception as error:
            failed.append(title)
            click.echo(f"FAIL {title}: {type(error).__name__}: {error}")
    click.echo("\n".join([*tuning, "```"]))
    if failed:
        click.echo(f"Verdict: {', '.join(failed)} failed. Paste the block above into a bug report.")
        sys.exit(1)
    click.echo("Verdict: this machine computes correctly.")
