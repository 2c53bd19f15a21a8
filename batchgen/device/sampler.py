"""The sampler: logits processors (penalties, minimum length, grammar), then the draw."""

from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from batchgen.device.context import StepContext
from batchgen.device.forward import Logits
from batchgen.device.grammar import Grammar, GrammarMasks
from batchgen.settings import Penalties
from batchgen_kernels import logits_processors


@dataclass(frozen=True)
class SamplingRules:
    """The sampling settings that are the same for all of a job's requests."""

    end_tokens: tuple[int, ...] = ()
    min_tokens: int = 0
    penalties: Penalties = field(default_factory=Penalties)
    grammar: Grammar | None = None
    logprobs: bool = False

    @property
    def has_logits_processors(self) -> bool:
        """Whether the kernels for penalties or masks run."""
        return self.penalties != Penalties() or self.grammar is not None


class Sampled(NamedTuple):
    tokens: Tensor  # [logit rows] int32
    logprobs: Tensor | None  # [logit rows] float32, under the model's own logits


class Sampler:
    """Samples at every draft position at once, each as if the drafts before it were accepted."""

    def __init__(self, ctx: StepContext, rules: SamplingRules) -> None:
        self.rules = rules
        self.masks = None if rules.grammar is None else GrammarMasks(ctx, rules.grammar)
        self._ctx = ctx
        self._penalties = logits_processors.Penalties(*vars(rules.penalties).values())
        self._ends = torch.tensor(rules.end_tokens, dtype=torch.int64, device=ctx.device)

    def sample(self, given: Logits) -> Sampled:
        state, kernels, rules = self._ctx.slots, self._ctx.kernels, self.rules
        raw, slots, positions = given.values, given.rows.slots, given.rows.positions
        logits = raw
        if rules.penalties != Penalties():
            starts = state.prompt_length[slots].long()
            logits = kernels.penalize(
                raw, state.tokens, slots, starts, starts + positions, self._penalties
            )
        elif rules.logprobs and (rules.min_tokens or self.masks):
            logits = raw.clone()
        if rules.min_tokens and rules.end_tokens:
            early, ends = positions[:, None] < rules.min_tokens, self._ends.expand(len(raw), -1)
            logits.scatter_(1, ends, logits.gather(1, ends).masked_fill(early, -torch.inf))
        if self.masks is not None:
            kernels.restrict(logits, self.masks.allowed)
        sampled = kernels.sample(logits, slots, positions, state.sampling)
        return Sampled(sampled, kernels.logprobs(raw, sampled) if rules.logprobs else None)
