"""Runs one step on the device: forward pass, sampling, acceptance, and drafts for the next step."""

from collections import deque
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch

from batchgen.device.context import StepContext
from batchgen.device.forward import Forward
from batchgen.device.logprobs import PromptScorer, TopLogprobs
from batchgen.device.sampler import Sampler, SamplingRules
from batchgen.device.transfer import Download, Layout, Stopwatch
from batchgen.distributed.orders import AddPages, CopyState
from batchgen.engine.plan import DrafterInfo, OutOfMemory, PassTiming, Plan, StepResult, Timing
from batchgen.model.paged import PagedModel
from batchgen_kernels.sampling import NO_TOKEN
from batchgen_kernels.step_state import Report

if TYPE_CHECKING:
    from batchgen.drafters.base import Drafter


class ReportBuffer:
    """A step's results on the device, in one block that one copy brings to the host."""

    def __init__(self, ctx: StepContext, drafters: int, logprobs: bool) -> None:
        slots, drafts = ctx.capacity.slots, ctx.capacity.drafts
        self._layout = Layout(
            {
                **dict.fromkeys(("counts", "verified", "source"), ((slots,), np.int32)),
                "behind": ((drafters, slots), np.int32),
                "tokens": ((slots, drafts + 1), np.int32),
                "confidence": ((slots, drafters, drafts), np.float32),
                **({"logprobs": ((slots, drafts + 1), np.float32)} if logprobs else {}),
            }
        )
        self.block = ctx.buffers.zeros(self._layout.bytes, dtype=torch.uint8, watch=False)
        tensors = self._layout.tensors(self.block)
        ctx.buffers.watched += tensors.values()
        self.report = Report(**tensors)

    def read(self, block: np.ndarray, **others: Any) -> StepResult:
        values: dict[str, Any] = others | self._layout.arrays(block)
        return StepResult(**values)


class Launched(NamedTuple):
    """A step that has yet to be collected."""

    download: Download  # the report, and then the arrays that `extras` names
    extras: list[str]  # fields of a StepResult
    stopwatch: Stopwatch
    pass_sizes: dict[int, Sequence[tuple[int, int]]]  # by drafter
    grammar_errors: dict[int, str]  # by slot


class DeviceRunner:
    """The model runner. `launch` only queues work, so the host can plan the next step meanwhile."""

    def __init__(
        self,
        ctx: StepContext,
        model: PagedModel,
        drafters: Sequence["Drafter"],
        rules: SamplingRules,
        pages: int = 0,  # that the caches have; needed only to score prompts
    ) -> None:
        self.ctx, self.ranks, self.steps_ahead = ctx, model.ranks, int(ctx.overlap)
        self.drafters = [
            DrafterInfo(d.name, d.relative_cost, d.catches_up, d.max_depth, d.sparse)
            for d in drafters
        ]
        self._forward, self._sampler = Forward(ctx, model), Sampler(ctx, rules)
        self._drafters, self._cache = drafters, model.cache
        self._repeats_only_decoding = any(layer.repeatable for layer in model.cache.layers)
        self._aux_layers = sorted({layer for drafter in drafters for layer in drafter.aux_layers})
        self._end_tokens = ctx.slots.length.new_tensor([NO_TOKEN, *rules.end_tokens])
        self._results = ReportBuffer(ctx, len(drafters), rules.logprobs)
        self._top = TopLogprobs(ctx, rules.top_logprobs) if rules.top_logprobs else None
        self._scorer = PromptScorer(ctx, self._forward, pages) if rules.prompt_logprobs else None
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
        download, extras, stopwatch, pass_sizes, errors = self._launched.popleft()
        block, *arrays = download.wait()
        target, upkeep, *seconds, choosing = stopwatch.laps()
        passes = dict(zip(pass_sizes, map(PassTiming, seconds, pass_sizes.values()), strict=True))
        timing, named = Timing(target, upkeep + choosing, passes), zip(extras, arrays, strict=True)
        return self._results.read(block, timing=timing, grammar_errors=errors, **dict(named))

    def learned(self) -> dict[str, torch.Tensor]:
        return {
            f"{name} of {index} {drafter.name}": buffer
            for index, drafter in enumerate(self._drafters)
            for name, buffer in drafter.learned().items()
        }

    def _launch(self, plan: Plan) -> None:
        ctx, capacity = self.ctx, self.ctx.capacity
        stopwatch = Stopwatch(ctx.device)
        self._upload(plan)
        tokens = ctx.size(plan.tokens, capacity.step_tokens)
        ctx.run(self._allot_drafts)
        ctx.graphs.postponing = self._repeats_only_decoding and bool(plan.feed.max() > 1)
        masks, extras = self._sampler.masks, {}
        newest = masks.download_tokens(plan) if masks else None
        self._forward.run(self._feed, "body", tokens)
        ctx.graphs.postponing = False
        if self._scorer and plan.scored:
            extras["prompt_logprobs"] = self._scorer.score(plan.scored)
        # The host computes the grammars' masks while the device runs the layers.
        grammar_errors = masks.compute(newest) if masks else {}
        self._forward.run(self._verify, "head", ctx.size(plan.logit_rows, capacity.step_logits))
        stopwatch.lap()

        for drafter in self._drafters:
            drafter.after_acceptance(tokens)
        stopwatch.lap()
        pass_sizes = {}
        for index, passes in plan.passes.items():
            ctx.upload_passes(passes)
            slots = min(plan.sampling_slots, passes.slots)
            pass_sizes[index] = self._drafters[index].run_passes(passes, slots)
            stopwatch.lap()
        if self._drafters:
            ctx.run(self._choose_drafts)
        stopwatch.lap()
        if self._top:
            extras |= self._top.results(plan.logit_rows)
        download = Download(self._results.block, *extras.values())
        self._launched.append(
            Launched(download, list(extras), stopwatch, pass_sizes, grammar_errors)
        )

    def _upload(self, plan: Plan) -> None:
        self.ctx.upload_plan(plan)
        if self._sampler.masks is not None and plan.admissions is not None:
            self._sampler.masks.admit(plan.admissions)
        if plan.state_copies:
            self.ranks.send(CopyState(plan.state_copies))
            self._cache.copy_state(plan.state_copies)
        # Every admission comes with pages.
        if len(plan.new_pages):
            arrivals = self.ctx.slots.admit(plan)
            self.ranks.send(AddPages(plan.new_pages))
            for drafter in self._drafters:
                drafter.admit(arrivals)
        for index, drafter in enumerate(self._drafters):
            drafter.before_step(plan.passes.get(index))

    def _allot_drafts(self) -> None:
        ctx, state, report = self.ctx, self.ctx.slots, self._results.report
        ctx.kernels.allot_drafts(ctx.plan, state.sequences, state.chosen, state.work, report)

    def _feed(self, tokens: int) -> None:
        work = self.ctx.slots.work
        states = self._forward.body(work.first, work.fed, tokens, self._aux_layers)
        by_layer = dict(zip(self._aux_layers, states, strict=True))
        for drafter in self._drafters:
            drafter.read_aux_states([by_layer[layer] for layer in drafter.aux_layers])

    def _verify(self, logit_rows: int) -> None:
        """Sample at every position, and accept drafts for as long as they equal the samples."""
        state, work, report = self.ctx.slots, self.ctx.slots.work, self._results.report
        logits = self._forward.head(work.first, work.fed, work.num_logits, logit_rows)
        if self._top:
            self._top.find(logits.values)  # before the logits processors change them
        sampled, logprobs = self._sampler.sample(logits)
        self.ctx.kernels.accept(
            sampled, logprobs, logits.logit_start, self._end_tokens, state.sequences, work, report
        )
        for drafter in self._drafters:
            drafter.proposal.calibrate(report)

    def _choose_drafts(self) -> None:
        report = self._results.report
        for index, drafter in enumerate(self._drafters):
            drafter.proposal.offer(index, report)
            drafter.report_behind(report.behind[index])
