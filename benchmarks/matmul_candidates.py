"""Compile every candidate config of the matmul, and the kernels around it, at real models' shapes.

It needs no GPU, and fails if a kernel spills registers or exceeds its chip's shared memory.
"""

import sys

import click
import torch

from batchgen_kernels import Kernels, triton_kernels
from batchgen_kernels.checks import Checks
from batchgen_kernels.chips import CHIPS
from batchgen_kernels.emulator import Emulator
from batchgen_kernels.matmul import MatmulShape
from batchgen_kernels.matmul_configs import tuning_tokens
from batchgen_kernels.routing import Mixture

META = torch.device("meta")
GPT_OSS_120B = MatmulShape(5760, 2880, has_bias=True, experts=128, choices=4)
SHAPES = (
    GPT_OSS_120B,
    GPT_OSS_120B._replace(format="mxfp4"),
    GPT_OSS_120B._replace(format="fp8", block=(1, 2880)),
    # Qwen3-235B as published, and Llama 3 70B's merged QKV.
    MatmulShape(3072, 4096, "fp8", (128, 128), experts=128, choices=8),
    MatmulShape(10240, 8192, "fp8", (1, 8192)),
)
# Experts, choices and width: Mixtral 8x22B, Qwen3-235B and gpt-oss-120b.
MIXTURES = ((8, 2, 6144), (128, 8, 4096), (128, 4, 2880))
INNER_WIDTHS = (768, 2880, 14336, 28672)


def launch_candidates(kernels: Kernels, shape: MatmulShape) -> None:
    checks, table = Checks(kernels, META, torch.bfloat16), kernels.launch_table
    for tokens in tuning_tokens(shape, 16384):
        table.offered.clear()
        launch = checks.matmul_launcher(shape, tokens)
        launch()
        for case, candidates in table.offered.items():
            for candidate in candidates:
                table.chosen[case] = candidate
                launch()


def launch_layers(kernels: Kernels) -> None:
    def rows(*shape: int) -> torch.Tensor:
        return torch.empty((2048, *shape), dtype=torch.bfloat16, device=META)

    for experts, choices, width in MIXTURES:
        kernels.choose_experts(rows(experts), choices, True)
        mixture = Mixture(rows(choices, width), rows(choices))
        kernels.combine(mixture)
        kernels.add_norm(mixture, rows(width), rows(width)[0], 1e-5)
        kernels.add_norm_fp8(mixture, rows(width), rows(width)[0], 1e-5, False)
    kernels.add_norm_fp8(rows(8192), rows(8192), rows(8192)[0], 1e-5, True)
    for inner in INNER_WIDTHS:
        kernels.silu_mul_fp8(rows(2 * inner))
    kernels.rotary_table(rows().long(), rows(64)[0].float(), 1.0)


@click.command(help=__doc__)
@click.argument("targets", nargs=-1, type=click.Choice(list(CHIPS)))
def main(targets: tuple[str, ...]) -> None:
    faults = 0
    for target in targets or CHIPS:
        kernels = triton_kernels(CHIPS[target])
        with Emulator(target) as emulator:
            launch_layers(kernels)
            for shape in SHAPES:
                launch_candidates(kernels, shape)
        for kernel in emulator.compiled:
            if kernel.spills or kernel.shared_bytes > CHIPS[target].shared_memory:
                faults += 1
                print(f"{target}: {kernel}")
        print(f"{target}: compiled {len(emulator.compiled)} kernels", flush=True)
    sys.exit(bool(faults))


if __name__ == "__main__":
    main()
