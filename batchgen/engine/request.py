"""A request, and the sample that it fills in."""

import hashlib
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from batchgen.engine.plan import Constraint
from batchgen.settings import Sampling

Tokens = NDArray[np.int32]


@dataclass(slots=True)
class Sample:
    """One completion so far, with its statistics. It outlives preemption and restarts."""

    tokens: list[int] = field(default_factory=list)
    finish_reason: str | None = None
    error: str | None = None
    prompt_tokens: int = 0
    cached_tokens: int = 0
    draft_tokens: int = 0
    decode_steps: int = 0
    first_token_seconds: float = 0.0
    seconds: float = 0.0
    logprobs: list[float] = field(default_factory=list)  # one for each token, or none
    cut_characters: int = 0  # that --truncate-documents left out
    begins_thinking: bool = False  # whether its prompt has opened the thinking
    continues_thought: bool = False  # whether its prompt also holds the first of that thinking
    key: int = 0  # its noise key, which shows the prompt that its tokens follow
    # For each token, the likeliest ids at its position and their log probabilities.
    top_token_ids: list[list[int]] = field(default_factory=list)
    top_logprobs: list[list[float]] = field(default_factory=list)
    # With --prompt-logprobs: the prompt, and a value for each of its tokens but the first.
    prompt_token_ids: list[int] = field(default_factory=list)
    prompt_logprobs: list[float] = field(default_factory=list)
    # A rollout's sample has no tokens of its own. Its statistics are the sums over its calls.
    result: str | None = None  # what the function returned, as JSON
    calls: int = 0
    call_tokens: int = 0

    @property
    def completion_tokens(self) -> int:
        return len(self.tokens) + self.call_tokens

    @property
    def accepted_tokens(self) -> int:
        """Each step gives one token that was not a draft, so all the others were."""
        return max(self.completion_tokens - self.decode_steps, 0)

    def fail(self, error: str) -> None:
        self.restart()
        self.finish_reason, self.error = "error", error

    def restart(self) -> None:
        self.tokens, self.logprobs, self.top_token_ids, self.top_logprobs = [], [], [], []
        self.prompt_token_ids, self.prompt_logprobs = [], []
        self.decode_steps = self.draft_tokens = 0


@dataclass(slots=True, eq=False)
class Request:
    row_index: int
    sample_index: int
    prompt: Tokens
    max_tokens: int
    sampling: Sampling
    key: int  # seeds the sampling noise; see `noise_key`
    sample: Sample = field(default_factory=Sample)
    # Whether it was thinking when it was last searched for stop strings. None if not yet known.
    thinking: bool | None = None
    stop: tuple[str, ...] | None = None  # its own stop strings, in place of the job's
    constraint: Constraint | None = None  # its own grammar, in place of the job's
    # Whether it is a rollout's call, so that its generated tokens stay in the prefix cache.
    in_dialogue: bool = False
    # Whether it follows an earlier call, and so goes first while that one's pages are cached.
    follows: bool = False

    @property
    def limit(self) -> int:
        """The length at which the device ends it. With `max_tokens` 0, its one token is dropped."""
        return len(self.prompt) + max(self.max_tokens, 1)

    def known_tokens(self) -> Tokens:
        if not self.sample.tokens:
            return self.prompt
        return np.concatenate([self.prompt, np.array(self.sample.tokens, np.int32)])


def noise_key(seed: int, row_index: int, sample_index: int, prompt: Tokens) -> int:
    """The signed 64-bit key of a sample's noise. Stored jobs depend on it, so it never changes."""
    identity = np.array([seed, row_index, sample_index], "<i8")
    digest = hashlib.blake2b(identity.tobytes() + prompt.astype("<i4").tobytes(), digest_size=8)
    return int.from_bytes(digest.digest(), "little", signed=True)
