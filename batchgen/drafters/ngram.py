"""Drafts from n-grams: lookup in a request's own tokens, and a table of all completions."""

import torch
from torch import Tensor

from batchgen.device.context import StepContext
from batchgen.drafters.base import Drafter, Proposal

CPU_TABLE_BYTES, GPU_TABLE_BYTES = 2**25, 2**27
# First guesses at a draft's chance, by the level of lookup's match and of the table's odds.
MATCH_PRIOR = (0, 0.25, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9)
ODDS_PRIOR = (0, 0.15, 0.3, 0.45, 0.6, 0.7, 0.8, 0.9)
PRIOR_WEIGHT = 8.0


class NgramDrafter(Drafter):
    name = "ngram"

    def __init__(self, stage: StepContext, table_bytes: int | None) -> None:
        if table_bytes is None:
            table_bytes = CPU_TABLE_BYTES if stage.device.type == "cpu" else GPU_TABLE_BYTES
        entries = 1 << max(table_bytes.bit_length() - 4, 0)
        self.proposal = Proposal(stage, _prior(), PRIOR_WEIGHT)
        self._stage = stage
        self._table = stage.buffers.zeros(entries, dtype=torch.int64, watch=False)

    def follow(self, tokens: int) -> None:
        state = self._stage.slots
        if len(self._table) > 1:
            # Not in a graph: its updates race, so a replay could not be checked.
            self._stage.kernels.learn(self._table, state.tokens, state.length, state.counts)
        self._stage.run(self._propose)

    def _propose(self) -> None:
        state, kernels, proposal = self._stage.slots, self._stage.kernels, self.proposal
        known = (state.tokens, state.length * state.decoding)
        copied, match = kernels.lookup(*known, proposal.tokens.shape[1])
        tokens, buckets = kernels.guess(self._table, *known, copied, match, proposal.chance())
        proposal.tokens.copy_(tokens)
        proposal.buckets.copy_(buckets)


def _prior() -> Tensor:
    """For each bucket, as if the two sources were independent."""
    lookup, table = torch.tensor(MATCH_PRIOR)[:, None], torch.tensor(ODDS_PRIOR)
    agreed, not_both = 1 - (1 - lookup) * (1 - table), 1 - lookup * table
    won = [ours * (1 - theirs) / not_both for ours, theirs in ((lookup, table), (table, lookup))]
    return torch.stack([agreed, *won]).flatten()
