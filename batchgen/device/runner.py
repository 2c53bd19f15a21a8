"""Runs one step on the device: feed, sample, accept, and draft for the next step."""

from collections import deque
from collections.abc import Sequence

import torch
from torch import Tensor

from batchgen.config import Capacity
from batchgen.device.batch import last_tokens, pack, spread
from batchgen.device.drafting import Drafter, grant_drafts, store_drafts
from batchgen.device.slots import Slots
from batchgen.device.transfer import Download, upload
from batchgen.engine.plan import Plan, StepResult
from batchgen.model.paged import PagedModel
from batchgen_kernels.verification import NO_TOKEN


class DeviceRunner:
    """With `overlap`, the host plans a step ahead, and batches are padded to the plan's bounds."""

    def __init__(
        self,
        model: PagedModel,
        drafters: Sequence[Drafter],
        capacity: Capacity,
        end_tokens: Sequence[int],
        overlap: bool,
    ) -> None:
        self.lead = int(overlap)
        self._model = model
        self._drafters = drafters
        self._most = capacity.drafts + 1
        self._state = Slots(capacity, model.device)
        self._end_tokens = self._state.length.new_tensor([NO_TOKEN, *end_tokens])
        self._results: deque[Download] = deque()

    @torch.inference_mode()
    def launch(self, plan: Plan) -> None:
        state = self._state
        if plan.admissions is not None:
            admitted = state.admit(plan.admissions)
            for drafter in self._drafters:
                drafter.admit(state, admitted)
        if len(plan.new_pages):
            state.add_pages(plan.new_pages)
        self._results.append(Download(self._step(plan, upload(plan.feed, state.device))))

    def collect(self) -> StepResult:
        table = self._results.popleft().wait()
        return StepResult(
            verified=table[:, 0], proposed=table[:, 1], counts=table[:, 2], tokens=table[:, 3:]
        )

    def _step(self, plan: Plan, feed: Tensor) -> Tensor:
        state, kernels, exact = self._state, self._model.kernels, not self.lead
        # A slot that finished in a step that the host has yet to collect sits this one out.
        live = (feed > 0) & (state.length < state.limit)
        sampling = live & (state.computed + feed == state.length)
        drafts = grant_drafts(state.confidence * sampling[:, None], plan.drafts)
        fed = spread((feed + drafts) * live, plan.tokens, exact)
        rows = spread((1 + drafts) * sampling, plan.logit_rows, exact)

        logits = self._model.forward(pack(state, state.computed, fed), last_tokens(fed, rows))
        positions = (state.length - state.prompt_length)[rows.slots] + rows.offsets
        sampled = kernels.sample(logits, rows.slots, positions, state.sampling)
        del logits
        state.computed += feed * live
        accepted = kernels.accept(
            sampled, rows.start, self._end_tokens, state.sequences, self._most
        )

        if self._drafters:
            decoding = sampling & (state.length < state.limit)
            proposals = [d.propose(state, plan, live, decoding) for d in self._drafters]
            store_drafts(state, proposals, decoding)
        proposed = (state.confidence > 0).sum(1, dtype=torch.int32)
        return torch.cat([drafts[:, None], proposed[:, None], accepted], 1)
