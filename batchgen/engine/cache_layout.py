"""Deals layers into groups of one size, so that any page of the pool suits any group."""

from collections.abc import Sequence
from typing import NamedTuple

from batchgen.engine.capacity import ONE_GROUP, Groups

MOST_GROUPS = 8
# Groups are not worth it if a request within the window would take this many times the memory.
MOST_OVERHEAD = 1.5


class Grouping(NamedTuple):
    groups: Groups
    page_layers: float  # what a page takes, in layers of the target

    def held(self, length: float) -> float:
        """What a request takes once its prompt is read, in positions of one layer."""
        full, sliding, window = self.groups
        return self.page_layers * (full * length + sliding * min(length, window))


def group_layers(windows: Sequence[int], context: int, drafter_layers: float = 0) -> Grouping:
    """The grouping that wastes least. A drafter needs a full group, and has room in every page."""
    short = [window for window in windows if 0 < window < context]
    full, whole = len(windows) - len(short), Grouping(ONE_GROUP, len(windows) + drafter_layers)
    if not short or (drafter_layers and not full):
        return whole
    options = [
        Grouping(
            Groups(-(-full // size), -(-len(short) // size), max(short)), size + drafter_layers
        )
        for size in range(len(windows), 0, -1)
    ]
    best = min((o for o in options if o.groups.size <= MOST_GROUPS), key=lambda o: o.held(1))
    return best if best.held(1) <= MOST_OVERHEAD * whole.held(1) else whole
