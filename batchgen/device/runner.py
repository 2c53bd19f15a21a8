"""Runs one step on the device: feed, sample, accept, and draft for the next step."""

from collections import deque
from collections.abc import Sequence

import numpy as np
import torch

from batchgen.device.drafting import Drafter, choose_drafts, grant_drafts
from batchgen.device.forward import TARGET, Forward
from batchgen.device.picking import Picker
from batchgen.device.stage import Stage
from batchgen.device.transfer import Download, Stopwatch, upload
from batchgen.engine.plan import Drafters, OutOfMemory, Plan, StepResult, Timing
from batchgen.model.paged import PagedModel
from batchgen_kernels.verification import NO_TOKEN

COLUMNS = 4  # of the report, before the tokens


class DeviceRunner:
    """A step is a few phases. Each depends on one size alone, and so can be a graph."""

    def __init__(
        self,
        stage: Stage,
        model: PagedModel,
        drafters: Sequence[Drafter],
        picker: Picker,
        fixed: bool,
    ) -> None:
        capacity = stage.capacity
        self.stage = stage
        self.lead = int(stage.overlap)
        self.drafters = Drafters(
            names=tuple(drafter.name for drafter in drafters),
            fixed=fixed,
            model_size=drafters[-1].size if drafters else None,
            model_reads=any(drafter.reads_lazily for drafter in drafters),
        )
        self._forward, self._ranks, self._picker = (
            Forward(stage, model, TARGET),
            model.ranks,
            picker,
        )
        self._drafters = drafters
        self._taps = drafters[-1].taps if drafters else ()
        self._end_tokens = stage.slots.length.new_tensor([NO_TOKEN, *picker.rules.end_tokens])
        self._report = stage.buffers.zeros(capacity.slots, COLUMNS + capacity.drafts + 1)
        shape = (capacity.slots, len(drafters), capacity.drafts)
        self._confidence = stage.buffers.zeros(*shape, dtype=torch.float32)
        self._results: deque[tuple[Download, Stopwatch, tuple[tuple[int, int], ...]]] = deque()

    @torch.inference_mode()
    def launch(self, plan: Plan) -> None:
        try:
            self._launch(plan)
        except torch.OutOfMemoryError as error:
            if self._ranks.size > 1:
                # The other ranks are halfway through the step, and only a restart gets them out.
                raise
            raise OutOfMemory(str(error)) from None

    def collect(self) -> StepResult:
        download, stopwatch, pass_loads = self._results.popleft()
        report, confidence, *logprobs = download.wait()
        verified, source, behind, counts = np.ascontiguousarray(report[:, :COLUMNS].T)
        target, following, passes, choosing = stopwatch.laps()
        timing = Timing(target, following + choosing, passes, pass_loads)
        tokens = report[:, COLUMNS:]
        return StepResult(counts, tokens, verified, source, behind, confidence, timing, *logprobs)

    def _launch(self, plan: Plan) -> None:
        stage, capacity = self.stage, self.stage.capacity
        stopwatch = Stopwatch(stage.device)
        self._take_in(plan)
        tokens = stage.size(plan.tokens, capacity.step_tokens)
        stage.run(self._grant)
        if (guide := self._picker.guide) is None:
            self._forward.lead(self._feed, "body", tokens)
        else:
            seen = guide.look()
            self._forward.lead(self._feed, "body", tokens)
            guide.post(seen)
        self._forward.lead(self._verify, "head", stage.size(plan.logit_rows, capacity.step_rows))
        stopwatch.lap()
        for drafter in self._drafters:
            drafter.follow(tokens)
        stopwatch.lap()
        pass_loads = self._drafters[-1].run_passes(plan) if plan.passes.depth else ()
        stopwatch.lap()
        if self._drafters:
            stage.run(self._choose)
        stopwatch.lap()
        results = (self._report, self._confidence, self._picker.logprobs)
        download = Download(*(result for result in results if result is not None))
        self._results.append((download, stopwatch, pass_loads))

    def _take_in(self, plan: Plan) -> None:
        state = self.stage.slots
        self.stage.post(plan)
        if self._picker.guide is not None and plan.admissions is not None:
            self._picker.guide.admit(plan.admissions)
        # Every admission comes with pages.
        if len(plan.new_pages):
            new_pages = upload(plan.new_pages, state.device).long()
            admitted = new_pages[:0, 0] if plan.admissions is None else state.admit(plan.admissions)
            state.add_pages(new_pages)
            self._ranks.tell("add_pages", plan.new_pages)
            for drafter in self._drafters:
                drafter.proposal.kinds.index_fill_(0, admitted, 0)
                drafter.admit(admitted, new_pages)

    def _grant(self) -> None:
        stage, state = self.stage, self.stage.slots
        # A slot that finished in a step that the host has yet to collect sits this one out.
        feed = stage.feed * (state.length < state.limit)
        sampling = (feed > 0) & (state.computed + feed == state.length)
        state.rows.copy_(sampling)
        state.fed.copy_(feed)
        if self._drafters:
            reached = torch.arange(stage.capacity.drafts, device=state.device) < stage.reach
            drafts = grant_drafts(state.confidence * sampling[:, None] * reached, stage.drafts)
            state.rows += drafts
            state.fed += drafts
            self._report[:, 0], self._report[:, 1] = drafts, state.source
        state.first.copy_(state.computed)
        state.computed += feed

    def _feed(self, tokens: int) -> None:
        state = self.stage.slots
        _, tapped = self._forward.body(state.first, state.fed, tokens, self._taps)
        if tapped:
            self._drafters[-1].read(tapped)

    def _verify(self, size: int) -> None:
        stage, state = self.stage, self.stage.slots
        logits, rows = self._forward.head(state.fed, state.rows, size)
        sampled = self._picker.pick(logits, rows)
        accepted = stage.kernels.accept(
            sampled, rows.start, self._end_tokens, state.sequences, stage.capacity.drafts + 1
        )
        self._report[:, COLUMNS - 1 :] = accepted
        if self._drafters:
            state.counts.copy_(accepted[:, 0])
            state.decoding.copy_((state.counts > 0) & (state.length < state.limit))
            for drafter in self._drafters:
                drafter.proposal.settle(state.counts, accepted[:, 1:])

    def _choose(self) -> None:
        state = self.stage.slots
        self._confidence.copy_(choose_drafts(state, [d.proposal for d in self._drafters]))
        if self.drafters.model_reads:
            self._report[:, 2] = self._drafters[-1].behind()
