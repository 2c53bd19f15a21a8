"""Warm-up: a few steps on made-up requests, which compile the kernels and capture the graphs."""

from dataclasses import replace
from itertools import product

import numpy as np
import torch

from batchgen.device.context import warm_up_pages
from batchgen.device.graphs import Mode
from batchgen.device.runner import DeviceRunner
from batchgen.distributed.orders import SwitchGraphs
from batchgen.engine.engine import Engine
from batchgen.engine.plan import OutOfMemory, Plan
from batchgen.engine.request import Request
from batchgen.engine.stops import NO_STOPS
from batchgen.errors import Refusal
from batchgen.settings import Sampling
from batchgen_kernels.delta_rule import LOG

PROMPTS = ((5, 6, 7, 5, 6), (8, 9, 8))
# A recurrent layer has other kernels for a prompt that is longer than its log.
LONG_PROMPTS = (PROMPTS[0] * (LOG // len(PROMPTS[0]) + 1), PROMPTS[1])
NEW_TOKENS, DRAFTS = 8, 2


class WarmUpRunner:
    """Keeps drafts short, and makes a lack of memory an error rather than a reason to shrink."""

    steps_ahead = 0

    def __init__(self, runner: DeviceRunner) -> None:
        self._runner, self.drafters, self.collect = runner, runner.drafters, runner.collect

    def launch(self, plan: Plan) -> None:
        passes = {i: p._replace(depth=min(p.depth, DRAFTS)) for i, p in plan.passes.items()}
        length = min(plan.max_draft_len, DRAFTS)
        try:
            self._runner.launch(replace(plan, max_draft_len=length, passes=passes))
        except OutOfMemory as error:
            raise Refusal(
                f"The largest step does not fit in the device's memory: {error} "
                "Lower --max-num-batched-tokens, --max-num-seqs or --gpu-memory-utilization."
            ) from error


def warm_up(runner: DeviceRunner) -> DeviceRunner:
    """Run a step of each size. Afterwards the drafters have forgotten all that they saw here."""
    ctx, graphs = runner.ctx, runner.ctx.graphs
    graphs.on_switch = lambda mode: runner.ranks.send(SwitchGraphs(mode))
    # The warm-up writes only the first tokens of a slot. A real request may write any of them.
    graphs.watched_in_job = [ctx.slots.tokens]
    # The largest graph comes first, so that the others fit in its memory. A capture empties
    # torch's cache, so the checks and the largest eager step come last, where their memory can be
    # measured.
    sizes = ctx.capacity.size_classes[::-1]
    graphs.switch(Mode.CAPTURE)
    for size in sizes:
        _run_steps(runner, size, steps=2, capture=True)
    graphs.switch(Mode.RECHECK)
    # One step usually replays every graph of its size, and on other inputs than it was captured on.
    for steps, size in product((1, 2), sizes):
        if graphs.rechecking:
            _run_steps(runner, size, steps)
    _run_steps(runner, ctx.capacity.step_tokens if ctx.overlap else 0, steps=2)
    graphs.switch(Mode.REPLAY)
    ctx.least_size = 0
    with torch.inference_mode():
        ctx.buffers.clear()
    return runner


def _run_steps(runner: DeviceRunner, size: int, steps: int, capture: bool = False) -> None:
    """The first step reads the prompts and compiles. The second has drafts, and may be captured."""
    ctx = runner.ctx
    capacity = replace(ctx.capacity, pages=warm_up_pages(ctx.capacity), fixed_drafts=True)
    engine = Engine(WarmUpRunner(runner), capacity, NO_STOPS)
    long = capacity.state_positions and size >= sum(map(len, LONG_PROMPTS))
    for row, tokens in enumerate(LONG_PROMPTS if long else PROMPTS):
        if prompt := tokens[: capacity.width - 1]:
            most = min(NEW_TOKENS, capacity.width - len(prompt))
            engine.add(Request(row, 0, np.array(prompt, np.int32), most, Sampling(), key=row))
    ctx.least_size = size
    engine.step()
    ctx.graphs.capturing = capture
    for _ in range(steps - 1):
        engine.step()
    ctx.graphs.capturing = False
