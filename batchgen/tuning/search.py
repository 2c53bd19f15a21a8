"""Checks and times each kernel's candidate configs, once for all workers that start together."""

import logging
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from typing import NamedTuple

import torch

from batchgen.tuning.cache import Claim, TuningCache
from batchgen_kernels.launch_table import LaunchTable

log = logging.getLogger(__name__)

Launch = Callable[[], object]

POLL_SECONDS = 0.5
CRASHED = "the process ended while it ran"


class Trial(NamedTuple):
    """A workload on which one kernel's candidates are compared."""

    name: str  # the cache key: all that the result depends on, besides the GPU and the versions
    kernel: str  # the prefix of the kernel's case in the launch table
    build: Callable[[], Launch]  # allocates the inputs
    check: Callable[[], None]  # raises if the chosen config computes wrongly


class Clock(NamedTuple):
    measure: Callable[[Launch], float]  # the device's seconds for one launch
    now: Callable[[], float] = time.monotonic
    sleep: Callable[[float], None] = time.sleep


@dataclass
class Outcome:
    """A trial's results so far, as stored in the cache."""

    case: str = ""
    candidates: list[str] = field(default_factory=list)
    seconds: dict[str, float] = field(default_factory=dict)
    dropped: dict[str, str] = field(default_factory=dict)  # failed candidates, with the reasons
    allowance: float = 0.0  # the largest --tune-seconds of any search that has ended

    @property
    def untried(self) -> list[str]:
        return [c for c in self.candidates if c not in self.seconds and c not in self.dropped]

    @property
    def chosen(self) -> str | None:
        """The fastest candidate, or else the first that is not known to be wrong."""
        fastest = min(self.seconds, key=self.seconds.__getitem__, default=None)
        return fastest or next(iter(self.untried), None)

    def is_settled(self, allowance: float) -> bool:
        """Whether all candidates were tried, or an earlier search had at least this much time."""
        return self.allowance >= allowance or (bool(self.candidates) and not self.untried)

    def __str__(self) -> str:
        if self.seconds:
            best, default = min(self.seconds.values()), self.seconds.get(self.candidates[0])
            text = f"{self.chosen}, {best * 1e6:,.0f} µs"
            text += f", {default / best:.2f} times the default's speed" if default else ""
            text += f"; {len(self.untried)} untried" * bool(self.untried)
        else:
            text = "not timed"
        return text + "".join(f"; dropped {c}: {reason}" for c, reason in self.dropped.items())


class Tuner:
    """Picks each kernel's fastest correct config, within `allowance` seconds of its creation."""

    def __init__(
        self, table: LaunchTable, cache: TuningCache, clock: Clock, allowance: float
    ) -> None:
        self._table, self._cache, self._clock = table, cache, clock
        self._allowance, self._deadline = allowance, clock.now() + allowance
        self._longest = 0.0  # the most seconds that a call of `timed` has taken

    def has_time(self) -> bool:
        """Whether the longest work so far would still fit. A compile can't be interrupted."""
        return self._clock.now() + self._longest < self._deadline

    def timed(self, work: Launch) -> None:
        started = self._clock.now()
        try:
            work()
        finally:
            self._longest = max(self._longest, self._clock.now() - started)

    def tune(self, trials: Sequence[Trial], again: bool = False) -> dict[str, Outcome]:
        """Fill in the launch table, from the cache where it can. Put important trials first.

        With `again`, the cache's timings are measured anew.
        """
        claim, outcomes = self._cache.claim([trial.name for trial in trials]), self._read(trials)
        while again or not all(o.is_settled(self._allowance) for o in outcomes.values()):
            if again or claim.take():
                try:
                    outcomes = self._search(trials, claim, again)
                finally:
                    claim.release()
                break
            log.info("Another worker is tuning the kernels")
            while claim.is_held and (left := self._deadline - self._clock.now()) > 0:
                self._clock.sleep(min(POLL_SECONDS, left))
            outcomes = self._read(trials)
            if not self.has_time():
                break
        self._table.chosen |= {o.case: o.chosen for o in outcomes.values() if o.chosen}
        return outcomes

    def _read(self, trials: Sequence[Trial]) -> dict[str, Outcome]:
        return {trial.name: Outcome(**self._cache.read(trial.name) or {}) for trial in trials}

    def _search(self, trials: Sequence[Trial], claim: Claim, again: bool) -> dict[str, Outcome]:
        # Another worker may have finished just before the claim was taken.
        outcomes = self._read(trials)
        for trial in trials:
            outcome = outcomes[trial.name]
            if outcome.is_settled(self._allowance) and not again:
                continue
            if self.has_time():
                log.info("Tuning %s", trial.name)
                if again:
                    outcome.seconds.clear()
                # Lack of memory says nothing about a candidate.
                with suppress(torch.OutOfMemoryError):
                    self._compare(trial, outcome, claim)
            outcome.allowance = max(outcome.allowance, self._allowance)
            self._cache.write(trial.name, asdict(outcome))
        return outcomes

    def _compare(self, trial: Trial, outcome: Outcome, claim: Claim) -> None:
        table, launch = self._table, trial.build()
        table.offered.clear()
        if outcome.chosen:
            table.chosen[outcome.case] = outcome.chosen
        # A launch makes the kernel list its candidates, even if it fails. That is recorded below.
        with suppress(Exception):
            self.timed(launch)
        cases = [case for case in table.offered if case.startswith(trial.kernel)]
        if not cases:
            return
        outcome.case, outcome.candidates = cases[0], table.offered[cases[0]]

        def try_out(candidate: str) -> None:
            table.chosen[outcome.case] = candidate
            trial.check()
            outcome.seconds[candidate] = self._clock.measure(launch)

        for candidate in outcome.untried:
            if not self.has_time():
                break
            claim.renew()
            # Record it as crashed first, so that after a GPU fault the next job skips it.
            self._cache.write(
                trial.name, asdict(outcome) | {"dropped": outcome.dropped | {candidate: CRASHED}}
            )
            try:
                self.timed(lambda: try_out(candidate))  # noqa: B023 (it is called at once)
            except torch.OutOfMemoryError:
                raise
            except Exception as error:
                reason = f"{type(error).__name__}: {str(error).strip()}".splitlines()[0]
                log.warning("Dropping %s for %s. %s", candidate, outcome.case, reason)
                outcome.dropped[candidate] = reason
            finally:
                table.chosen[outcome.case] = outcome.chosen or ""
                self._cache.write(trial.name, asdict(outcome))
