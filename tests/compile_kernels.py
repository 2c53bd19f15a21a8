"""Compile every kernel for GPUs that aren't here, exactly as real engine steps launch it.

The steps run on the meta device at production size. That device holds no values, so this also
fails if a step reads a tensor on the host or has a shape that depends on data.
"""

import json
import re
import subprocess
import sys
import tempfile
from dataclasses import replace

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from batchgen.assembly import Launching, Models, build_runner
from batchgen.config import Penalties, Sampling, SpeedSettings
from batchgen.device.memory import plan_batch
from batchgen.device.picking import Rules
from batchgen.engine.budget import Budget
from batchgen.engine.completions import Completions
from batchgen.engine.request import Request
from batchgen.engine.scheduler import Scheduler
from batchgen.engine.stops import StopRules
from batchgen.model.attention import ATTENTION_NAME
from batchgen.model.paged import PagedModel
from batchgen_kernels import triton_kernels
from random_models import LLAMA_3_8B, LLAMA_3_70B, random_model

TARGETS = {
    "gfx90a": GPUTarget("hip", "gfx90a", 64),
    "gfx942": GPUTarget("hip", "gfx942", 64),
    "gfx950": GPUTarget("hip", "gfx950", 64),
    "sm_90": GPUTarget("cuda", 90, 32),
}
GEMMA_2_9B = LLAMA_3_8B | {"num_attention_heads": 16, "head_dim": 256, "sliding_window": 4096}
RULES = Rules((1, 2), 4, Penalties(repetition_penalty=1.1, frequency_penalty=0.1), logprobs=True)


class AbsentDriver:
    def __init__(self, target):
        self.target = target

    def get_current_target(self):
        return self.target

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0


def meta_model(name, settings, dtype):
    with torch.device("meta"):
        module = random_model(name, **settings | {"num_hidden_layers": 2}).to(dtype)
    module.set_attn_implementation(ATTENTION_NAME)
    model = PagedModel(module, triton_kernels(), settings["vocab_size"])
    model.cache.allocate(24000)
    return model


def launch_steps(models, sizes=None):
    """A step with both drafters at work, padded to each of a GPU's sizes."""
    speed = SpeedSettings()
    capacity = replace(plan_batch(speed, torch.device("cuda"), 8192, True, 0), pages=24000)
    runner = build_runner(models, speed, capacity, RULES, Launching(overlap=True))
    budget = Budget(capacity, replace(runner.drafters, fixed=True), lead=1)
    scheduler = Scheduler(capacity, Completions(1024, 16, StopRules((), (), str)), budget)
    scheduler.add(Request(0, 0, np.ones(5, np.int32), 99, Sampling(), 0))
    plan = scheduler.plan()
    for size in sizes or (*capacity.size_classes[:10], 2048, capacity.step_tokens):
        runner.stage.least_size = size
        runner.launch(replace(plan, passes=plan.passes._replace(depth=min(plan.passes.depth, 2))))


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
        "matrix": "v_mfma" in assembly or "mma." in assembly,
    }


def main(target):
    triton.runtime.driver.set_active(AbsentDriver(TARGETS[target]))
    compiled, run = {}, JITFunction.run

    def compile_only(self, *arguments, grid, warmup, **options):
        kernel = run(self, *arguments, grid=grid, warmup=True, **options)
        compiled[kernel.hash] = kernel

    JITFunction.run = compile_only
    small, large = (meta_model("llama", s, torch.bfloat16) for s in (LLAMA_3_8B, LLAMA_3_70B))
    launch_steps(Models(small))
    launch_steps(Models(large, small))
    launch_steps(Models(meta_model("gemma2", GEMMA_2_9B, torch.bfloat16)), sizes=[2048])
    logits = torch.empty((64, 128256), dtype=torch.bfloat16, device="meta")
    triton_kernels().restrict(logits, logits.new_empty((64, 4008), dtype=torch.int32))
    print(json.dumps([describe(kernel) for kernel in compiled.values()]))


if __name__ == "__main__":
    main(sys.argv[1])
