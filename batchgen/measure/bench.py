"""`bench`, which compares the engine's speed with the hardware's limit, and `tune`."""

import logging
import os
import re
import time
from collections import defaultdict, deque
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from datetime import datetime
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.profiler import ProfilerActivity, profile

from batchgen.device.backend import Backend
from batchgen.device.memory import default_slots, plan_capacity
from batchgen.device.sampler import SamplingRules
from batchgen.distributed.follower import start_ranks
from batchgen.drafters.registry import open_drafters
from batchgen.engine.engine import Engine
from batchgen.engine.request import Request, Sample
from batchgen.engine.stops import NO_STOPS, StopRules
from batchgen.errors import Refusal
from batchgen.inputs.shards import RowReader
from batchgen.measure.limit import count_work, find_bound, measure_machine, wait_for
from batchgen.model.checkpoint import Checkpoint
from batchgen.model.support import context_limit
from batchgen.process.child import Crash
from batchgen.process.followers import Loss
from batchgen.prompts.chats import BadPrompt
from batchgen.prompts.requests import RequestBuilder
from batchgen.runtime.builder import build_engine, load_models
from batchgen.runtime.fit import USUAL_PROMPT, Planner, Samples, local_gpu
from batchgen.runtime.job_input import open_input
from batchgen.runtime.model_settings import resolve_sampling, sampling_rules
from batchgen.runtime.recipe import resolve_recipe, stop_rules
from batchgen.settings import SpeedSettings, TextSettings
from batchgen.store.folder import STAGING
from batchgen.store.manifest import count_rows
from batchgen.tuning import startup

log = logging.getLogger(__name__)


# A kernel is of the first kind whose pattern matches its name. The keys are in `bench --json`.
KINDS = {
    "attention": r"paged_attention|schedule_kernel",
    "delta rule": r"delta_|fold_log|causal_conv",
    "fused layers": r"add_norm|silu_mul|rotate_and|rotary_|write_kv|quantize_k|gate_heads|soft_cap",
    "sampling": r"sample|logprobs|accept",
    "n-grams": r"lookup|learn|guess",
    "matrix products": r"matmul_kernel|multiply|linear|gem[mv]|::(add)?mm|Cijk|nvjet|cu(tl|bl)as",
    "expert routing": r"choose_experts|group_pairs|combine_kernel",
    "other": r"",
}


# One step in this many is profiled. On a GPU that empties the queue of launches, so it is rarer.
CPU_PROFILE_STEPS, GPU_PROFILE_STEPS = 16, 128


class Workload(NamedTuple):
    requests: list[Request]
    context: int
    stops: StopRules
    rules: SamplingRules


def read_workload(inputs: tuple[str, ...], text: TextSettings, target: Checkpoint) -> Workload:
    """Rows that can't be generated are left out."""
    with TemporaryDirectory() as temporary:
        found = open_input(inputs, text, lambda: target, Path(temporary, STAGING))
        recipe = resolve_recipe(text, target, found.schema)
        table = RowReader(*found).read(range(count_rows(found.shards, recipe)))
    request_builder = RequestBuilder(target.tokenizer, recipe, datetime.now(), target.vocab)
    requests, problem = [], None
    for row, cells in enumerate(request_builder.rows(table)):
        prompt = None
        for n in range(recipe.n):
            try:
                if prompt is None or request_builder.per_sample:
                    prompt = request_builder.prompt(row, cells, n)
                requests.append(request_builder.request(row, n, prompt, Sample()))
            except BadPrompt as error:
                problem = error
    if not requests:
        raise Refusal(f"None of the first {len(table):,} rows can be generated: {problem}.")
    stops, rules = stop_rules(recipe, target), sampling_rules(recipe, target)
    return Workload(requests, recipe.max_model_len, stops, rules)


def random_workload(length: int, rows: int, text: TextSettings, target: Checkpoint) -> Workload:
    """Each completion runs to the limit."""
    context, (limit, reason) = length + text.max_tokens, context_limit(target.config)
    if context > limit:
        raise Refusal(f"--input-len plus --max-tokens can be at most {limit}: {reason}.")
    random, sampling = np.random.default_rng(0), resolve_sampling(text, target)
    prompts = random.integers(0, target.vocab, (rows, length), np.int32)
    requests = [Request(i, 0, p, text.max_tokens, sampling, key=i) for i, p in enumerate(prompts)]
    return Workload(requests, context, NO_STOPS, SamplingRules())


class Profile:
    """Where the device's time goes in some steps, by kind of kernel."""

    def __init__(self, device: torch.device) -> None:
        # The profiler would log each start and stop.
        os.environ.setdefault("KINETO_LOG_LEVEL", "6")
        self._on_gpu = device.type == "cuda"
        self._microseconds: dict[str, float] = defaultdict(float)

    @contextmanager
    def watching(self) -> Iterator[None]:
        activity = ProfilerActivity.CUDA if self._on_gpu else ProfilerActivity.CPU
        with profile(activities=[activity], acc_events=True) as profiler:
            yield
        for event in profiler.key_averages():
            kind = next(kind for kind, names in KINDS.items() if re.search(names, event.key))
            spent = event.self_device_time_total if self._on_gpu else event.self_cpu_time_total
            self._microseconds[kind] += spent

    def shares(self) -> dict[str, float]:
        total = sum(self._microseconds.values())
        return {kind: self._microseconds[kind] / total for kind in KINDS if total}


def bench(
    inputs: tuple[str, ...], input_len: int, text: TextSettings, speed: SpeedSettings
) -> dict[str, Any]:
    """Without `inputs` or `--rows`, the prompts are `input_len` random tokens."""
    if text.rollout:
        raise Refusal(
            "bench can't run a --rollout. Measure its model on prompts like its calls, with "
            "--input or --input-len, or run the job itself with --max-examples."
        )
    started = time.perf_counter()
    with start_ranks(speed, give_up) as backend:
        return _bench(inputs, input_len, text, speed, backend, started)


def give_up(loss: Loss) -> None:
    log.error("Error: %s", loss.cause if isinstance(loss, Crash) else loss)
    os._exit(1)


def _bench(
    inputs: tuple[str, ...],
    input_len: int,
    text: TextSettings,
    speed: SpeedSettings,
    backend: Backend,
    started: float,
) -> dict[str, Any]:
    target = Checkpoint(text.model, text.revision, dummy=text.load_format == "dummy")
    rows = text.max_examples or default_slots(backend.device)
    if inputs or text.rows:
        workload = read_workload(inputs, replace(text, max_examples=rows), target)
    else:
        workload = random_workload(input_len, rows, text, target)
    if gpu := local_gpu(speed.device):
        prompt = float(np.mean([len(request.prompt) for request in workload.requests]))
        longest = max(len(request.prompt) + request.max_tokens for request in workload.requests)
        samples = Samples(prompt, text.max_tokens, longest, workload.context)
        Planner(target, speed, text, gpu, samples).check()
    drafters, pause = open_drafters(speed, target), time.perf_counter()
    machine = measure_machine(backend.device, backend.dtype)
    started += time.perf_counter() - pause

    models = load_models(target, drafters, backend, text)
    length = min(USUAL_PROMPT + text.max_tokens / 2, workload.context)
    engine = build_engine(
        models, speed, workload.context, workload.rules, workload.stops, length=length
    )
    # Touch the pool first. Its page faults would count here, though a long job hardly sees them.
    for cache in models.caches if backend.is_cpu else ():
        for tensor in cache.pages:
            tensor.zero_()
    requests, start_up = workload.requests, time.perf_counter()
    seconds, steps, profile = _drain(engine, requests, backend.device)

    tokens = sum(len(request.sample.tokens) for request in requests)
    work = count_work(models.target, engine.capacity, requests)
    limit, bound = sum(phase.seconds(machine) for phase in work), find_bound(*work, machine)
    busy = engine.target_seconds + engine.drafting_seconds
    return {
        "model": text.model,
        "device": str(backend),
        "gpus": backend.ranks.size,
        "bandwidth_gb_per_s": machine.bytes_per_second / 1e9,
        "matrix_tflops": machine.flops / 1e12,
        "start_up_seconds": start_up - started,
        "graphs": len(engine.runner.ctx.graphs),
        "samples": len(requests),
        "prompt_tokens": sum(len(request.prompt) for request in requests),
        "output_tokens": tokens,
        "truncated_share": np.mean([r.sample.finish_reason == "length" for r in requests]),
        "seconds": seconds,
        "steps": steps,
        "preemptions": engine.preemptions,
        "output_tokens_per_s": tokens / seconds,
        "limit_tokens_per_s": tokens / limit,
        "share_of_limit": limit / seconds,
        "bound": max(bound.shares, key=bound.shares.__getitem__),
        "bound_shares": bound.shares,
        "speculation_ceiling": bound.speculation_ceiling,
        "busy_share": busy / seconds,
        "drafting_share": engine.drafting_seconds / seconds,
        "kernel_shares": profile.shares(),
        "tuning": dict(models.target.kernels.launch_table.summary),
        "speculation": engine.draft_stats.summary(),
    }


def _drain(
    engine: Engine, requests: list[Request], device: torch.device
) -> tuple[float, int, Profile]:
    """Run all requests. Return the seconds without the profiler's own, the steps and a profile."""
    every = CPU_PROFILE_STEPS if device.type == "cpu" else GPU_PROFILE_STEPS
    waiting, profile, seconds = deque(requests), Profile(device), 0.0
    for step in count(1):
        watched = step % every == 4
        with profile.watching() if watched else nullcontext():
            started = time.perf_counter()
            while waiting and engine.has_room:
                engine.add(waiting.popleft())
            engine.step()
            if step % every in (3, 4):
                wait_for(device)
            seconds += time.perf_counter() - started
        if engine.idle and not waiting:
            break
    return seconds, step, profile


def _percentages(shares: Mapping[str, float]) -> str:
    return ", ".join(f"{name} {share:.0%}" for name, share in shares.items())


def describe(result: dict[str, Any]) -> str:
    kernels = _percentages(result["kernel_shares"])
    lines = [
        "{model} on {device}",
        "The device: {bandwidth_gb_per_s:,.0f} GB/s, {matrix_tflops:,.2f} TFLOP/s",
        "Start-up: {start_up_seconds:.0f} s, with {graphs} graphs",
        "Work: {samples:,} samples, {prompt_tokens:,} prompt tokens, {output_tokens:,} output "
        "tokens, in {seconds:.1f} s and {steps:,} steps, with {preemptions:,} preemptions",
        "Speed: {output_tokens_per_s:,.0f} output tokens/s, which is {share_of_limit:.0%} of the "
        "limit without speculation ({limit_tokens_per_s:,.0f})",
        "Time: the device works for {busy_share:.1%} of it, and drafts for {drafting_share:.1%}",
    ]
    lines = [line.format(**result) for line in lines]
    lines.append(
        f"Bound by {result['bound']}: {_percentages(result['bound_shares'])}. With perfect drafts, "
        f"speculation could give {result['speculation_ceiling']:.2f} times the speed"
    )
    lines.append(f"Kernels: {kernels or 'too few steps to profile'}")
    lines += [f"Tuned {name}: {chosen}" for name, chosen in result["tuning"].items()]
    if summary := result["speculation"]:
        lines.append(f"Speculation: {summary['tokens_per_step']:.2f} tokens a step")
    return "\n".join(lines)


def tune(text: TextSettings, speed: SpeedSettings) -> tuple[Mapping[str, str], Path]:
    """What was chosen, and the folder that keeps it."""
    with start_ranks(speed, give_up) as backend:
        if startup.device_clock(backend.kernels, backend.device, 0) is None:
            raise Refusal(f"Tuning needs a GPU and the Triton kernels, and this is {backend}.")
        target = Checkpoint(text.model, text.revision, dummy=text.load_format == "dummy")
        models = load_models(target, open_drafters(speed, target), backend, text)
        context, _ = context_limit(target.config)
        capacity = plan_capacity(speed, backend.device, context, graphs=True)
        startup.tune_kernels(models.decoders, capacity, speed, True, models.head_shapes)
        cache = startup.open_cache(speed, backend.device)
        return backend.kernels.launch_table.summary, cache.folder
