"""Runs one step on the device: forward pass, sampling, acceptance, and drafts for the next step."""

from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from batchgen.device.context import StepContext
from batchgen.device.forward import TARGET, Forward
from batchgen.device.sampler import Sampler
from batchgen.device.transfer import Download, Layout, Stopwatch
from batchgen.drafters.base import Drafter
from batchgen.engine.plan import Drafters, OutOfMemory, Plan, StepResult, Timing
from batchgen.model.paged import PagedModel
from batchgen_kernels.sampling import NO_TOKEN
from batchgen_kernels.step_state import Report


class ReportBuffer:
    def __init__(self, stage: StepContext, drafters: int, logprobs: bool) -> None:
        slots, drafts = stage.capacity.slots, stage.capacity.drafts
        self._layout = Layout(
            {
                **dict.fromkeys(("counts", "verified", "source", "behind"), ((slots,), np.int32)),
                "tokens": ((slots, drafts + 1), np.int32),
                "confidence": ((slots, drafters, drafts), np.float32),
                **({"logprobs": ((slots, drafts + 1), np.float32)} if logprobs else {}),
            }
        )
        self._block = stage.buffers.zeros(self._layout.bytes, dtype=torch.uint8, watch=False)
        tensors = self._layout.tensors(self._block)
        stage.buffers.watched += tensors.values()
        self.report = Report(**tensors)

    def download(self) -> Download:
        return Download(self._block)

    def read(self, block: np.ndarray, timing: Timing) -> StepResult:
        return StepResult(timing=timing, **self._layout.arrays(block))


class Launched(NamedTuple):
    """A step that has yet to be collected."""

    download: Download
    stopwatch: Stopwatch
    pass_loads: tuple[tuple[int, int], ...]


class DeviceRunner:
    """A step is a few phases. Each depends on one size alone, and so can be a graph."""

    def __init__(
        self,
        stage: StepContext,
        model: PagedModel,
        drafters: Sequence[Drafter],
        sampler: Sampler,
        fixed: bool,
    ) -> None:
        self.stage = stage
        self.lead = int(stage.overlap)
        self.drafters = Drafters(
            names=tuple(drafter.name for drafter in drafters),
            fixed=fixed,
            model_size=drafters[-1].size if drafters else None,
            model_reads=any(drafter.reads_lazily for drafter in drafters),
        )
        self._forward, self.ranks = Forward(stage, model, TARGET), model.ranks
        self._sampler, self._drafters = sampler, drafters
        self._taps = drafters[-1].taps if drafters else ()
        self._end_tokens = stage.slots.length.new_tensor([NO_TOKEN, *sampler.rules.end_tokens])
        self._results = ReportBuffer(stage, len(drafters), sampler.rules.logprobs)
        self._launched: deque[Launched] = deque()

    @torch.inference_mode()
    def launch(self, plan: Plan) -> None:
        try:
            self._launch(plan)
        except torch.OutOfMemoryError as error:
            if self.ranks.size > 1:
                # The other ranks are halfway through the step, and only a restart gets them out.
                raise
            raise OutOfMemory(str(error)) from None

    def collect(self) -> StepResult:
        download, stopwatch, pass_loads = self._launched.popleft()
        (block,) = download.wait()
        target, following, passes, choosing = stopwatch.laps()
        return self._results.read(block, Timing(target, following + choosing, passes, pass_loads))

    def _launch(self, plan: Plan) -> None:
        stage, capacity = self.stage, self.stage.capacity
        stopwatch = Stopwatch(stage.device)
        self._take_in(plan)
        tokens = stage.size(plan.tokens, capacity.step_tokens)
        stage.run(self._grant)
        if (guide := self._sampler.guide) is None:
            self._forward.lead(self._feed, "body", tokens)
        else:
            seen = guide.look()
            self._forward.lead(self._feed, "body", tokens)
            guide.post(seen)
        self._forward.lead(self._verify, "head", stage.size(plan.logit_rows, capacity.step_logits))
        stopwatch.lap()
        for drafter in self._drafters:
            drafter.follow(tokens)
        stopwatch.lap()
        pass_loads = self._drafters[-1].run_passes(plan) if plan.passes.depth else ()
        stopwatch.lap()
        if self._drafters:
            stage.run(self._choose)
        stopwatch.lap()
        self._launched.append(Launched(self._results.download(), stopwatch, pass_loads))

    def _take_in(self, plan: Plan) -> None:
        self.stage.post(plan)
        if self._sampler.guide is not None and plan.admissions is not None:
            self._sampler.guide.admit(plan.admissions)
        # Every admission comes with pages.
        if len(plan.new_pages):
            arrivals = self.stage.slots.take_in(plan)
            self.ranks.tell("add_pages", plan.new_pages)
            for drafter in self._drafters:
                drafter.take_in(arrivals)

    def _grant(self) -> None:
        stage, state, report = self.stage, self.stage.slots, self._results.report
        stage.kernels.allot_drafts(stage.orders, state.sequences, state.chosen, state.work, report)

    def _feed(self, tokens: int) -> None:
        work = self.stage.slots.work
        if tapped := self._forward.body(work.first, work.fed, tokens, self._taps):
            self._drafters[-1].read(tapped)

    def _verify(self, rows: int) -> None:
        state, work, report = self.stage.slots, self.stage.slots.work, self._results.report
        logits = self._forward.head(work.first, work.fed, work.num_logits, rows)
        sampled, logprobs = self._sampler.pick(logits)
        self.stage.kernels.accept(
            sampled, logprobs, logits.logit_start, self._end_tokens, state.sequences, work, report
        )
        for drafter in self._drafters:
            drafter.proposal.calibrate(report)

    def _choose(self) -> None:
        report = self._results.report
        for number, drafter in enumerate(self._drafters):
            drafter.proposal.offer(number, report)
            drafter.report_lag(report.behind)
