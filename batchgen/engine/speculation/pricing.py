"""What one step would cost, and yield, with each number of drafts."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from batchgen.engine.speculation.cost_model import CostModel, Floats, Load

# The totals of drafts that are compared: every one up to 16, and then steps of a tenth.
TOTALS = np.unique(np.concatenate([np.arange(16), np.rint(16 * 1.1 ** np.arange(100))])).astype(int)
# The fit can't tell a very low price from none, so a draft needs this chance to enlarge a step.
LEAST_CHANCE = 0.01

Padded = NDArray[np.int64]  # at each count of tokens or rows, its size class


class Demand(NamedTuple):
    """A step before its drafts are chosen."""

    load: Load
    decoding: int  # slots
    decoding_context: int
    crowded: bool  # Whether each draft pushes a prompt token into a later step.


class Outlook:
    """How many of the best drafts will be accepted, as a mean over the last few steps' drafts."""

    def __init__(self, steps: int, most_drafts: int) -> None:
        # For each step, the sum of its n highest confidences at n, up to its number of drafts.
        self._sums = np.zeros((steps, most_drafts + 2))
        self._starts = np.arange(steps)[:, None] * self._sums.shape[1]  # of its rows, flattened
        self._drafts, self._slots = np.zeros((steps, 1)), np.ones((steps, 1))
        self.steps = 0  # that have been added

    def add(
        self,
        confidence: NDArray[np.float32],  # [slots, drafts], of a sample of the slots
    ) -> None:
        """Take in a step's drafts, in place of the oldest step's."""
        step, ranked = self.steps % len(self._sums), np.sort(confidence[confidence > 0])[::-1]
        ranked.astype(float).cumsum(out=self._sums[step, 1 : len(ranked) + 1])
        self._drafts[step], self._slots[step] = len(ranked), len(confidence)
        self.steps += 1

    def accepted(self, totals: NDArray[np.int64], slots: int) -> Floats:
        """For each total of drafts, given to `slots` slots that are like those seen."""
        share = slots / self._slots
        drafts = np.minimum(totals / share, self._drafts)
        # Interpolate, since a total may come to a fraction of a draft in the sample.
        whole = drafts.astype(int)
        below, above = (self._sums.take(whole + self._starts + n) for n in (0, 1))
        each_step = below + (drafts - whole) * (above - below)
        return share[:, 0] @ each_step / min(self.steps, len(self._sums))


class Quote:
    """Seconds of decoding for each total of drafts. Prompt tokens are left out at their margin."""

    def __init__(self, costs: CostModel, padded: Padded, demand: Demand, most: int) -> None:
        tokens, slots, context = demand.load.tokens, demand.decoding, demand.decoding_context
        totals, rows = np.minimum(TOTALS[: TOTALS.searchsorted(most) + 1], most), demand.load.rows
        # What each total of drafts brings the step's tokens and rows to, with their padding.
        tokens_with, rows_with = padded[tokens:], padded[rows:]
        # A step is padded to its size class anyway, so the drafts that fill one are free,
        # unless they wake experts.
        if not (demand.crowded or costs.expert_share):
            filling = np.minimum(tokens_with[totals] - tokens, rows_with[totals] - rows)
            totals = np.minimum(filling, most)
        self.totals, self._slots = totals, slots

        if demand.crowded:
            curve = (tokens + totals) * costs.of_share
            decoding = slots * costs.of_share
        else:
            curve = costs.of_tokens(tokens_with[totals])
            alone, lower, here = costs.of_tokens([padded[slots], 0.8 * tokens, tokens]).tolist()
            slope = (here - lower) / (0.2 * tokens)
            decoding = min(max(curve[0] - (tokens - slots) * slope, slots * slope), alone)
            if costs.expert_share:
                decoding += costs.of_experts(slots)
                curve += costs.of_experts(tokens + totals)
        self.token_seconds = float(decoding) / slots  # in the layers alone
        self.plain = float(decoding) + costs.of_rest(slots, context, context)
        extra = curve - curve[0] + (rows_with[totals] - rows_with[0]) * costs.of_rest(1, 0, 0)
        extra += totals * costs.of_rest(0, 0, context / slots)
        self.extra = np.maximum(extra, (totals - totals[0]) * (LEAST_CHANCE * self.plain / slots))

    def per_token(self, outlook: Outlook, drafting: float = 0.0, discount: float = 1.0) -> Floats:
        """Expected seconds a new token, for each total."""
        accepted = outlook.accepted(self.totals, self._slots)
        return (self.plain + drafting + discount * self.extra) / (self._slots + accepted)


def best_proposals(
    confidence: NDArray[np.float32],  # [slots, drafters, drafts]
) -> NDArray[np.float32]:  # [slots, drafts]
    """As the device chooses: the proposal with the most expected tokens."""
    if confidence.shape[1] == 1:
        return confidence[:, 0]
    return confidence[np.arange(len(confidence)), confidence.sum(2).argmax(1)]
