"""A few steps at start-up, padded to each size, that compile kernels and capture graphs."""

from dataclasses import replace

import numpy as np
import torch

from batchgen.config import Sampling
from batchgen.device.runner import DeviceRunner
from batchgen.device.stage import rehearsal_pages
from batchgen.engine.loop import Engine
from batchgen.engine.plan import OutOfMemory, Plan, StepResult
from batchgen.engine.request import Request
from batchgen.engine.stops import StopRules
from batchgen.errors import Refusal

PROMPTS = ((5, 6, 7, 5, 6), (8, 9, 8))
NEW_TOKENS, DRAFTS = 8, 2


class Rehearser:
    """The runner with every drafter at work, and no step shrunk to fit."""

    lead = 0

    def __init__(self, runner: DeviceRunner) -> None:
        self.drafters = replace(runner.drafters, fixed=True)
        self._runner = runner

    def launch(self, plan: Plan) -> None:
        passes = plan.passes._replace(depth=min(plan.passes.depth, DRAFTS))
        try:
            self._runner.launch(replace(plan, reach=min(plan.reach, DRAFTS), passes=passes))
        except OutOfMemory as error:
            raise Refusal(
                f"The largest step does not fit in the device's memory: {error} "
                "Lower --max-num-batched-tokens, --max-num-seqs or --gpu-memory-utilization."
            ) from error

    def collect(self) -> StepResult:
        return self._runner.collect()


def rehearse(runner: DeviceRunner) -> None:
    """Leaves the drafters as cold as it found them."""
    stage = runner.stage
    # The largest graph comes first, so that the others fit in its memory. A capture empties
    # torch's cache, so the largest eager step comes last, where its memory can be measured.
    for size in reversed(stage.capacity.size_classes):
        _two_steps(runner, size, capture=True)
    _two_steps(runner, stage.capacity.step_tokens if stage.overlap else 0, capture=False)
    stage.least_size = 0
    with torch.inference_mode():
        stage.buffers.clear()


def _two_steps(runner: DeviceRunner, size: int, capture: bool) -> None:
    """The prompts, which compile what this size needs, and then a step with drafts."""
    stage = runner.stage
    capacity = replace(stage.capacity, pages=rehearsal_pages(stage.capacity))
    engine = Engine(Rehearser(runner), capacity, StopRules((), (), str))
    for row, tokens in enumerate(PROMPTS):
        if prompt := tokens[: capacity.width - 1]:
            most = min(NEW_TOKENS, capacity.width - len(prompt))
            engine.add(Request(row, 0, np.array(prompt, np.int32), most, Sampling(), key=row))
    stage.least_size = size
    engine.step()
    stage.graphs.capturing = capture
    engine.step()
    stage.graphs.capturing = False
