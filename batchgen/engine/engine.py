"""The engine's loop: schedule a step, add drafts to it, launch it, and collect an earlier one."""

import logging
from collections.abc import Collection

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
    """Generates tokens for requests. It knows neither tensors nor files."""

    def __init__(self, runner: Runner, capacity: Capacity, stops: StopRules) -> None:
        self.runner, self.capacity, self.stops = runner, capacity, stops
        self.target_seconds = self.drafting_seconds = 0.0  # on the device, by its own clock
        self._completions = Completions(capacity.slots, capacity.drafts, stops)
        self.budget = Budget(capacity, runner.drafters, runner.steps_ahead)
        self._scheduler = Scheduler(capacity, self._completions)

    @property
    def draft_stats(self) -> DraftStats:
        return self.budget.stats

    @property
    def counts(self) -> Counts:
        return self._completions.counts

    @property
    def preemptions(self) -> int:
        return self._scheduler.preemptions

    @property
    def underfilled(self) -> bool:
        """Whether the running and waiting requests are too few to fill the batch."""
        return len(self._scheduler.waiting) + len(self._scheduler.running) < self.capacity.requests

    @property
    def has_room(self) -> bool:
        """Whether the queue takes more. A long one helps to find requests that share a prefix."""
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
        scheduler, budget = self._scheduler, self.budget
        schedule = scheduler.schedule(budget.begin_step(scheduler.progress))
        if schedule is not None:
            try:
                self.runner.launch(budget.add_drafts(schedule))
            except OutOfMemory as error:
                self._shrink(error)
        # Leave `steps_ahead` steps in flight, or drain them if nothing was scheduled.
        if scheduler.uncollected > (0 if schedule is None else self.runner.steps_ahead):
            self._collect()
        return scheduler.take_finished()

    def sync(self) -> list[Request]:
        """Bring every running request's sample up to date, and return those that have finished."""
        self._scheduler.sync()
        return self._scheduler.take_finished()

    def drop(self, rows: range) -> None:
        """Forget every request for these rows."""
        self._scheduler.drop(lambda request: request.row_index in rows)

    def cancel(self, requests: Collection[Request]) -> None:
        """Forget these requests, whether they wait or run. Any others among them are ignored."""
        if requests:
            self._scheduler.drop(set(requests).__contains__)

    def _collect(self) -> None:
        result = self.runner.collect()
        self.target_seconds += result.timing.target
        self.drafting_seconds += result.timing.drafting
        self.budget.update(result, *self._scheduler.update(result))

    def _shrink(self, error: OutOfMemory) -> None:
        """Keep what the earlier steps gave, and run the requests again in smaller steps."""
        while self._scheduler.uncollected > 1:
            self._collect()
        if (smaller := self.capacity.shrunk()) is None:
            raise Failure(
                f"The device runs out of memory even in steps of one token: {error} "
                "Lower --gpu-memory-utilization or --kv-cache-memory-bytes."
            ) from error
        log.warning("A step ran out of memory. Steps now have %d tokens", smaller.step_tokens)
        self.capacity = smaller
        self._scheduler.start_over(smaller)
        self.budget.start_over(smaller)
