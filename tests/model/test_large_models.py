"""Llama 3 70B's and gpt-oss-120b's real sizes, on the meta device."""

import pytest
import yaml

from batchgen.cluster.gpus import GIB
from batchgen.model.footprint import count_weights
from batchgen.runtime.builder import Models
from command import ROOT
from large_models import loaded_bytes, planner
from meta_steps import launch_steps, meta_model, meta_weights
from random_models import GEMMA_4_31B, GPT_OSS_120B, LLAMA_3_8B, LLAMA_3_70B, QWEN3_6_27B

QWEN3_32B = {
    "hidden_size": 5120,
    "intermediate_size": 25600,
    "num_hidden_layers": 64,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "vocab_size": 151936,
}
MXFP4 = {"quantization_config": {"quant_method": "mxfp4"}}
RECIPES = {
    "llama-8b": ("llama", LLAMA_3_8B),
    "llama-70b": ("llama", LLAMA_3_70B),
    "qwen3-32b": ("qwen3", QWEN3_32B),
    "gemma4-31b": ("gemma4_text", GEMMA_4_31B),
    "qwen3.6-27b": ("qwen3_5_text", QWEN3_6_27B),
}


@pytest.mark.parametrize("ranks", [1, 2, 4, 8], indirect=True)
def test_llama_3_70b_is_sharded_planned_and_stepped(ranks):
    size = ranks.size
    attention, mlp, norms = 2 * 8192 * 8192 + 2 * 1024 * 8192, 3 * 8192 * 28672, 161 * 8192
    shared = 80 * (attention + mlp) + 2 * 128256 * 8192
    assert shared + norms == 70_553_706_496  # the published number of parameters
    weights, token = 2 * (shared // size + norms), 2 * 2 * 80 * 8 * 128 // size

    fit = planner("llama", LLAMA_3_70B).fit(size)
    assert fit.weight_bytes == weights
    assert fit.pool_tokens == (0.92 * 192 * GIB - weights - 4 * GIB) // token
    module = meta_weights("llama", LLAMA_3_70B, ranks)
    assert loaded_bytes(module) == weights
    model = meta_model(module, ranks)
    launch_steps(Models(model), sizes=[256], pages=fit.pool_tokens // 16)
    assert sum(tensor.nbytes for tensor in model.cache.pages) == fit.pool_tokens // 16 * 16 * token


@pytest.mark.parametrize("ranks", [4], indirect=True)
@pytest.mark.parametrize("stored", [{}, MXFP4], ids=["plain", "mxfp4"])
@pytest.mark.parametrize("quantization", [None, "fp8"])
def test_the_plan_for_experts_is_what_a_rank_loads(ranks, quantization, stored):
    shape = GPT_OSS_120B | {"num_hidden_layers": 2, "num_local_experts": 8} | stored
    module = meta_weights("gpt_oss", shape, ranks, fp8=bool(quantization))
    planned = planner("gpt_oss", shape, quantization=quantization).fit(4).weight_bytes
    assert planned == pytest.approx(loaded_bytes(module), abs=1000)


@pytest.mark.parametrize("ranks", [1, 8], indirect=True)
def test_gpt_oss_120b_fits_an_mi300x_with_its_experts_packed(ranks):
    # Eight ranks take 12 each of an expert's 90 blocks of inner features.
    inner = {1: 2880, 8: 12 * 32}[ranks.size]
    fit = planner("gpt_oss", GPT_OSS_120B | MXFP4).fit(ranks.size)
    module = meta_weights("gpt_oss", GPT_OSS_120B | MXFP4, ranks)
    assert fit.weight_bytes == pytest.approx(loaded_bytes(module), abs=10_000)
    assert count_weights(module).expert_bytes == 36 * 128 * 3 * 2880 * inner * 17 // 32
    if ranks.size == 1:
        # The size of the checkpoint in the model's card.
        assert round(fit.weight_bytes / GIB, 1) == 60.8 and fit.requests == 1024


def test_longer_completions_are_advised_more_ranks_than_the_least_that_fits():
    short, long = (planner("llama", LLAMA_3_70B, completion=n).advice() for n in (512, 7000))
    assert short.startswith("Use -tp 1") and "least" not in short
    assert not long.startswith("Use -tp 1") and long.endswith("The least that fits is -tp 1.")


@pytest.mark.parametrize("gpu", ["mi250x", "mi300x"])
@pytest.mark.parametrize("name", RECIPES)
def test_each_recipe_has_the_advised_ranks(name, gpu):
    job = yaml.safe_load((ROOT / f"jobs/{name}-{gpu}.yaml").read_text())
    precision = {key.replace("-", "_"): value for key, value in job.items() if value == "fp8"}
    advice = planner(*RECIPES[name], job["gpu"], job["max-tokens"], **precision).advice()
    assert advice.startswith(f"Use -tp {job.get('tensor-parallel-size', 1)}:")
