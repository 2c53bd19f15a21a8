"""From logits to tokens: penalties, the minimum length, a grammar, the draw and its logprob."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from batchgen.device.context import StepContext
from batchgen.device.forward import Logits
from batchgen.device.grammar import Guide
from batchgen.settings import Penalties
from batchgen_kernels import logits_processors

if TYPE_CHECKING:
    from batchgen.device.grammar import Grammar


@dataclass(frozen=True)
class SamplingRules:
    """What holds for every token of a job."""

    end_tokens: tuple[int, ...] = ()
    min_tokens: int = 0
    penalties: Penalties = field(default_factory=Penalties)
    grammar: "Grammar | None" = None
    logprobs: bool = False

    @property
    def shaped(self) -> bool:
        """Whether the kernels for penalties or masks run."""
        return self.penalties != Penalties() or self.grammar is not None


class Sampled(NamedTuple):
    tokens: Tensor  # [rows] int32
    logprobs: Tensor | None  # [rows] float32, under the model's own logits


class Sampler:
    """A row's history holds the drafts before it, so it is right whenever they are accepted."""

    def __init__(self, stage: StepContext, rules: SamplingRules) -> None:
        self.rules = rules
        self.guide = None if rules.grammar is None else Guide(stage, rules.grammar)
        self._stage = stage
        self._penalties = logits_processors.Penalties(*vars(rules.penalties).values())
        self._ends = torch.tensor(rules.end_tokens, dtype=torch.int64, device=stage.device)

    def pick(self, given: Logits) -> Sampled:
        state, kernels, rules = self._stage.slots, self._stage.kernels, self.rules
        raw, slots, positions = given.values, given.rows.slots, given.rows.positions
        logits = raw
        if rules.penalties != Penalties():
            starts = state.prompt_length[slots].long()
            logits = kernels.penalize(
                raw, state.tokens, slots, starts, starts + positions, self._penalties
            )
        elif rules.logprobs and (rules.min_tokens or self.guide):
            logits = raw.clone()
        if rules.min_tokens and rules.end_tokens:
            early, ends = positions[:, None] < rules.min_tokens, self._ends.expand(len(raw), -1)
            logits.scatter_(1, ends, logits.gather(1, ends).masked_fill(early, -torch.inf))
        if self.guide is not None:
            kernels.restrict(logits, self.guide.allowed)
        sampled = kernels.sample(logits, slots, positions, state.sampling)
        return Sampled(sampled, kernels.logprobs(raw, sampled) if rules.logprobs else None)
