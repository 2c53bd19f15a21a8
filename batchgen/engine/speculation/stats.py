"""Statistics on speculation: acceptance by drafter and position, and the estimated speed-up."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from batchgen.engine.load import Demand, Load
from batchgen.engine.speculation.cost_model import MEMORY_STEPS, CostModel


@dataclass
class DraftStats:
    """Totals for `status`. They include the few tokens that are later trimmed at a stop string."""

    # For each drafter, [verified, accepted] at each position.
    drafts: dict[str, list[list[int]]] = field(default_factory=dict)
    slot_steps: int = 0  # how often a request got tokens from a step
    seconds: float = 0.0
    plain_seconds: float = 0.0  # the cost model's estimate for the same tokens without drafts

    @classmethod
    def total(cls, records: Iterable["DraftStats"]) -> Self:
        total = cls()
        for record in records:
            total.slot_steps += record.slot_steps
            total.seconds += record.seconds
            total.plain_seconds += record.plain_seconds
            for name, counts in record.drafts.items():
                _add_counts(total.drafts.setdefault(name, []), counts)
        return total

    def summary(self) -> dict[str, Any] | None:
        """None if nothing ran with drafters."""
        if not self.slot_steps:
            return None
        positions: list[list[int]] = []
        for counts in self.drafts.values():
            _add_counts(positions, counts)
        return {
            "tokens_per_step": 1 + sum(accepted for _, accepted in positions) / self.slot_steps,
            "estimated_gain": self.plain_seconds / self.seconds,
            "by_drafter": {name: _named(np.sum(c, 0)) for name, c in self.drafts.items()},
            "by_position": [_named(counts) for counts in positions if counts[0]],
        }


class DraftRuns:
    """Counts each drafter's runs of drafts by their length, as verified and as accepted."""

    def __init__(self, names: Sequence[str], positions: int) -> None:
        self.slot_steps = 0
        self._names, self._lengths = names, positions + 1
        self._verified = np.zeros(len(names) * self._lengths, np.int64)
        self._accepted = np.zeros_like(self._verified)

    def add(
        self, source: NDArray[np.int32], verified: NDArray[np.int32], accepted: NDArray[np.int32]
    ) -> None:
        """Count one step. Each array has an entry for each slot that got a token."""
        self.slot_steps += len(source)
        first = source * self._lengths
        self._verified += np.bincount(first + verified, minlength=len(self._verified))
        self._accepted += np.bincount(first + accepted, minlength=len(self._accepted))

    def by_position(self) -> dict[str, list[list[int]]]:
        """In the form of `DraftStats.drafts`. A run of n drafts counts at positions 1 to n."""
        runs = np.stack([self._verified, self._accepted], 1).reshape(-1, self._lengths, 2)
        reached = runs[:, :0:-1].cumsum(1)[:, ::-1]
        return dict(zip(self._names, reached.tolist(), strict=True))


def _add_counts(total: list[list[int]], counts: list[list[int]]) -> None:
    total += [[0, 0] for _ in range(len(counts) - len(total))]
    for sums, (verified, accepted) in zip(total, counts, strict=False):
        sums[0] += verified
        sums[1] += accepted


def _named(counts: Sequence[int]) -> dict[str, int]:
    return {"draft_tokens": int(counts[0]), "accepted_tokens": int(counts[1])}


class BaselineTime:
    """Estimates how long the same tokens would have taken without drafts.

    Logit rows, context and pairs rise together as a batch fills, so the cost model's first prices
    for them are poor. What drafts save of them is therefore kept as counts, and turned into seconds
    gradually, at later prices.
    """

    def __init__(self, costs: CostModel) -> None:
        self._costs = costs
        self._settled = 0.0
        self._saved = (0.0, 0.0, 0.0)  # logits, context and pairs

    @property
    def seconds(self) -> float:
        return self._settled + self._costs.of_rest(*self._saved)

    def add(
        self,
        seconds: float,
        demand: Demand,
        load: Load,  # as it ran
        plain: Load,  # the same step without drafts
        accepted: int,
        token_seconds: float,  # what the layers take for a new token without drafts
    ) -> None:
        costs, context = self._costs, demand.decoding_context / max(demand.decoding, 1)
        if demand.crowded:
            spent = (load.tokens - demand.load.tokens) * costs.token_in_full_step
        else:
            spent = costs.of_layers(load) - costs.of_layers(plain)
        logits, read, pairs = self._saved
        logits += accepted - (load.logits - plain.logits)
        read += accepted * context
        pairs += accepted * context - (load.pairs - plain.pairs)
        settling = logits / MEMORY_STEPS, read / MEMORY_STEPS, pairs / MEMORY_STEPS
        self._saved = logits - settling[0], read - settling[1], pairs - settling[2]
        self._settled += seconds - spent + accepted * token_seconds + costs.of_rest(*settling)
