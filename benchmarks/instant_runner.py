"""A runner without a device, for measuring the host alone."""

import time
from collections import deque

import numpy as np

from batchgen.engine.capacity import Capacity
from batchgen.engine.plan import DrafterInfo, Plan, StepResult, Timing

VOCAB, END = 49152, 2
COMPLETION = 512  # on average, with drafts


class InstantRunner:
    """Gives random tokens to every slot. The scheduler ignores those that it did not ask for."""

    def __init__(self, capacity: Capacity, steps_ahead: int) -> None:
        self.steps_ahead = steps_ahead
        self.drafters = [DrafterInfo("ngram")] if capacity.drafts else []
        self.first_launch: float | None = None
        self.seconds, self.requests = 0.0, 0
        self._random, self._plans = np.random.default_rng(0), deque[Plan]()
        chance = self._random.random((capacity.slots, len(self.drafters), 1), np.float32)
        self._confidence = (chance ** np.arange(1, capacity.drafts + 1)).astype(np.float32)
        self._left = np.zeros(capacity.slots, np.int32)

    def launch(self, plan: Plan) -> None:
        self.first_launch = self.first_launch or time.monotonic()
        self._plans.append(plan)
        self.requests = plan.sampling_slots

    def collect(self) -> StepResult:
        started, plan = time.thread_time(), self._plans.popleft()
        slots, _, drafts = self._confidence.shape
        if (new := plan.admissions) is not None:
            self._left[new.slots] = new.limit - new.length
        zeros = np.zeros(slots, np.int32)
        verified = self._random.poisson(plan.drafts / slots, slots).clip(0, plan.max_draft_len)
        counts = np.minimum(1 + self._random.binomial(verified, 0.7), self._left) * (plan.feed > 0)
        self._left -= counts * (plan.feed == 1)
        tokens = self._random.integers(20, VOCAB, (slots, drafts + 1), np.int32)
        if drafts:
            tokens[self._random.random(slots) < counts / COMPLETION] = END
        timing = Timing(2e-5 * (slots + plan.tokens))
        self.seconds += time.thread_time() - started
        return StepResult(counts, tokens, verified, zeros, zeros[None], self._confidence, timing)
