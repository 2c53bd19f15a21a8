"""`batchgen tune`."""

import os
from dataclasses import replace
from typing import Any

import click
from click.core import ParameterSource

from batchgen.cli.console import leave_group, reporting
from batchgen.cli.options import (
    FILE_OPTIONS,
    JOB_FILE_OPTION,
    SPEED_OPTIONS,
    TEXT_OPTIONS,
    gather,
    options,
    speed_settings,
)
from batchgen.cluster.placement import reconcile_visible_devices
from batchgen.config import TextSettings

SECONDS = 1800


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
