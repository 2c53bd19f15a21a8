"""Checks that this machine computes correctly, with no network and no model files."""

import os
import platform
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial

import numpy as np
import psutil
import torch
from transformers import AutoModelForCausalLM, LlamaConfig

from batchgen.device.backend import Backend
from batchgen.drafters.draft_model import draft_model_spec
from batchgen.engine.engine import Engine
from batchgen.engine.request import Request
from batchgen.model.loader.load import make_paged
from batchgen.packages import FLOORS, find_installed
from batchgen.runtime.builder import Models, build_engine
from batchgen.settings import Sampling, SpeedSettings
from batchgen.tuning import startup
from batchgen_kernels import REFERENCE
from batchgen_kernels.checks import Checks
from batchgen_kernels.matmul import MatmulShape

VARIABLES = (
    *("ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES"),
    *("HSA_NO_SCRATCH_RECLAIM", "HSA_OVERRIDE_GFX_VERSION"),
    *("SLURM_LOCALID", "OMP_NUM_THREADS", "TRITON_INTERPRET", "PYTHONPATH"),
)

# It returns a remark, or raises.
Check = tuple[str, Callable[[], str | None]]

# (fed, context): decoding, verification, an idle slot and a prompt chunk.
REQUESTS = [(1, 1), (1, 700), (5, 900), (0, 7), (150, 300)]
PACKED_EXPERTS = MatmulShape(512, 1024, "mxfp4", has_bias=True, experts=8, choices=2)
VOCAB, ROWS, NEW_TOKENS = 512, 16, 24
TINY = LlamaConfig(
    vocab_size=VOCAB,
    hidden_size=64,
    intermediate_size=96,
    num_hidden_layers=2,
    num_attention_heads=4,
    num_key_value_heads=2,
    max_position_embeddings=128,
    initializer_range=0.15,
)
SPEED = SpeedSettings(
    max_num_seqs=8, max_num_batched_tokens=64, kv_cache_memory_bytes=2**21, tune_seconds=0
)


def describe_environment() -> list[str]:
    lines = [
        f"Python {platform.python_version()} on {platform.platform()}",
        *_describe_packages(),
        f"torch {torch.__version__}, ROCm {torch.version.hip or 'none'}, "
        f"CUDA {torch.version.cuda or 'none'}",
        f"CPU: {torch.backends.cpu.get_cpu_capability()}, {torch.get_num_threads()} threads",
    ]
    # macOS has no affinity.
    with suppress(AttributeError):
        lines.append(f"Bound to cores {psutil.Process().cpu_affinity()}")
    for number in range(torch.cuda.device_count()):
        gpu = torch.cuda.get_device_properties(number)
        chip = gpu.gcnArchName if torch.version.hip else f"sm_{gpu.major}{gpu.minor}"
        memory = gpu.total_memory / 2**30
        lines.append(f"cuda:{number}: {gpu.name}, {chip}, {memory:.0f} GiB, {gpu.uuid}")
    return lines + [f"{name}={os.environ[name]}" for name in VARIABLES if name in os.environ]


def _describe_packages() -> list[str]:
    """A line for each folder that packages come from, since an image's can hide one's own."""
    by_folder = defaultdict(list)
    for name in ("batchgen", *FLOORS):
        if (found := find_installed(name)) is None:
            by_folder["Missing"].append(name)
        else:
            by_folder[f"In {found.folder}"].append(f"{name} {found.version or '(unknown)'}")
    return [f"{folder}: {', '.join(names)}" for folder, names in by_folder.items()]


def list_checks(backend: Backend) -> Iterator[Check]:
    checks = Checks(backend.kernels, backend.device, backend.dtype)
    yield "device binding", partial(_binding, backend)
    yield "attention", partial(checks.attention_paths, 32, 8, 128)
    yield "attention with a window and a cap", partial(checks.attention, 8, 4, 64, REQUESTS, 99, 9)
    yield "attention with sinks", partial(checks.attention, 8, 1, 64, REQUESTS, has_sinks=True)
    yield (
        "attention over FP8",
        partial(replace(checks, fp8_cache=True).attention, 8, 2, 128, REQUESTS),
    )
    yield "FP8 matmuls", partial(checks.matmul_by_sizes, 100, 512, 1024, groups=1)
    yield "FP8 matmuls in blocks", partial(checks.matmul_by_sizes, 100, 512, 1024, groups=8)
    yield "experts", partial(checks.matmul_by_sizes, 100, 512, 1024, groups=0, experts=8)
    yield "experts in MXFP4", partial(checks.matmul, PACKED_EXPERTS, 100)
    yield "expert routing", partial(checks.routing, 100, 128, 8)
    yield "combining experts", partial(checks.combine, 20, 8, 4096)
    yield "norm into FP8", partial(checks.add_norm_fp8, 20, 4096)
    yield "SiLU into FP8", partial(checks.silu_mul_fp8, 20, 14336)
    yield "fused layers", partial(checks.layers, 20, 4096, 14336, 32, 8, 128)
    yield "sampling", partial(checks.sampling, 200, 32000)
    yield "draft sampling", partial(checks.draft_sampling, 200, 32000, 8000)
    yield "logprobs", partial(checks.logprobs, 28, 32000)
    yield "penalties and masks", partial(checks.logits_processors, 16, 32000, 600)
    yield "batching, acceptance and drafting", partial(checks.step, 64, 4)
    # In float32, so that near-ties are rare enough to compare tokens.
    exact = replace(backend, dtype=torch.float32)
    yield "tiny model without speculation", partial(_same_text, exact, drafts=0, graphs=False)
    yield "tiny model with speculation", partial(_same_text, exact, drafts=4, graphs=False)
    yield "graph replay", partial(_same_text, exact, drafts=4, graphs=True)


def describe_tuning(backend: Backend, speed: SpeedSettings) -> list[str]:
    """What earlier runs chose for this GPU and these versions."""
    if startup.device_clock(backend.kernels, backend.device, 0) is None:
        return []
    cache = startup.open_cache(speed, backend.device)
    lines = [f"{name}: {chosen}" for name, chosen in startup.cached_summary(cache).items()]
    return ["", f"Tuning in {cache.folder}:", *(lines or ["none yet"])]


def _binding(backend: Backend) -> str:
    if (
        backend.is_cpu
        and (torch.version.hip or torch.version.cuda)
        and not torch.cuda.is_available()
    ):
        raise AssertionError("this build of torch is for GPUs, and it sees none")
    return str(backend)


def _same_text(backend: Backend, drafts: int, graphs: bool) -> str | None:
    if graphs and (backend.is_cpu or backend.kernels is REFERENCE):
        return "not run: graphs need a GPU and the Triton kernels"
    expected, _ = _generate(replace(backend, kernels=REFERENCE), 0, graphs=False)
    found, engine = _generate(backend, drafts, graphs)
    wrong = sum(ours != theirs for ours, theirs in zip(found, expected, strict=True))
    if wrong > 1:
        raise AssertionError(f"{wrong} of {ROWS} samples differ from the reference's")
    # The drafter is the model itself, so a step should give several tokens.
    if drafts and engine.counts.accepted < engine.counts.tokens / 2:
        raise AssertionError(f"too few drafts were accepted: {engine.counts}")
    return None


def _generate(backend: Backend, drafts: int, graphs: bool) -> tuple[list[list[int]], Engine]:
    copies = []
    for _ in range(2 if drafts else 1):
        torch.manual_seed(0)
        module = AutoModelForCausalLM.from_config(TINY).to(backend.device, backend.dtype)
        copies.append(make_paged(module, backend.kernels, VOCAB))
    speed = replace(SPEED, num_speculative_tokens=drafts, enforce_eager=not graphs)
    models = Models(copies[0], [draft_model_spec(copy) for copy in copies[1:]])
    engine, random = build_engine(models, speed, TINY.max_position_embeddings), np.random
    prompts = [random.default_rng(row).integers(0, 9, 1 + 5 * row, np.int32) for row in range(ROWS)]
    sampling = Sampling(temperature=0.8, top_p=0.9)
    requests = [Request(i, 0, p, NEW_TOKENS, sampling, key=i) for i, p in enumerate(prompts)]
    for request in requests:
        engine.add(request)
    while not engine.idle:
        engine.step()
    if graphs and not len(kept := engine.runner.ctx.graphs):
        raise AssertionError(f"{kept.failure}. Runs go on without graphs, slower")
    return [request.sample.tokens for request in requests], engine
