"""Times at Llama 3 8B's shapes: of decode attention, and of the steps of self-drafting."""

import gc
from itertools import count

import numpy as np
import torch

from batchgen.engine.plan import Plan, StepResult
from batchgen.engine.request import Request
from batchgen.measure.limit import best_seconds
from batchgen.runtime.builder import Models, build_engine
from batchgen.settings import Sampling, SpeedSettings
from batchgen_kernels import Kernels
from batchgen_kernels.attention import PAGE_SIZE
from batchgen_kernels.checks import Checks

HEADS, KV_HEADS, HEAD_DIM = 32, 8, 128
TIMED_STEPS = 7


def time_attention(
    kernels: Kernels, device: torch.device, dtype: torch.dtype, requests: int, context: int
) -> tuple[float, float]:
    """The bytes a second without drafts, and the cost with four as a multiple of that."""
    width = context // PAGE_SIZE
    caches = kernels.allocate_kv(requests * width, KV_HEADS, HEAD_DIM, dtype, device)
    for cache in caches:
        cache.normal_()
    table = torch.randperm(requests * width, device=device).int().view(requests, width)
    lengths = torch.full((requests,), context, dtype=torch.int32, device=device)

    def seconds(fed: int) -> float:
        query = torch.randn(requests * fed, HEADS, HEAD_DIM, device=device, dtype=dtype)
        starts = fed * torch.arange(requests + 1, dtype=torch.int32, device=device)
        inputs = (query, *caches, table, starts, lengths, HEAD_DIM**-0.5)
        return best_seconds(lambda: kernels.paged_attention(*inputs), device)

    plain = seconds(1)
    return 2 * caches[0].nbytes / plain, seconds(5) / plain


def time_shared_prefixes(checks: Checks, requests: int, context: int) -> float:
    """Attention's speed if each 8 requests share their context, over that if none do."""
    batch, pages = [(1, context + 1)] * requests, context // PAGE_SIZE
    groups = [(range(first, first + 8), pages) for first in range(0, requests, 8)]
    alone, together = (
        best_seconds(
            checks.attention_launcher(HEADS, KV_HEADS, HEAD_DIM, batch, prefixes=prefixes),
            checks.device,
        )
        for prefixes in ((), groups)
    )
    return alone / together


def time_step(
    models: Models, context: int, drafts: int, most_requests: int
) -> tuple[int, float, float]:
    """For as many requests as fit: their number, and the seconds of a step and of a sparse pass."""
    models.target.cache.allocate(1, 1)  # This frees the last engine's pool.
    gc.collect()
    torch.cuda.empty_cache()
    speed = SpeedSettings(
        speculate="self" if drafts else "off",
        num_speculative_tokens=drafts,
        max_num_seqs=most_requests,
    )
    # The first request decodes while the others' prompts are read.
    room = context // 8 + 64
    longest = context + room + 2 * PAGE_SIZE  # with pages for drafts
    engine, random = build_engine(models, speed, longest), np.random.default_rng(0)
    rows = min(engine.capacity.pool_tokens // longest, most_requests)
    for row in range(rows):
        prompt = random.integers(0, models.target.vocab, context, np.int32)
        engine.add(Request(row, 0, prompt, room, Sampling(), row))
    runner, times = engine.runner, []
    launch, collect, plans, steps = runner.launch, runner.collect, [], count()

    def watched_launch(plan: Plan) -> None:
        plans.append(plan)
        launch(plan)

    def watched_collect() -> StepResult:
        result, feed = collect(), plans[next(steps)].feed
        if np.count_nonzero(feed) == feed.sum() == rows:
            passes = [each.seconds / len(each.sizes) for each in result.timing.passes.values()]
            times.append((result.timing.target, sum(passes)))
        return result

    runner.launch, runner.collect = watched_launch, watched_collect  # type: ignore[method-assign]
    while len(times) < TIMED_STEPS and not engine.idle:
        engine.step()
    if not times:
        raise AssertionError("the requests never decoded together")
    step, sparse_pass = np.median(times, 0).tolist()
    return rows, step, sparse_pass
