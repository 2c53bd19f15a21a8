"""What one step would cost, and yield, with each number of drafts."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from batchgen.engine.capacity import Capacity
from batchgen.engine.costs import Floats, Load, StepCosts

# The totals of drafts that are compared: every one up to 16, and then steps of a tenth.
TOTALS = np.unique(np.concatenate([np.arange(16), np.rint(16 * 1.1 ** np.arange(100))])).astype(int)
# The fit can't tell a very low price from none, so a draft needs this chance to enlarge a step.
LEAST_CHANCE = 0.01


class Demand(NamedTuple):
    """A step before its drafts are chosen."""

    load: Load
    decoding: int  # slots
    decoding_context: int
    crowded: bool  # Whether each draft pushes a prompt token into a later step.


class Outlook:
    """How many of the best drafts of some slots will be accepted."""

    def __init__(
        self,
        confidence: NDArray[np.float32],  # [slots, drafts]
    ) -> None:
        ranked = np.sort(confidence[confidence > 0])[::-1]
        self._slots = max(len(confidence), 1)
        self._accepted = np.concatenate([[0], ranked.cumsum(dtype=float)])

    def accepted(self, totals: NDArray[np.int64], slots: int) -> Floats:
        """For `slots` slots that are like these."""
        share = slots / self._slots
        return share * np.interp(totals / share, np.arange(len(self._accepted)), self._accepted)


class Quote:
    """Seconds of decoding for each total of drafts. Prompt tokens are left out at their margin."""

    def __init__(self, costs: StepCosts, capacity: Capacity, demand: Demand, most: int) -> None:
        tokens, slots, context = demand.load.tokens, demand.decoding, demand.decoding_context
        # A step is padded to its size class anyway, so the drafts that fill one are free,
        # unless they wake experts.
        totals = np.minimum(TOTALS[: TOTALS.searchsorted(most) + 1], most)
        rows = demand.load.rows
        filling = np.minimum(*(capacity.padded(size + totals) - size for size in (tokens, rows)))
        self.totals = (
            totals if demand.crowded or capacity.expert_share else np.minimum(filling, most)
        )
        self._slots = slots

        if demand.crowded:
            curve = (tokens + self.totals) * costs.of_share
            decoding = slots * costs.of_share
        else:
            curve = costs.of_tokens(capacity.padded(tokens + self.totals))
            sizes = [int(capacity.padded(slots)), 0.8 * tokens, tokens]
            alone, lower, here = costs.of_tokens(sizes)
            slope = (here - lower) / (0.2 * tokens)
            decoding = min(max(curve[0] - (tokens - slots) * slope, slots * slope), alone)
            decoding += costs.of_experts(slots)
            curve += costs.of_experts(tokens + self.totals)
        self.token_seconds = float(decoding) / slots  # in the layers alone
        self.plain = decoding + costs.of_rest(slots, context, context)
        more_rows = capacity.padded(rows + self.totals) - capacity.padded(rows)
        self.extra = curve - curve[0] + more_rows * costs.of_rest(1, 0, 0)
        self.extra += self.totals * costs.of_rest(0, 0, context / slots)
        least = (self.totals - self.totals[0]) * LEAST_CHANCE * self.plain / slots
        self.extra = np.maximum(self.extra, least)

    def per_token(
        self, outlooks: Sequence[Outlook], drafting: float = 0.0, discount: float = 1.0
    ) -> Floats:
        """Expected seconds a new token, for each total."""
        accepted = sum(o.accepted(self.totals, self._slots) for o in outlooks) / len(outlooks)
        return (self.plain + drafting + discount * self.extra) / (self._slots + accepted)


def best_proposals(
    confidence: NDArray[np.float32],  # [slots, drafters, drafts]
) -> NDArray[np.float32]:  # [slots, drafts]
    """As the device chooses: the proposal with the most expected tokens."""
    return confidence[np.arange(len(confidence)), confidence.sum(2).argmax(1)]
