"""From logits to tokens: penalties, the minimum length, a grammar, the draw and its logprob."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from batchgen.config import Penalties
from batchgen.device.batch import Logits
from batchgen.device.guide import Guide
from batchgen.device.stage import Stage
from batchgen_kernels import shaping

if TYPE_CHECKING:
    from batchgen.model.grammar import Grammar


@dataclass(frozen=True)
class Rules:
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


class Picked(NamedTuple):
    tokens: Tensor  # [rows] int32
    logprobs: Tensor | None  # [rows] float32, under the model's own logits


class Picker:
    """A row's history holds the drafts before it, so it is right whenever they are accepted."""

    def __init__(self, stage: Stage, rules: Rules) -> None:
        self.rules = rules
        self.guide = None if rules.grammar is None else Guide(stage, rules.grammar)
        self._stage = stage
        self._penalties = shaping.Penalties(*vars(rules.penalties).values())
        self._ends = torch.tensor(rules.end_tokens, dtype=torch.int64, device=stage.device)

    def pick(self, given: Logits) -> Picked:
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
        return Picked(sampled, kernels.logprobs(raw, sampled) if rules.logprobs else None)
