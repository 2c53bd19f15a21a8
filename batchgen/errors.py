"""Errors whose message is meant for the user, each with its exit code."""

from collections.abc import Iterator
from contextlib import contextmanager

EXIT_STOPPED = 75


class Failure(Exception):
    """The run can't go on. Its progress is kept."""

    exit_code = 1


class Refusal(Failure):
    """The flags, the input or the model can't be used as given."""

    exit_code = 2


class Stopped(Failure):
    """A signal came with work left. Running the job again resumes it."""

    exit_code = EXIT_STOPPED


@contextmanager
def file_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise Failure(
            f"Stopped on a file error: {error}. Any progress is kept; "
            "fix the cause and run the same command again."
        ) from error
