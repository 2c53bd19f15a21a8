"""Compile every kernel for GPUs that aren't here, exactly as real engine steps launch it."""

import gc
import json
import re
import subprocess
import sys
import tempfile
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from batchgen.assembly import Models
from batchgen_kernels import triton_kernels
from batchgen_kernels.chips import chip_name
from batchgen_kernels.products import Matrix, route
from meta_steps import META, launch_steps, meta_model, meta_weights
from random_models import LLAMA_3_8B, LLAMA_3_70B

TARGETS = {
    "gfx90a": GPUTarget("hip", "gfx90a", 64),
    "gfx942": GPUTarget("hip", "gfx942", 64),
    "gfx950": GPUTarget("hip", "gfx950", 64),
    "sm_90": GPUTarget("cuda", 90, 32),
}
GPT_OSS_20B = {"num_local_experts": 32}
GEMMA_2_9B = LLAMA_3_8B | {"num_attention_heads": 16, "head_dim": 256, "sliding_window": 4096}


class AbsentDriver:
    def __init__(self, target):
        self.target = target

    def get_current_target(self):
        return self.target

    def get_current_device(self):
        return list(TARGETS.values()).index(self.target)

    def get_current_stream(self, device):
        return 0


def two_layers(name, settings, fp8=False, fp8_cache=False):
    module = meta_weights(name, settings | {"num_hidden_layers": 2}, fp8=fp8)
    # The trial pass launches the unmerged products, which no step does.
    with mock.patch.object(JITFunction, "run"):
        return meta_model(module, fp8_cache=fp8_cache)


def launch_fp8_products(kernels):
    """Qwen3-235B's published FP8, which has a scale for each 128 inputs, and one for each row."""
    weight = torch.empty((128, 3072, 4096), dtype=kernels.fp8_dtype(META), device=META)
    scale = torch.empty((128, 3072, 32), device=META)
    for tokens in (16, 2048):
        x = torch.empty((tokens, 4096), dtype=torch.bfloat16, device=META)
        routing = route(torch.empty((tokens, 8), dtype=torch.int64, device=META), 128)
        kernels.expert_product(x, Matrix(weight, scale), routing)
        kernels.product(x, Matrix(weight[0], scale[0]))
    kernels.expert_product(x, Matrix(weight, scale[..., :1].contiguous()), routing)


def count_spills(kernel):
    if "amdgcn" in kernel.asm:
        return int(re.search(r"\.vgpr_spill_count:\s*(\d+)", kernel.asm["amdgcn"])[1])
    with tempfile.NamedTemporaryFile() as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name]
        return int(re.search(r"STACK:(\d+)", subprocess.check_output(command, text=True))[1])


def describe(kernel):
    assembly = kernel.asm.get("amdgcn") or kernel.asm["ptx"]
    return {
        "name": kernel.name,
        "shared": kernel.metadata.shared,
        "spills": count_spills(kernel),
        "fp8_matrix": bool(re.search(r"v_mfma\w*(fp8|f8f6f4)|mma\S*e4m3", assembly)),
        "matrix": "v_mfma" in assembly or "mma." in assembly,
    }


def compile_for(target):
    chip_name.cache_clear()
    triton.runtime.driver.set_active(AbsentDriver(TARGETS[target]))
    compiled, run = {}, JITFunction.run

    def compile_only(self, *arguments, grid, warmup, **options):
        kernel = run(self, *arguments, grid=grid, warmup=True, **options)
        compiled[kernel.hash] = kernel

    JITFunction.run = compile_only
    small, large = (two_layers("llama", shape) for shape in (LLAMA_3_8B, LLAMA_3_70B))
    launch_steps(Models(large, small))
    launch_steps(Models(two_layers("gemma2", GEMMA_2_9B)), sizes=[2048])
    launch_steps(Models(two_layers("llama", LLAMA_3_70B, fp8=True, fp8_cache=True)), sizes=[2048])
    launch_steps(Models(two_layers("gpt_oss", GPT_OSS_20B)), sizes=[16, 2048])
    launch_fp8_products(triton_kernels())
    logits = torch.empty((64, 128256), dtype=torch.bfloat16, device="meta")
    triton_kernels().restrict(logits, logits.new_empty((64, 4008), dtype=torch.int32))
    JITFunction.run = run
    return [describe(kernel) for kernel in compiled.values()]


if __name__ == "__main__":
    gc.disable()
    print(json.dumps({target: compile_for(target) for target in sys.argv[1:]}))
