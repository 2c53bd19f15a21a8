"""What one step would cost, and yield, with each number of drafts."""

import numpy as np
from numpy.typing import NDArray

from batchgen.engine.load import Demand
from batchgen.engine.speculation.cost_model import CostModel, Floats

# The totals of drafts that are compared: every one up to 16, and then steps of a tenth.
TOTALS = np.unique(np.concatenate([np.arange(16), np.rint(16 * 1.1 ** np.arange(100))])).astype(int)
# The fit can't tell a very low price from none. So a draft that enlarges a step costs at least this
# share of an ordinary token, and needs that chance of acceptance to pay.
LEAST_CHANCE = 0.01
# A draining batch takes as many steps as its slowest request, which gets the fewest drafts. So an
# accepted draft saves only this much of its share of what a step costs at any size. It saves
# more if every request has about the same drafts.
SLOWEST_GAIN, EVEN_SLOWEST_GAIN = 0.5, 0.9

Padded = NDArray[np.int64]  # the size class of each count


class AcceptanceEstimate:
    """Predicts from recent steps how many of the n most confident drafts are accepted."""

    def __init__(self, steps: int, most_drafts: int) -> None:
        # Entry [step, n] is the sum of that step's n highest confidences.
        self._sums = np.zeros((steps, most_drafts + 2))
        self._starts = np.arange(steps)[:, None] * self._sums.shape[1]  # in the flattened sums
        self._drafts, self._slots = np.zeros((steps, 1)), np.ones((steps, 1))
        self.steps = 0  # that have been added

    def add(
        self,
        confidence: NDArray[np.float32],  # [slots, drafts], of a sample of the slots
    ) -> None:
        """Record a step's confidences, in place of the oldest step's."""
        step, ranked = self.steps % len(self._sums), np.sort(confidence[confidence > 0])[::-1]
        ranked.astype(float).cumsum(out=self._sums[step, 1 : len(ranked) + 1])
        self._drafts[step], self._slots[step] = len(ranked), len(confidence)
        self.steps += 1

    def accepted(self, totals: NDArray[np.int64], slots: int) -> Floats:
        """The accepted drafts for each total, in a batch of `slots` slots like those recorded."""
        share = slots / self._slots
        drafts = np.minimum(totals / share, self._drafts)
        # Interpolate, since a total may come to a fraction of a draft in the sample.
        whole = drafts.astype(int)
        below, above = (self._sums.take(whole + self._starts + n) for n in (0, 1))
        each_step = below + (drafts - whole) * (above - below)
        return share[:, 0] @ each_step / min(self.steps, len(self._sums))


class DraftPrices:
    """What decoding costs in one step: `plain` seconds, plus `extra` for each of `totals` drafts.

    Prompt tokens are not part of that, so their marginal cost is taken off the step's.
    """

    def __init__(self, costs: CostModel, padded: Padded, demand: Demand, most: int) -> None:
        tokens, slots, context = demand.load.tokens, demand.decoding, demand.decoding_context
        totals = np.minimum(TOTALS[: TOTALS.searchsorted(most) + 1], most)
        logits = demand.load.logits
        # What each total of drafts brings the step's tokens and logits to, with their padding.
        tokens_with, logits_with = padded[tokens:], padded[logits:]
        # A step is padded to its size class anyway, so the drafts that fill one are free,
        # unless they activate more experts.
        if not (demand.crowded or costs.expert_share):
            filling = np.minimum(tokens_with[totals] - tokens, logits_with[totals] - logits)
            totals = np.minimum(filling, most)
        self.totals, self._slots, self._fixed = totals, slots, 0.0

        if demand.crowded:
            curve = (tokens + totals) * costs.token_in_full_step
            decoding = slots * costs.token_in_full_step
        else:
            curve = costs.of_tokens(tokens_with[totals])
            alone, lower, here = costs.of_tokens([padded[slots], 0.8 * tokens, tokens]).tolist()
            slope = (here - lower) / (0.2 * tokens)
            decoding = min(max(curve[0] - (tokens - slots) * slope, slots * slope), alone)
            self._fixed = max(decoding - slots * slope, 0.0) * (demand.draining and slots > 1)
            if costs.expert_share:
                decoding += costs.of_experts(slots)
                curve += costs.of_experts(tokens + totals)
        self.token_seconds = float(decoding) / slots  # in the layers alone
        self.plain = float(decoding) + costs.of_rest(slots, context + demand.state_context, context)
        extra = curve - curve[0] + (logits_with[totals] - logits_with[0]) * costs.of_rest(1, 0, 0)
        extra += totals * costs.of_rest(0, 0, context / slots)
        self.extra = np.maximum(extra, (totals - totals[0]) * (LEAST_CHANCE * self.plain / slots))

    def per_token(
        self,
        acceptance: AcceptanceEstimate,
        drafting: float = 0.0,
        discount: float = 1.0,
        even: bool = False,
    ) -> Floats:
        """The expected seconds for each new token, at each total of drafts."""
        accepted = acceptance.accepted(self.totals, self._slots)
        scaling = self.plain - self._fixed + drafting + discount * self.extra
        fixed = self._fixed / (
            self._slots + (EVEN_SLOWEST_GAIN if even else SLOWEST_GAIN) * accepted
        )
        return scaling / (self._slots + accepted) + fixed


def best_proposals(
    confidence: NDArray[np.float32],  # [slots, drafters, drafts]
) -> NDArray[np.float32]:  # [slots, drafts]
    """Each slot's proposal with the most expected tokens, which the device also chooses."""
    if confidence.shape[1] == 1:
        return confidence[:, 0]
    return confidence[np.arange(len(confidence)), confidence.sum(2).argmax(1)]
