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


class Passes(NamedTuple):
    """The draft model's work at the end of a step."""

    depth: int  # drafts a slot; 0 pauses it
    slots: int  # the most slots to work on, of those where it lags least
    backlog: int  # earlier tokens that it may catch up on


NO_PASSES = Passes(0, 0, 0)


@dataclass(frozen=True)
class Plan:
    admissions: Admissions | None
    new_pages: NDArray[np.int32]  # [changes, 2 + groups]: slot, place, each group's page there
    feed: NDArray[np.int32]  # [slots]: known tokens to feed; 1 to decode, 0 to sit out
    drafts: int  # the most drafts to verify, over all slots
    reach: int  # the most drafts to verify in one slot
    passes: Passes
    sampling_slots: int  # the most slots that reach their last known token

    @property
    def tokens(self) -> int:
        return int(self.feed.sum()) + self.drafts

    @property
    def logit_rows(self) -> int:
        return self.sampling_slots + self.drafts


class Timing(NamedTuple):
    """A step's seconds on the device."""

    target: float
    following: float = 0.0  # what the drafters do in every step
    passes: float = 0.0  # the draft model's passes
    pass_loads: tuple[tuple[int, int], ...] = ()  # their tokens and logit rows


class StepResult(NamedTuple):
    counts: NDArray[np.int32]  # [slots]: new tokens
    tokens: NDArray[np.int32]  # [slots, drafts + 1]; a negative one means unusable logits
    verified: NDArray[np.int32]  # [slots]: drafts fed in this step
    source: NDArray[np.int32]  # [slots]: the drafter that they came from
    behind: NDArray[np.int32]  # [slots]: known tokens that the draft model has yet to read
    confidence: NDArray[np.float32]  # [slots, drafters, drafts], for the next step
    timing: Timing
    logprobs: NDArray[np.float32] | None = None  # [slots, drafts + 1]


@dataclass(frozen=True)
class Drafters:
    """What the host knows of the device's drafters."""

    names: tuple[str, ...] = ()
    fixed: bool = False  # verify every draft, whatever it costs
    model_size: float | None = None  # of the last one, if it is a model, as a share of the target
    model_reads: bool = False  # whether that model reads prompts only while it runs


class OutOfMemory(Exception):
    """A step failed halfway for lack of device memory. No slot or page can be trusted."""


class Runner(Protocol):
    @property
    def drafters(self) -> Drafters: ...

    @property
    def lead(self) -> int:
        """How many steps may be uncollected while the host plans another."""

    def launch(self, plan: Plan) -> None:
        """Start a step, without waiting for it. May raise OutOfMemory."""

    def collect(self) -> StepResult:
        """Wait for the oldest uncollected step."""
