"""Loads the models and builds an engine on them, for `run`, `bench`, `doctor` and benchmarks."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from batchgen.device.backend import Backend
from batchgen.device.context import Launching, StepContext, warm_up_pages
from batchgen.device.memory import (
    allocating,
    batch_bytes,
    check_host_memory,
    check_sizes,
    count_logical_pages,
    free_bytes,
    heap_for_loading,
    heap_for_steps,
    plan_capacity,
)
from batchgen.device.runner import DeviceRunner
from batchgen.device.sampler import SamplingRules
from batchgen.distributed.group import SINGLE_RANK
from batchgen.distributed.orders import Allocate, LoadModel, UseTuning
from batchgen.distributed.sharding import drafter_ranks
from batchgen.drafters.base import DraftCheckpoint, DrafterSpec
from batchgen.drafters.registry import weightless_bytes, weightless_drafters
from batchgen.engine.cache_layout import plan_layout
from batchgen.engine.capacity import Capacity
from batchgen.engine.engine import Engine
from batchgen.engine.stops import NO_STOPS, StopRules
from batchgen.model.cache import KVCache
from batchgen.model.checkpoint import Checkpoint
from batchgen.model.loader.load import load_checked, make_paged
from batchgen.model.paged import PagedModel
from batchgen.runtime.warmup import warm_up
from batchgen.settings import FULL_PRECISION, Precision, SpeedSettings
from batchgen.tuning.startup import tune_kernels
from batchgen.tuning.trials import check_kernels
from batchgen_kernels import REFERENCE

log = logging.getLogger(__name__)

PLAIN_SAMPLING = SamplingRules()


class Models(NamedTuple):
    target: PagedModel
    drafters: Sequence[DrafterSpec] = ()

    @property
    def caches(self) -> list[KVCache]:
        """The target's comes first."""
        return [self.target.cache, *(cache for spec in self.drafters for cache in spec.caches)]

    @property
    def decoders(self) -> list[PagedModel]:
        return [self.target, *(model for spec in self.drafters for model in spec.decoders)]


class DeviceEngine(Engine):
    runner: DeviceRunner


def load_models(
    target: Checkpoint,
    drafters: Sequence[DraftCheckpoint],
    backend: Backend,
    precision: Precision = FULL_PRECISION,
) -> Models:
    """Load rank 0's shards, and have the other ranks load theirs."""
    if backend.is_cpu:
        check_host_memory(target.config, precision, backend)
    names = " and ".join([target.name, *(drafter.name for drafter in drafters)])
    log.info("Loading %s on %s", names, backend)
    sharded: list[LoadModel] = []

    def load(checkpoint: Checkpoint, on: Backend, how: Precision, embedding: bool) -> PagedModel:
        order = LoadModel(len(sharded), checkpoint, target.vocab, how, embedding)
        if on.ranks.size > 1:
            sharded.append(order)
            on.ranks.send(order)
        return load_shard(on, order)

    def load_decoder(checkpoint: Checkpoint) -> PagedModel:
        alone = drafter_ranks(checkpoint.config, backend.ranks.size) == 1
        on = replace(backend, ranks=SINGLE_RANK) if alone else backend
        return load(checkpoint, on, precision.for_drafter, False)

    model = load(target, backend, precision, any(drafter.reads_embedding for drafter in drafters))
    return Models(model, [drafter.load(model, load_decoder) for drafter in drafters])


def load_shard(backend: Backend, order: LoadModel) -> PagedModel:
    """This rank's part of one model, which with a single rank is all of it."""
    checkpoint, quantize = order.checkpoint, order.precision.fp8_weights
    kernels, ranks = backend.kernels, backend.ranks
    if backend.is_cpu:
        heap_for_loading()
    module = load_checked(
        checkpoint, backend.dtype, backend.device, kernels, ranks, quantize, order.whole_embedding
    )
    model = make_paged(module, kernels, order.vocab, ranks)
    model.index = order.model
    if backend.is_cpu:
        heap_for_steps()
    # `make_paged` compares logits with transformers', and would take FP8's rounding for an error.
    if order.precision.fp8_cache:
        model.cache.use_fp8()
    return model


@allocating()
def build_engine(
    models: Models,
    speed: SpeedSettings,
    context: int,
    rules: SamplingRules = PLAIN_SAMPLING,
    stops: StopRules = NO_STOPS,
    launching: Launching | None = None,  # by default, what suits the device
) -> DeviceEngine:
    """Size the batch, tune and check the kernels, size the KV pool, and capture the graphs."""
    target, ranks = models.target, models.target.ranks
    compiled = target.device.type == "cuda" and target.kernels is not REFERENCE
    graphs = bool(launching.recorder) if launching else compiled and not speed.enforce_eager
    drafter_specs = [spec for cache in models.caches[1:] for spec in cache.specs]
    layout = plan_layout(target.cache.specs, context, drafter_specs)
    batch = replace(
        plan_capacity(speed, target.device, context, graphs, layout.groups),
        page_lookahead=max((spec.page_lookahead for spec in models.drafters), default=0),
        prefix_caching=layout.prefix_caching,
        expert_share=target.weights.expert_share,
    )
    widths = sum(width for model in models.decoders for width in model.decoder.widths)
    needs = batch_bytes(batch, widths * target.dtype.itemsize)
    needs |= weightless_bytes(speed, target.device)
    check_sizes(needs, free_bytes(target.device))
    if speed.kv_cache_memory_bytes is not None:
        usable = batch.pages * batch.page_size * layout.token_bytes
        needs["--kv-cache-memory-bytes"] = min(speed.kv_cache_memory_bytes, usable)
        check_sizes(needs, free_bytes(target.device, untouched=True))
    tuning = tune_kernels(models.decoders, batch, speed)
    ranks.send(UseTuning(tuning))
    batch = tuning.with_large_sizes(batch)
    for model in models.decoders if compiled else ():
        check_kernels(model, batch, rules.has_logits_processors)

    def warmed_up(capacity: Capacity, pages: int) -> DeviceRunner:
        ranks.send(order := Allocate(capacity, pages, launching))
        return warm_up(build_runner(models, speed, rules, order))

    # On a GPU, a first runner with only a few pages shows how much memory is left for the pool.
    trial = partial(warmed_up, batch, warm_up_pages(batch))
    logical = count_logical_pages(speed, target.device, layout, batch.slots, trial, ranks)
    capacity = replace(batch, pages=min(logical * layout.groups.size, batch.pages))
    log.info(
        "Up to %d requests and %d tokens a step; the KV cache holds %s tokens in %.2f GiB%s",
        capacity.slots,
        capacity.step_tokens,
        f"{capacity.pool_tokens:,}",
        capacity.pages * capacity.page_size * layout.token_bytes / 2**30,
        f", and more of requests past {layout.groups.window:,} tokens" * bool(layout.groups.window),
    )
    return DeviceEngine(warmed_up(capacity, capacity.pages), capacity, stops)


def allocate(target: PagedModel, drafters: Sequence[KVCache], order: Allocate) -> StepContext:
    """Allocate one rank's caches and step buffers."""
    capacity, pages, launching = order
    target.cache.allocate(pages, capacity.slots, capacity.groups)
    for cache in drafters:
        cache.allocate(pages, capacity.slots)
    return StepContext(capacity, target.kernels, target.device, launching)


def build_runner(
    models: Models, speed: SpeedSettings, rules: SamplingRules, order: Allocate
) -> DeviceRunner:
    ctx = allocate(models.target, models.caches[1:], order)
    specs = [*weightless_drafters(speed, rules.grammar is not None), *models.drafters]
    drafters = [spec.build(ctx, models.target) for spec in specs if ctx.capacity.drafts]
    return DeviceRunner(ctx, models.target, drafters, rules)
