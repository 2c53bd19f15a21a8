"""What a step costs on this device and model, learned from the steps that have run."""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

Floats = NDArray[np.float64]

# A fit takes a fraction of a millisecond, so slow steps can afford one each.
REFIT_STEPS, REFIT_SECONDS = 16, 0.2
MEMORY_STEPS = 1000
# How many steps of evidence it takes to put a sharp bend in the curve of tokens.
STIFFNESS = 0.3
RIDGE = 1e-5


class Load(NamedTuple):
    """The size of a step."""

    tokens: int
    rows: int  # of logits
    context: int  # cached positions that are read
    pairs: int  # of a query and a key
    routed: int = 0  # tokens that choose experts of their own, which padding does not


def woken_share(expert_share: float, tokens: ArrayLike) -> Floats:
    """The share of a layer's experts that some tokens use, if each chooses at random."""
    return 1 - (1 - expert_share) ** np.asarray(tokens, float)


class StepCosts:
    """Seconds = a constant + a rising curve of the tokens + prices for the rest of a load.

    The curve is piecewise linear, so it can be flat while a step only waits for the weights. The
    fit is least squares on relative errors, which a stalled step can't pull far. Experts are priced
    by the share that is woken, so in a small step even a draft that fills padding has a cost.
    """

    def __init__(self, step_tokens: int, expert_share: float = 0.0) -> None:
        self._expert_share = expert_share
        powers = np.arange(2 * np.log2(max(step_tokens, 2)) + 1) / 2
        self._knots = np.unique(np.minimum(np.ceil(2**powers), max(step_tokens, 2)))
        self._widths = np.diff(self._knots)
        # The constant, the curve's slopes, and the prices of experts, rows, context and pairs.
        self._prices = np.zeros(len(self._knots) + 4)
        self._gram = np.zeros((len(self._prices),) * 2)
        self._moments = np.zeros_like(self._prices)
        self._curve = np.zeros_like(self._knots)
        self._steps = self._unfitted_steps = 0
        self._unfitted_seconds = 0.0
        self._smallest, self._largest = step_tokens, 0

    def can_price(self, tokens: int) -> bool:
        """Steps of about one size say nothing of what a smaller one would save."""
        return tokens >= self._smallest or self._largest >= 2 * self._smallest

    def observe(self, load: Load, seconds: float) -> None:
        covered = np.clip(load.tokens - self._knots[:-1], 0, self._widths)
        rest = (self._woken(load.routed), load.rows, load.context, load.pairs)
        features = np.concatenate([[1], covered, np.array(rest)]) / max(seconds, 1e-9)
        self._gram += np.outer(features, features)
        self._moments += features
        self._smallest = min(self._smallest, load.tokens)
        self._largest = max(self._largest, load.tokens)
        self._steps += 1
        self._unfitted_steps += 1
        self._unfitted_seconds += seconds
        due = self._unfitted_steps >= REFIT_STEPS or self._unfitted_seconds >= REFIT_SECONDS
        if due or self._steps <= 2 * REFIT_STEPS:
            self._fit(seconds)

    @property
    def of_share(self) -> float:
        """One token's share of a full step."""
        return float((self._curve[-1] + self.of_experts(self._knots[-1])) / self._knots[-1])

    def of_tokens(self, tokens: ArrayLike) -> Floats:
        """The constant and the curve. Tokens past a full step take their share of another."""
        counts = np.asarray(tokens, float)
        beyond = np.maximum(counts - self._knots[-1], 0)
        return np.interp(counts, self._knots, self._curve) + beyond * self.of_share

    def of_experts(self, tokens: ArrayLike) -> Floats:
        return self._prices[-4] * self._woken(tokens)

    def of_rest(self, rows: float, context: float, pairs: float) -> float:
        return float(self._prices[-3:] @ (rows, context, pairs))

    def of_layers(self, load: Load) -> float:
        return float(self.of_tokens(load.tokens) + self.of_experts(load.routed))

    def of(self, load: Load) -> float:
        return self.of_layers(load) + self.of_rest(load.rows, load.context, load.pairs)

    def _woken(self, tokens: ArrayLike) -> Floats:
        """Beyond those of the first token, which are part of the constant."""
        if not self._expert_share:
            return np.zeros(np.shape(tokens))
        return woken_share(self._expert_share, np.maximum(tokens, 1)) - self._expert_share

    def _fit(self, latest: float) -> None:
        # A bend is weighed by what it would add over the next doubling, as a share of the step.
        scale = self._knots[1:-1] / np.maximum(self._curve[1:-1], latest / 100)
        bends = np.diff(np.eye(len(self._prices))[1:-4], axis=0) * scale[:, None]
        # What the steps so far can't tell apart goes to the constant, which invites a trial.
        ridge = np.diag(np.append(0, RIDGE * self._gram.diagonal()[1:]))
        self._prices = _solve_nonnegative(
            self._gram + ridge + STIFFNESS * bends.T @ bends, self._moments
        )
        self._curve = np.cumsum(self._prices[:-4] * np.append(1, self._widths))
        self._gram *= 1 - self._unfitted_steps / MEMORY_STEPS
        self._moments *= 1 - self._unfitted_steps / MEMORY_STEPS
        self._unfitted_steps, self._unfitted_seconds = 0, 0.0


def _solve_nonnegative(matrix: Floats, vector: Floats) -> Floats:
    """Solve the normal equations, holding at zero whatever comes out negative."""
    free, solution = matrix.diagonal() > 0, np.zeros_like(vector)
    while free.any():
        scale = matrix.diagonal()[free] ** -0.5
        balanced = matrix[np.ix_(free, free)] * np.outer(scale, scale) + 1e-9 * np.eye(len(scale))
        scaled = np.linalg.solve(balanced, vector[free] * scale)
        if scaled.min() >= 0:
            solution[free] = scaled * scale
            break
        free[np.flatnonzero(free)[scaled <= scaled.min() / 2]] = False
    return solution
