"""How commands log, and how their failures reach the user."""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager

import click

from batchgen.errors import Failure


@contextmanager
def reporting() -> Iterator[None]:
    """Log to standard error, and turn a Failure into its message and exit code."""
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%H:%M:%S"))
    loggers = [logging.getLogger(name) for name in ("batchgen", "batchgen_kernels")]
    for logger in loggers:
        logger.setLevel(logging.INFO)
        logger.addHandler(handler)
    try:
        yield
    except Failure as failure:
        click.echo(f"Error: {failure}", err=True)
        sys.exit(failure.exit_code)
    finally:
        for logger in loggers:
            logger.removeHandler(handler)
