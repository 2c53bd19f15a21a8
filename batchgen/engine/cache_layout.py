"""What each layer's cache needs, and how the layers share one pool of pages.

Layers are put into groups of equal size, like vLLM's KV cache groups. Each group has its own page
table, and a physical page holds 16 positions for every layer of one group. So a page that a
sliding-window group gives back can serve any other group, and the pool is never split in advance.
"""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

MOST_GROUPS = 8
# Unequal groups are padded. If that makes a short request this much larger, one group is used.
MOST_OVERHEAD = 1.5


class CacheSpec(NamedTuple):
    """All that the scheduler and the memory plan know of one layer's cache."""

    token_bytes: int = 0  # in pages, for each position
    window: int = 0  # how many of the latest positions a token reads; 0 is all of them
    page_format: Hashable = None  # layers can take over each other's pages only if this is equal
    slot_bytes: int = 0  # outside the pages, for each running request, as recurrent state is
    prefix_caching: bool = True  # whether its pages are enough to continue from a shared prefix


class Groups(NamedTuple):
    """How many groups of layers there are. Those with full attention are numbered first."""

    full: int = 1
    sliding: int = 0
    window: int = 0  # the widest of the sliding groups' windows

    @property
    def size(self) -> int:
        return self.full + self.sliding


ONE_GROUP = Groups()


class CacheLayout(NamedTuple):
    groups: Groups
    token_bytes: int  # of one position in one physical page
    slot_bytes: int
    prefix_caching: bool

    def request_bytes(self, length: float) -> float:
        """What a request of this length holds in pages, once its prompt has been read."""
        full, sliding, window = self.groups
        return self.token_bytes * (full * length + sliding * min(length, window))


def plan_layout(
    target: Sequence[CacheSpec], context: int, drafters: Sequence[CacheSpec] = ()
) -> CacheLayout:
    """Choose the grouping that wastes the least memory.

    The drafters' layers use the first group's page table, so that group must be a full one. Any
    page may go to that group, so every page has room for them.
    """
    paged, every = [spec for spec in target if spec.token_bytes], [*target, *drafters]
    whole = CacheLayout(
        ONE_GROUP,
        token_bytes=max(sum(spec.token_bytes for spec in every), 1),
        slot_bytes=sum(spec.slot_bytes for spec in every),
        prefix_caching=all(spec.prefix_caching for spec in every),
    )
    windows = [spec.window for spec in paged if 0 < spec.window < context]
    full, drafter_bytes = len(paged) - len(windows), sum(spec.token_bytes for spec in drafters)
    if not windows or (drafter_bytes and not full) or len({s.page_format for s in paged}) > 1:
        return whole
    options = [
        whole._replace(
            groups=Groups(-(-full // size), -(-len(windows) // size), max(windows)),
            token_bytes=size * paged[0].token_bytes + drafter_bytes,
        )
        for size in range(len(paged), 0, -1)
    ]
    allowed = (option for option in options if option.groups.size <= MOST_GROUPS)
    best = min(allowed, key=lambda option: option.request_bytes(1))
    return best if best.request_bytes(1) <= MOST_OVERHEAD * whole.request_bytes(1) else whole


def place_layers(specs: Sequence[CacheSpec], groups: Groups) -> dict[int, tuple[int, int]]:
    """For each layer that has pages, its group and its index within that group."""
    counts, placed = [0, 0], {}
    for layer, spec in enumerate(specs):
        if spec.token_bytes:
            slides = 0 < spec.window <= groups.window
            index, group = divmod(counts[slides], groups.sliding if slides else groups.full)
            placed[layer] = (group + slides * groups.full, index)
            counts[slides] += 1
    return placed
