"""The sampler: logits processors (penalties, suppressed tokens, grammar), then the draw."""

from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from batchgen.device.context import StepContext
from batchgen.device.forward import Logits
from batchgen.device.grammar import Grammar
from batchgen.device.masks import GrammarMasks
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
    suppress_tokens: tuple[int, ...] = ()
    begin_suppress_tokens: tuple[int, ...] = ()  # only as a completion's first token
    dialogues: bool = False  # whether the requests are a rollout's calls
    top_logprobs: int = 0
    prompt_logprobs: bool = False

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
        ids = partial(torch.tensor, dtype=torch.int64, device=ctx.device)
        self._never = ids(rules.suppress_tokens)
        # Each is some tokens, and the first position in a completion that may have them.
        early = ((rules.end_tokens, rules.min_tokens), (rules.begin_suppress_tokens, 1))
        self._not_before = [(ids(tokens), first) for tokens, first in early if tokens and first]

    def sample(self, given: Logits) -> Sampled:
        state, kernels, rules = self._ctx.slots, self._ctx.kernels, self.rules
        raw, slots, positions = given.values, given.rows.slots, given.rows.positions
        logits = raw
        if rules.penalties != Penalties():
            starts = state.prompt_length[slots].long()
            logits = kernels.penalize(
                raw, state.tokens, slots, starts, starts + positions, self._penalties
            )
        elif rules.logprobs and (self._not_before or rules.suppress_tokens or self.masks):
            logits = raw.clone()
        if rules.suppress_tokens:
            logits.index_fill_(1, self._never, -torch.inf)
        for tokens, first in self._not_before:
            early, columns = positions[:, None] < first, tokens.expand(len(raw), -1)
            logits.scatter_(1, columns, logits.gather(1, columns).masked_fill(early, -torch.inf))
        if self.masks is not None:
            kernels.restrict(logits, self.masks.allowed)
        sampled = kernels.sample(logits, slots, positions, state.sampling)
        return Sampled(sampled, kernels.logprobs(raw, sampled) if rules.logprobs else None)
