"""Where a completion ends, what its text is, and which part of that is a model's thinking."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

# Stored jobs depend on these three limits of a loop, since they decide where a sample ends.
LONGEST_PERIOD = 256
FEWEST_REPEATS = 4
SHORTEST_LOOP = 128
# The shortest loop repeats 96 tokens, which always cover ANCHOR tokens that end at a multiple of
# STRIDE. So only the periods at which those tokens recur need to be tried.
ANCHOR, STRIDE = 32, 64

TAIL_TOKENS = 32


@dataclass(frozen=True)
class StopRules:
    end_tokens: tuple[int, ...]
    strings: tuple[str, ...]
    decode: Callable[[list[int]], str]
    min_tokens: int = 0  # a stop string counts only if it begins after this many
    loops: bool = False

    @property
    def overlap(self) -> int:
        """How many already searched tokens a stop string can begin in, plus a split character."""
        return max(len(string.encode()) for string in self.strings) + 4

    def holds_string(self, tokens: list[int], start: int = 0) -> bool:
        text = self.decode(tokens)
        return any(text.find(string, start) >= 0 for string in self.strings)

    def find_string(self, tokens: list[int]) -> int | None:
        """The fewest leading tokens whose text holds a stop string."""
        start = self._start(tokens)
        if not self.holds_string(tokens, start):
            return None
        return bisect_left(
            range(len(tokens)), True, key=lambda n: self.holds_string(tokens[:n], start)
        )

    def text(self, tokens: list[int]) -> str:
        """A finished sample's text, without its end token or stop string."""
        text = self.decode(tokens[:-1] if tokens and tokens[-1] in self.end_tokens else tokens)
        start = self._start(tokens)
        found = [index for string in self.strings if (index := text.find(string, start)) >= 0]
        return text[: min(found, default=len(text))]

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


def opens_thinking(
    prompt: Sequence[int], tags: Sequence[str], decode: Callable[[list[int]], str]
) -> bool:
    """Some chat templates write the start tag themselves, as the last thing in the prompt."""
    return bool(tags) and decode(list(prompt[-TAIL_TOKENS:])).rstrip().endswith(tags[0])


def split_thinking(text: str, tags: Sequence[str], opened: bool) -> tuple[str | None, str]:
    """The thinking, if there is any, and the answer, which is empty if the thinking never ends."""
    start, end = tags
    if text.lstrip().startswith(start):
        text = text.lstrip().removeprefix(start)
    elif not opened:
        return None, text
    thinking, closed, answer = text.partition(end)
    return (thinking.strip("\n") if closed else thinking.lstrip("\n")), answer.lstrip("\n")


def join_thinking(thinking: str | None, answer: str, tags: Sequence[str], opened: bool) -> str:
    """The text that was split, with the line breaks that most models put around the tags."""
    if thinking is None:
        return answer
    start, end = tags
    return ("" if opened else f"{start}\n") + thinking + (answer and f"\n{end}\n\n{answer}")
