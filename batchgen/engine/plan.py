"""What passes between the host and the device: plain arrays, in both directions."""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

SPARE_PAGE = 0


class Admissions(NamedTuple):
    """The slots that get a new request in this step. All are [admitted] but `tokens`."""

    slots: NDArray[np.int64]
    tokens: NDArray[np.int32]  # every slot's `length` tokens, end to end
    length: NDArray[np.int32]
    computed: NDArray[np.int32]
    prompt_length: NDArray[np.int32]
    limit: NDArray[np.int32]
    key: NDArray[np.int64]
    temperature: NDArray[np.float32]
    top_k: NDArray[np.int32]
    top_p: NDArray[np.float32]
    min_p: NDArray[np.float32]


@dataclass(frozen=True)
class Plan:
    admissions: Admissions | None
    new_pages: NDArray[np.int32]  # [changes, 3]: slot, place in its page table, page
    feed: NDArray[np.int32]  # [slots]: known tokens to feed; 1 to decode, 0 to sit out
    drafts: int  # the most drafts to verify, over all slots
    sampling_slots: int  # the most slots that reach their last known token

    @property
    def tokens(self) -> int:
        return int(self.feed.sum()) + self.drafts

    @property
    def logit_rows(self) -> int:
        return self.sampling_slots + self.drafts


class StepResult(NamedTuple):
    counts: NDArray[np.int32]  # [slots]: new tokens
    tokens: NDArray[np.int32]  # [slots, drafts + 1]; a negative one means unusable logits
    verified: NDArray[np.int32]  # [slots]: drafts fed in this step
    proposed: NDArray[np.int32]  # [slots]: drafts ready for the next step


class Runner(Protocol):
    @property
    def lead(self) -> int:
        """How many steps may be uncollected while the host plans another."""

    def launch(self, plan: Plan) -> None:
        """Start a step, without waiting for it."""

    def collect(self) -> StepResult:
        """Wait for the oldest uncollected step."""
