"""Compile every kernel for GPUs that aren't here, exactly as real engine steps launch it."""

import re
import tempfile
from functools import partial
from pathlib import Path
from unittest import mock

import torch

import batchgen_kernels
from batchgen.device.sampler import Sampler
from batchgen.drafters.draft_model import Chain, draft_model_spec
from batchgen.runtime.builder import Models
from batchgen_kernels import triton_kernels
from batchgen_kernels.checks import Checks
from batchgen_kernels.chips import CHIPS
from batchgen_kernels.emulator import Emulator
from batchgen_kernels.matmul import MatmulShape
from batchgen_kernels.routing import Mixture
from launches import record_launches
from meta_steps import META, launch_steps, meta_head, meta_model, meta_weights, meta_with_head
from random_models import (
    GEMMA_4_26B_A4B,
    GEMMA_4_31B,
    LLAMA_3_8B,
    LLAMA_3_70B,
    QWEN3_5_122B_A10B,
    QWEN3_6_27B,
)

GPT_OSS_20B = {"num_local_experts": 32, "quantization_config": {"quant_method": "mxfp4"}}
GEMMA_2_9B = LLAMA_3_8B | {"num_attention_heads": 16, "head_dim": 256, "sliding_window": 4096}
# Qwen3-235B's published FP8, which has a scale for each block of 128 x 128.
QWEN3_235B = MatmulShape(3072, 4096, "fp8", (128, 128), experts=128, choices=8)
SLIDING_THEN_FULL = {"layer_types": ["sliding_attention", "full_attention"]}
LINEAR_THEN_FULL = {"layer_types": ["linear_attention", "full_attention"]}
# Each has its model type, its settings, its head and whether it is in FP8.
CURRENT_MODELS = (
    ("gemma4_text", GEMMA_4_31B | SLIDING_THEN_FULL, "assistant", True),
    ("gemma4_text", GEMMA_4_26B_A4B | SLIDING_THEN_FULL, "assistant", False),
    ("qwen3_5_text", QWEN3_6_27B | LINEAR_THEN_FULL, "dflash", False),
    ("qwen3_5_moe_text", QWEN3_5_122B_A10B | LINEAR_THEN_FULL, "mtp", False),
)


def kernel_names(target):
    """Every kernel in the source. gfx90a has no FP8 arithmetic, so it quantises no inputs."""
    sources = Path(batchgen_kernels.__file__).parent.glob("*.py")
    names = {n for path in sources for n in re.findall(r"def (\w+_kernel)\(", path.read_text())}
    return names - ({"quantize_kernel", "silu_mul_fp8_kernel"} if target == "gfx90a" else set())


def any_tokens(sampler, logits):
    tokens = logits.rows.slots.int()
    return tokens, tokens.float()


def launch_without_sampler(models, **speed):
    """Its kernels take longest to compile, and differ between models only in the vocabulary."""
    with mock.patch.object(Sampler, "sample", any_tokens), mock.patch.object(Chain, "extend"):
        launch_steps(models, sizes=[2048], **speed)


def launch_current_models(kernels, models=CURRENT_MODELS):
    for name, settings, kind, fp8 in models:
        with tempfile.TemporaryDirectory() as folder:
            shape = settings | {"num_hidden_layers": 2}
            loaded = meta_with_head(name, shape, kind, Path(folder), fp8=fp8, kernels=kernels)
        launch_without_sampler(loaded, speculate=kind)


def shortened(kernels, name, settings, fp8=False):
    module = meta_weights(name, settings | {"num_hidden_layers": 2}, fp8=fp8, kernels=kernels)
    # The trial pass launches the unmerged matmuls, which no step does.
    with record_launches():
        return meta_model(module, fp8_cache=fp8, kernels=kernels)


def compile_self_drafting(target):
    """Attention with page scores, and sparse passes, at more shapes than `compile_for` has."""
    kernels = triton_kernels(CHIPS[target])
    models = [(name, settings, fp8) for name, settings, _, fp8 in CURRENT_MODELS[:2]]
    models += [("llama", LLAMA_3_70B, True), ("gpt_oss", GPT_OSS_20B), ("gemma2", GEMMA_2_9B)]
    with Emulator(target) as emulator:
        for model in models:
            launch_without_sampler(Models(shortened(kernels, *model)), speculate="self")
    return emulator.compiled


def compile_for(target):
    kernels = triton_kernels(CHIPS[target])
    two_layers = partial(shortened, kernels)
    with Emulator(target) as emulator:
        small, large = (two_layers("llama", shape) for shape in (LLAMA_3_8B, LLAMA_3_70B))
        launch_steps(Models(large, [draft_model_spec(small)]))
        launch_steps(Models(small, [meta_head(small)]), sizes=[2048], speculate="eagle3")
        launch_without_sampler(Models(small), speculate="self")
        launch_without_sampler(Models(two_layers("gemma2", GEMMA_2_9B)))
        launch_current_models(kernels)
        launch_steps(Models(two_layers("llama", LLAMA_3_70B, fp8=True)), sizes=[2048])
        launch_steps(Models(two_layers("gpt_oss", GPT_OSS_20B)), sizes=[16, 2048])
        checks = Checks(kernels, META, torch.bfloat16)
        for shape in (QWEN3_235B, QWEN3_235B._replace(experts=0, choices=1)):
            for tokens in (16, 2048):
                checks.matmul_launcher(shape, tokens)()
        # Only a model on several ranks combines its experts' outputs outside the next norm.
        outputs = torch.empty((64, 8, 4096), dtype=torch.bfloat16, device=META)
        kernels.combine(Mixture(outputs, outputs.new_empty((64, 8))))
        logits = torch.empty((64, 128256), dtype=torch.bfloat16, device=META)
        kernels.restrict(logits, logits.new_empty((64, 4008), dtype=torch.int32))
    return emulator.compiled
