"""Whether a model fits a GPU, and the number of ranks that gets the most from each GPU."""

from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import torch

from batchgen.cluster.gpus import GIB, GPUS, Gpu
from batchgen.device.memory import (
    GPU_BATCH,
    WORKING_BYTES,
    WORKING_SHARE,
    batch_bytes,
    check_sizes,
    count_snapshots,
    plan_capacity,
    with_recurrent_slots,
)
from batchgen.distributed.sharding import drafter_ranks, why_not_sharded
from batchgen.drafters.registry import open_drafters, weightless_bytes
from batchgen.engine.cache_layout import plan_layout
from batchgen.errors import Refusal
from batchgen.model.checkpoint import Checkpoint
from batchgen.model.footprint import measure_footprint
from batchgen.model.loader.skeleton import build_skeleton
from batchgen.settings import Precision, SpeedSettings

SIZES = (1, 2, 4, 8)
# The prompt length that the advice on -tp and the number of recurrent states assume. Only `plan`
# measures the real ones.
USUAL_PROMPT = 512
# The shares of a data sheet's figures that kernels are taken to reach.
BANDWIDTH_SHARE, FLOPS_SHARE = 0.75, 0.5
EXCHANGE_SECONDS = 20e-6  # the latency of an all-reduce
# More ranks must gain this much to be recommended.
LEAST_GAIN = 1.05


class Samples(NamedTuple):
    """A job's lengths, in tokens."""

    prompt: float
    completion: float
    longest: int  # prompt and completion together
    context: int
    cached: float = 0  # how much of the prompt comes from the prefix cache


class Fit(NamedTuple):
    """One choice of -tp. The memory is that of rank 0, which holds the most."""

    ranks: int
    weight_bytes: int
    pool_tokens: int
    requests: float  # at once; 0 if it does not fit
    tokens_per_second: float  # for each GPU, without speculation


def local_gpu(device: str) -> Gpu | None:
    """This process's GPU, with the speeds of the known one that is nearest in memory."""
    if device == "cpu" or not torch.cuda.is_available():
        return None
    found = torch.cuda.get_device_properties(0)
    nearest = min(GPUS.values(), key=lambda gpu: abs(gpu.memory - found.total_memory))
    return nearest._replace(name=found.name, memory=found.total_memory)


class Planner:
    """Estimates memory and throughput for each -tp, from configs and data sheets alone."""

    def __init__(
        self,
        target: Checkpoint,
        speed: SpeedSettings,
        precision: Precision,
        gpu: Gpu,
        samples: Samples,
    ) -> None:
        dtype = torch.float32 if speed.dtype == "float32" else torch.bfloat16
        self._target = build_skeleton(target.config, dtype)
        drafters = open_drafters(speed, target, weights=False)
        self._whole_embedding = any(drafter.reads_embedding for drafter in drafters)
        configs = (drafter.decoder_config for drafter in drafters)
        self._drafters = [build_skeleton(config, dtype) for config in configs if config is not None]
        heads = (drafter.head for drafter in drafters if drafter.head is not None)
        self._heads = [(head.skeleton(dtype), head.precision(precision)) for head in heads]
        self._speed, self._precision, self._gpu, self._samples = speed, precision, gpu, samples

    def check(self) -> Fit:
        """Refuse the job unless the model fits with the -tp that was asked for."""
        fit = self.fit(self._speed.tensor_parallel_size)
        if not fit.requests:
            raise Refusal(
                f"The model does not fit {self.describe(fit)}, which leaves a KV cache of "
                f"{fit.pool_tokens:,} tokens, and a sample may need {self._samples.longest:,}. "
                + self.advice()
            )
        self._check_sizes(fit)
        return fit

    def _check_sizes(self, fit: Fit) -> None:
        """What `build_engine` would refuse, but before the queue and the download."""
        speed, device = self._speed, torch.device("cuda")
        batch = plan_capacity(speed, device, self._samples.context, graphs=False)
        width = self._target.config.get_text_config().hidden_size
        needs = batch_bytes(batch, width * self._target.dtype.itemsize)
        needs |= weightless_bytes(speed, device)
        if speed.kv_cache_memory_bytes is not None:
            caches = measure_footprint(self._target, fit.ranks, self._precision).caches
            usable = batch.pages * batch.page_size * sum(cache.token_bytes for cache in caches)
            needs["--kv-cache-memory-bytes"] = min(speed.kv_cache_memory_bytes, usable)
        check_sizes(needs, self._gpu.memory - fit.weight_bytes)

    def describe(self, fit: Fit) -> str:
        gpu, shared = self._gpu, fit.ranks > 1
        return (
            f"{fit.ranks if shared else 'one'} {gpu.name} ({gpu.memory / GIB:.0f} GiB): "
            f"the weights take {fit.weight_bytes / GIB:,.1f} GiB{' on each' * shared}"
        )

    @cached_property
    def options(self) -> list[Fit]:
        """The numbers of ranks that fit."""
        configs = [self._target.config, *(head.config for head, _ in self._heads)]
        sizes = [n for n in SIZES if not any(why_not_sharded(config, n) for config in configs)]
        return [fit for fit in map(self.fit, sizes) if fit.requests]

    def advice(self) -> str:
        if not (options := self.options):
            return (
                f"No -tp up to {SIZES[-1]} fits. Try --quantization fp8, --kv-cache-dtype fp8 or "
                "a lower --max-tokens."
            )
        most = max(fit.tokens_per_second for fit in options)
        best = next(fit for fit in options if fit.tokens_per_second * LEAST_GAIN >= most)
        least = f" The least that fits is -tp {options[0].ranks}." * (best != options[0])
        return (
            f"Use -tp {best.ranks}: by estimate it gives the most tokens a GPU for completions of "
            f"{self._samples.completion:,.0f} tokens.{least}"
        )

    def fit(self, ranks: int, samples: Samples | None = None) -> Fit:
        speed, gpu = self._speed, self._gpu
        prompt, completion, longest, context, cached = samples or self._samples
        precision, whole_embedding = self._precision, self._whole_embedding
        target = measure_footprint(self._target, ranks, precision, whole_embedding, on_gpu=True)
        footprints = [target]
        for drafter in self._drafters:
            shards = drafter_ranks(drafter.config, ranks)
            footprints.append(
                measure_footprint(drafter, shards, precision.for_drafter, on_gpu=True)
            )
        footprints += [
            measure_footprint(head, ranks, own, on_gpu=True) for head, own in self._heads
        ]
        weights = sum(footprint.weight_bytes for footprint in footprints)
        working = min(WORKING_BYTES, gpu.memory * WORKING_SHARE)
        pool = max(gpu.memory * speed.gpu_memory_utilization - weights - working, 0)
        if speed.kv_cache_memory_bytes is not None:
            pool = max(min(speed.kv_cache_memory_bytes, gpu.memory - weights), 0)
        others = [spec for footprint in footprints[1:] for spec in footprint.caches]
        layout = plan_layout(target.caches, context, others)
        layout = layout._replace(dialogues=bool(getattr(precision, "rollout", None)))
        assumed = min(USUAL_PROMPT + completion / 2, context)
        speed = with_recurrent_slots(speed, layout, pool, assumed, GPU_BATCH[0])
        batch = plan_capacity(speed, torch.device("cuda"), context, False, layout.groups)
        snapshots = count_snapshots(layout, batch.slots)
        pool = max(pool - (batch.slots + snapshots) * layout.slot_bytes, 0)
        tokens = int(pool // layout.request_bytes(1))
        pages = int(pool // (layout.token_bytes * batch.page_size))
        if max(tokens, replace(batch, pages=pages, snapshots=snapshots).longest_request) < longest:
            return Fit(ranks, weights, tokens, 0, 0)

        # On average a running request is half done, and each step also reads some new prompts.
        length = prompt + completion / 2
        requests = min(pool / layout.request_bytes(length), batch.slots)
        fed = requests * (1 + (prompt - cached) / max(completion, 1))
        bandwidth = gpu.bandwidth * BANDWIDTH_SHARE
        flops = gpu.flops * FLOPS_SHARE * (2 if target.fp8_weights and gpu.has_fp8 else 1)
        seconds = max(target.weight_bytes / bandwidth, 2 * target.used_weights * fed / flops)
        read = sum(c.token_bytes * min(length, c.window or length) for c in target.caches)
        seconds += requests * (read + layout.slot_bytes) / bandwidth
        layers = self._target.config.get_text_config().num_hidden_layers
        seconds += 2 * layers * self._all_reduce_seconds(ranks, fed)
        return Fit(ranks, weights, tokens, requests, requests / seconds / ranks)

    def _all_reduce_seconds(self, ranks: int, tokens: float) -> float:
        if ranks == 1:
            return 0.0
        width = self._target.config.get_text_config().hidden_size
        size = tokens * width * self._target.dtype.itemsize
        link = self._gpu.link * (ranks - 1 if self._gpu.mesh else 1)
        return EXCHANGE_SECONDS + 2 * (ranks - 1) / ranks * size / link
