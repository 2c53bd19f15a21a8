"""Drafts with a small model, which catches up on a request only when it is asked to draft."""

import torch
from torch import Tensor

from batchgen.device.context import Arrivals, StepContext
from batchgen.device.forward import DRAFTER, Forward
from batchgen.drafters.base import Drafter
from batchgen.drafters.chain import Chain
from batchgen.engine.plan import SPARE_PAGE, Plan
from batchgen.model.paged import PagedModel
from batchgen.model.support import context_limit
from batchgen_kernels.draft_model import DraftCache
from batchgen_kernels.kv_cache import PAGE_SIZE


class ModelDrafter(Drafter):
    """Its cache is its own, but uses the pages of the target's first group, and so its prefixes."""

    name = "draft"
    reads_lazily = True

    def __init__(self, stage: StepContext, model: PagedModel, target: PagedModel) -> None:
        self.size = model.weights.used / target.weights.used
        self._stage, self._forward = stage, Forward(stage, model, DRAFTER)
        self._context, _ = context_limit(model.config)
        self._chain = Chain(stage, self._context)
        self.proposal = self._chain.proposal
        self._cache = DraftCache(
            page_table=stage.slots.page_table[0],
            filled=stage.buffers.zeros(stage.capacity.pages, dtype=torch.bool),
            computed=stage.buffers.zeros(stage.capacity.slots),
        )

    def take_in(self, arrivals: Arrivals) -> None:
        super().take_in(arrivals)
        state, (owners, places, pages) = self._stage.slots, arrivals.pages.T[:3]
        shared = places * PAGE_SIZE < state.computed[owners]
        self._cache.filled.index_fill_(0, pages.masked_fill(shared, SPARE_PAGE), False)
        if arrivals.slots is not None:
            self._chain.state.depth.index_fill_(0, arrivals.slots, 0)
            self._cache.computed.index_fill_(0, arrivals.slots, 0)
            self._stage.kernels.skip_cached(self._cache, state.sequences, arrivals.slots)

    def follow(self, tokens: int) -> None:
        self._stage.run(self._keep_right_guesses)

    def run_passes(self, plan: Plan) -> tuple[tuple[int, int], ...]:
        stage, capacity, chain, loads = self._stage, self._stage.capacity, self._chain.state, []
        rows = stage.size(min(plan.sampling_slots, plan.passes.slots), capacity.slots)
        tokens = stage.size(stage.first_pass_tokens(plan), capacity.step_tokens)
        stage.run(self._choose_slots)
        for _ in range(plan.passes.depth if plan.sampling_slots else 0):
            if not stage.overlap:
                tokens, rows = int(chain.fed.sum()), int(chain.going.sum())
                if not tokens:
                    break
            self._forward.lead(self._read, "body", tokens)
            self._forward.lead(self._draw, "head", rows)
            loads.append((tokens, rows))
            tokens = rows
        return tuple(loads)

    def report_lag(self, behind: Tensor) -> None:
        length = self._stage.slots.length
        torch.mul(length - self._cache.computed, length <= self._context, out=behind)

    def _keep_right_guesses(self) -> None:
        self._stage.kernels.keep_right_drafts(
            self._cache, self._chain.state, self.proposal.proposed, self._stage.slots.sequences
        )

    def _choose_slots(self) -> None:
        stage, state = self._stage, self._stage.slots
        stage.kernels.begin_catch_up(
            self._cache, self._chain.state, state.sequences, state.work, stage.orders, self._context
        )

    def _read(self, tokens: int) -> None:
        chain = self._chain.state
        self._forward.body(chain.first, chain.fed, tokens)

    def _draw(self, rows: int) -> None:
        chain = self._chain.state
        self._chain.extend(self._forward.head(chain.first, chain.fed, chain.going, rows))
