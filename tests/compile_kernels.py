"""Compile every kernel for GPUs that aren't here, exactly as real engine steps launch it.

The steps run on the meta device at production size. That device holds no values, so this also
fails if a step reads a tensor on the host or has a shape that depends on data.
"""

import json
import re
import sys
from dataclasses import replace

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from batchgen.assembly import build_runner
from batchgen.config import Capacity, Sampling, SpeedSettings
from batchgen.engine.completions import Completions
from batchgen.engine.plan import StepResult
from batchgen.engine.request import Request
from batchgen.engine.scheduler import Scheduler
from batchgen.engine.stops import StopRules
from batchgen.model.attention import ATTENTION_NAME
from batchgen.model.paged import PagedModel
from batchgen_kernels import triton_kernels
from random_models import random_model

TARGETS = {
    "gfx90a": GPUTarget("hip", "gfx90a", 64),
    "gfx942": GPUTarget("hip", "gfx942", 64),
    "gfx950": GPUTarget("hip", "gfx950", 64),
    "sm_90": GPUTarget("cuda", 90, 32),
}
LLAMA = {"num_attention_heads": 32, "num_key_value_heads": 8, "vocab_size": 128256}
GEMMA = {"num_attention_heads": 16, "num_key_value_heads": 8, "vocab_size": 256000}
# A target and its drafter: Llama 3 8B with Llama 3.2 1B, and Gemma 2 9B alone.
SETUPS = [
    [
        ("llama", LLAMA | {"hidden_size": 4096, "head_dim": 128}),
        ("llama", LLAMA | {"hidden_size": 2048, "head_dim": 64}),
    ],
    [("gemma2", GEMMA | {"hidden_size": 3584, "head_dim": 256, "sliding_window": 4096})],
]
CAPACITY = Capacity(slots=1024, step_tokens=8192, pages=24000, page_size=16, context=8192, drafts=4)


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
        module = random_model(name, max_position_embeddings=8192, **settings).to(dtype)
    module.set_attn_implementation(ATTENTION_NAME)
    return PagedModel(module, triton_kernels(), settings["vocab_size"])


def launch_steps(setup, dtype, drafts):
    """A step of prompts, then one that decodes and verifies."""
    models = [meta_model(*model, dtype) for model in setup]
    capacity = replace(CAPACITY, drafts=drafts)
    runner = build_runner(models, SpeedSettings(), capacity, [1, 2], overlap=True)
    scheduler = Scheduler(capacity, Completions(1024, drafts, StopRules((), (), str)))
    for row in range(3):
        scheduler.add(Request(row, 0, np.full(501, row, np.int32), 99, Sampling(), row))
    runner.launch(scheduler.plan())
    ones = np.ones(1024, np.int32)
    scheduler.update(
        StepResult(ones, np.ones((1024, drafts + 1), np.int32), 0 * ones, drafts * ones)
    )
    runner.launch(scheduler.plan())


def describe(kernel):
    assembly = kernel.asm.get("amdgcn") or kernel.asm["ptx"]
    spills = re.search(r"\.vgpr_spill_count:\s*(\d+)", assembly)
    return {
        "name": kernel.name,
        "shared": kernel.metadata.shared,
        "spills": int(spills[1]) if spills else None,
        "matrix": "v_mfma" in assembly or "mma." in assembly,
    }


def main(target):
    triton.runtime.driver.set_active(AbsentDriver(TARGETS[target]))
    compiled, run = {}, JITFunction.run

    def compile_only(self, *arguments, grid, warmup, **options):
        kernel = run(self, *arguments, grid=grid, warmup=True, **options)
        compiled[kernel.hash] = kernel

    JITFunction.run = compile_only
    for setup in SETUPS:
        launch_steps(setup, torch.bfloat16, drafts=4)
    launch_steps(SETUPS[0][:1], torch.float32, drafts=0)
    print(json.dumps([describe(kernel) for kernel in compiled.values()]))


if __name__ == "__main__":
    main(sys.argv[1])
