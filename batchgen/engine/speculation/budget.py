"""The draft budget: how many drafts each step verifies, and which drafters run their passes.

It learns what a step costs (cost_model.py), and the device reports how likely each draft is to be
accepted. It picks the total of drafts with the least expected time for each new token (pricing.py),
and the device gives that total to the most confident drafts. A drafter with forward passes of its
own also has a controller, which decides how many of them pay (depth.py, and sparsity.py for
the target's own).
"""

from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from batchgen.engine.capacity import Capacity
from batchgen.engine.load import Demand, DraftRoom, Load, Progress, Schedule
from batchgen.engine.plan import DrafterInfo, Passes, PassTiming, Plan, StepResult
from batchgen.engine.speculation.cost_model import CostModel, Floats
from batchgen.engine.speculation.depth import DepthController
from batchgen.engine.speculation.pricing import AcceptanceEstimate, DraftPrices, best_proposals
from batchgen.engine.speculation.sparsity import SparsityController
from batchgen.engine.speculation.stats import BaselineTime, DraftRuns, DraftStats

# When the host plans ahead, it has not seen the drafts that the step will verify. It assumes that
# they are like those of this many earlier steps, of which it keeps a sample of this many slots.
ESTIMATE_STEPS, ESTIMATE_SLOTS = 8, 256
# In one step of this many, drafts count at half price, so that an overestimate gets corrected. If
# the price is right after all, that step may be slower by this share at most.
EXPLORE_STEPS, EXPLORE_LOSS = 32, 0.03
# Long drafts need pages that other requests could use. This is the limit while pages are scarce.
SHORT_DRAFT_LEN = 4
# A drafter's first pass must read the drafts just accepted. It is sized for this many in all, or
# one for each slot if that is more. The rest wait for its next step.
CAUGHT_UP_DRAFTS = 64
PREFILL_REVIEW_STEPS = 16


class Launched(NamedTuple):
    """What the budget must remember of a step until its result comes."""

    demand: Demand
    plan: Plan
    token_seconds: float  # the layers' estimated time for one new token without drafts


class Budget:
    def __init__(
        self, capacity: Capacity, drafters: Sequence[DrafterInfo], steps_ahead: int
    ) -> None:
        self._capacity, self._drafters, self._steps_ahead = capacity, drafters, steps_ahead
        self._runs = DraftRuns([drafter.name for drafter in drafters], capacity.drafts)
        self._seconds = 0.0
        # The padded size of every count. Drafts are priced for up to twice a full step.
        self._size_class = capacity.padded(np.arange(2 * capacity.step_tokens + 1))
        self._costs = CostModel(capacity.step_tokens, capacity.expert_share)
        self._baseline = BaselineTime(self._costs)
        self._controllers = {
            index: DepthController(
                capacity, self._costs, drafter.relative_cost, index, drafter.max_depth
            )
            for index, drafter in enumerate(drafters)
            if drafter.relative_cost is not None
        }
        self._sparse = {
            index: SparsityController(capacity, self._costs, index)
            for index, drafter in enumerate(drafters)
            if drafter.sparse
        }
        self._has_passes = bool(self._controllers or self._sparse)
        self._learners: dict[str, CostModel | DepthController | SparsityController] = {
            "costs": self._costs,
            **{f"depth of {index}": each for index, each in self._controllers.items()},
            **{f"sparsity of {index}": each for index, each in self._sparse.items()},
        }
        steps = ESTIMATE_STEPS if steps_ahead else 1
        self._acceptance = AcceptanceEstimate(steps, ESTIMATE_SLOTS * capacity.drafts)
        self._behind = np.zeros((len(drafters), capacity.slots), np.int32)
        self._launched: deque[Launched] = deque()
        self._steps = self._priced_steps = 0
        # The drafts that the next step is expected to verify. The scheduler keeps room for them.
        self._wanted = capacity.step_tokens if capacity.fixed_drafts and steps_ahead else 0

    @property
    def stats(self) -> DraftStats:
        runs, baseline = self._runs, self._baseline.seconds
        return DraftStats(runs.by_position(), runs.slot_steps, self._seconds, baseline)

    def learned(self) -> dict[str, Floats]:
        """What a later run with the same settings can start from."""
        return {name: learner.learned() for name, learner in self._learners.items()}

    def recall(self, learned: Mapping[str, Floats]) -> None:
        for name, learner in self._learners.items():
            learner.recall(learned[name])

    def start_over(self, capacity: Capacity) -> None:
        """After running out of memory: forget uncollected steps, and use the smaller capacity."""
        self._capacity = capacity
        self._launched.clear()

    def begin_step(self, progress: Callable[[], Progress | None]) -> DraftRoom:
        """Return what the scheduler should keep free for drafts in the next step."""
        for index, controller in self._controllers.items():
            if self._drafters[index].catches_up and self._steps % PREFILL_REVIEW_STEPS == 0:
                controller.review_prefill(self._behind[index], progress())
        self._steps += 1
        most = self._capacity.drafts
        # Self-drafting runs only on long contexts, beside which its drafts take little room.
        uncapped = self._capacity.fixed_drafts or any(c.running for c in self._sparse.values())
        short = most if uncapped else min(most, SHORT_DRAFT_LEN)
        # A drafter's passes write their own KV beyond the drafts that the step accepts.
        return DraftRoom(self._wanted, most, short, 2 if self._has_passes else 1)

    def add_drafts(self, schedule: Schedule) -> Plan:
        """Complete a step's plan with its total of drafts and its drafters' passes."""
        plan, demand, capacity = schedule.plan, schedule.demand, self._capacity
        prices, drafts = None, 0
        if self._drafters and demand.decoding and self._can_price(demand):
            self._priced_steps += 1
            spare = min(capacity.step_tokens, capacity.step_logits) - demand.decoding
            most = min(demand.decoding * plan.max_draft_len, spare)
            prices = DraftPrices(self._costs, self._size_class, demand, most)
        if capacity.fixed_drafts:
            drafts = min(self._wanted, demand.decoding * capacity.drafts)
        elif prices is not None:
            even = any(sparse.running for sparse in self._sparse.values())
            seconds = prices.per_token(self._acceptance, even=even)
            if self._priced_steps % EXPLORE_STEPS == 0:
                affordable = seconds <= (1 + EXPLORE_LOSS) * seconds.min()
                discounted = prices.per_token(self._acceptance, discount=0.5, even=even)
                seconds = np.where(affordable, discounted, np.inf)
            probed = sum(sparse.probed_drafts for sparse in self._sparse.values())
            self._wanted = int(prices.totals[seconds.argmin()])
            drafts = max(self._wanted, min(probed, int(prices.totals[-1])))
        load = demand.load
        drafts = min(drafts, capacity.step_tokens - load.tokens, capacity.step_logits - load.logits)
        plan = replace(plan, drafts=drafts)
        if self._has_passes:
            plan = replace(plan, passes=self._plan_passes(plan, schedule, prices))
        self._launched.append(Launched(demand, plan, prices.token_seconds if prices else 0.0))
        return plan

    def update(
        self,
        result: StepResult,
        sampled: NDArray[np.int64],  # the slots that got tokens
        unfinished: NDArray[np.int64],  # those of them that go on
    ) -> None:
        """Learn from the oldest step that had not been collected."""
        demand, plan, token_seconds = self._launched.popleft()
        if not self._drafters:
            return
        timing, context = result.timing, demand.decoding_context / max(demand.decoding, 1)
        verified, accepted = result.verified[sampled], result.counts[sampled] - 1
        plain, fed = self._padded(demand.load, 0, 0), int(verified.sum())
        # A step that was planned ahead is padded to its plan, however many drafts it found.
        sized_for = plan.drafts if self._steps_ahead else fed
        load = self._padded(demand.load, sized_for, int(fed * context))
        self._costs.observe(load, timing.target)

        self._runs.add(result.source[sampled], verified, accepted)
        self._seconds += timing.target + timing.drafting
        self._baseline.add(timing.target, demand, load, plain, int(accepted.sum()), token_seconds)

        sample = result.confidence.take(unfinished[:: len(unfinished) // ESTIMATE_SLOTS + 1], 0)
        if len(sample):
            self._acceptance.add(best_proposals(sample))
            if self._capacity.fixed_drafts and not self._steps_ahead:
                self._wanted = int(np.count_nonzero(best_proposals(result.confidence[unfinished])))
        for index, controller in self._controllers.items():
            self._behind[index, sampled] = result.behind[index, sampled]
            if self._capacity.fixed_drafts:
                continue
            passes, confidence = plan.passes.get(index), sample
            if passes and passes.slots < len(unfinished):  # The sample could miss those few slots.
                confidence = result.confidence[unfinished]
            spent, depth = timing.passes.get(index, PassTiming()), passes.depth if passes else 0
            controller.update(depth, spent, timing.target, context, confidence)
        for index, sparse in self._sparse.items():
            own, spent = result.source[sampled] == index, timing.passes.get(index, PassTiming())
            drafts = (sample, verified[own], accepted[own])
            sparse.update(plan.passes.get(index), spent, timing.target, context, *drafts)

    def _plan_passes(
        self, plan: Plan, schedule: Schedule, prices: DraftPrices | None
    ) -> dict[int, Passes]:
        capacity, planned = self._capacity, {}
        if plan.admissions is not None:
            self._behind[:, plan.admissions.slots] = 0
        for index, controller in self._controllers.items():
            behind = self._behind[index, schedule.decoding]
            if capacity.fixed_drafts:
                passes = Passes(plan.max_draft_len, capacity.slots, int(behind.sum()))
            else:
                passes = controller.choose(schedule.demand, prices, behind)
            most = min(plan.max_draft_len, self._drafters[index].max_depth or capacity.drafts)
            if depth := min(passes.depth, most):
                tokens = min(passes.backlog + _new_tokens(plan, passes.slots), capacity.step_tokens)
                planned[index] = passes._replace(depth=depth, tokens=tokens)
        for index, sparse in self._sparse.items():
            if (passes := sparse.choose(schedule.demand, prices, plan.max_draft_len)).depth:
                planned[index] = passes
        return planned

    def _can_price(self, demand: Demand) -> bool:
        """Whether drafts can be priced. If not, the step has none, and gives a baseline time."""
        tokens = int(self._size_class[demand.load.tokens])
        known = demand.crowded or self._capacity.fixed_drafts or self._costs.can_price(tokens)
        return known and self._acceptance.steps > 0

    def _padded(self, load: Load, drafts: int, draft_pairs: int) -> Load:
        tokens, logits = load.tokens + drafts, load.logits + drafts
        sizes = int(self._size_class[tokens]), int(self._size_class[logits])
        return Load(*sizes, load.context, load.pairs + draft_pairs, routed=tokens)


def _new_tokens(plan: Plan, slots: int) -> int:
    """How many tokens of this step a drafter may read, if it works on at most `slots` slots."""
    tokens = plan.tokens - max(plan.drafts - max(plan.sampling_slots, CAUGHT_UP_DRAFTS), 0)
    # A prompt that ends in this step gets a new token too. Besides those that were just admitted,
    # at most one prompt is under way.
    tokens += len(plan.admissions.slots) + 1 if plan.admissions else int(plan.feed.max() > 1)
    return min(tokens, slots * (plan.max_draft_len + 1)) if slots < plan.sampling_slots else tokens
