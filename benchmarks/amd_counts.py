"""Print what each kernel's compiled AMD code runs at production shapes. It needs no GPU.

    python benchmarks/amd_counts.py gfx942

The counts are instructions summed over all waves, except that the matrix unit's work is in
multiply-adds. Every result is also checked against the kernel's reference.
"""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import click
import numpy as np
import torch
import triton
from torch import Tensor

from batchgen_kernels import triton_kernels
from batchgen_kernels.checks import Checks
from batchgen_kernels.chips import CHIPS
from batchgen_kernels.emulator import Emulator
from batchgen_kernels.matmul import MatmulShape

TARGETS = ("gfx90a", "gfx942", "gfx950")
COLUMNS = ("vector", "matrix multiply-adds", "memory", "shared memory")
QWEN3_VOCAB, SLOTS = 151669, 256
# With this many pages before those in use, a KV tensor of one head is over 2 GiB, even in FP8.
FAR_PAGES = 2**20
QUERIES = {"decoding": 1, "four drafts": 5, "32 prompt tokens": 32}
# One tile's outputs of each: Llama 3 8B's, Qwen3-235B's and gpt-oss's.
MATMULS = (
    MatmulShape(128, 4096, "fp8", (1, 4096)),
    MatmulShape(128, 4096, "fp8", (128, 128)),
    MatmulShape(128, 4096, "fp8", (128, 128), experts=2),
    MatmulShape(128, 2880, has_bias=True, experts=2),
    MatmulShape(128, 2880, "mxfp4", has_bias=True, experts=2),
)


def untouched_kv(
    pages: int, kv_heads: int, head_dim: int, dtype: torch.dtype, device: torch.device
) -> tuple[Tensor, ...]:
    """It takes no memory until it is written."""
    shape = (pages, kv_heads, 16, head_dim * dtype.itemsize)
    return tuple(torch.from_numpy(np.zeros(shape, np.uint8)).view(dtype) for _ in range(2))


def checks_for(target: str, compute_units: int | None = None) -> Checks:
    chip = CHIPS[target]
    if compute_units is not None:
        chip = chip._replace(compute_units=compute_units)
    return Checks(triton_kernels(chip), torch.device("cpu"), torch.bfloat16)


def attention_work(emulator: Emulator, fed: int, fp8: bool, far: bool) -> Counter[str]:
    """For 64 keys of one KV head of Llama 3 8B, in a batch so full that nothing is split."""
    checks = checks_for(emulator.target, compute_units=0)
    kernels = replace(checks.kernels, allocate_kv=untouched_kv)  # type: ignore[arg-type]
    checks, counts = replace(checks, kernels=kernels, fp8_cache=fp8), []
    emulator.take_counts()
    for context in (128, 384):
        checks.attention(4, 1, 128, [(fed, context)], skipped_pages=far * FAR_PAGES)
        counts.append(emulator.take_counts()["paged_attention_kernel"])
    return Counter({kind: count // 4 for kind, count in (counts[1] - counts[0]).items()})


def workloads(checks: Checks) -> Iterator[tuple[str, Callable[[], object]]]:
    yield (
        "attention for one request of 1,280 keys",
        partial(checks.attention, 4, 1, 128, [(1, 1280)]),
    )
    yield "Llama 3 8B's layers, one token", partial(checks.layers, 1, 4096, 14336, 32, 8, 128)
    for shape in MATMULS:
        for tokens in (8, 64):
            yield f"matmul, {shape}, {tokens} tokens", partial(checks.matmul, shape, tokens)
    if checks.kernels.fp8_dtype(checks.device) != torch.uint8:
        yield "norm into FP8, one token", partial(checks.add_norm_fp8, 1, 4096)
        yield "SiLU into FP8, one token", partial(checks.silu_mul_fp8, 1, 14336)
    yield "routing 64 tokens to 8 of 128 experts", partial(checks.routing, 64, 128, 8)
    yield "combining 8 experts, one token", partial(checks.combine, 1, 8, 4096)
    yield "sampling a row with Qwen3's top-k and top-p", partial(checks.sampling, 1, QWEN3_VOCAB)
    yield "sampling an EAGLE-3 draft", partial(checks.draft_sampling, 1, QWEN3_VOCAB, 32000)
    yield "a token's logprob", partial(checks.logprobs, 1, QWEN3_VOCAB)
    yield "penalties and a mask, one row", partial(checks.logits_processors, 1, QWEN3_VOCAB, 1280)
    yield f"a step of {SLOTS} requests with four drafts", partial(checks.step, SLOTS, 4)


def print_counts(title: str, counts: Counter[str], remark: str = "") -> None:
    click.echo(f"  {title:<50}" + "".join(f"{counts[c]:>12,}" for c in COLUMNS) + remark)


@click.command(help=__doc__)
@click.argument("targets", nargs=-1, type=click.Choice(TARGETS))
def main(targets: tuple[str, ...]) -> None:
    for target in targets or TARGETS:
        heads = "".join(f"{name:>12}" for name in ("vector", "matrix", "memory", "LDS"))
        click.echo(f"\n{f'{target}, Triton {triton.__version__}':<52}{heads}")
        with Emulator(target) as emulator:
            click.echo("attention, for 64 keys of a KV head of Llama 3 8B")
            for name, fed in QUERIES.items():
                for fp8 in (False, True):
                    for far in (False, True):
                        title = name + ", FP8 KV" * fp8 + ", over 2 GiB" * far
                        print_counts(title, attention_work(emulator, fed, fp8, far))
            for title, work in workloads(checks_for(target)):
                click.echo(title)
                emulator.launches.clear()
                work()
                for name, counts in emulator.take_counts().items():
                    launches = emulator.launches.count(name)
                    mean = Counter({kind: count // launches for kind, count in counts.items()})
                    print_counts(name, mean, f"  (mean of {launches})" * (launches > 1))

        click.echo(f"{'the most of any variant':<52}{'registers':>12}{'LDS':>12}{'spills':>12}")
        for name in dict.fromkeys(kernel.name for kernel in emulator.compiled):
            variants = [kernel for kernel in emulator.compiled if kernel.name == name]
            most = np.max([(k.registers, k.shared_bytes, k.spills) for k in variants], 0)
            waves = min(kernel.waves_per_simd for kernel in variants)
            numbers = "".join(f"{number:>12,}" for number in most)
            click.echo(f"  {name:<50}{numbers}  at least {waves:g} waves a SIMD")


if __name__ == "__main__":
    main()
