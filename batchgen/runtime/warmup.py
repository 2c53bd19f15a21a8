"""A few steps at start-up, padded to each size, that compile kernels and capture graphs."""

from dataclasses import replace
from functools import partial
from itertools import product

import numpy as np
import torch

from batchgen.device.context import rehearsal_pages
from batchgen.device.graphs import Mode
from batchgen.device.runner import DeviceRunner
from batchgen.engine.engine import Engine
from batchgen.engine.plan import OutOfMemory, Plan, StepResult
from batchgen.engine.request import Request
from batchgen.engine.stops import StopRules
from batchgen.errors import Refusal
from batchgen.settings import Sampling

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
    stage, graphs = runner.stage, runner.stage.graphs
    # Accepting tokens overwrites the drafts, so a check in a job must restore every column.
    graphs.lead(partial(runner.ranks.tell, "switch_graphs"), also_watched=[stage.slots.tokens])
    # The largest graph comes first, so that the others fit in its memory. A capture empties
    # torch's cache, so the checks and the largest eager step come last, where their memory can be
    # measured.
    sizes = stage.capacity.size_classes[::-1]
    graphs.switch(Mode.CAPTURE)
    for size in sizes:
        _run_steps(runner, size, steps=2, capture=True)
    graphs.switch(Mode.RECHECK)
    # The prompts' step usually reaches every graph, and with other inputs than its capture had.
    for steps, size in product((1, 2), sizes):
        if graphs.rechecking:
            _run_steps(runner, size, steps)
    _run_steps(runner, stage.capacity.step_tokens if stage.overlap else 0, steps=2)
    graphs.switch(Mode.REPLAY)
    stage.least_size = 0
    with torch.inference_mode():
        stage.buffers.clear()


def _run_steps(runner: DeviceRunner, size: int, steps: int, capture: bool = False) -> None:
    """The prompts, which compile what this size needs, and as a second step one with drafts."""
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
    for _ in range(steps - 1):
        engine.step()
    stage.graphs.capturing = False
