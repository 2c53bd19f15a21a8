"""Decides how many passes a draft model gets: some, none, or a few to see whether it would pay."""

from collections import deque

import numpy as np
from numpy.typing import NDArray

from batchgen.engine.capacity import Capacity
from batchgen.engine.plan import NO_PASSES, Passes, Timing
from batchgen.engine.speculation.cost_model import CostModel, Load
from batchgen.engine.speculation.pricing import Demand, Outlook, Quote, best_proposals

DEPTHS = (1, 2, 3, 4, 6, 8)
REVIEW_STEPS = 8
KEPT_PROPOSALS = 128
# The gain that it takes to start the model, which then has to catch up.
STARTING_GAIN = 1.03

# Of all the time. Each probe that finds no gain lowers it.
PROBE_SHARE, LEAST_PROBE_SHARE, PROBE_FADING = 0.01, 0.0025, 0.8
PROBE_PROPOSALS = 16
PROBE_STEPS = 32
FEWEST_PROPOSALS, PLAIN_GAIN = 4, 1.3
# No probe is made while even a drafter that is right this often would not pay.
HOPED_CHANCE = 0.9


class DepthController:
    """A pass of the draft model is priced as a share of what the same pass costs the target.

    That share is `size` until it has been measured.
    """

    def __init__(self, capacity: Capacity, costs: CostModel, size: float) -> None:
        self._capacity = capacity
        self._costs = costs
        self._size = self._share = size
        self._depth = 0
        self._steps = 0
        # Recent slots' confidences, [drafters, drafts] each. The draft model is the last drafter.
        self._proposals: deque[NDArray[np.float32]] = deque(maxlen=KEPT_PROPOSALS)
        self._calibrated = False
        self._later_chance: float | None = None
        self._probe_steps, self._probe_share = 0, PROBE_SHARE
        self._credit: float | None = None  # seconds for probes; the first one is free

    def order(
        self, demand: Demand, quote: Quote, behind: NDArray[np.int32], reading: float
    ) -> Passes:
        """`behind` is how far the model lags in each decoding slot.

        `reading` is how many prompt tokens it would have to read for each new token.
        """
        if self._probe_steps:
            self._probe_steps -= 1
            if self._probe_steps and not self._probed_enough(demand, quote, reading):
                return self._probe(behind)
            self._probe_steps = self._steps = 0
            self._probe_share = max(PROBE_FADING * self._probe_share, LEAST_PROBE_SHARE)
        if self._steps % REVIEW_STEPS == 0:
            self._review(demand, quote, behind, reading)
        self._steps += 1
        if self._probe_steps:
            return self._probe(behind)
        return Passes(self._depth, self._capacity.slots, int(behind.sum()))

    def idle_order(self) -> Passes:
        """For a step in which nothing decodes yet."""
        return Passes(self._depth, self._capacity.slots, 0) if self._depth else NO_PASSES

    def update(
        self,
        passes: Passes,
        timing: Timing,
        context: float,  # of a decoding slot
        confidence: NDArray[np.float32],  # [slots, drafters, drafts]
    ) -> None:
        if self._credit is not None:
            spent = 0 if self._depth else timing.passes
            self._credit += self._probe_share * timing.target - spent
        if not timing.pass_loads:
            return
        priced = sum(self._price(tokens, rows, context) for tokens, rows in timing.pass_loads)
        # A stall, or a kernel's first launch, must not make the model look slow for long.
        self._share += 0.2 * (min(timing.passes / priced, 2 * self._share) - self._share)
        drafted = confidence[confidence[:, -1, 0] > 0][:KEPT_PROPOSALS]
        # The very first confidences are only priors.
        self._proposals.extend(drafted if self._calibrated else ())
        self._calibrated |= len(drafted) > 0
        if passes.depth > 1 and len(drafted):
            chain = drafted[:, -1, : passes.depth]
            chance = float(chain[:, 1:].sum() / chain[:, :-1].sum())
            before = self._later_chance or chance
            self._later_chance = before + 0.1 * (chance - before)

    def _probed_enough(self, demand: Demand, quote: Quote, reading: float) -> bool:
        """A plainly good model needn't wait for the whole probe."""
        if len(self._proposals) in range(FEWEST_PROPOSALS, PROBE_PROPOSALS):
            return self._best_as_seen(demand, quote, reading)[1] > PLAIN_GAIN
        return len(self._proposals) >= PROBE_PROPOSALS

    def _seen(self) -> NDArray[np.float32]:
        shape = (1, 1, self._capacity.drafts)
        return np.array(self._proposals) if self._proposals else np.zeros(shape, np.float32)

    def _best_as_seen(self, demand: Demand, quote: Quote, reading: float) -> tuple[int, float]:
        seen = self._seen()
        first = seen[:, -1, :1]
        later = self._later_chance or float(first.mean())
        return self._best(demand, quote, reading, seen, first, later, self._share)

    def _review(
        self, demand: Demand, quote: Quote, behind: NDArray[np.int32], reading: float
    ) -> None:
        depth, gain = self._best_as_seen(demand, quote, reading)
        self._depth = depth if gain > (1 if self._depth else STARTING_GAIN) else 0
        if self._depth:
            self._probe_share = PROBE_SHARE
            return

        probe, context = self._probe(behind), demand.decoding_context / demand.decoding
        steps = PROBE_PROPOSALS / probe.slots
        cost = self._price(probe.backlog, 0, context) + steps * self._price(1, 1, context)
        if self._credit is None or self._credit >= self._share * cost:
            hoped, share = np.float32(HOPED_CHANCE), min(self._share, self._size)
            _, gain = self._best(demand, quote, reading, self._seen(), hoped, hoped, share)
            if gain > STARTING_GAIN:
                self._probe_steps, self._credit, self._later_chance = PROBE_STEPS, 0.0, None
                self._proposals.clear()

    def _best(
        self,
        demand: Demand,
        quote: Quote,
        reading: float,
        seen: NDArray[np.float32],
        first: NDArray[np.float32] | np.float32,
        later: float | np.float32,
        share: float,
    ) -> tuple[int, float]:
        """The best depth, and its gain over none, for drafts with these chances."""
        slots, most = demand.decoding, self._capacity.step_tokens
        each_pass = share * self._price(slots, slots, demand.decoding_context / slots)
        each_token = share * reading * float(self._costs.of_tokens(most)) / most
        steps, confidence = np.arange(self._capacity.drafts), seen.copy()
        outlook, seconds = Outlook(1, len(seen) * len(steps)), {}
        for depth in (0, *(depth for depth in DEPTHS if depth <= len(steps))):
            confidence[:, -1] = first * later**steps * (steps < depth)
            outlook.add(best_proposals(confidence))
            seconds[depth] = quote.per_token(outlook, depth * each_pass).min()
        without = seconds.pop(0)
        depth = min(seconds, key=seconds.__getitem__)
        return depth, without / (seconds[depth] + each_token)

    def _probe(self, behind: NDArray[np.int32]) -> Passes:
        """One pass, for the few slots that are the cheapest to catch up with."""
        lags = np.sort(behind)[:PROBE_PROPOSALS].cumsum()
        slots = max(int((lags <= self._capacity.step_tokens // 16).sum()), 1)
        return Passes(1, slots, int(lags[slots - 1]))

    def _price(self, tokens: int, rows: int, context: float) -> float:
        return self._costs.of(Load(tokens, rows, int(rows * context), int(tokens * context)))
