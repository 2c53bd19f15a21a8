"""The controller of self-drafting: how many passes, on what share of the KV, for how many slots.

A sparse pass is the target's own, so its time also goes into the cost model. It has the tokens of a
step and little of the context, which is what tells their prices apart.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from batchgen.engine.capacity import Capacity
from batchgen.engine.load import Demand, Load
from batchgen.engine.plan import Passes, PassTiming
from batchgen.engine.speculation.cost_model import CostModel, Floats
from batchgen.engine.speculation.depth import REVIEW_STEPS, STARTING_GAIN
from batchgen.engine.speculation.pricing import AcceptanceEstimate, DraftPrices, best_proposals

# Below this mean context, the few pages that are always read are too large a share to pay.
LEAST_CONTEXT = 1024
DEPTHS = (1, 2, 3, 4, 5, 6, 8)
PERCENTS = (3, 5, 8, 12, 18, 27)
SLOT_SHARES = (0.25, 0.5, 0.75, 1.0)
# The prior for how often a draft is wrong: this, over the square root of the percent. At each
# percent it is worth so many drafts, and the counts fade over so many.
PRIOR_MISSES, PRIOR_DRAFTS, MEMORY_DRAFTS = 0.33, 300, 30_000
# In one review of this many it takes a neighbouring percent, whose misses it may not know.
EXPLORE_REVIEWS = 8
# Drafts that are priced too high are never verified, so their price would stay. A probe is a step
# with deeper drafts than seem to pay, all verified. What probes are expected to lose, and at least
# the second share of their own time, may add up to half a step and the first share of the job.
PROBE_SHARE, LEAST_PROBE_LOSS = 0.005, 0.05
PROBE_DEPTH = 2  # while it is paused
KEPT_SLOTS = 64


class Choice(NamedTuple):
    depth: int = 3
    percent: int = 8
    slot_share: float = 1.0


NO_PASSES = Passes(0, 0, 0)


class SparsityController:
    """Controls drafter number `index`."""

    def __init__(self, capacity: Capacity, costs: CostModel, index: int) -> None:
        self._capacity, self._costs, self._index = capacity, costs, index
        self._choice, self.running, self._steps = Choice(), False, 0
        self._debt = self._probe_loss = 0.0  # in seconds
        self.probed_drafts = 0  # those of the latest choice, if it is a probe
        self._correction: float | None = None  # a pass's measured time over its price
        # Recent slots' confidences, [slots, drafters, drafts], with zeros for its own.
        self._rivals = np.zeros((0, index + 1, capacity.drafts), np.float32)
        # At each percent, the drafts that were verified after right ones, and the wrong among them.
        self.tries, self.misses = np.zeros((2, len(PERCENTS)))
        self._drafted_at = 0  # the percent of the drafts that the next result verifies

    def learned(self) -> Floats:
        return np.concatenate([[self._correction or 0], self.tries, self.misses])

    def recall(self, learned: Floats) -> None:
        self._correction = float(learned[0]) or None
        self.tries, self.misses = learned[1:].reshape(2, -1).copy()

    def choose(self, demand: Demand, prices: DraftPrices | None, most: int) -> Passes:
        """`most` is the step's limit on a slot's drafts."""
        self.probed_drafts = 0
        if self._capacity.fixed_drafts:
            return Passes(most, self._capacity.slots, 0, kv_percent=Choice().percent)
        if prices is None or demand.decoding_context < LEAST_CONTEXT * demand.decoding:
            return NO_PASSES
        if self._correction is not None:
            if self._steps % REVIEW_STEPS == 0:
                self._review(demand, prices, most)
            self._steps += 1
        depth, percent, slot_share = self._choice
        loss = self._probe_loss or prices.plain / 2
        if self._debt == 0 or self._debt + loss <= prices.plain / 2:
            self._debt += loss
            depth = min(self._probe().depth, most)
            self.probed_drafts = depth * demand.decoding
            return Passes(depth, demand.decoding, 0, kv_percent=percent)
        if not self.running:
            return NO_PASSES
        slots = math.ceil(slot_share * demand.decoding)
        return Passes(min(depth, most), slots, 0, kv_percent=self._explored(percent))

    def update(
        self,
        passes: Passes | None,
        timing: PassTiming,
        target_seconds: float,
        context: float,  # the mean length of a decoding slot
        confidence: NDArray[np.float32],  # [slots, drafters, drafts]
        verified: NDArray[np.int32],  # for each slot that verified this drafter's drafts
        accepted: NDArray[np.int32],
    ) -> None:
        self._debt = max(self._debt - PROBE_SHARE * target_seconds, 0.0)
        if self._drafted_at and len(verified):
            wrong, place = np.count_nonzero(accepted < verified), PERCENTS.index(self._drafted_at)
            tried = accepted.sum() + wrong
            for counts, new in ((self.tries, tried), (self.misses, wrong)):
                counts *= math.exp(-tried / MEMORY_DRAFTS)
                counts[place] += new
        self._drafted_at = passes.kv_percent if passes else 0
        if context >= LEAST_CONTEXT:
            new = confidence[:: len(confidence) // KEPT_SLOTS + 1]
            self._rivals = np.concatenate([new, self._rivals])[:KEPT_SLOTS]
            self._rivals[:, self._index] = 0
        if passes and timing.sizes and context:
            rows = round(np.mean([rows for _, rows in timing.sizes]))
            load, seconds = self._load(rows, context, passes.kv_percent), timing.seconds
            self._costs.observe(load, seconds / len(timing.sizes))
            ratio = seconds / max(len(timing.sizes) * self._costs.of(load), seconds / 2)
            before = self._correction or 1.0
            self._correction = before + 0.2 * (ratio - before)

    def chances(self) -> dict[int, float]:
        """At each percent, how often a draft is right if those before it are."""
        prior = PRIOR_MISSES / np.sqrt(PERCENTS)
        # What any percent shows of this model and text also moves the others.
        scale = (self.misses.sum() + PRIOR_MISSES * 10) / (self.tries @ prior + PRIOR_MISSES * 10)
        misses = (self.misses + PRIOR_DRAFTS * scale * prior) / (self.tries + PRIOR_DRAFTS)
        return dict(zip(PERCENTS, (1 - misses.clip(0, 1)).tolist(), strict=True))

    def _review(self, demand: Demand, prices: DraftPrices, most: int) -> None:
        """Improve each part of the choice in turn, and run it if it beats a pause."""
        rivals, chances, steps = self._rivals, self.chances(), np.arange(self._capacity.drafts)
        if not len(rivals):
            return
        best = best_proposals(rivals)
        best = best[best.sum(1).argsort(kind="stable")]
        acceptance, context = AcceptanceEstimate(1, best.size), demand.decoding_context
        context //= demand.decoding

        def by_total(choice: Choice) -> Floats:
            depth, percent, slot_share = choice
            own = chances[percent] ** (steps + 1) * (steps < min(depth, most))
            served = np.arange(len(best)) < slot_share * len(best)
            taken = served & (best.sum(1) < own.sum())
            acceptance.add(np.where(taken[:, None], own, best).astype(np.float32))
            rows = int(self._capacity.padded(math.ceil(slot_share * demand.decoding)))
            each = (self._correction or 1) * self._costs.of(self._load(rows, context, percent))
            even = depth > 0 and slot_share == 1
            return prices.per_token(acceptance, min(depth, most) * each, even=even)

        def token_seconds(choice: Choice) -> float:
            return float(by_total(choice).min())

        choice = min((self._choice._replace(depth=each) for each in DEPTHS), key=token_seconds)
        choice = min((choice._replace(percent=each) for each in PERCENTS), key=token_seconds)
        choice = min((choice._replace(slot_share=each) for each in SLOT_SHARES), key=token_seconds)
        self._choice = choice
        paused, best_seconds = token_seconds(choice._replace(depth=0)), token_seconds(choice)
        self.running = paused / best_seconds > (1 if self.running else STARTING_GAIN)

        probe = self._probe()
        total = prices.totals.searchsorted(probe.depth * demand.decoding)
        probing = float(by_total(probe)[min(total, len(prices.totals) - 1)])
        tokens = demand.decoding * (chances[probe.percent] ** np.arange(probe.depth + 1)).sum()
        loss = max(probing - min(paused, best_seconds), LEAST_PROBE_LOSS * probing)
        self._probe_loss = float(tokens * loss)

    def _probe(self) -> Choice:
        return Choice(self._choice.depth + 1 if self.running else PROBE_DEPTH, self._choice.percent)

    def _explored(self, percent: int) -> int:
        turn, review = divmod((self._steps - 1) // REVIEW_STEPS, EXPLORE_REVIEWS)
        place = PERCENTS.index(percent) + (review == EXPLORE_REVIEWS - 1) * (-1) ** turn
        return PERCENTS[min(max(place, 0), len(PERCENTS) - 1)]

    def _load(self, rows: int, context: float, percent: int) -> Load:
        most = self._capacity.kept_pages * self._capacity.page_size
        read = int(rows * min(context * percent / 100, most))
        return Load(rows, rows, read, read, routed=rows)
