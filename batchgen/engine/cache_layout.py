"""What each layer's cache needs, and how the layers share one pool of pages.

Layers are put into groups of equal size, like vLLM's KV cache groups. Each group has its own page
table, and a physical page holds 16 positions for every layer of one group. So a page that a
sliding-window group gives back can serve any other group, and the pool is never split in advance.

A page is made of *columns*, each as large as the largest layer's part and with tensors of its own.
Where layers differ in size, as in Gemma 4, several small ones share a column.
"""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

MOST_GROUPS = 12
# Unequal groups are padded. If that makes a short request this much larger, one group is used.
MOST_OVERHEAD = 1.5


class CacheSpec(NamedTuple):
    """All that the scheduler and the memory plan know of one layer's cache."""

    token_bytes: int = 0  # in pages, for each position
    window: int = 0  # how many of the latest positions a token reads; 0 is all of them
    page_format: Hashable = None  # layers can take over each other's pages only if this is equal
    slot_bytes: int = 0  # outside the pages, for each running request, as recurrent state is
    prefix_caching: bool = True  # whether a request can continue from another's pages and state
    max_drafts: int | None = None  # how many it can undo, if there is a limit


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
    max_drafts: int | None = None
    dialogues: bool = False  # whether each running request keeps a snapshot for its next turn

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
        max_drafts=min((s.max_drafts for s in every if s.max_drafts is not None), default=None),
    )
    sliding = [spec for spec in paged if 0 < spec.window < context]
    full = [spec for spec in paged if spec not in sliding]
    drafter_bytes = sum(spec.token_bytes for spec in drafters)
    uneven = any(len({spec.token_bytes for spec in kind}) > 1 for kind in (full, sliding))
    unlike = uneven or len({spec.page_format for spec in paged}) > 1
    if not sliding or unlike or (drafter_bytes and not full):
        return whole
    largest, window = max(s.token_bytes for s in paged), max(s.window for s in sliding)

    def count_groups(kind: list[CacheSpec], columns: int) -> int:
        return -(-len(kind) // (columns * (largest // kind[0].token_bytes))) if kind else 0

    options = [
        whole._replace(
            groups=Groups(count_groups(full, columns), count_groups(sliding, columns), window),
            token_bytes=columns * largest + drafter_bytes,
        )
        for columns in range(len(paged), 0, -1)
    ]
    allowed = (option for option in options if option.groups.size <= MOST_GROUPS)
    best = min(allowed, key=lambda option: option.request_bytes(1))
    return best if best.request_bytes(1) <= MOST_OVERHEAD * whole.request_bytes(1) else whole


class Place(NamedTuple):
    group: int
    column: int
    part: int  # of the column, in units of the layer's own size


def place_layers(specs: Sequence[CacheSpec], groups: Groups) -> dict[int, Place]:
    """Where each layer that has pages keeps them. In a single group, each has its own column."""
    counts, placed = [0, 0], {}
    largest = max((spec.token_bytes for spec in specs), default=0)
    for layer, spec in enumerate(specs):
        if spec.token_bytes:
            slides = 0 < spec.window <= groups.window
            index, group = divmod(counts[slides], groups.sliding if slides else groups.full)
            parts = largest // spec.token_bytes if groups.sliding else 1
            placed[layer] = Place(group + slides * groups.full, *divmod(index, parts))
            counts[slides] += 1
    return placed
