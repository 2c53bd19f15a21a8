"""Predicts how long completions will be, and so how many pages the running requests will need."""

from bisect import bisect_right
from math import sqrt
from operator import add
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]

# Lengths are counted in bins that grow by a fifth.
EDGES = np.unique(np.ceil(np.append(0, 8 * 1.2 ** np.arange(110))))
# The future steps at which memory is forecast, as shares of the longest allowed completion.
HORIZONS = np.concatenate([2.0 ** np.arange(-7, -3), np.arange(1, 9) / 8])
DEVIATIONS = 1.0  # the safety margin, in standard deviations


class Growth(NamedTuple):
    """The positions that some requests will hold beyond what they hold now, at each horizon."""

    # Lists, since every admission joins two, and numpy is slower on so few numbers.
    mean: list[float]
    variance: list[float]

    def join(self, other: "Growth") -> "Growth":
        mean, variance = map(add, self.mean, other.mean), map(add, self.variance, other.variance)
        return Growth(list(mean), list(variance))

    @property
    def peak(self) -> float:
        return max(mean + DEVIATIONS * sqrt(variance) for mean, variance in zip(*self, strict=True))


class Lengths:
    """Estimates the survival curve of completions from the lengths seen so far.

    Those that still run or hit their limit count as censored, or short ones would bias it.
    """

    def __init__(self) -> None:
        self._ended = np.zeros(len(EDGES))
        self._cut = np.zeros(len(EDGES))

    def record(self, length: int, ended: bool) -> None:
        """`ended` is false for a completion that its limit cut short."""
        (self._ended if ended else self._cut)[bisect_right(EDGES, length) - 1] += 1

    def forecast(self, running: NDArray[np.int32], max_tokens: int, sliding: float) -> "Forecast":
        """`running` has the completions' lengths so far. `sliding` is the sliding groups' share."""
        bins = np.searchsorted(EDGES, running, "right") - 1
        unended = self._cut + np.bincount(bins, minlength=len(EDGES))
        # Before any evidence, an end is equally likely anywhere up to twice the limit.
        ended = self._ended + np.diff(np.minimum(EDGES / (2 * max_tokens), 1), append=1)
        reached = (ended + unended)[::-1].cumsum()[::-1] - unended / 2
        hazard = np.minimum(ended / np.maximum(reached, 1e-9), 0.99)
        return Forecast(np.append(1, np.cumprod(1 - hazard)[:-1]), max_tokens, sliding)


class Forecast:
    def __init__(self, survival: Floats, max_tokens: int, sliding: float) -> None:
        self._survival, self._sliding = survival, sliding
        self._horizons = HORIZONS * max_tokens
        self._newcomers: dict[tuple[int, ...], Growth] = {}

    def growth(
        self,
        generated: NDArray[np.int32],  # [requests]
        left: NDArray[np.int32],  # [requests]: tokens to the limit
        freed: NDArray[np.int32],  # [requests]: positions that each gives back at its end
        rising: NDArray[np.int32],  # [requests]: tokens until its sliding layers stop growing
    ) -> Growth:
        alive = self._alive(generated, left)
        # A request's limit may fall between two horizons, so it is counted until the later one.
        more = np.minimum(self._horizons, left[:, None])
        size = freed[:, None] + more - self._sliding * np.maximum(more - rising[:, None], 0)
        mean = (alive * size).sum(0) - freed.sum()
        return Growth(mean.tolist(), (alive * (1 - alive) * size**2).sum(0).tolist())

    def growth_of_one(self, generated: int, left: int, freed: int, rising: int) -> Growth:
        """The growth of one new request. It is cached, since most new requests are alike."""
        if (key := (generated, left, freed, rising)) not in self._newcomers:
            self._newcomers[key] = self.growth(*np.array(key)[:, None])
        return self._newcomers[key]

    def remaining(self, generated: NDArray[np.int32], left: NDArray[np.int32]) -> float:
        """The tokens that these requests have yet to generate, in all."""
        spans = np.diff(np.minimum(np.append(0, self._horizons), left[:, None]))
        return float((self._alive(generated, left) * spans).sum())

    def _alive(self, generated: NDArray[np.int32], left: NDArray[np.int32]) -> Floats:
        ahead = np.minimum(np.append(0, self._horizons), left[:, None])
        survival = np.interp(generated[:, None] + ahead, EDGES, self._survival)
        return survival[:, 1:] / survival[:, :1] * (ahead[:, :-1] < left[:, None])
