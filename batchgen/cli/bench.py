"""`batchgen bench`."""

import json
import os
from typing import Any

import click

from batchgen.cli.console import leave_group, reporting
from batchgen.cli.options import (
    COUNT,
    JOB_FILE_OPTION,
    SPEED_OPTIONS,
    TEXT_OPTIONS,
    gather,
    options,
    speed_settings,
)
from batchgen.cluster.placement import reconcile_visible_devices
from batchgen.config import TextSettings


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
