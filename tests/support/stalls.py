"""Stalls the code under test at a chosen file operation."""

from contextlib import contextmanager
from itertools import count

from file_calls import reporting_calls


@contextmanager
def stalled_at(operation, meanwhile):
    """Call `meanwhile` just before the file operation of this number. Yields [its name] if so."""
    numbers, happened = count(), []

    def hook(name):
        if next(numbers) == operation:
            happened.append(name)
            meanwhile()

    with reporting_calls(hook):
        yield happened
