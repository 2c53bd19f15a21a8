"""Tiny Gemma 4, Qwen3.5 and GLM models, saved as the published checkpoints are."""

import json
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from random_models import END, START, TINY, VOCAB, save_model

SLIDING, FULL, LINEAR = "sliding_attention", "full_attention", "linear_attention"
TEXT = TINY | {"vocab_size": VOCAB, "bos_token_id": START, "eos_token_id": END, "pad_token_id": 2}
GEMMA = {
    "num_hidden_layers": 4,
    "layer_types": [SLIDING, FULL] * 2,
    "sliding_window": 20,
    "global_head_dim": 32,
    "final_logit_softcapping": 3.0,
    # Tied to a random embedding, the likeliest token would always be the last one.
    "tie_word_embeddings": False,
}
# As in the 31B, a full layer has half of a sliding layer's KV.
LARGE_GEMMA = GEMMA | {
    "attention_k_eq_v": True,
    "num_key_value_heads": 4,
    "num_global_key_value_heads": 1,
}
PLAIN_INPUTS = {"hidden_size_per_layer_input": 0}
QWEN = {
    "num_hidden_layers": 3,
    "layer_types": [LINEAR, FULL, LINEAR],
    "head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 32,
}
QWEN_EXPERTS = {
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 64,
    "shared_expert_intermediate_size": 96,
}
# Each has the checkpoint's model type, and its text model's settings.
FAMILIES = {
    "gemma4": ("gemma4", LARGE_GEMMA | PLAIN_INPUTS),
    "gemma4 with experts": (
        "gemma4",
        LARGE_GEMMA
        | PLAIN_INPUTS
        | {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2}
        | {"moe_intermediate_size": 64},
    ),
    "gemma4 with shared KV": (
        "gemma4",
        GEMMA
        | {"num_kv_shared_layers": 2, "use_double_wide_mlp": True}
        | {"hidden_size_per_layer_input": 16, "vocab_size_per_layer_input": VOCAB},
    ),
    "gemma4_unified": ("gemma4_unified", LARGE_GEMMA),
    "qwen3_5": ("qwen3_5", QWEN),
    "qwen3_5_moe": ("qwen3_5_moe", QWEN | QWEN_EXPERTS),
    "qwen3_next": ("qwen3_next", QWEN | QWEN_EXPERTS | {"norm_topk_prob": False}),
    "glm4_moe": (
        "glm4_moe",
        {"n_routed_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
        | {"routed_scaling_factor": 2.5, "use_qk_norm": True, "attention_bias": True},
    ),
}
WITH_MTP = ("qwen3_5", "qwen3_5_moe", "qwen3_next", "glm4_moe")
VISION = {"hidden_size": 16, "intermediate_size": 16}
TOWERS = {
    "gemma4": VISION
    | {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 8}
    | {"position_embedding_size": 4},
    "gemma4_unified": None,
    "qwen3_5": VISION | {"depth": 1, "num_heads": 2, "out_hidden_size": 64, "patch_size": 2},
}
TOWERS["qwen3_5_moe"] = TOWERS["qwen3_5"]
IMAGE_TOKEN = 7


def family_config(name, **settings):
    model_type, text = FAMILIES[name]
    text = TEXT | text | settings
    if model_type not in TOWERS:
        return AutoConfig.for_model(model_type, **text)
    whole = {key: text.get(key, False) for key in ("tie_word_embeddings", "initializer_range")}
    # The prompts of `random_prompts` have this token, which Gemma 4 reads as padding.
    whole["image_token_id"] = IMAGE_TOKEN if "gemma" in name else VOCAB
    return AutoConfig.for_model(
        model_type, text_config=text, vision_config=TOWERS[model_type], **whole
    )


def stir(module):
    """Leave no weight at 0 or 1, so that a bias, norm or scale that is dropped would show."""
    for key, weight in module.state_dict().items():
        if key.endswith("A_log"):
            # Memories that last from a few tokens to hundreds.
            weight.copy_(torch.linspace(-6, -1, len(weight)))
        elif weight.is_floating_point() and weight.dim() == 1:
            weight += 0.1 * torch.randn_like(weight)
    return module


def save_family(folder, name, seed=0, **settings):
    """Return the folder, and transformers' model for text as it loads from there."""
    config = family_config(name, **settings)
    kind = AutoModelForImageTextToText if config.model_type in TOWERS else AutoModelForCausalLM
    torch.manual_seed(seed)
    folder = save_model(folder, stir(kind.from_config(config)))
    module = AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")
    for weight in module.parameters():
        weight.data = weight.data.clone()
    return folder, module


def add_tensors(folder, tensors):
    file = Path(folder, "model.safetensors")
    stored = {name: t.detach().clone() for name, t in (load_file(file) | tensors).items()}
    save_file(stored, file, {"format": "pt"})


def edit_config(folder, **settings):
    file = Path(folder, "config.json")
    file.write_text(json.dumps(json.loads(file.read_text()) | settings))
