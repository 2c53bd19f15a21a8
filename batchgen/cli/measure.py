"""The commands that measure a device: `bench`, `tune` and `doctor`."""

import json
import os
import sys
import time
from dataclasses import replace
from typing import Any

import click
from click.core import ParameterSource

from batchgen.cli.options import (
    BACKEND_OPTIONS,
    COUNT,
    FILE_OPTIONS,
    JOB_FILE_OPTION,
    SPEED_OPTIONS,
    TEXT_OPTIONS,
    gather,
    leave_group,
    options,
    reporting,
    speed_settings,
)
from batchgen.cluster.placement import reconcile_visible_devices
from batchgen.errors import Refusal
from batchgen.settings import SpeedSettings, TextSettings

SECONDS = 1800


@click.command()
@click.option("--input", "inputs", multiple=True, metavar="PATH", help="Rows to run, as for `run`.")
@click.option(
    "--input-len",
    type=COUNT,
    default=1024,
    show_default=True,
    metavar="N",
    help="Without --input, each prompt is this many random tokens.",
)
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
@options([JOB_FILE_OPTION, *TEXT_OPTIONS, *SPEED_OPTIONS])
def bench(inputs: tuple[str, ...], input_len: int, as_json: bool, **flags: Any) -> None:
    """Measure one device, and a model's speed on it. Nothing is written.

    It runs --max-examples rows, by default one full batch.
    """
    text, speed = gather(TextSettings, flags), speed_settings(flags)
    reconcile_visible_devices(os.environ)
    from batchgen.measure import bench

    with reporting():
        result = bench.bench(inputs, input_len, text, speed)
    click.echo(json.dumps(result) if as_json else bench.describe(result))
    leave_group(speed)


@click.command()
@click.option("--input", "inputs", multiple=True, hidden=True)
@click.option("--output", hidden=True)
@options([JOB_FILE_OPTION, *TEXT_OPTIONS, *SPEED_OPTIONS, *FILE_OPTIONS])
@click.pass_context
def tune(context: click.Context, /, **flags: Any) -> None:
    """Search for the fastest kernels for one model on this GPU. Later runs find the result.

    It takes a run's flags, and reads no input. It searches for up to half an hour, unless
    --tune-seconds is on the command line.
    """
    text, speed = gather(TextSettings, flags), speed_settings(flags)
    if context.get_parameter_source("tune_seconds") != ParameterSource.COMMANDLINE:
        speed = replace(speed, tune_seconds=SECONDS)
    elif not speed.tune_seconds:
        raise click.UsageError("--tune-seconds 0 leaves no time to tune.")
    reconcile_visible_devices(os.environ)
    from batchgen.measure import tune

    with reporting():
        summary, folder = tune.tune(text, speed)
    for name, result in summary.items():
        click.echo(f"{name}: {result}")
    click.echo(f"Kept in {folder}")
    leave_group(speed)


@click.command()
@options(BACKEND_OPTIONS)
def doctor(**flags: Any) -> None:
    """Check that this machine computes correctly. It needs no network."""
    reconcile_visible_devices(os.environ)
    from batchgen.device.backend import choose_backend
    from batchgen.measure.doctor import describe_environment, describe_tuning, list_checks

    # Line by line, so that a check that takes the process down leaves a report too.
    click.echo("\n".join(["```", *describe_environment(), ""]))
    failed, checks, tuning = [], [], []
    try:
        backend = choose_backend(speed := gather(SpeedSettings, flags))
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
