"""How commands log, and how their failures reach the user."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

import click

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
