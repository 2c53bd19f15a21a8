"""The real engine and n-gram drafter on recorded tokens, timed by an MI300X's costs."""

import zlib
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import replace
from types import SimpleNamespace
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from torch import Tensor

from batchgen.device.context import Launching, StepContext
from batchgen.device.memory import plan_capacity
from batchgen.device.runner import DeviceRunner
from batchgen.device.sampler import SamplingRules
from batchgen.distributed.group import SINGLE_RANK
from batchgen.drafters.base import Drafter, Proposal
from batchgen.drafters.ngram import NgramDrafter
from batchgen.drafters.registry import MOST_KEPT_PAGES
from batchgen.engine.engine import Engine
from batchgen.engine.plan import Passes, PassTiming, Plan, StepResult, Timing
from batchgen.engine.request import Request, Tokens
from batchgen.engine.speculation.sparsity import PERCENTS
from batchgen.engine.stops import NO_STOPS
from batchgen.model.paged import PagedModel
from batchgen.settings import Sampling, SpeedSettings
from batchgen_kernels.cpu import CPU_KERNELS
from batchgen_kernels.sparse_kv import count_kept

CPU = torch.device("cpu")
# Llama 3 8B in bfloat16, at 75% of the chip's bandwidth and half of its matrix rate.
BANDWIDTH, FLOPS = 0.75 * 5.3e12, 0.5 * 1307e12
BODY, HEAD, KV_BYTES, PAIR_FLOPS = 6.98e9, 0.525e9, 131072, 4 * 4096 * 32
LAUNCH_SECONDS, NGRAM_SECONDS, JITTER = 1e-3, 1e-4, 0.03
# A position's share of the page scores, which are written once and read three times.
SCORE_BYTES = 4 * (32 * 32 * 4) // 16
# Qwen3-30B-A3B's weights outside its experts and in them, and the share that a token uses.
TRUNK, EXPERTS, EXPERT_SHARE = 0.92e9, 29e9, 8 / 128

Chances = Mapping[int, Sequence[float]]


class Recording(NamedTuple):
    prompt: Tokens
    completion: Tokens


def step_seconds(tokens: int, rows: int, context: int, pairs: int, routed: int = 0) -> float:
    """With `routed` tokens, the model has experts."""

    def matmuls(weights: float, count: float) -> float:
        """Reading and computing overlap, but not perfectly."""
        return float(np.hypot(2 * weights / BANDWIDTH, 2 * weights * count / FLOPS))

    attention = np.hypot(context * KV_BYTES / BANDWIDTH, pairs * PAIR_FLOPS / FLOPS)
    body = matmuls(TRUNK if routed else BODY, tokens)
    if routed:
        active = 1 - (1 - EXPERT_SHARE) ** routed
        body += matmuls(EXPERTS * active, routed * EXPERT_SHARE / active)
    return LAUNCH_SECONDS + body + matmuls(HEAD, rows) + float(attention)


class Guesser(Drafter):
    """Stands in for a draft model, each of whose drafts is right with a fixed chance."""

    name = "draft"

    def __init__(self, ctx: StepContext, script: Tensor, size: float, accuracy: float) -> None:
        self.relative_cost, self.proposal = size, Proposal(ctx, torch.tensor([0, 0.6]), 2.0)
        unlucky = torch.rand(script.shape, generator=torch.Generator().manual_seed(0)) >= accuracy
        self._ctx, self._guesses = ctx, script + unlucky

    def run_passes(self, passes: Passes, slots: int) -> list[tuple[int, int]]:
        state, depth = self._ctx.slots, passes.depth
        places = (state.length - state.prompt_length)[:, None] + torch.arange(depth)
        self.proposal.tokens[:, :depth] = self._guesses[state.sampling.key[:, None], places]
        chosen = state.work.decoding & (state.work.decoding.cumsum(0) <= passes.slots)
        self.proposal.buckets[:, :depth] = chosen[:, None]
        rows = self._ctx.size(slots, len(chosen))
        return [(rows, rows)] * depth


class SparseGuesser(Guesser):
    """Stands in for self-drafting. It is right as often as was measured at each depth.

    `chances` has, for each percent of the KV, how often a draft is right if those before it are.
    """

    name, sparse = "self", True

    def __init__(self, ctx: StepContext, script: Tensor, chances: Chances) -> None:
        self.proposal = Proposal(ctx, torch.tensor([0] + [0.9] * ctx.capacity.drafts), 2.0)
        self._ctx, self._guesses, self._chances = ctx, script, chances
        self._random = torch.Generator().manual_seed(0)

    def run_passes(self, passes: Passes, slots: int) -> list[tuple[int, int]]:
        sizes, depth = super().run_passes(passes, slots), passes.depth
        chances = torch.tensor(self._chances[passes.kv_percent][:depth])
        draws = torch.rand((self._ctx.capacity.slots, depth), generator=self._random)
        self.proposal.tokens[:, :depth] += draws >= chances
        self.proposal.buckets[:, :depth] *= 1 + torch.arange(depth)
        return sizes


class SimulatedRunner:
    """The budget learns the costs only from the timings in the results, as on a device."""

    def __init__(self, runner: DeviceRunner) -> None:
        self.drafters, self.steps_ahead = runner.drafters, runner.steps_ahead
        self.seconds = self._decoding_seconds = self._decoded = 0.0
        self.plans: list[Plan] = []
        self._runner, self._random = runner, np.random.default_rng(0)
        self._steps: deque[tuple[float, float, Plan]] = deque()

    @property
    def decoding_speed(self) -> float:
        """Tokens a second, in the steps that read no prompt."""
        return self._decoded / self._decoding_seconds

    def launch(self, plan: Plan) -> None:
        self.plans.append(plan)
        self._runner.launch(plan)
        ctx = self._runner.ctx
        fed = ctx.slots.work.fed.numpy().astype(int)
        context = (ctx.slots.work.first.numpy() + fed) * (fed > 0)
        tokens, rows = ctx.capacity.padded([plan.tokens, plan.logit_rows])
        # Padding is one token over and over, and so wakes next to no experts.
        routed = max(fed.sum(), 1) if ctx.capacity.expert_share else 0
        seconds = step_seconds(tokens, rows, context.sum(), fed @ (context - fed // 2), routed)
        self._steps.append((seconds, context.sum() / max(np.count_nonzero(fed), 1), plan))

    def collect(self) -> StepResult:
        result, (target, context, plan) = self._runner.collect(), self._steps.popleft()
        jitter, passes = self._random.lognormal(0, JITTER), {}
        for index, (_, sizes) in result.timing.passes.items():
            read, share, choosing = context, self.drafters[index].relative_cost or 1, 0.0
            if percent := plan.passes[index].kv_percent:
                capacity = self._runner.ctx.capacity
                pages = int(context) // capacity.page_size
                read = (count_kept(pages, percent, capacity.kept_pages) + 1) * capacity.page_size
                choosing = SCORE_BYTES * context * plan.sampling_slots / BANDWIDTH
            full = sum(step_seconds(n, n, int(n * read), int(n * read)) for n, _ in sizes)
            passes[index] = PassTiming(jitter * (share * full + choosing), sizes)
        upkeep = NGRAM_SECONDS * any(drafter.name == "ngram" for drafter in self.drafters)
        timing = Timing(jitter * target, jitter * upkeep, passes)
        self.seconds += timing.target + timing.drafting
        if plan.feed.max() <= 1:
            self._decoding_seconds += timing.target + timing.drafting
            self._decoded += int(result.counts.sum())
        return result._replace(timing=timing)


def simulate(
    recordings: Sequence[Recording],
    speed: SpeedSettings,
    *guessers: tuple[float, float] | None,  # each one's relative cost and accuracy
    experts: bool = False,
    sparse: Chances | None = None,
) -> tuple[Engine, SimulatedRunner]:
    longest = max(len(recording.completion) for recording in recordings)
    script = torch.zeros((len(recordings), longest + 65), dtype=torch.int32)
    for row, (_, completion) in zip(script, recordings, strict=True):
        row[: len(completion)] = torch.tensor(completion)

    def recite(logits: Tensor, slots: Tensor, positions: Tensor, table: Any) -> Tensor:
        return script[table.key[slots], positions]

    model = SimpleNamespace(
        dtype=torch.float32,
        decoder=SimpleNamespace(widths=()),
        cache=SimpleNamespace(pages=[], layers=[]),
        index=0,
        ranks=SINGLE_RANK,
        body=lambda batch, aux_layers: ([], []),
        head=lambda hidden: None,
    )
    context = max(len(prompt) + len(completion) for prompt, completion in recordings)
    capacity = plan_capacity(replace(speed, max_num_batched_tokens=8192), CPU, context, True)
    capacity = replace(capacity, expert_share=EXPERT_SHARE * experts)
    if sparse:
        kept = count_kept(capacity.slot_pages, max(PERCENTS), MOST_KEPT_PAGES)
        capacity = replace(capacity, kept_pages=kept)
    ctx = StepContext(capacity, replace(CPU_KERNELS, sample=recite), CPU, Launching(overlap=True))
    drafters: list[Drafter] = []
    if capacity.drafts and speed.speculate not in ("draft", "self"):
        drafters.append(NgramDrafter(ctx, speed.ngram_table_bytes))
    drafters += [Guesser(ctx, script, *each) for each in guessers if each and capacity.drafts]
    drafters += [SparseGuesser(ctx, script, sparse)] if sparse else []
    runner = SimulatedRunner(DeviceRunner(ctx, cast(PagedModel, model), drafters, SamplingRules()))
    engine = Engine(runner, capacity, NO_STOPS)
    for row, (prompt, completion) in enumerate(recordings):
        engine.add(Request(row, 0, prompt, len(completion), Sampling(), key=row))
    while not engine.idle:
        engine.step()
    return engine, runner


def invented_recordings(count: int, prompt: int, length: int, copying: float) -> list[Recording]:
    """Completions of about `length` tokens, in runs that either copy the prompt or are new."""
    random, recordings = np.random.default_rng(zlib.crc32(b"recordings")), []
    for _ in range(count):
        source = random.integers(0, 2000, prompt, np.int32)
        wanted = length // 2 + int(random.integers(length))
        runs: list[np.ndarray] = []
        while sum(map(len, runs)) < wanted:
            size, start = random.geometric(0.1), random.integers(prompt)
            copied = random.random() < copying
            runs.append(source[start : start + size] if copied else random.integers(0, 2000, size))
        recordings.append(Recording(source, np.concatenate(runs)[:wanted].astype(np.int32)))
    return recordings
