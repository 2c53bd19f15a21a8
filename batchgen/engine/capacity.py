"""The engine's sizes, which the host and the device agree on."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray


class Groups(NamedTuple):
    """The model's layers, in groups that each have a page table. The full groups come first."""

    full: int = 1
    sliding: int = 0
    window: int = 0  # the most positions that a sliding group reads

    @property
    def size(self) -> int:
        return self.full + self.sliding


ONE_GROUP = Groups()


@dataclass(frozen=True, kw_only=True)
class Capacity:
    slots: int
    step_tokens: int
    pages: int  # with the spare page
    page_size: int
    context: int
    drafts: int  # a slot
    step_logits: int = 2**31  # of logits
    size_classes: tuple[int, ...] = ()  # what counts of tokens and rows are padded to, rising
    page_lookahead: int = 0  # tokens after a page's end that its content depends on
    groups: Groups = ONE_GROUP
    expert_share: float = 0.0  # of a layer's experts that one token uses; 0 without experts

    @property
    def requests(self) -> int:
        """How many may run at once. Each takes a slot, and a token and a row in every step."""
        return min(self.slots, self.step_tokens, self.step_logits)

    @property
    def queue(self) -> int:
        """How many waiting requests are searched for shared prefixes."""
        return max(2 * self.slots, 128)

    @property
    def pool_tokens(self) -> int:
        """How many tokens the pool holds in all of the layers."""
        return (self.pages - 1) // self.groups.size * self.page_size

    @property
    def width(self) -> int:
        """The most tokens that a slot can hold."""
        return min(self.context, self.pool_tokens)

    @property
    def slot_pages(self) -> int:
        return -(-self.width // self.page_size)

    @property
    def ample(self) -> bool:
        """Whether every slot can be full at once."""
        return self.pages > self.slots * self.slot_pages * self.groups.size

    def padded(self, counts: ArrayLike) -> NDArray[np.int64]:
        """Each count's size class. One past the largest class stays as it is."""
        return np.maximum(self._classes[np.searchsorted(self._classes[:-1], counts)], counts)

    def shrunk(self) -> Self | None:
        """With steps of half the size, if there are any. Drafts lose rows before requests do."""
        if self.step_tokens == 1:
            return None
        tokens = self.step_tokens // 2
        rows = max(self.step_logits // 2, min(self.step_logits, self.slots))
        return replace(self, step_tokens=tokens, step_logits=min(rows, tokens))

    @cached_property
    def _classes(self) -> NDArray[np.int64]:
        return np.array([*self.size_classes, 0])
