"""A worker's place among the others, and its line to the process that watches over it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple


class Step(NamedTuple):
    """What an engine is about to work on, in case it crashes."""

    rows: list[int]
    proven: bool  # whether this engine has completed some other row


@dataclass(frozen=True)
class Seat:
    # Of the workers that were started together. They only spread out; any others may join.
    rank: int = 0
    workers: int = 1
    device: str = "cpu"
    should_stop: Callable[[], bool] = lambda: False
    # Told before each engine step and each row's tokenizing, and given None after.
    announce: Callable[[Step | None], None] = lambda step: None
    # Set after a crash: the rows that have crashed alone in this seat.
    crashed_rows: frozenset[int] | None = None
