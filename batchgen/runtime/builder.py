"""Loads the models and builds an engine on them, for `run`, `bench`, `doctor` and benchmarks."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import count
from typing import NamedTuple

from batchgen.device.backend import Backend
from batchgen.device.context import Launching, StepContext, warm_up_pages
from batchgen.device.logprobs import PAGE_SCORE_BYTES, with_prompt_scores
from batchgen.device.memory import (
    allocating,
    batch_bytes,
    cache_budget,
    check_host_memory,
    check_sizes,
    count_logical_pages,
    default_slots,
    fit_layout,
    free_bytes,
    heap_for_loading,
    heap_for_steps,
    plan_capacity,
    with_recurrent_slots,
)
from batchgen.device.runner import DeviceRunner
from batchgen.device.sampler import SamplingRules
from batchgen.device.sparse import SparsePhases, score_bytes
from batchgen.distributed.group import SINGLE_RANK
from batchgen.distributed.orders import Allocate, LoadHead, LoadModel, UseTuning
from batchgen.distributed.sharding import drafter_ranks
from batchgen.drafters.base import DraftCheckpoint, DrafterSpec
from batchgen.drafters.head import Head, HeadSource
from batchgen.drafters.registry import count_kept_pages, weightless_bytes, weightless_drafters
from batchgen.drafters.self_draft import SelfDrafter
from batchgen.engine.cache_layout import plan_layout
from batchgen.engine.capacity import Capacity
from batchgen.engine.engine import Engine
from batchgen.engine.stops import NO_STOPS, StopRules
from batchgen.model.attention import FINAL_NORM, LayerShape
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

    @property
    def head_shapes(self) -> list[LayerShape]:
        return [shape for spec in self.drafters for shape in spec.shapes]


class DeviceEngine(Engine):
    runner: DeviceRunner


class GroupLoader:
    """Loads rank 0's shards, and has the other ranks load theirs."""

    def __init__(
        self,
        target: Checkpoint,
        drafters: Sequence[DraftCheckpoint],
        backend: Backend,
        precision: Precision,
    ) -> None:
        self._backend, self._precision, self._vocab = backend, precision, target.vocab
        self._numbers = count()
        after_layers = {FINAL_NORM, target.config.get_text_config().num_hidden_layers}
        order = LoadModel(
            *(next(self._numbers), target, self._vocab, precision),
            whole_embedding=any(drafter.reads_embedding for drafter in drafters),
            finish_in_body=any(after_layers & set(drafter.aux_layers) for drafter in drafters),
        )
        backend.ranks.send(order)
        self.target = load_shard(backend, order)

    def model(self, checkpoint: Checkpoint) -> PagedModel:
        backend = self._backend
        if drafter_ranks(checkpoint.config, backend.ranks.size) == 1:
            backend = replace(backend, ranks=SINGLE_RANK)
        number = next(self._numbers) if backend.ranks.size > 1 else 0
        order = LoadModel(number, checkpoint, self._vocab, self._precision.for_drafter, False)
        backend.ranks.send(order)
        return load_shard(backend, order)

    def head(self, source: HeadSource) -> Head:
        order = LoadHead(next(self._numbers), source, source.precision(self._precision))
        self._backend.ranks.send(order)
        return load_head(self.target, order)


def load_models(
    target: Checkpoint,
    drafters: Sequence[DraftCheckpoint],
    backend: Backend,
    precision: Precision = FULL_PRECISION,
) -> Models:
    if backend.is_cpu:
        check_host_memory(target.config, precision, backend)
    names = " and ".join([target.name, *(drafter.name for drafter in drafters)])
    log.info("Loading %s on %s", names, backend)
    loader = GroupLoader(target, drafters, backend, precision)
    return Models(loader.target, [drafter.load(loader.target, loader) for drafter in drafters])


def load_head(target: PagedModel, order: LoadHead) -> Head:
    head = order.source.load(target, order.precision)
    head.index = order.model
    if order.precision.fp8_cache:
        head.cache.use_fp8()
    return head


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
    if order.finish_in_body:
        model.decoder.finish_in_body()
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
    length: float | None = None,  # of a running request, on average; by default half the context
) -> DeviceEngine:
    """Size the batch, tune and check the kernels, size the KV pool, and capture the graphs."""
    target, ranks = models.target, models.target.ranks
    compiled = target.device.type == "cuda" and target.kernels is not REFERENCE
    graphs = bool(launching.recorder) if launching else compiled and not speed.enforce_eager
    drafter_specs = [spec for cache in models.caches[1:] for spec in cache.specs]
    layout = plan_layout(target.cache.specs, context, drafter_specs)
    layout = layout._replace(dialogues=rules.dialogues)
    if layout.slot_bytes:
        budget, most = cache_budget(speed, target.device, ranks.size), default_slots(target.device)
        speed = with_recurrent_slots(speed, layout, budget, length or context / 2, most)
    batch = replace(
        fit_layout(plan_capacity(speed, target.device, context, graphs, layout.groups), layout),
        page_lookahead=max((spec.page_lookahead for spec in models.drafters), default=0),
        draft_margin=max((spec.draft_margin for spec in models.drafters), default=0),
        expert_share=target.weights.expert_share,
    )
    batch = replace(batch, kept_pages=count_kept_pages(speed, target.cache, batch))
    batch = with_prompt_scores(batch) if rules.prompt_logprobs else batch
    if batch.fixed_drafts and batch.drafts < (speed.num_speculative_tokens or 0) and batch.drafts:
        log.warning("This model's recurrent layers can take back %d drafts at most", batch.drafts)
    widths = sum(width for model in models.decoders for width in model.decoder.widths)
    needs = batch_bytes(batch, widths * target.dtype.itemsize, layout.slot_bytes)
    needs |= weightless_bytes(speed, target.device)
    check_sizes(needs, free_bytes(target.device))
    if speed.kv_cache_memory_bytes is not None:
        usable = batch.pages * batch.page_size * layout.token_bytes
        asked = speed.kv_cache_memory_bytes - needs["--max-num-seqs"]
        needs["--kv-cache-memory-bytes"] = min(asked, usable)
        check_sizes(needs, free_bytes(target.device, untouched=True))
    tuning = tune_kernels(models.decoders, batch, speed, shapes=models.head_shapes)
    ranks.send(UseTuning(tuning))
    batch = tuning.with_large_sizes(batch)
    for model in models.decoders if compiled else ():
        shapes = models.head_shapes if model is target else ()
        check_kernels(model, batch, rules.has_logits_processors, shapes)

    def warmed_up(capacity: Capacity, pages: int) -> DeviceRunner:
        ranks.send(order := Allocate(capacity, pages, launching))
        return warm_up(build_runner(models, speed, rules, order))

    # On a GPU, a first runner with only a few pages shows how much memory is left for the pool.
    trial = partial(warmed_up, batch, warm_up_pages(batch))
    states = batch.slots + batch.snapshots
    scores = score_bytes(target.cache, context) if batch.kept_pages else 0
    scores += PAGE_SCORE_BYTES * rules.prompt_logprobs
    logical = count_logical_pages(speed, target.device, layout, states, trial, ranks, scores)
    capacity = replace(batch, pages=min(logical * layout.groups.size, batch.pages))
    log.info(
        "Up to %d requests and %d tokens a step; the KV cache holds %s tokens in %.2f GiB%s",
        capacity.slots,
        capacity.step_tokens,
        f"{capacity.pool_tokens:,}",
        capacity.pages * capacity.page_size * layout.token_bytes / 2**30,
        f", and more of requests past {layout.groups.window:,} tokens" * bool(layout.groups.window),
    )
    if layout.slot_bytes:
        log.info("Their recurrent states take %.2f GiB", states * layout.slot_bytes / 2**30)
    return DeviceEngine(warmed_up(capacity, capacity.pages), capacity, stops)


def allocate(target: PagedModel, drafters: Sequence[KVCache], order: Allocate) -> StepContext:
    """Allocate one rank's caches and step buffers."""
    capacity, pages, launching = order
    target.cache.allocate(pages, capacity.slots, capacity.groups, capacity.snapshots)
    for cache in drafters:
        cache.allocate(pages, capacity.slots)
    return StepContext(capacity, target.kernels, target.device, launching)


def build_runner(
    models: Models, speed: SpeedSettings, rules: SamplingRules, order: Allocate
) -> DeviceRunner:
    ctx = allocate(models.target, models.caches[1:], order)
    specs = [*weightless_drafters(speed, rules.grammar is not None), *models.drafters]
    drafters = [spec.build(ctx, models.target) for spec in specs if ctx.capacity.drafts]
    if ctx.capacity.kept_pages:
        phases = SparsePhases(ctx, models.target, order.pages)
        drafters.append(SelfDrafter(ctx, phases, [drafter.proposal for drafter in drafters]))
    return DeviceRunner(ctx, models.target, drafters, rules, order.pages)
