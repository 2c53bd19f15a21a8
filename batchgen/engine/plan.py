"""What passes between the host and the device in a step: a plan one way, a result the other."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

# The null page. No request owns it, so padding can write there, and it stands for "no page".
SPARE_PAGE = 0


class Constraint(NamedTuple):
    """One request's grammar. At most one field is set, and with none the text is free."""

    json_schema: str | None = None
    regex: str | None = None
    choice: tuple[str, ...] = ()


class Admissions(NamedTuple):
    """The slots that get a new request in this step. All are [admitted] but `tokens`."""

    slots: NDArray[np.int64]
    tokens: NDArray[np.int32]  # every slot's `length` tokens, end to end
    length: NDArray[np.int32]
    computed: NDArray[np.int32]  # leading tokens that were found in the prefix cache
    prompt_length: NDArray[np.int32]
    limit: NDArray[np.int32]  # the length at which the request ends
    key: NDArray[np.int64]  # seeds the request's sampling noise
    temperature: NDArray[np.float32]
    top_k: NDArray[np.int32]
    top_p: NDArray[np.float32]
    min_p: NDArray[np.float32]
    thinking: NDArray[np.bool_]  # whether the prompt has opened the thinking
    constraints: Sequence[Constraint | None]  # None for the job's


class ScoredSpan(NamedTuple):
    """Positions of a prompt, each of which gives the log probability of the token after it."""

    slot: int
    first: int  # the first to report. Up to `first_fed` they are in pages from the prefix cache
    first_fed: int
    end: int


class Passes(NamedTuple):
    """The forward passes that one drafter may run at the end of a step."""

    depth: int  # passes, each of which adds one draft to a slot
    slots: int  # the most slots to draft for
    backlog: int  # tokens of earlier steps that it has yet to read, and may read now
    tokens: int = 0  # the most tokens in its first pass: the backlog and this step's new ones
    kv_percent: int = 0  # of a slot's pages that a sparse pass reads


@dataclass(frozen=True)
class Plan:
    """One step, like vLLM's SchedulerOutput. The budget fills in `drafts` and `passes`."""

    admissions: Admissions | None
    # [changes, 2 + groups]: a slot, one of its logical pages, and each group's physical page
    new_pages: NDArray[np.int32]
    feed: NDArray[np.int32]  # [slots]: a prompt chunk's tokens; 1 to decode; 0 to sit out
    sampling_slots: int  # how many slots decode or end their prompt, and so get a token
    max_draft_len: int  # the most drafts to verify in one slot
    drafts: int = 0  # the most drafts to verify, over all slots
    passes: Mapping[int, Passes] = field(default_factory=dict)  # by drafter; the others pause
    # Rows of recurrent state to copy before the step, in this order, each as (from, to).
    state_copies: Sequence[tuple[int, int]] = ()
    scored: Sequence[ScoredSpan] = ()

    @property
    def tokens(self) -> int:
        return int(self.feed.sum()) + self.drafts

    @property
    def logit_rows(self) -> int:
        return self.sampling_slots + self.drafts


class PassTiming(NamedTuple):
    seconds: float = 0.0
    sizes: Sequence[tuple[int, int]] = ()  # each pass's tokens and logit rows


class Timing(NamedTuple):
    """A step's seconds on the device."""

    target: float  # the model's forward pass, sampling and acceptance
    upkeep: float = 0.0  # what the drafters do in every step, whatever their budget
    passes: Mapping[int, PassTiming] = {}  # by drafter

    @property
    def drafting(self) -> float:
        return self.upkeep + sum(timing.seconds for timing in self.passes.values())


class StepResult(NamedTuple):
    counts: NDArray[np.int32]  # [slots]: new tokens
    tokens: NDArray[np.int32]  # [slots, drafts + 1]; a negative one means unusable logits
    verified: NDArray[np.int32]  # [slots]: drafts fed in this step
    source: NDArray[np.int32]  # [slots]: the drafter that they came from
    behind: NDArray[np.int32]  # [drafters, slots]: known tokens that a drafter has yet to read
    # [slots, drafters, drafts]: the chance that each draft for the next step is accepted
    confidence: NDArray[np.float32]
    timing: Timing
    logprobs: NDArray[np.float32] | None = None  # [slots, drafts + 1]
    grammar_errors: Mapping[int, str] = {}  # by slot: why its grammar allowed no token
    # Both [logit rows, K]. In turn, each slot with new tokens has 1 + `verified` of the rows.
    top_token_ids: NDArray[np.int32] | None = None
    top_logprobs: NDArray[np.float32] | None = None
    prompt_logprobs: NDArray[np.float32] | None = None  # the plan's scored spans, end to end


class DrafterInfo(NamedTuple):
    """What the budget knows of a drafter. `drafters.base.Drafter` explains the fields."""

    name: str
    relative_cost: float | None = None
    catches_up: bool = False
    max_depth: int | None = None
    sparse: bool = False


class OutOfMemory(Exception):
    """A step failed halfway for lack of device memory. No slot or page can be trusted."""


class Runner(Protocol):
    """The device, as the engine sees it."""

    @property
    def drafters(self) -> Sequence[DrafterInfo]: ...

    @property
    def steps_ahead(self) -> int:
        """How many steps may still be running while the host plans another: 0 or 1."""

    def launch(self, plan: Plan) -> None:
        """Start a step, without waiting for it. May raise OutOfMemory."""

    def collect(self) -> StepResult:
        """Wait for the oldest step that has not been collected."""
