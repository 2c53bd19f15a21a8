"""Errors whose message is meant for the user, each with its exit code."""

EXIT_STOPPED = 75


class Failure(Exception):
    """The run can't go on. Its progress is kept."""

    exit_code = 1


class Refusal(Failure):
    """The flags, the input or the model can't be used as given."""

    exit_code = 2
