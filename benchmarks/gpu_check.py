"""Check every Triton kernel against its reference, and random-weight models end to end.

It needs a GPU and no network. --dry-run runs the same steps at toy sizes in Triton's interpreter.
"""

import json
import random
import re
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import click
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from transformers import AutoConfig, LlamaConfig

from batchgen.device.backend import choose_backend
from batchgen.drafters.draft_model import draft_model_spec
from batchgen.engine.request import Request
from batchgen.engine.speculation.sparsity import Choice
from batchgen.model.checkpoint import Checkpoint
from batchgen.model.loader.load import make_paged
from batchgen.runtime.builder import Models, build_engine, load_models
from batchgen.settings import Sampling, SpeedSettings
from batchgen_kernels import REFERENCE, triton_kernels
from batchgen_kernels.attention import Mask
from batchgen_kernels.checks import Checks
from batchgen_kernels.delta_rule import DeltaShape
from batchgen_kernels.layers import HeadLayout
from batchgen_kernels.matmul import MatmulShape
from gpu_figures import time_attention, time_shared_prefixes, time_step
from random_models import (
    GEMMA_4_26B_A4B,
    LLAMA_3_8B,
    QWEN3_6_27B,
    TINY,
    VOCAB,
    random_model,
    save_model,
)
from simulation import step_seconds

Step = tuple[str, Callable[[], object]]

# heads, KV heads, head size, window, soft cap
ATTENTION = {
    "Llama 3 8B": (32, 8, 128, 0, 0.0),
    "Llama 3 70B": (64, 8, 128, 0, 0.0),
    "Qwen2.5 7B": (28, 4, 128, 0, 0.0),
    "Gemma 2 9B": (16, 8, 256, 4096, 50.0),
    "GPT-2": (12, 12, 64, 0, 0.0),
}
# (fed, context): decoding, verification, idle slots, and prompt chunks
REQUESTS = [(1, 1), (1, 1500), (5, 900), (0, 7), (9, 5000), (700, 700), (300, 4500)] * 2
# outputs, inputs, scales in a row, experts
MATMULS = {
    "FP8 matmul": (10240, 8192, 1, 0),
    "FP8 matmul in blocks": (10240, 5120, 40, 0),
    "experts": (5760, 2880, 0, 32),
    "FP8 experts in blocks": (1536, 2048, 16, 128),
}
BIG_LAYERS = (2048, 8192, 28672, 64, 8, 128)
SMALL_REQUESTS = [(1, 1), (5, 40), (0, 7), (40, 40)]
TINY_GPT_OSS: dict[str, Any] = {"num_local_experts": 8, "sliding_window": 32}
DRAFTS = 4
# Four layers of Llama 3 8B's width.
WIDE = LLAMA_3_8B | {"num_hidden_layers": 4, "vocab_size": 32000}


def kernel_steps(checks: Checks, small: bool) -> Iterator[Step]:
    requests = SMALL_REQUESTS if small else REQUESTS
    for name, (heads, kv_heads, size, window, cap) in ATTENTION.items():
        shape = (heads // kv_heads, 1, size) if small else (heads, kv_heads, size)
        yield f"attention, {name}", partial(checks.attention, *shape, requests, window, cap)
        if not small:
            few = [(1, 6000), (5, 900), (0, 7), (2, 130)]
            yield f"split attention, {name}", partial(checks.attention, *shape, few, window, cap)
    yield "fused layers", partial(checks.layers, *((3, 64, 96, 4, 2, 16) if small else BIG_LAYERS))
    sinks = partial(
        checks.attention, *((8, 1) if small else (64, 8)), 64, requests, 128, has_sinks=True
    )
    yield "attention, gpt-oss", sinks
    block = (*((4, 1, 16) if small else (32, 8, 128)), [(16, 300), (0, 7), (5, 40)], 64)
    yield "attention, a block of drafts", partial(checks.attention, *block, mask=Mask.BLOCK)
    yield "choosing pages", partial(checks.chosen_pages, *((2, 1) if small else (32, 8)))
    yield (
        "sparse attention",
        partial(checks.sparse_attention, *((2, 1, 16) if small else (32, 8, 128))),
    )
    delta = DeltaShape(1, 1, 16, 16, 4) if small else DeltaShape(16, 48, 128, 128, 4)
    yield "Gated DeltaNet, Qwen3.6-27B", partial(checks.delta_rule, delta)
    yield (
        "gates and sandwich norms",
        partial(checks.gates_and_sandwiches, *((2, 64, 2, 16) if small else (300, 5376, 24, 256))),
    )
    if not small:
        yield "attention, Gemma 4", partial(checks.attention_paths, 32, 4, 512)
        gated, keys_alone = HeadLayout(gated=True), HeadLayout(False, True, True)
        yield "rotary, Qwen3.6-27B", partial(checks.head_layout, 300, 24, 4, 256, 64, gated)
        yield "rotary, Gemma 4", partial(checks.head_layout, 300, 32, 4, 512, 512, keys_alone)
    narrow = replace(checks, fp8_cache=True)
    yield (
        "attention over FP8",
        partial(narrow.attention, *((2, 1) if small else (64, 8)), 128, requests),
    )
    yield (
        "fused layers into FP8",
        partial(narrow.layers, *((3, 64, 96, 4, 2, 16) if small else BIG_LAYERS)),
    )
    for name, (outputs, inputs, groups, experts) in MATMULS.items():
        for tokens in (3,) if small else (3, 200, 2048):
            sizes = (
                (32, 64, min(groups, 2), min(experts, 4))
                if small
                else (outputs, inputs, groups, experts)
            )
            yield f"{name}, {tokens} tokens", partial(checks.matmul_by_sizes, tokens, *sizes)
    packed = MatmulShape(5760, 2880, "mxfp4", has_bias=True, experts=32, choices=4)
    packed = packed._replace(outputs=32, inputs=64, experts=5) if small else packed
    for tokens in (3,) if small else (3, 200, 4096):
        yield f"experts in MXFP4, {tokens} tokens", partial(checks.matmul, packed, tokens)
    rows, width = (4, 64) if small else (2048, 4096)
    yield "expert routing", partial(checks.routing, rows, width // 8 if small else 128, 4)
    yield "combining experts", partial(checks.combine, rows, 8, width)
    yield "norm into FP8", partial(checks.add_norm_fp8, rows, width)
    yield "SiLU into FP8", partial(checks.silu_mul_fp8, rows, 7 * width)
    if not small:
        yield (
            "attention, each kind of tile",
            partial(checks.attention_paths, 32, 8, 128, scored=True),
        )
        for name, each in (("shared prefixes", checks), ("shared prefixes in FP8", narrow)):
            yield name, partial(each.shared_prefixes, 32, 8, 128, slots=1024, scored=True)
        far = partial(checks.attention, 32, 8, 128, requests, skipped_pages=2**31 // (8 * 16 * 128))
        yield "attention past 2**31 elements", far
    logits = (8, 600) if small else (1024, 151669)
    yield "verification", partial(checks.sampling, *logits)
    yield "draft sampling", partial(checks.draft_sampling, *logits, logits[1] // 4)
    yield "logprobs", partial(checks.logprobs, *logits)
    yield (
        "penalties and masks",
        partial(checks.logits_processors, *((4, 600, 50) if small else (256, 128256, 4096))),
    )
    for drafts in (0,) if small else (0, 4, 16):
        yield f"a step with {drafts} drafts", partial(checks.step, 8 if small else 1024, drafts)
    yield "lookup", partial(checks.lookup, *((8, 100) if small else (1024, 8192)), 4)
    yield "n-gram table", partial(checks.ngram_table, *((2, 20, 4) if small else (64, 200, 16)))


def batchgen(*arguments: object) -> str:
    command = [sys.executable, "-m", "batchgen", *map(str, arguments)]
    done = subprocess.run(command, stdout=subprocess.PIPE, text=True)
    if done.returncode:
        raise AssertionError(
            f"batchgen {arguments[0]} exited with {done.returncode}\n{done.stdout}"
        )
    return done.stdout


def generate(
    folder: Path, model: str, rows: int, tokens: int, *flags: str
) -> tuple[list[list[int]], dict[str, Any]]:
    """Each sample's tokens, and the job's status."""
    output = tempfile.mkdtemp(dir=folder)
    batchgen(
        *("run", "--input", folder / "prompts.parquet", "--output", output, "--model", model),
        *("--max-examples", rows, "--max-tokens", tokens, "--ignore-eos", "--token-ids", *flags),
    )
    status = json.loads(batchgen("status", output, "--json"))
    if status["errors"] or status["completion_tokens"] != rows * tokens:
        raise AssertionError(f"the run is not whole: {status}")
    click.echo(f"     {rows * tokens / status['engine_seconds']:,.0f} output tokens/s")
    return pq.read_table(output)["completion_token_ids"].to_pylist(), status


def same_text(folder: Path, small: bool) -> None:
    """In float32, Triton with both drafters and a small cache must give the references' tokens."""
    model = save_model(folder / "tiny", random_model())
    rows, tokens = (2, 3) if small else (64, 48)
    run = partial(generate, folder, model, rows, tokens, "--dtype=float32", "--temperature=0.8")
    expected, _ = run("--kernels=torch", "--speculate=off")
    fast = ("--kernels=triton", f"--draft-model={model}", "--kv-cache-memory-bytes=1M")
    found, status = run(*fast, f"--max-num-seqs={rows}", "--num-speculative-tokens=2")
    require_same(found, expected)
    # The drafter is the target itself, so only near-ties can fail a draft.
    if not status["accepted_tokens"] > 0.9 * status["draft_tokens"] > 0:
        raise AssertionError(f"too few drafts were accepted: {status}")


def large_model(folder: Path, small: bool) -> None:
    """A gpt-oss, which has experts, sinks and windows: in FP8, and on two ranks if there are."""
    model = save_model(folder / "experts", random_model("gpt_oss", **TINY_GPT_OSS))
    rows, tokens = (2, 3) if small else (64, 48)
    run = partial(
        generate, folder, model, rows, tokens, f"--max-num-seqs={rows}", "--temperature=0.8"
    )
    run("--quantization=fp8", "--kv-cache-dtype=fp8")
    if not small:
        ranks = min(torch.cuda.device_count(), 2)
        click.echo(f"     ranks: {ranks}")
        expected, _ = run(
            "--dtype=float32", "--kernels=torch", "--speculate=off", "--device=cuda:0"
        )
        require_same(
            run("--dtype=float32", f"--tensor-parallel-size={ranks}", "--device=cuda:0")[0],
            expected,
        )


def require_same(found: list[list[int]], expected: list[list[int]]) -> None:
    wrong = sum(ours != theirs for ours, theirs in zip(found, expected, strict=True))
    if wrong > len(found) // 32:
        raise AssertionError(f"{wrong} of {len(found)} samples differ")


def no_waiting(sparse: bool = False) -> None:
    """torch raises if a step makes the host wait. Waiting on `collect`'s event is not counted."""
    models = [make_paged(random_model().cuda(), triton_kernels(), VOCAB) for _ in range(2)]
    speed = SpeedSettings(kv_cache_memory_bytes=2**24)
    speed = replace(speed, speculate="self", num_speculative_tokens=2) if sparse else speed
    engine = build_engine(Models(models[0], [draft_model_spec(models[1])]), speed, 256)
    for row in range(32):
        engine.add(Request(row, 0, np.full(row + 1, 7, np.int32), 40, Sampling(top_p=0.9), row))
    torch.cuda.set_sync_debug_mode("error")
    try:
        while not engine.idle:
            engine.step()
    finally:
        torch.cuda.set_sync_debug_mode("default")


def full_batch(folder: Path, small: bool) -> None:
    shape: dict[str, Any] = {} if small else WIDE
    with torch.device("cpu" if small else "cuda"):
        weights = random_model(**shape).bfloat16().cpu()
    torch.cuda.empty_cache()
    model = save_model(folder / "wide", weights, weights.config.vocab_size - VOCAB)
    generate(folder, model, *((2, 3) if small else (2048, 256)), "--top-p=0.9")


def current_models(folder: Path) -> None:
    """Six layers of each at its real width. Loading compares their logits with transformers'."""
    for model_type, shape in (("gemma4_text", GEMMA_4_26B_A4B), ("qwen3_5_text", QWEN3_6_27B)):
        config = AutoConfig.for_model(model_type, **shape | {"num_hidden_layers": 6})
        config.save_pretrained(folder / model_type)
        report = batchgen(
            *("bench", "--json", "--model", folder / model_type, "--load-format=dummy"),
            *("--max-examples=512", "--input-len=1024", "--max-tokens=256"),
            "--num-speculative-tokens=2",
        )
        click.echo(f"     {report.strip()}")


def figures(folder: Path, checks: Checks, small: bool) -> None:
    """The four figures that say how near the hardware's limit the engine is."""
    LlamaConfig(**(TINY | {"vocab_size": VOCAB} if small else LLAMA_3_8B)).save_pretrained(folder)
    rows, prompt, tokens = (2, 8, 6) if small else (768, 1024, 512)
    report = batchgen(
        *("bench", "--json", "--model", folder, "--load-format=dummy", "--speculate=off"),
        *("--max-examples", rows, "--input-len", prompt, "--max-tokens", tokens),
    )
    result, sizes = json.loads(report), (2, 32) if small else (256, prompt + tokens // 2)
    kernels = REFERENCE if small else checks.kernels
    speed, with_drafts = time_attention(kernels, checks.device, checks.dtype, *sizes)
    bandwidth = result["bandwidth_gb_per_s"] * 1e9
    click.echo(
        f"     {report.strip()}\n"
        f"     share of the limit: {result['share_of_limit']:.0%} (goal 70%)\n"
        f"     device busy: {result['busy_share']:.1%} (goal 97%)\n"
        f"     decode attention: {speed / bandwidth:.0%} of the bandwidth (goal 80%)\n"
        f"     attention with four drafts: {with_drafts:.2f} times the cost (goal 1.2)"
    )


def long_contexts(folder: Path, checks: Checks, small: bool) -> None:
    """The costs on which the simulated gain of self-drafting rests, beside the simulation's."""
    shape = TINY | {"vocab_size": VOCAB} if small else LLAMA_3_8B
    LlamaConfig(**shape | {"max_position_embeddings": 2**15}).save_pretrained(folder)
    backend = choose_backend(SpeedSettings())
    models = load_models(Checkpoint(str(folder), dummy=True), (), backend)
    for context in (200,) if small else (8000, 16000):
        rows, verifying, drafting = time_step(models, context, DRAFTS, 2 if small else 256)
        rows, plain, _ = time_step(models, context, 0, rows)
        kv, kept, fed = rows * context, rows * context * Choice().percent // 100, DRAFTS + 1
        click.echo(f"     {rows} requests of {context:,} tokens, and the simulated MI300X:")
        for name, measured, simulated in (
            ("a plain step", plain, step_seconds(rows, rows, kv, kv)),
            ("a sparse pass", drafting, step_seconds(rows, rows, kept, kept)),
            (f"{DRAFTS} drafts", verifying, step_seconds(fed * rows, fed * rows, kv, fed * kv)),
        ):
            click.echo(f"       {name}: {1000 * measured:.1f} ms, and {1000 * simulated:.1f}")
    timed = replace(checks, kernels=REFERENCE) if small else checks
    gain = time_shared_prefixes(timed, *((8, 32) if small else (64, 4096)))
    click.echo(f"     attention over prefixes that 8 share: {gain:.2f} times the speed")


@click.command(help=__doc__)
@click.option("--dry-run", is_flag=True)
@click.option("--only", default="", metavar="REGEX", help="Run the checks whose titles match.")
def main(dry_run: bool, only: str) -> None:
    if not dry_run and not torch.cuda.is_available():
        raise click.ClickException(f"torch {torch.__version__} sees no GPU.")
    device = torch.device("cpu" if dry_run else "cuda")
    checks = Checks(triton_kernels(), device, torch.float16 if dry_run else torch.bfloat16)
    failed = 0
    with tempfile.TemporaryDirectory() as name:
        folder, letters = Path(name), random.Random(0)
        prompts = ["".join(letters.choices("abc ", k=letters.randint(1, 150))) for _ in range(2048)]
        pq.write_table(pa.table({"prompt": prompts}), folder / "prompts.parquet")
        steps: list[Step] = [
            # These run in processes of their own, which a fault in a later check can't spoil.
            ("same text as the references", partial(same_text, folder, dry_run)),
            ("a full batch", partial(full_batch, folder, dry_run)),
            ("a large model's features", partial(large_model, folder, dry_run)),
            *([] if dry_run else [("doctor", lambda: click.echo(batchgen("doctor")))]),
            ("Llama 3 8B's shapes", partial(figures, folder / "8b", checks, dry_run)),
            *([] if dry_run else [("Gemma 4 and Qwen3.6", partial(current_models, folder))]),
            *kernel_steps(checks, dry_run),
            ("long contexts", partial(long_contexts, folder / "long", checks, dry_run)),
            *([] if dry_run else [("no wait on the host", no_waiting)]),
            *([] if dry_run else [("none in self-drafting", partial(no_waiting, True))]),
        ]
        steps = [step for step in steps if re.search(only, step[0])]
        if not steps:
            raise click.UsageError(f"No check's title matches {only!r}.")
        for title, step in steps:
            started = time.monotonic()
            try:
                torch.cuda.empty_cache()
                step()
                click.echo(f"ok   {title} ({time.monotonic() - started:.0f} s)")
            except Exception:
                failed += 1
                click.echo(f"FAIL {title}\n{traceback.format_exc()}")
    click.echo(f"{failed} checks failed" if failed else "All checks passed")
    sys.exit(1 if failed else 0)


if __name__ == "__main__":
    main()
