import shutil

import pytest
import torch
from transformers import AutoConfig

from batchgen.errors import Refusal
from batchgen.model.loader.load import (
    COMPARED_TOKENS,
    make_paged,
    paged_logits,
)
from batchgen.model.support import check_config, context_limit
from batchgen_kernels import REFERENCE, Kernels, triton_kernels
from batchgen_kernels.cpu import CPU_KERNELS
from command import refused
from engines import complete, greedy, random_prompts, real_engine, tokens_of
from families import edit_config
from meta_steps import ASSISTANT_LAYERS
from random_models import VOCAB, random_model, vision_model

MIXED = {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]}
GEMMA = MIXED | {"query_pre_attn_scalar": 24, "tie_word_embeddings": False}
ARCHITECTURES = {
    "llama": {},
    "qwen2": MIXED | {"use_sliding_window": True},
    "qwen3": {"head_dim": 32},
    "mistral": {"sliding_window": 8},
    "gemma2": GEMMA | {"attn_logit_softcapping": 1.0, "final_logit_softcapping": 3.0},
    "gemma3_text": GEMMA,
    "granite": {"logits_scaling": 3.0},
    "opt": {"ffn_dim": 96, "word_embed_proj_dim": 32, "init_std": 0.15},
    "gpt2": {"scale_attn_by_inverse_layer_idx": True},
}


@pytest.mark.parametrize(
    "kernels",
    [REFERENCE, CPU_KERNELS, pytest.param(triton_kernels(), marks=pytest.mark.slow)],
    ids=lambda k: k.name,
)
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_logits_match_the_stock_forward_pass(name, kernels):
    module = random_model(name, **ARCHITECTURES[name])
    tokens = torch.randint(VOCAB, (2, COMPARED_TOKENS))
    with torch.no_grad():
        expected = module(tokens).logits
    paged = paged_logits(make_paged(module, kernels, VOCAB), tokens)
    torch.testing.assert_close(paged, expected, rtol=0, atol=5e-5)


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_greedy_tokens_match_generate(name):
    module = random_model(name, **ARCHITECTURES[name])
    prompts = random_prompts(1, 16, 45, 70)
    engine = real_engine(
        module, speculate="ngram", num_speculative_tokens=4, max_num_batched_tokens=24
    )
    expected = [greedy(module, prompt, 20) for prompt in prompts]
    assert tokens_of(complete(engine, prompts, 20, temperature=0)) == expected


def test_gemma_3_with_a_vision_tower_generates_text():
    module = vision_model()
    prompts = random_prompts(5, 40)
    expected = [greedy(module, prompt, 12) for prompt in prompts]
    assert tokens_of(complete(real_engine(module), prompts, 12, temperature=0)) == expected


@pytest.mark.parametrize(
    ("name", "settings", "reason"),
    [
        ("lfm2", {"num_hidden_layers": 2, "layer_types": ["conv", "full_attention"]}, "conv"),
        ("minimax", {}, "linear_attention"),
        ("gemma4_text", {"use_bidirectional_attention": "all"}, "not causal"),
        ("gemma4_assistant", {"text_config": ASSISTANT_LAYERS}, "it is a drafter"),
        ("llama4_text", {}, "chunked_attention"),
        ("bloom", {}, "attention can't be replaced"),
        ("t5", {}, "not a decoder-only"),
        ("llama", {"quantization_config": {"quant_method": "awq"}}, "quantised"),
    ],
)
def test_an_architecture_that_would_be_wrong_is_refused_by_name(name, settings, reason):
    with pytest.raises(Refusal, match=f"{name}.*{reason}.*Gemma 4, Qwen3.5.*GLM"):
        check_config(AutoConfig.for_model(name, **settings))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_comparison_refuses_a_model_that_mixes_tokens_outside_attention(dtype):
    module = random_model("olmo").to(dtype)
    module.model.layers[0].mlp.register_forward_hook(lambda _, inputs, out: out + out.roll(1, 1))
    with pytest.raises(Refusal, match="differ from its stock forward pass"):
        make_paged(module, REFERENCE, VOCAB)


def test_the_comparison_refuses_a_kernel_that_ignores_the_window():
    kernels = Kernels(paged_attention=lambda *arguments: REFERENCE.paged_attention(*arguments[:7]))
    with pytest.raises(Refusal, match="differ from its stock forward pass"):
        make_paged(random_model("mistral", sliding_window=8), kernels, VOCAB)


def test_longrope_is_limited_to_its_original_context_and_right_within_it():
    rope = {"rope_type": "longrope", "short_factor": [1.5] * 8, "long_factor": [4.0] * 8}
    rope |= {"rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 64}
    module = random_model(rope_parameters=rope)
    assert context_limit(module.config)[0] == 64
    prompts = random_prompts(9, 50)
    expected = [greedy(module, prompt, 14) for prompt in prompts]
    engine = real_engine(module, context=64)
    assert tokens_of(complete(engine, prompts, 14, temperature=0)) == expected


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"model_type": "lfm2", "layer_types": ["conv", "full_attention"]}, "it has conv layers"),
        ({"model_type": "llama4_text"}, "it has chunked_attention layers"),
        ({"model_type": "unheard_of", "auto_map": {}}, "own code is never run"),
        ({"model_type": "roberta", "is_decoder": True}, "a trial run of its code"),
    ],
)
def test_the_command_refuses_an_unsupported_model_with_the_list(
    tiny, prompts, tmp_path, settings, reason
):
    edit_config(folder := shutil.copytree(tiny, tmp_path / "model"), **settings)
    error = refused(folder, prompts, tmp_path / "out", "--load-format=dummy")
    assert reason in error and "Gemma 4, Qwen3.5, Qwen3.6, Qwen3-Next, GLM-4.5" in error
