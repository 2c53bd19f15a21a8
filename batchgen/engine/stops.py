"""Where a completion ends, what its text is, and which part of that is a model's thinking."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from batchgen.engine.request import Request

# Stored jobs depend on these three limits of a loop, since they decide where a sample ends.
LONGEST_PERIOD = 256
FEWEST_REPEATS = 4
SHORTEST_LOOP = 128
# The shortest loop repeats 96 tokens, which always cover ANCHOR tokens that end at a multiple of
# STRIDE. So only the periods at which those tokens recur need to be tried.
ANCHOR, STRIDE = 32, 64


@dataclass(frozen=True)
class StopRules:
    """`opened` says whether a sample's prompt has opened its thinking."""

    end_tokens: tuple[int, ...]
    strings: tuple[str, ...]
    decode: Callable[[list[int]], str]
    min_tokens: int = 0  # a stop string counts only if it begins after this many
    loops: bool = False
    tags: tuple[str, ...] = ()  # around the thinking, where stop strings don't count

    def of(self, request: Request) -> "StopRules":
        """With the request's own stop strings, if it has any in place of the job's."""
        return self if request.stop is None else replace(self, strings=request.stop)

    @property
    def overlap(self) -> int:
        """How many already searched tokens a string or tag can begin in, plus a split character."""
        return max(len(string.encode()) for string in (*self.strings, *self.tags)) + 4

    def may_stop(self, recent: list[int], thinking: bool | None) -> bool:
        """Whether a sample's newest tokens are a reason to search all of its text."""
        if self.tags and thinking is None:
            return True
        text = self.decode(recent)
        return any(string in text for string in (self.tags[1:] if thinking else self.strings))

    def find_string(self, tokens: list[int], opened: bool) -> tuple[int | None, bool | None]:
        """The fewest leading tokens whose text holds a stop string, and whether it is thinking."""
        text, start = self.decode(tokens), self._start(tokens)
        if self._stop_index(text, start, opened) is None:
            return None, self._answer_start(text, opened)[1]

        def stops(count: int) -> bool:
            return self._stop_index(self.decode(tokens[:count]), start, opened) is not None

        return bisect_left(range(len(tokens)), True, key=stops), False

    def text(self, tokens: list[int], opened: bool = False) -> str:
        """A finished sample's text, without its end token or stop string."""
        text = self.decode(tokens[:-1] if tokens and tokens[-1] in self.end_tokens else tokens)
        return text[: self._stop_index(text, self._start(tokens), opened)]

    def _stop_index(self, text: str, start: int, opened: bool) -> int | None:
        answer = max(start, self._answer_start(text, opened)[0]) if self.strings else 0
        # A stop string that holds the end tag is meant to end the sample with its thinking.
        found = (
            text.find(string, start if self.tags and self.tags[1] in string else answer)
            for string in self.strings
        )
        return min((index for index in found if index >= 0), default=None)

    def _answer_start(self, text: str, opened: bool) -> tuple[int, bool | None]:
        """Where the answer begins, and whether the text ends in the thinking. None if between."""
        if not self.tags:
            return 0, False
        if not opened and self.tags[0].startswith(text.lstrip()):
            return len(text), None
        thinking, answer = split_thinking(text, self.tags, opened)
        if thinking is None or answer:
            return len(text) - len(answer), False
        return len(text), None if self.tags[1] in text else True

    def _start(self, tokens: list[int]) -> int:
        counted = self.min_tokens and self.strings
        return len(self.decode(tokens[: self.min_tokens])) if counted else 0


NO_STOPS = StopRules((), (), str)


def find_loop(tokens: list[int], checked: int = 0) -> int | None:
    """The fewest leading tokens that end in a loop, or None. The first `checked` hold no loop.

    A loop is FEWEST_REPEATS or more copies of some tokens, and at least SHORTEST_LOOP long.
    """
    first = max(checked - FEWEST_REPEATS * LONGEST_PERIOD, 0) // STRIDE * STRIDE
    recent = np.array(tokens[first:], np.int32)
    data, size, periods = recent.tobytes(), recent.itemsize, set()
    for end in range(max((checked - first) // STRIDE, 1) * STRIDE, len(recent) + 1, STRIDE):
        start = (end - ANCHOR) * size
        anchor, found = data[start : end * size], max(start - LONGEST_PERIOD * size, 0) - 1
        while (found := data.find(anchor, found + 1)) < start:
            periods.add(-(-(start - found) // size))

    ends = []
    for period in periods:
        needed = max(SHORTEST_LOOP, FEWEST_REPEATS * period) - period
        run = (recent[period:] == recent[:-period]).tobytes().find(b"\1" * needed)
        ends += [first + period + run + needed] if run >= 0 else []
    return min(ends, default=None)


def split_thinking(
    text: str, tags: Sequence[str], opened: bool, continued: bool = False
) -> tuple[str | None, str]:
    """The thinking, if there is any, and the answer, which is empty if the thinking never ends.

    A `continued` thought began in the prompt, so nothing is taken from its start.
    """
    start, end = tags
    if text.lstrip().startswith(start) and not continued:
        text = text.lstrip().removeprefix(start)
    elif not opened:
        return None, text
    thinking, closed, answer = text.partition(end)
    thinking = thinking if continued else thinking.lstrip("\n")
    return (thinking.rstrip("\n") if closed else thinking), answer.lstrip("\n")


def join_thinking(thinking: str | None, answer: str, tags: Sequence[str], opened: bool) -> str:
    """The text that was split, with the line breaks that most models put around the tags."""
    if thinking is None:
        return answer
    start, end = tags
    return ("" if opened else f"{start}\n") + thinking + (answer and f"\n{end}\n\n{answer}")
