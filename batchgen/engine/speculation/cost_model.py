"""What a step costs on this device and model, learned from the steps that have run."""

import numpy as np
from numpy.typing import ArrayLike, NDArray

from batchgen.engine.load import Load

Floats = NDArray[np.float64]

# A fit takes a fraction of a millisecond, so slow steps can afford one each.
REFIT_STEPS, REFIT_SECONDS = 16, 0.2
MEMORY_STEPS = 1000  # Older steps fade from the fit at this rate.
RECALLED_STEPS = 200  # An earlier run's steps count as this many at most.
# The weight, in steps of evidence, of the penalty on bends in the curve of tokens.
STIFFNESS = 0.3
RIDGE = 1e-5
# The curve's last point lies this many full steps out, so that it covers any number of tokens.
FAR_STEPS = 2**20


def active_share(expert_share: float, tokens: ArrayLike) -> Floats:
    """The share of a layer's experts that some tokens use, if each chooses at random."""
    return 1 - (1 - expert_share) ** np.asarray(tokens, float)


class CostModel:
    """A step's seconds: a constant, a rising curve of its tokens, and linear terms for the rest.

    The curve is piecewise linear, so it can be flat where a step is bound by reading the weights.
    The fit is least squares on relative errors, which one stalled step can't pull far. In a mixture
    of experts a draft token can activate more experts, so the model counts those too.
    """

    def __init__(self, step_tokens: int, expert_share: float = 0.0) -> None:
        self.expert_share = expert_share
        powers = np.arange(2 * np.log2(max(step_tokens, 2)) + 1) / 2
        self._knots = np.unique(np.minimum(np.ceil(2**powers), max(step_tokens, 2)))
        self._widths = np.diff(self._knots)
        # The constant, the curve's slopes, and the prices of experts, logits, context and pairs.
        unknowns = len(self._knots) + 4
        self._gram, self._moments = np.zeros((unknowns, unknowns)), np.zeros(unknowns)
        self._slope_changes = np.diff(np.eye(unknowns)[1:-4], axis=0)
        self._points = np.append(self._knots, FAR_STEPS * self._knots[-1])
        self._set_prices(np.zeros(unknowns))
        self._steps = self._unfitted_steps = 0
        self._unfitted_seconds = 0.0
        self._smallest, self._largest = step_tokens, 0

    def learned(self) -> Floats:
        seen = [self._steps, self._smallest, self._largest]
        return np.concatenate([seen, self._prices, self._moments, self._gram.ravel()])

    def recall(self, learned: Floats) -> None:
        """Start from `learned`, but with the weight of few steps, since this node may differ."""
        self._steps, self._smallest, self._largest = map(int, learned[:3])
        rows = learned[3:].reshape(-1, len(self._moments))
        self._set_prices(rows[0])
        weight = min(RECALLED_STEPS / min(max(self._steps, 1), MEMORY_STEPS), 1)
        self._moments, self._gram = weight * rows[1], weight * rows[2:]

    def can_price(self, tokens: int) -> bool:
        """False for a step below all that were seen, if those had too similar sizes for a slope."""
        return tokens >= self._smallest or self._largest >= 2 * self._smallest

    def observe(self, load: Load, seconds: float) -> None:
        covered = np.minimum(np.maximum(load.tokens - self._knots[:-1], 0), self._widths)
        rest = (self._active(load.routed), load.logits, load.context, load.pairs)
        features = np.concatenate([[1.0], covered, np.array(rest)]) / max(seconds, 1e-9)
        self._gram += features[:, None] * features
        self._moments += features
        self._smallest = min(self._smallest, load.tokens)
        self._largest = max(self._largest, load.tokens)
        self._steps += 1
        self._unfitted_steps += 1
        self._unfitted_seconds += seconds
        due = self._unfitted_steps >= REFIT_STEPS or self._unfitted_seconds >= REFIT_SECONDS
        if due or self._steps <= 2 * REFIT_STEPS:
            self._fit(seconds)

    def of_tokens(self, tokens: ArrayLike) -> Floats:
        """The constant plus the curve. Each token past a full step costs `token_in_full_step`."""
        return np.interp(np.asarray(tokens, float), self._points, self._curve)

    def of_experts(self, tokens: ArrayLike) -> Floats | float:
        return self._expert_price * self._active(tokens)

    def of_rest(self, logits: float, context: float, pairs: float) -> float:
        return logits * self._logit_price + context * self._context_price + pairs * self._pair_price

    def of_layers(self, load: Load) -> float:
        return float(self.of_tokens(load.tokens) + self.of_experts(load.routed))

    def of(self, load: Load) -> float:
        return self.of_layers(load) + self.of_rest(load.logits, load.context, load.pairs)

    def _active(self, tokens: ArrayLike) -> Floats | float:
        """The share of experts activated beyond the first token's, which the constant covers."""
        if not self.expert_share:
            return 0.0
        return active_share(self.expert_share, np.maximum(tokens, 1)) - self.expert_share

    def _fit(self, latest: float) -> None:
        # A bend is weighed by what it would add over the next doubling, as a share of the step.
        scale = self._knots[1:-1] / np.maximum(self._curve[1:-2], latest / 100)
        bends = self._slope_changes * scale[:, None]
        # The ridge spares the constant, so it absorbs any cost that the data can't attribute.
        # Drafts then look cheap, get tried, and supply the missing data.
        ridge = RIDGE * self._gram.diagonal()
        ridge[0] = 0
        matrix = self._gram + np.diag(ridge) + STIFFNESS * bends.T @ bends
        self._set_prices(_solve_nonnegative(matrix, self._moments))
        self._gram *= 1 - self._unfitted_steps / MEMORY_STEPS
        self._moments *= 1 - self._unfitted_steps / MEMORY_STEPS
        self._unfitted_steps, self._unfitted_seconds = 0, 0.0

    def _set_prices(self, prices: Floats) -> None:
        """Prices are read many times a step, and Python's floats are quicker than numpy's."""
        self._prices = prices
        rest: list[float] = prices[-4:].tolist()
        self._expert_price, self._logit_price, self._context_price, self._pair_price = rest
        curve = np.concatenate([prices[:1], prices[1:-4] * self._widths, [0.0]]).cumsum()
        full = self._knots[-1]
        self.token_in_full_step = float((curve[-1] + self.of_experts(full)) / full)
        curve[-1] += (self._points[-1] - full) * self.token_in_full_step
        self._curve = curve


def _solve_nonnegative(matrix: Floats, vector: Floats) -> Floats:
    """Solve the normal equations, holding at zero whatever comes out negative."""
    solution, (free,) = np.zeros(len(vector)), (matrix.diagonal() > 0).nonzero()
    scale = np.ones(len(vector))
    scale[free] = matrix.diagonal()[free] ** -0.5
    matrix, vector = matrix * (scale[:, None] * scale) + 1e-9 * np.eye(len(scale)), vector * scale
    while len(free):
        scaled = np.linalg.solve(matrix.take(free, 0).take(free, 1), vector[free])
        if (lowest := scaled.min()) >= 0:
            solution[free] = scaled
            break
        free = free[scaled > lowest / 2]
    return solution * scale
