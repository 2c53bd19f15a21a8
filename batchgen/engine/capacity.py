"""The engine's sizes, which the host and the device agree on."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from batchgen.engine.cache_layout import ONE_GROUP, Groups


@dataclass(frozen=True, kw_only=True)
class Capacity:
    slots: int  # a slot is a running request's index in the device's tensors
    step_tokens: int  # the most tokens in a step
    pages: int  # physical pages, the spare one included
    page_size: int
    context: int  # the longest sequence
    drafts: int  # the most drafts for one slot
    fixed_drafts: bool = False  # verify every draft, whatever it costs
    step_logits: int = 2**31  # the most logit rows in a step
    size_classes: tuple[int, ...] = ()  # the sizes that have graphs, rising
    page_lookahead: int = 0  # later tokens that a page's content depends on
    groups: Groups = ONE_GROUP
    prefix_caching: bool = True
    expert_share: float = 0.0  # the share of the experts that one token uses; 0 if dense
    snapshots: int = 0  # of recurrent state, for shared prefixes
    state_positions: int = 0  # a slot's recurrent state is as large as the KV of this many
    draft_margin: int = 0  # positions that a drafter writes past its last draft's input
    kept_pages: int = 0  # the most that a sparse pass reads of a slot; 0 without self-drafting
    scores_prompts: bool = False  # whether requests get their prompts' log probabilities

    @property
    def requests(self) -> int:
        """How many may run at once. Each takes a slot, and a token and a logit row a step."""
        return min(self.slots, self.step_tokens, self.step_logits)

    @property
    def most_logit_rows(self) -> int:
        """In a step, with their padding."""
        return int(self.padded(min(self.step_logits, self.step_tokens)))

    @property
    def queue(self) -> int:
        """How many waiting requests are searched for shared prefixes."""
        return max(2 * self.slots, 128)

    @property
    def pool_tokens(self) -> int:
        """How many tokens the pool can hold, if every layer keeps them all."""
        return (self.pages - 1) // self.groups.size * self.page_size

    @property
    def pages_by_chunk(self) -> bool:
        """Whether a prompt takes its pages chunk by chunk, since sliding layers give them back."""
        return self.groups.sliding > 0 and not self.snapshots

    @cached_property
    def sliding_pages(self) -> int:
        """The most pages that a request holds in a sliding group: for a window, and for a step."""
        positions = self.groups.window + self.step_tokens + 3 * (self.drafts + 1)
        return positions // self.page_size + 3 if self.pages_by_chunk else self.pages

    def peak_pages(self, logical: int) -> int:
        """The most that a prompt of this many pages holds at once, averaged over the groups."""
        full, sliding, _ = self.groups
        return -(-(full * logical + sliding * min(logical, self.sliding_pages)) // self.groups.size)

    @cached_property
    def longest_request(self) -> int:
        """How many tokens the pool can hold for a request that runs alone."""
        left = self.pages - 1 - self.groups.sliding * self.sliding_pages
        if left < self.groups.full * self.sliding_pages or not self.pages_by_chunk:
            return self.pool_tokens
        return left // self.groups.full * self.page_size if self.groups.full else self.context

    @property
    def width(self) -> int:
        """The most tokens that a slot can hold."""
        return min(self.context, self.longest_request)

    @property
    def slot_pages(self) -> int:
        return -(-self.width // self.page_size)

    @property
    def ample(self) -> bool:
        """Whether every slot can be full at once."""
        return self.pages > self.slots * self.slot_pages * self.groups.size

    def padded(self, counts: ArrayLike) -> NDArray[np.int64]:
        """Round each count up to a size class. A count above the largest stays as it is."""
        return np.maximum(self._classes[np.searchsorted(self._classes[:-1], counts)], counts)

    def shrunk(self) -> Self | None:
        """With half the tokens in a step, or None at one token. Each request keeps a logit row."""
        if self.step_tokens == 1:
            return None
        tokens = self.step_tokens // 2
        logits = max(self.step_logits // 2, min(self.step_logits, self.slots))
        # The device's tensors keep their width.
        return replace(
            self, step_tokens=tokens, step_logits=min(logits, tokens), context=self.width
        )

    @cached_property
    def _classes(self) -> NDArray[np.int64]:
        return np.array([*self.size_classes, 0])
