"""Sums over finished samples, as journals, parts and `status` keep them."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

from batchgen.engine.request import Sample

# Early stopping judges a job by this many of its first samples, in input order.
EARLY_SAMPLES = 1000


@dataclass(frozen=True)
class Totals:
    samples_done: int = 0
    errors: int = 0
    truncated: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    completion_tokens: int = 0
    draft_tokens: int = 0
    accepted_tokens: int = 0
    early_errors: int = 0
    early_truncated: int = 0
    loops: int = 0

    @classmethod
    def of(cls, numbered: Mapping[int, Sample], first: int) -> Self:
        """Sum a chunk's finished samples. `first` is the job-wide index of its sample 0."""
        samples = [sample for sample in numbered.values() if sample.finish_reason]
        early = [s.finish_reason for i, s in numbered.items() if first + i < EARLY_SAMPLES]
        return cls(
            samples_done=len(samples),
            errors=sum(s.finish_reason == "error" for s in samples),
            truncated=sum(s.finish_reason == "length" for s in samples),
            prompt_tokens=sum(s.prompt_tokens for s in samples),
            cached_tokens=sum(s.cached_tokens for s in samples),
            completion_tokens=sum(len(s.tokens) for s in samples),
            draft_tokens=sum(s.draft_tokens for s in samples),
            accepted_tokens=sum(s.accepted_tokens for s in samples),
            early_errors=early.count("error"),
            early_truncated=early.count("length"),
            loops=sum(s.finish_reason == "loop" for s in samples),
        )

    def __add__(self, other: "Totals") -> "Totals":
        return Totals(**{name: value + vars(other)[name] for name, value in vars(self).items()})
