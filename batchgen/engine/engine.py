"""The engine's loop: plan a step, launch it, and take in an earlier one."""

import logging

from batchgen.engine.capacity import Capacity
from batchgen.engine.completions import Completions, Counts
from batchgen.engine.plan import OutOfMemory, Runner
from batchgen.engine.request import Request
from batchgen.engine.scheduler import Scheduler
from batchgen.engine.speculation.budget import Budget
from batchgen.engine.speculation.stats import DraftStats
from batchgen.engine.stops import StopRules
from batchgen.errors import Failure

log = logging.getLogger(__name__)


class Engine:
    def __init__(self, runner: Runner, capacity: Capacity, stops: StopRules) -> None:
        self.capacity = capacity
        self.stops = stops
        self._runner = runner
        self._completions = Completions(capacity.slots, capacity.drafts, stops)
        self._budget = Budget(capacity, runner.drafters, runner.lead)
        self._scheduler = Scheduler(capacity, self._completions, self._budget)

    @property
    def record(self) -> DraftStats:
        return self._budget.record

    @property
    def counts(self) -> Counts:
        return self._completions.counts

    @property
    def preemptions(self) -> int:
        return self._scheduler.preemptions

    @property
    def hungry(self) -> bool:
        """Whether the next step could use more requests than are waiting."""
        return self._scheduler.hungry

    @property
    def has_room(self) -> bool:
        """Whether more waiting requests would help to find those that share a prefix."""
        return len(self._scheduler.waiting) < self.capacity.queue

    @property
    def idle(self) -> bool:
        scheduler = self._scheduler
        return not (scheduler.waiting or scheduler.running or scheduler.uncollected)

    def add(self, request: Request) -> None:
        """Queue a request. It continues from the tokens that its sample already has."""
        self._scheduler.add(request)

    def step(self) -> list[Request]:
        """Advance by one step, and return the requests that have finished."""
        scheduler, runner = self._scheduler, self._runner
        plan = scheduler.plan()
        if plan is not None:
            try:
                runner.launch(plan)
            except OutOfMemory as error:
                self._shrink(error)
        if scheduler.uncollected > (0 if plan is None else runner.lead):
            scheduler.update(runner.collect())
        return scheduler.take_finished()

    def sync(self) -> list[Request]:
        """Bring every running request's sample up to date, and return those that have finished."""
        self._scheduler.sync()
        return self._scheduler.take_finished()

    def drop(self, rows: range) -> None:
        self._scheduler.drop(rows)

    def _shrink(self, error: OutOfMemory) -> None:
        """Keep what the earlier steps gave, and run the requests again in smaller steps."""
        scheduler = self._scheduler
        while scheduler.uncollected > 1:
            scheduler.update(self._runner.collect())
        if (smaller := self.capacity.shrunk()) is None:
            raise Failure(
                f"The device runs out of memory even in steps of one token: {error} "
                "Lower --gpu-memory-utilization or --kv-cache-memory-bytes."
            ) from error
        log.warning("A step ran out of memory. Steps now have %d tokens", smaller.step_tokens)
        self.capacity = smaller
        scheduler.start_over(smaller)
