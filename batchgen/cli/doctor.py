"""`batchgen doctor`."""

import os
import sys
import time
from typing import Any

import click

from batchgen.cli.options import BACKEND_OPTIONS, gather, options
from batchgen.cluster.placement import reconcile_visible_devices
from batchgen.config import SpeedSettings
from batchgen.errors import Refusal


@click.command()
@options(BACKEND_OPTIONS)
def doctor(**flags: Any) -> None:
    """Check that this machine computes correctly. It needs no network."""
    reconcile_visible_devices(os.environ)
    from batchgen.device.backend import choose_backend
    from batchgen.measure.doctor import describe_tuning, list_checks
    from batchgen.measure.environment import describe_environment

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
