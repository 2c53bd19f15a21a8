"""The engine's loop: plan a step, launch it, and take in an earlier one."""

from batchgen.config import Capacity
from batchgen.engine.completions import Completions, Counts
from batchgen.engine.plan import Runner
from batchgen.engine.request import Request
from batchgen.engine.scheduler import Scheduler
from batchgen.engine.stops import StopRules


class Engine:
    def __init__(self, runner: Runner, capacity: Capacity, stops: StopRules) -> None:
        self.stops = stops
        self._runner = runner
        self._completions = Completions(capacity.slots, capacity.drafts, stops)
        self._scheduler = Scheduler(capacity, self._completions)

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
            runner.launch(plan)
        if scheduler.uncollected > (0 if plan is None else runner.lead):
            scheduler.update(runner.collect())
        return scheduler.take_finished()

    def sync(self) -> list[Request]:
        """Bring every running request's sample up to date, and return those that have finished."""
        self._scheduler.sync()
        return self._scheduler.take_finished()

    def drop(self, rows: range) -> None:
        self._scheduler.drop(rows)
