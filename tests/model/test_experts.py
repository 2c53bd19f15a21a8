"""Mixtral, Qwen3-MoE and gpt-oss, against transformers."""

from dataclasses import replace

import pytest
import torch

from batchgen.errors import Refusal
from batchgen.model.checkpoint import Checkpoint
from batchgen.model.loader.load import load_weights
from batchgen_kernels import REFERENCE, triton_kernels
from batchgen_kernels.cpu import CPU_KERNELS
from batchgen_kernels.fp8 import decode
from checkpoints import BACKEND, CPU, EXPERTS, busy_model, load, save_mxfp4
from command import ids, run
from engines import assert_generates_as, assert_logits_as, random_prompts
from gpu import TRITON, checks_for
from random_models import save_model


@pytest.mark.parametrize(
    "kernels",
    [REFERENCE, CPU_KERNELS, pytest.param(triton_kernels(), marks=pytest.mark.slow)],
    ids=lambda k: k.name,
)
@pytest.mark.parametrize("name", EXPERTS)
def test_logits_match_the_stock_forward_pass(name, kernels, tmp_path):
    module = busy_model(name)
    model = load(save_model(tmp_path, module), replace(BACKEND, kernels=kernels)).target
    assert model.weights.expert_share == 0.5
    assert_logits_as(module, model)


@pytest.mark.parametrize("name", EXPERTS)
def test_tokens_match_generate_when_the_experts_are_stored_as_one_tensor(name, tmp_path):
    module = busy_model(name)
    save_model(tmp_path, module)
    module.save_pretrained(tmp_path, save_original_format=False)
    speed = {"num_speculative_tokens": 4, "max_num_batched_tokens": 24, "overlap": True}
    assert_generates_as(module, load(tmp_path), random_prompts(1, 16, 45, 70), **speed)


@pytest.mark.parametrize("quantization", [None, "fp8"])
def test_gpt_oss_loads_from_mxfp4_without_loss(tmp_path, quantization):
    module = save_mxfp4(tmp_path, busy_model("gpt_oss"))
    if quantization is None:
        return assert_logits_as(module, load(tmp_path).target)
    loaded = load_weights(Checkpoint(str(tmp_path)), torch.float32, CPU, REFERENCE, quantize=True)
    weight, scale, _ = loaded.model.layers[1].mlp.experts.matrices[1]
    assert torch.equal(decode(weight) * scale, module.model.layers[1].mlp.experts.down_proj.mT)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize(("tokens", "groups"), [(1, 0), (37, 0), (90, 1), (37, 3)])
def test_the_grouped_kernel_matches_its_reference(dtype, tokens, groups):
    checks_for(TRITON, dtype).matmul_by_sizes(tokens, 70, 96, groups, experts=5)


@pytest.mark.parametrize("kernels", [REFERENCE, triton_kernels()], ids=lambda k: k.name)
@pytest.mark.parametrize(
    ("name", "settings"),
    [*((name, {}) for name in EXPERTS), ("qwen3_moe", {"norm_topk_prob": False})],
)
def test_experts_and_shares_are_those_of_transformers_router(name, settings, kernels):
    module = busy_model(name, **settings)
    block = module.model.layers[1].mlp
    with torch.no_grad():
        router = block.router if name == "gpt_oss" else block.gate
        logits, shares, chosen = router(torch.randn(21, 64))
    renormalize = settings.get("norm_topk_prob", True)
    (order, starts), found = kernels.choose_experts(logits, chosen.shape[1], renormalize)
    torch.testing.assert_close(found, shares, rtol=1e-6, atol=0)
    for expert in range(logits.shape[1]):
        pairs = (chosen.flatten() == expert).nonzero().flatten()
        assert torch.equal(order[starts[expert] : starts[expert + 1]], pairs)


def test_qwen_may_leave_its_shares_as_they_are(tmp_path):
    module = busy_model("qwen3_moe", norm_topk_prob=False)
    assert_logits_as(module, load(save_model(tmp_path, module)).target)


@pytest.mark.parametrize(("tokens", "experts", "choices"), [(9, 40, 8), (9, 2, 2), (1030, 3, 1)])
def test_routing_matches_its_reference_whatever_the_padding_holds(tokens, experts, choices):
    checks_for(TRITON, torch.float16).routing(tokens, experts, choices)


def test_combining_matches_its_reference():
    checks_for(TRITON, torch.float32).combine(3, 3, 2100)


def test_a_routing_kernel_that_differs_from_transformers_router_is_refused_at_load(tmp_path):
    def never_renormalizes(logits, choices, renormalize):
        return REFERENCE.choose_experts(logits, choices, False)

    backend = replace(BACKEND, kernels=replace(REFERENCE, choose_experts=never_renormalizes))
    with pytest.raises(Refusal, match="differ from its stock forward pass"):
        load(save_model(tmp_path, busy_model("mixtral")), backend)


@pytest.mark.parametrize(
    "flags", [("--dtype=bfloat16",), ("--load-format=dummy", "--quantization=fp8")]
)
def test_the_command_runs_a_mixture(prompts, tmp_path, flags):
    model = save_model(tmp_path / "model", busy_model("gpt_oss"))
    rows = run(model, prompts, tmp_path / "out", "--ignore-eos", *flags)
    assert {len(tokens) for tokens in ids(rows)} == {24}


def test_another_kind_of_experts_is_refused_where_batchgen_would_have_to_read_them(tmp_path):
    module = busy_model("olmoe", num_experts=4, num_experts_per_tok=2)
    with pytest.raises(Refusal, match=r"olmoe.*experts"):
        load(save_model(tmp_path, module), quantization="fp8")
