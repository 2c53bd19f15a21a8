"""Puts an engine together from models, drafters and a runner."""

import logging
from dataclasses import replace
from typing import NamedTuple

from batchgen.config import SpeedSettings
from batchgen.device.backend import Backend, choose_backend
from batchgen.device.drafting import Drafter
from batchgen.device.graphs import Recorder, gpu_recorder
from batchgen.device.memory import count_pages, plan_batch
from batchgen.device.picking import Picker, Rules
from batchgen.device.runner import DeviceRunner
from batchgen.device.self_check import check_kernels
from batchgen.device.stage import REHEARSAL_PAGES, Stage
from batchgen.drafters.draft_model import ModelDrafter
from batchgen.drafters.eagle3 import Eagle3Drafter
from batchgen.drafters.forced import ForcedDrafter
from batchgen.drafters.ngram import NgramDrafter
from batchgen.engine.capacity import Capacity
from batchgen.engine.loop import Engine
from batchgen.engine.stops import StopRules
from batchgen.model.cache import KVCache
from batchgen.model.checkpoint import Checkpoint
from batchgen.model.draft_checkpoint import DraftCheckpoint
from batchgen.model.eagle3 import Eagle3Head
from batchgen.model.loading import load_weights, make_paged
from batchgen.model.paged import PagedModel
from batchgen.rehearsal import rehearse
from batchgen_kernels import TWINS

log = logging.getLogger(__name__)


class Models(NamedTuple):
    target: PagedModel
    drafter: PagedModel | Eagle3Head | None = None

    @property
    def caches(self) -> list[KVCache]:
        """A page holds keys and values for each of them."""
        return [model.cache for model in self if model is not None]


class Launching(NamedTuple):
    """How steps are launched: whether the host plans ahead, and what records graphs."""

    overlap: bool
    recorder: Recorder | None = None


def load_engine(
    target: Checkpoint,
    drafter: DraftCheckpoint | None,
    speed: SpeedSettings,
    context: int,
    stops: StopRules,
    rules: Rules,
) -> Engine:
    models = load_models(target, drafter, choose_backend(speed))
    runner = prepare_runner(models, speed, context, rules)
    return Engine(runner, runner.stage.capacity, stops)


def load_models(target: Checkpoint, drafter: DraftCheckpoint | None, backend: Backend) -> Models:
    log.info("Loading %s on %s", " and ".join(c.name for c in (target, drafter) if c), backend)

    def load(checkpoint: Checkpoint) -> PagedModel:
        module = load_weights(checkpoint, backend.dtype, backend.device)
        return make_paged(module, backend.kernels, target.vocab)

    model = load(target)
    if isinstance(drafter, Checkpoint):
        return Models(model, load(drafter))
    return Models(model, None if drafter is None else Eagle3Head(drafter, model))


def prepare_runner(
    models: Models,
    speed: SpeedSettings,
    context: int,
    rules: Rules,
    launching: Launching | None = None,
) -> DeviceRunner:
    """A runner that is sized for the device, checked and warmed up."""
    target = models.target
    on_gpu = target.device.type == "cuda"
    compiled = on_gpu and target.kernels is not TWINS
    graphs = bool(launching.recorder) if launching else compiled and not speed.enforce_eager
    peek = int(isinstance(models.drafter, Eagle3Head))
    batch = plan_batch(speed, target.device, context, graphs, peek)
    for model in models if compiled else ():
        if isinstance(model, PagedModel):
            check_kernels(model, batch)

    def rehearsed(capacity: Capacity, pages: int) -> DeviceRunner:
        for cache in models.caches:
            cache.allocate(pages)
        how = launching or Launching(on_gpu, gpu_recorder(target.device) if graphs else None)
        runner = build_runner(models, speed, capacity, rules, how)
        rehearse(runner)
        return runner

    page_bytes = sum(cache.page_bytes for cache in models.caches)
    pages = count_pages(
        speed, target.device, page_bytes, trial=lambda: rehearsed(batch, 1 + REHEARSAL_PAGES)
    )
    capacity = replace(batch, pages=min(pages, batch.pages))
    log.info(
        "Up to %d requests and %d tokens a step; the KV cache holds %s tokens in %.2f GiB",
        capacity.slots,
        capacity.step_tokens,
        f"{capacity.pool_tokens:,}",
        capacity.pages * page_bytes / 2**30,
    )
    return rehearsed(capacity, capacity.pages)


def build_runner(
    models: Models,
    speed: SpeedSettings,
    capacity: Capacity,
    rules: Rules,
    launching: Launching,
) -> DeviceRunner:
    """The models' caches must be allocated."""
    target, drafter = models
    stage = Stage(capacity, target.kernels, target.device, *launching)
    picker = Picker(stage, rules)
    drafters: list[Drafter] = []
    if capacity.drafts:
        if picker.guide is not None:
            drafters.append(ForcedDrafter(stage, picker.guide))
        if speed.speculate in ("auto", "ngram"):
            drafters.append(NgramDrafter(stage, speed.ngram_table_bytes))
        if isinstance(drafter, PagedModel):
            drafters.append(ModelDrafter(stage, drafter, target))
        elif drafter is not None:
            drafters.append(Eagle3Drafter(stage, drafter, target))
    fixed = speed.num_speculative_tokens is not None
    return DeviceRunner(stage, target, drafters, picker, fixed)
