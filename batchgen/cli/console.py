"""How commands log, and how their failures reach the user."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

import click

from batchgen.config import SpeedSettings
from batchgen.errors import Failure, file_errors
from batchgen.logs import logging_to_stderr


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
