"""Estimates how long the same tokens would have taken without drafts."""

from batchgen.engine.costs import MEMORY_STEPS, Load, StepCosts
from batchgen.engine.prices import Demand


class PlainTime:
    """Rows, context and pairs rise together as a batch fills, so their first prices are poor.

    What drafts save of them is therefore kept as counts, and priced again as the fit improves.
    """

    def __init__(self, costs: StepCosts) -> None:
        self._costs = costs
        self._settled = 0.0
        self._saved = (0.0, 0.0, 0.0)  # rows, context and pairs

    @property
    def seconds(self) -> float:
        return self._settled + self._costs.of_rest(*self._saved)

    def add(
        self,
        seconds: float,
        demand: Demand,
        load: Load,  # as it ran
        plain: Load,  # the same step without drafts
        accepted: int,
        token_seconds: float,  # what the layers take for a new token without drafts
    ) -> None:
        costs, context = self._costs, demand.decoding_context / max(demand.decoding, 1)
        if demand.crowded:
            spent = (load.tokens - demand.load.tokens) * costs.of_share
        else:
            spent = costs.of_layers(load) - costs.of_layers(plain)
        rows, read, pairs = self._saved
        rows += accepted - (load.rows - plain.rows)
        read += accepted * context
        pairs += accepted * context - (load.pairs - plain.pairs)
        settling = rows / MEMORY_STEPS, read / MEMORY_STEPS, pairs / MEMORY_STEPS
        self._saved = rows - settling[0], read - settling[1], pairs - settling[2]
        self._settled += seconds - spent + accepted * token_seconds + costs.of_rest(*settling)
