"""The target drafts for itself from sparse KV, as in MagicDec and SparseSpec.

Its passes write into the target's own cache, past the positions that are final. The next step feeds
those positions again with full attention, so nothing inexact is ever kept.
"""

from collections.abc import Sequence

import torch

from batchgen.device.context import StepContext
from batchgen.device.sparse import SparsePhases
from batchgen.drafters.base import Drafter, Proposal
from batchgen.drafters.draft_model import Chain
from batchgen.engine.plan import Passes
from batchgen_kernels.draft_model import has_room

# The prior hit rates of its least and its most probable drafts.
PRIOR = (0.8, 1.0)


class SelfDrafter(Drafter):
    """If it can't serve every slot, it takes those for which its `rivals` have the least."""

    name, sparse = "self", True

    def __init__(self, ctx: StepContext, phases: SparsePhases, rivals: Sequence[Proposal]) -> None:
        self._ctx, self._phases, self._rivals = ctx, phases, rivals
        self._chain = Chain(ctx, ctx.capacity.context, prior=PRIOR)
        self.proposal = self._chain.proposal

    def before_step(self, passes: Passes | None) -> None:
        self._phases.keep(passes.kv_percent if passes else 0)

    def run_passes(self, passes: Passes, slots: int) -> list[tuple[int, int]]:
        self._phases.run(self._choose, "choose_pages", 0)
        sizes: list[tuple[int, int]] = []
        while len(sizes) < passes.depth and (rows := self._chain.count_rows(slots)):
            self._phases.run(self._draw, "sparse_pass", rows)
            sizes.append((rows, rows))
        return sizes

    def _choose(self, size: int) -> None:
        ctx, state, chain = self._ctx, self._ctx.slots, self._chain.state
        wanted = state.work.decoding & has_room(state.sequences, 0, ctx.capacity.context)
        expected = torch.where(wanted, 0.0, torch.inf)
        for rival in self._rivals:
            expected = expected.maximum(rival.chance()[rival.buckets].cumprod(1).sum(1))
        place = expected.argsort(stable=True).argsort()
        chain.going.copy_(wanted & (place < ctx.plan.pass_slots))
        chain.first.copy_(state.computed)
        chain.depth.zero_()
        self._phases.choose_pages(chain.first, chain.going)

    def _draw(self, size: int) -> None:
        chain = self._chain.state
        self._chain.extend(self._phases.sparse_pass(chain.first, chain.going, size))
