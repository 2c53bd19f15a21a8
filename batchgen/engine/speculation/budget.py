"""Decides, step by step, how many drafts are worth verifying and whether a draft model runs."""

from collections import deque
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from batchgen.engine.capacity import Capacity
from batchgen.engine.plan import NO_PASSES, Drafters, Passes, StepResult
from batchgen.engine.speculation.cost_model import CostModel, Load
from batchgen.engine.speculation.depth import DepthController
from batchgen.engine.speculation.pricing import Demand, Outlook, Quote, best_proposals
from batchgen.engine.speculation.stats import DraftRuns, DraftStats, PlainTime

# A step that is planned ahead has drafts that the host has yet to see. It expects those of the
# last few steps.
OUTLOOK_STEPS = 8
OUTLOOK_SLOTS = 256
# Now and then drafts are taken at half price, so that a price that is too high gets corrected.
EXPLORE_STEPS = 32


class Order(NamedTuple):
    drafts: int
    passes: Passes


class Planned(NamedTuple):
    demand: Demand
    order: Order
    token_seconds: float  # what the layers take for a new token without drafts


class Budget:
    def __init__(self, capacity: Capacity, drafters: Drafters, lead: int) -> None:
        self.drafters = drafters
        self._runs = DraftRuns(drafters.names, capacity.drafts)
        self._seconds = 0.0
        self._capacity = capacity
        self._lead = lead
        # A table is quicker than a search. A full step is quoted with up to as many drafts again.
        self._size_class = capacity.padded(np.arange(2 * capacity.step_tokens + 1))
        self._costs = CostModel(capacity.step_tokens, capacity.expert_share)
        self._plain = PlainTime(self._costs)
        self._pacer = None
        if drafters.model_size is not None and not drafters.fixed:
            self._pacer = DepthController(capacity, self._costs, drafters.model_size)
        self._outlook = Outlook(OUTLOOK_STEPS if lead else 1, OUTLOOK_SLOTS * capacity.drafts)
        self._planned: deque[Planned] = deque()
        self._proposed = 0
        self._wanted = 0
        self._steps = 0

    @property
    def record(self) -> DraftStats:
        runs = self._runs
        return DraftStats(runs.by_position(), runs.slot_steps, self._seconds, self._plain.seconds)

    def start_over(self, capacity: Capacity) -> None:
        """The uncollected steps are lost, and later ones are smaller."""
        self._capacity = capacity
        self._planned.clear()

    def appetite(self, decoding: int) -> int:
        """How many of the next step's tokens to keep for drafts."""
        most = decoding * self._capacity.drafts
        if not self.drafters.fixed:
            return min(self._wanted, most)
        return most if self._lead else min(self._proposed, most)

    def order(self, demand: Demand, reach: int, behind: NDArray[np.int32], reading: float) -> Order:
        """No slot gets more than `reach` drafts. `behind` and `reading` are as for the pacer."""
        capacity, load = self._capacity, demand.load
        most = min(capacity.step_tokens - load.tokens, capacity.step_logits - load.rows)
        drafts, token_seconds = 0, 0.0
        passes = NO_PASSES if self._pacer is None else self._pacer.idle_order()
        if self.drafters.names and demand.decoding and self._outlook.steps and self._priced(demand):
            self._steps += 1
            spare = min(capacity.step_tokens, capacity.step_logits) - demand.decoding
            quoted = min(demand.decoding * reach, spare)
            quote = Quote(self._costs, self._size_class, demand, quoted)
            token_seconds = quote.token_seconds
            discount = 1.0 if self._steps % EXPLORE_STEPS else 0.5
            seconds = quote.per_token(self._outlook, discount=discount)
            drafts = self._wanted = int(quote.totals[seconds.argmin()])
            if self._pacer is not None:
                passes = self._pacer.order(demand, quote, behind, reading)
        if self.drafters.fixed:
            drafts = self.appetite(demand.decoding)
            if self.drafters.model_size is not None:
                passes = Passes(reach, capacity.slots, int(behind.sum()))
        depth, backlog = min(passes.depth, reach), min(passes.backlog, capacity.step_tokens)
        order = Order(min(drafts, most), Passes(depth, passes.slots, backlog))
        self._planned.append(Planned(demand, order, token_seconds))
        return order

    def update(
        self, result: StepResult, sampled: NDArray[np.int64], going_on: NDArray[np.int64]
    ) -> None:
        """Learn from the oldest uncollected step, which gave tokens to the `sampled` slots."""
        demand, (drafts, passes), token_seconds = self._planned.popleft()
        if not self.drafters.names:
            return
        timing, context = result.timing, demand.decoding_context / max(demand.decoding, 1)
        verified, accepted = result.verified[sampled], result.counts[sampled] - 1
        plain, fed = self._padded(demand.load, 0, 0), int(verified.sum())
        load = self._padded(demand.load, drafts if self._lead else fed, int(fed * context))
        self._costs.observe(load, timing.target)

        self._runs.add(result.source[sampled], verified, accepted)
        self._seconds += timing.target + timing.following + timing.passes
        self._plain.add(timing.target, demand, load, plain, int(accepted.sum()), token_seconds)

        stride = len(going_on) // OUTLOOK_SLOTS + 1
        confidence = result.confidence.take(going_on[::stride], axis=0)
        if len(confidence):
            self._outlook.add(best_proposals(confidence))
            if self.drafters.fixed and not self._lead:
                self._proposed = int(np.count_nonzero(best_proposals(result.confidence[going_on])))
        if self._pacer is not None:
            if 0 < passes.slots < len(going_on):
                confidence = result.confidence[going_on]
            self._pacer.update(passes, timing, context, confidence)

    def _priced(self, demand: Demand) -> bool:
        """If not, the step runs without drafts, which shows its price."""
        if demand.crowded or self.drafters.fixed:
            return True
        return self._costs.can_price(int(self._size_class[demand.load.tokens]))

    def _padded(self, load: Load, drafts: int, draft_pairs: int) -> Load:
        tokens, rows = load.tokens + drafts, load.rows + drafts
        sizes = int(self._size_class[tokens]), int(self._size_class[rows])
        return Load(*sizes, load.context, load.pairs + draft_pairs, routed=tokens)
