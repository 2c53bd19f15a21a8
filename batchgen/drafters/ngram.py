"""Drafts from n-grams: lookup in a request's own tokens, and a table of all completions."""

import torch
from torch import Tensor

from batchgen.device.context import StepContext
from batchgen.drafters.base import Drafter, Proposal

CPU_TABLE_BYTES, GPU_TABLE_BYTES = 2**25, 2**27
# Prior hit rates, by the length of the lookup's match and by the table's confidence.
MATCH_PRIOR = (0, 0.25, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9)
ODDS_PRIOR = (0, 0.15, 0.3, 0.45, 0.6, 0.7, 0.8, 0.9)
PRIOR_WEIGHT = 8.0


def table_entries(table_bytes: int | None, device: torch.device) -> int:
    """The largest power of two that fits. An entry is an int64."""
    if table_bytes is None:
        table_bytes = CPU_TABLE_BYTES if device.type == "cpu" else GPU_TABLE_BYTES
    return 1 << max(table_bytes.bit_length() - 4, 0)


class NgramDrafter(Drafter):
    name = "ngram"

    def __init__(self, ctx: StepContext, table_bytes: int | None) -> None:
        entries = table_entries(table_bytes, ctx.device)
        self.proposal = Proposal(ctx, _prior(), PRIOR_WEIGHT)
        self._ctx = ctx
        self._table = ctx.buffers.zeros(entries, dtype=torch.int64, watch=False)

    def after_acceptance(self, tokens: int) -> None:
        state = self._ctx.slots
        if len(self._table) > 1:
            # This stays out of the graphs: its updates race, so a replay could not be checked.
            self._ctx.kernels.learn(self._table, state.tokens, state.length, state.work.counts)
        self._ctx.run(self._propose)

    def learned(self) -> dict[str, Tensor]:
        return super().learned() | {"table": self._table}

    def _propose(self) -> None:
        state, kernels, proposal = self._ctx.slots, self._ctx.kernels, self.proposal
        known = (state.tokens, state.length * state.work.decoding)
        copied, match = kernels.lookup(*known, proposal.tokens.shape[1])
        tokens, buckets = kernels.guess(self._table, *known, copied, match, proposal.chance())
        proposal.tokens.copy_(tokens)
        proposal.buckets.copy_(buckets)


def _prior() -> Tensor:
    """Each bucket's prior, taking lookup and table as independent: they agree, or one wins."""
    lookup, table = torch.tensor(MATCH_PRIOR)[:, None], torch.tensor(ODDS_PRIOR)
    agreed, not_both = 1 - (1 - lookup) * (1 - table), 1 - lookup * table
    won = [ours * (1 - theirs) / not_both for ours, theirs in ((lookup, table), (table, lookup))]
    return torch.stack([agreed, *won]).flatten()
