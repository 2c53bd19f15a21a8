"""Finds where a completion has become stuck, repeating the same tokens."""

import numpy as np

# Stored jobs depend on these three, since they decide where a sample ends.
LONGEST_PERIOD = 256
FEWEST_REPEATS = 4
SHORTEST_LOOP = 128
# The shortest loop repeats 96 tokens, which always cover ANCHOR tokens that end at a multiple of
# STRIDE. So only the periods at which those tokens recur need to be tried.
ANCHOR, STRIDE = 32, 64


def find_loop(tokens: list[int], checked: int = 0) -> int | None:
    """The fewest leading tokens that end in a loop. The first `checked` are known not to.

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
