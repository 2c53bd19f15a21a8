"""Puts an engine together from models, drafters and a runner."""

import logging
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch

from batchgen.device.backend import EMULATED, Backend
from batchgen.device.context import StepContext, rehearsal_pages
from batchgen.device.forward import DRAFTER, TARGET
from batchgen.device.graphs import Recorder, gpu_recorder
from batchgen.device.memory import (
    check_host_memory,
    count_places,
    heap_for_loading,
    heap_for_steps,
    plan_batch,
)
from batchgen.device.runner import DeviceRunner
from batchgen.device.sampler import Sampler, SamplingRules
from batchgen.distributed.group import SINGLE_RANK
from batchgen.distributed.sharding import drafter_ranks
from batchgen.drafters.base import Drafter
from batchgen.drafters.draft_model import ModelDrafter
from batchgen.drafters.eagle3 import Eagle3Drafter, Eagle3Head
from batchgen.drafters.eagle3_checkpoint import HeadCheckpoint
from batchgen.drafters.grammar import ForcedDrafter
from batchgen.drafters.ngram import NgramDrafter
from batchgen.drafters.registry import DraftCheckpoint
from batchgen.engine.capacity import Capacity
from batchgen.model.cache import KVCache
from batchgen.model.checkpoint import Checkpoint
from batchgen.model.loader.load import load_weights, make_paged
from batchgen.model.paged import PagedModel
from batchgen.runtime.warmup import rehearse
from batchgen.settings import FULL_PRECISION, Precision, SpeedSettings
from batchgen.tuning.startup import tune_kernels
from batchgen.tuning.trials import check_kernels
from batchgen_kernels import REFERENCE

log = logging.getLogger(__name__)


class Models(NamedTuple):
    target: PagedModel
    drafter: PagedModel | Eagle3Head | None = None

    @property
    def caches(self) -> list[KVCache]:
        """A page holds keys and values for each of them."""
        return [model.cache for model in self if model is not None]

    @property
    def paged(self) -> list[PagedModel]:
        """The target, and a draft model."""
        return [model for model in self if isinstance(model, PagedModel)]


class Launching(NamedTuple):
    """How steps are launched: whether the host plans ahead, and what records graphs."""

    overlap: bool
    recorder: Recorder | None = None


def usual_launching(model: PagedModel, capacity: Capacity) -> Launching:
    """Emulated kernels get a GPU's padded batches."""
    overlap = model.device.type == "cuda" or model.kernels.name.startswith(EMULATED)
    return Launching(overlap, gpu_recorder(model.device) if capacity.size_classes else None)


class Loading(NamedTuple):
    """What every rank that shares a model must do alike."""

    vocab: int
    precision: Precision
    whole_embedding: bool = False


def load_models(
    target: Checkpoint,
    drafter: DraftCheckpoint | None,
    backend: Backend,
    precision: Precision = FULL_PRECISION,
) -> Models:
    """Rank 0 alone holds an EAGLE-3 head."""
    if backend.is_cpu:
        check_host_memory(target.config, precision, backend)
    log.info("Loading %s on %s", " and ".join(c.name for c in (target, drafter) if c), backend)

    def load(role: int, checkpoint: Checkpoint, on: Backend, how: Loading) -> PagedModel:
        on.ranks.tell("load", role, str(checkpoint.folder), checkpoint.dummy, how)
        return load_model(checkpoint, on, how)

    how = Loading(target.vocab, precision, whole_embedding=isinstance(drafter, HeadCheckpoint))
    model = load(TARGET, target, backend, how)
    if not isinstance(drafter, Checkpoint):
        return Models(model, None if drafter is None else Eagle3Head(drafter, model))
    if drafter_ranks(drafter.config, backend.ranks.size) == 1:
        backend = replace(backend, ranks=SINGLE_RANK)
    how = Loading(target.vocab, precision.for_drafter)
    return Models(model, load(DRAFTER, drafter, backend, how))


def load_model(checkpoint: Checkpoint, backend: Backend, how: Loading) -> PagedModel:
    kernels, ranks, quantize = backend.kernels, backend.ranks, how.precision.fp8_weights
    if backend.is_cpu:
        heap_for_loading()
    module = load_weights(
        checkpoint, backend.dtype, backend.device, kernels, ranks, quantize, how.whole_embedding
    )
    model = make_paged(module, kernels, how.vocab, ranks)
    if backend.is_cpu:
        heap_for_steps()
    # Only now, since the comparison with the stock model would take FP8's rounding for an error.
    if how.precision.fp8_cache:
        model.cache.dtype = torch.uint8
    return model


def prepare_runner(
    models: Models,
    speed: SpeedSettings,
    context: int,
    rules: SamplingRules,
    launching: Launching | None = None,
) -> DeviceRunner:
    """A runner that is sized for the device, tuned, checked and warmed up."""
    target = models.target
    on_gpu = target.device.type == "cuda"
    compiled = on_gpu and target.kernels is not REFERENCE
    graphs = bool(launching.recorder) if launching else compiled and not speed.enforce_eager
    peek = int(isinstance(models.drafter, Eagle3Head))
    groups = target.cache.best_groups(context, sum(c.page_bytes for c in models.caches[1:]))
    target.cache.arrange(groups)
    batch = plan_batch(speed, target.device, context, graphs, peek, groups)
    batch = replace(batch, expert_share=target.weights.expert_share)
    tuning = tune_kernels(models.paged, batch, speed)
    target.ranks.tell("use_tuning", tuning)
    batch = tuning.with_large_sizes(batch)
    for model in models.paged if compiled else ():
        check_kernels(model, batch, rules.shaped)

    def rehearsed(capacity: Capacity, pages: int) -> DeviceRunner:
        target.ranks.tell("set_stage", capacity, pages, launching)
        for cache in models.caches:
            cache.allocate(pages)
        how = launching or usual_launching(target, capacity)
        runner = build_runner(models, speed, capacity, rules, how)
        rehearse(runner)
        return runner

    page_bytes = sum(cache.page_bytes for cache in models.caches)
    trial = partial(rehearsed, batch, rehearsal_pages(batch))
    places = count_places(speed, target.device, page_bytes * groups.size, trial, target.ranks)
    capacity = replace(batch, pages=min(places * groups.size, batch.pages))
    log.info(
        "Up to %d requests and %d tokens a step; the KV cache holds %s tokens in %.2f GiB%s",
        capacity.slots,
        capacity.step_tokens,
        f"{capacity.pool_tokens:,}",
        capacity.pages * page_bytes / 2**30,
        f", and more of requests past {groups.window:,} tokens" * bool(groups.sliding),
    )
    return rehearsed(capacity, capacity.pages)


def build_runner(
    models: Models,
    speed: SpeedSettings,
    capacity: Capacity,
    rules: SamplingRules,
    launching: Launching,
) -> DeviceRunner:
    """The models' caches must be allocated."""
    target, drafter = models
    stage = StepContext(capacity, target.kernels, target.device, *launching)
    sampler = Sampler(stage, rules)
    drafters: list[Drafter] = []
    if capacity.drafts:
        if sampler.guide is not None:
            drafters.append(ForcedDrafter(stage, sampler.guide))
        if speed.speculate in ("auto", "ngram"):
            drafters.append(NgramDrafter(stage, speed.ngram_table_bytes))
        if isinstance(drafter, PagedModel):
            drafters.append(ModelDrafter(stage, drafter, target))
        elif drafter is not None:
            drafters.append(Eagle3Drafter(stage, drafter, target))
    fixed = speed.num_speculative_tokens is not None
    return DeviceRunner(stage, target, drafters, sampler, fixed)
