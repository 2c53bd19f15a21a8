"""From logits to tokens: penalties, the minimum length, a grammar, the draw and its logprob."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from batchgen.config import Penalties
from batchgen.device.batch import Ragged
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


class Picker:
    """A row's history holds the drafts before it, so it is right whenever they are accepted."""

    def __init__(self, stage: Stage, rules: Rules) -> None:
        shape = (stage.capacity.slots, stage.capacity.drafts + 1)
        self.rules = rules
        self.guide = None if rules.grammar is None else Guide(stage, rules.grammar)
        self.logprobs = stage.buffers.zeros(*shape, dtype=torch.float32) if rules.logprobs else None
        self._stage = stage
        self._penalties = shaping.Penalties(*vars(rules.penalties).values())
        self._ends = torch.tensor(rules.end_tokens, dtype=torch.int64, device=stage.device)

    def pick(
        self,
        raw: Tensor,  # [rows, vocab]
        rows: Ragged,
    ) -> Tensor:  # [rows] int32
        state, kernels, rules = self._stage.slots, self._stage.kernels, self.rules
        positions = (state.length - state.prompt_length)[rows.slots] + rows.offsets
        logits = raw
        if rules.penalties != Penalties():
            starts = state.prompt_length[rows.slots].long()
            logits = kernels.penalize(
                raw, state.tokens, rows.slots, starts, starts + positions, self._penalties
            )
        elif rules.logprobs and (rules.min_tokens or self.guide):
            logits = raw.clone()
        if rules.min_tokens and rules.end_tokens:
            early, ends = positions[:, None] < rules.min_tokens, self._ends.expand(len(raw), -1)
            logits.scatter_(1, ends, logits.gather(1, ends).masked_fill(early, -torch.inf))
        if self.guide is not None:
            kernels.restrict(logits, self.guide.allowed)
        sampled = kernels.sample(logits, rows.slots, positions, state.sampling)

        if self.logprobs is not None:
            all_tokens = raw.log_softmax(1, dtype=torch.float32)
            drawn = all_tokens.gather(1, sampled.clamp(min=0).long()[:, None])[:, 0]
            steps = torch.arange(self.logprobs.shape[1], device=raw.device)
            self.logprobs.copy_(drawn[(rows.start[:-1, None] + steps).clamp(max=len(drawn) - 1)])
        return sampled
