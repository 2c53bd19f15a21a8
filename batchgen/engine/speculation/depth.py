"""The draft-depth controller: how many forward passes a drafter runs in each step, if any.

A paused drafter shows nothing of how good it is. So now and then it gets a probe: a few steps with
one pass for a few slots. Probes may take about 1% of the time, and less if they keep failing.
"""

from collections import deque

import numpy as np
from numpy.typing import NDArray

from batchgen.engine.capacity import Capacity
from batchgen.engine.load import Demand, Load, Progress
from batchgen.engine.plan import Passes, PassTiming
from batchgen.engine.speculation.cost_model import CostModel, Floats
from batchgen.engine.speculation.pricing import AcceptanceEstimate, DraftPrices, best_proposals

DEPTHS = (1, 2, 3, 4, 6, 8)
REVIEW_STEPS = 8
KEPT_PROPOSALS = 128
# The speed-up that it takes to start a paused drafter, which then has to catch up.
STARTING_GAIN = 1.03

# The share of the time that probes may take. Each probe multiplies it by the last number.
PROBE_SHARE, LEAST_PROBE_SHARE, PROBE_FADING = 0.01, 0.0025, 0.8
# A probe ends after this many proposals or steps.
PROBE_PROPOSALS, PROBE_STEPS = 16, 32
# It ends early if this many proposals already show this speed-up.
FEWEST_PROPOSALS, CLEAR_GAIN = 4, 1.3
# No probe is made while even a drafter that is right this often would not pay.
HOPED_CHANCE = 0.9


class DepthController:
    """Controls drafter number `index`. Its pass is priced as a share of the target's same pass.

    That share is `relative_cost` at first, and then follows the measured times.
    """

    def __init__(
        self,
        capacity: Capacity,
        costs: CostModel,
        relative_cost: float,
        index: int,
        max_depth: int | None = None,
    ) -> None:
        most = min(max_depth or capacity.drafts, capacity.drafts)
        self._depths = sorted({min(depth, most) for depth in DEPTHS})
        self._capacity, self._costs, self._index = capacity, costs, index
        self._first_guess = self._relative_cost = relative_cost
        self._depth = self._steps = 0
        self._prefill_ratio = 0.0  # earlier tokens that the drafter must read for each new one
        # The confidences, each [drafters, drafts], of recent slots that this drafter worked on.
        self._proposals: deque[NDArray[np.float32]] = deque(maxlen=KEPT_PROPOSALS)
        self._calibrated = False
        self._later_chance: float | None = None  # that a draft is right if the one before it is
        self._probe_steps, self._probe_share = 0, PROBE_SHARE
        self._credit: float | None = None  # seconds for probes; the first one is free

    def learned(self) -> Floats:
        return np.array([self._relative_cost, self._probe_share])

    def recall(self, learned: Floats) -> None:
        self._relative_cost, self._probe_share = learned.tolist()

    def review_prefill(self, behind: NDArray[np.int32], progress: Progress | None) -> None:
        """Estimate how much a drafter that catches up would read: now, or in the long run."""
        self._prefill_ratio = 0.0
        if progress is not None:
            remaining, now = max(progress.remaining, 1.0), int(behind[progress.running].sum())
            long_run = progress.prompt_tokens / (progress.generated + remaining) * progress.waiting
            self._prefill_ratio = max(now / remaining, long_run)

    def choose(
        self,
        demand: Demand,
        prices: DraftPrices | None,  # None if nothing decodes, or the step can't be priced yet
        behind: NDArray[np.int32],  # [decoding slots]: tokens that the drafter has yet to read
    ) -> Passes:
        if prices is None:
            return Passes(self._depth, self._capacity.slots, 0)
        if self._probe_steps:
            self._probe_steps -= 1
            if self._probe_steps and not self._probed_enough(demand, prices):
                return self._probe(behind)
            self._probe_steps = self._steps = 0
            self._probe_share = max(PROBE_FADING * self._probe_share, LEAST_PROBE_SHARE)
        if self._steps % REVIEW_STEPS == 0:
            self._review(demand, prices, behind)
        self._steps += 1
        if self._probe_steps:
            return self._probe(behind)
        return Passes(self._depth, self._capacity.slots, int(behind.sum()))

    def update(
        self,
        depth: int,
        timing: PassTiming,
        target_seconds: float,
        context: float,  # the mean length of a decoding slot
        confidence: NDArray[np.float32],  # [slots, drafters, drafts]
    ) -> None:
        """Learn from a step in which the drafter was given `depth` passes."""
        if self._credit is not None:
            spent = 0 if self._depth else timing.seconds
            self._credit += self._probe_share * target_seconds - spent
        if not timing.sizes:
            return
        priced = sum(self._price(tokens, logits, context) for tokens, logits in timing.sizes)
        if priced:  # An early fit can price a small pass at nothing.
            # A stall, or a kernel's first launch, must not make the drafter look slow for long.
            measured = min(timing.seconds / priced, 2 * self._relative_cost)
            self._relative_cost += 0.2 * (measured - self._relative_cost)
        drafted = confidence[confidence[:, self._index, 0] > 0][:KEPT_PROPOSALS]
        # The very first confidences are only priors.
        self._proposals.extend(drafted if self._calibrated else ())
        self._calibrated |= len(drafted) > 0
        if depth > 1 and len(drafted):
            chain = drafted[:, self._index, :depth]
            chance = float(chain[:, 1:].sum() / chain[:, :-1].sum())
            before = self._later_chance or chance
            self._later_chance = before + 0.1 * (chance - before)

    def _probed_enough(self, demand: Demand, prices: DraftPrices) -> bool:
        if len(self._proposals) in range(FEWEST_PROPOSALS, PROBE_PROPOSALS):
            return self._best_as_seen(demand, prices)[1] > CLEAR_GAIN
        return len(self._proposals) >= PROBE_PROPOSALS

    def _seen(self) -> NDArray[np.float32]:  # [proposals, drafters, drafts]
        shape = (1, self._index + 1, self._capacity.drafts)
        return np.array(self._proposals) if self._proposals else np.zeros(shape, np.float32)

    def _best_as_seen(self, demand: Demand, prices: DraftPrices) -> tuple[int, float]:
        seen = self._seen()
        first = seen[:, self._index, :1]
        later = self._later_chance or float(first.mean())
        return self._best(demand, prices, seen, first, later, self._relative_cost)

    def _review(self, demand: Demand, prices: DraftPrices, behind: NDArray[np.int32]) -> None:
        """Set the depth. If that pauses the drafter, start a probe if one is affordable."""
        depth, gain = self._best_as_seen(demand, prices)
        self._depth = depth if gain > (1 if self._depth else STARTING_GAIN) else 0
        if self._depth:
            self._probe_share = PROBE_SHARE
            return

        probe, context = self._probe(behind), demand.decoding_context / demand.decoding
        steps = PROBE_PROPOSALS / probe.slots
        cost = self._price(probe.backlog, 0, context) + steps * self._price(1, 1, context)
        if self._credit is None or self._credit >= self._relative_cost * cost:
            hoped, cheapest = np.float32(HOPED_CHANCE), min(self._relative_cost, self._first_guess)
            _, gain = self._best(demand, prices, self._seen(), hoped, hoped, cheapest)
            if gain > STARTING_GAIN:
                self._probe_steps, self._credit, self._later_chance = PROBE_STEPS, 0.0, None
                self._proposals.clear()

    def _best(
        self,
        demand: Demand,
        prices: DraftPrices,
        seen: NDArray[np.float32],  # gives the other drafters' confidences
        first: NDArray[np.float32] | np.float32,  # the chance of this drafter's first draft
        later: float | np.float32,  # that of each later one, if those before it are right
        relative_cost: float,
    ) -> tuple[int, float]:
        """The best depth, and its speed-up over a depth of zero."""
        slots, most = demand.decoding, self._capacity.step_tokens
        each_pass = relative_cost * self._price(slots, slots, demand.decoding_context / slots)
        each_token = relative_cost * self._prefill_ratio * float(self._costs.of_tokens(most)) / most
        steps, confidence = np.arange(self._capacity.drafts), seen.copy()
        acceptance, seconds = AcceptanceEstimate(1, len(seen) * len(steps)), {}
        for depth in (0, *self._depths):
            confidence[:, self._index] = first * later**steps * (steps < depth)
            acceptance.add(best_proposals(confidence))
            seconds[depth] = prices.per_token(acceptance, depth * each_pass).min()
        without = seconds.pop(0)
        depth = min(seconds, key=seconds.__getitem__)
        return depth, without / (seconds[depth] + each_token)

    def _probe(self, behind: NDArray[np.int32]) -> Passes:
        """One pass, for the few slots that are the cheapest to catch up with."""
        lags = np.sort(behind)[:PROBE_PROPOSALS].cumsum()
        slots = max(int((lags <= self._capacity.step_tokens // 16).sum()), 1)
        return Passes(1, slots, int(lags[slots - 1]))

    def _price(self, tokens: int, logits: int, context: float) -> float:
        """The seconds that the target would take for such a pass."""
        return self._costs.of(Load(tokens, logits, int(logits * context), int(tokens * context)))
