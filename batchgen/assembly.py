"""Puts an engine together from models, drafters and a runner."""

import logging
from collections.abc import Sequence

import numpy as np

from batchgen.config import Capacity, Sampling, SpeedSettings
from batchgen.device.backend import choose_backend
from batchgen.device.drafting import Drafter
from batchgen.device.memory import plan_capacity
from batchgen.device.runner import DeviceRunner
from batchgen.device.self_check import check_kernels
from batchgen.drafters.draft_model import ModelDrafter
from batchgen.drafters.ngram import NgramDrafter
from batchgen.engine.loop import Engine
from batchgen.engine.request import Request
from batchgen.engine.stops import StopRules
from batchgen.model.checkpoint import Checkpoint
from batchgen.model.loading import load_weights, make_paged
from batchgen.model.paged import PagedModel
from batchgen.model.support import context_limit
from batchgen_kernels import TWINS

log = logging.getLogger(__name__)

DEFAULT_DRAFTS = 4
SHORTEST_MATCH = 2
# Unless drafts were asked for, only lookups that are very likely to be right are worth a token.
SHORTEST_MATCH_UNASKED = 8


def load_engine(
    checkpoints: Sequence[Checkpoint], speed: SpeedSettings, context: int, stops: StopRules
) -> Engine:
    """`checkpoints` is the target, then any draft model."""
    backend, target = choose_backend(speed), checkpoints[0]
    log.info("Loading %s on %s", " and ".join(c.name for c in checkpoints), backend)
    modules = [load_weights(c.folder, backend.dtype, backend.device) for c in checkpoints]
    models = [make_paged(module, backend.kernels, target.vocab) for module in modules]
    return build_engine(models, speed, context, stops, overlap=not backend.is_cpu)


def build_engine(
    models: Sequence[PagedModel],
    speed: SpeedSettings,
    context: int,
    stops: StopRules,
    overlap: bool,
) -> Engine:
    """`models` is the target, then any draft model."""
    drafts = (
        DEFAULT_DRAFTS if speed.num_speculative_tokens is None else speed.num_speculative_tokens
    )
    capacity = plan_capacity(models, speed, context, 0 if speed.speculate == "off" else drafts)
    log.info(
        "Up to %d requests and %d tokens a step; the KV cache holds %s tokens in %.2f GiB",
        capacity.slots,
        capacity.step_tokens,
        f"{capacity.pool_tokens:,}",
        capacity.pages * sum(model.page_bytes for model in models) / 2**30,
    )
    for model in models:
        if model.device.type == "cuda" and model.kernels is not TWINS:
            check_kernels(model, capacity)
    runner = build_runner(models, speed, capacity, stops.end_tokens, overlap)
    _warm_up(Engine(runner, capacity, stops), capacity)
    return Engine(runner, capacity, stops)


def build_runner(
    models: Sequence[PagedModel],
    speed: SpeedSettings,
    capacity: Capacity,
    end_tokens: Sequence[int],
    overlap: bool,
) -> DeviceRunner:
    for model in models:
        model.allocate(capacity.pages)
    target, *draft_models = models
    drafters: list[Drafter] = []
    if capacity.drafts:
        if speed.speculate in ("auto", "ngram"):
            asked = speed.speculate == "ngram" or speed.num_speculative_tokens is not None
            shortest = SHORTEST_MATCH if asked else SHORTEST_MATCH_UNASKED
            drafters.append(NgramDrafter(target.kernels, capacity.drafts, shortest))
        for model in draft_models:
            context, _ = context_limit(model.module.config)
            drafters.append(ModelDrafter(model, capacity, context, exact=not overlap))
    return DeviceRunner(target, drafters, capacity, end_tokens, overlap)


def _warm_up(engine: Engine, capacity: Capacity) -> None:
    """Run one short request, so that kernels are compiled before the job's clock starts."""
    prompt = np.zeros(min(4, capacity.width - 1), np.int32)
    engine.add(Request(0, 0, prompt, min(2, capacity.width - len(prompt)), Sampling(), key=0))
    while not engine.idle:
        engine.step()
