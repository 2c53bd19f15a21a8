"""The model types that batchgen has code of its own for, and each layer's sizes by its config."""

from transformers import PreTrainedConfig

# A family has the types of its published multimodal checkpoints, and of their text models.
GEMMA_4 = {"gemma4", "gemma4_text", "gemma4_unified", "gemma4_unified_text"}
QWEN3_5 = {"qwen3_5", "qwen3_5_text", "qwen3_5_moe", "qwen3_5_moe_text", "qwen3_next"}
GLM = {"glm4_moe"}
# These have experts that `Experts` runs, if they have any.
EXPERT_TYPES = {"mixtral", "qwen3_moe", "gpt_oss", *GEMMA_4, *QWEN3_5, *GLM}
FUSED_TYPES = {"llama", "mistral", "qwen2", "qwen3", *EXPERT_TYPES}
# transformers' own layers can't run these on a paged cache.
FUSED_ONLY = GEMMA_4 | QWEN3_5

KNOWN_TO_WORK = (
    "Gemma 4, Qwen3.5, Qwen3.6, Qwen3-Next, GLM-4.5, GLM-4.7, Llama 3, Qwen2, Qwen3, Qwen3-MoE, "
    "Mistral, Mixtral, gpt-oss, Gemma 2, Gemma 3 and GPT-2"
)


def layer_types(config: PreTrainedConfig) -> list[str]:
    text = config.get_text_config()
    usual = "sliding_attention" if getattr(text, "sliding_window", None) else "full_attention"
    return getattr(text, "layer_types", None) or [usual] * text.num_hidden_layers


def layer_config(config: PreTrainedConfig, layer: int) -> PreTrainedConfig:
    """The text model's config as one layer sees it. Gemma 4's heads differ between layers."""
    text = config.get_text_config()
    return text.per_layer_config[layer] if getattr(text, "is_heterogeneous", False) else text


def count_kv_heads(config: PreTrainedConfig, layer: int) -> int:
    own = layer_config(config, layer)
    return getattr(own, "num_key_value_heads", None) or own.num_attention_heads


def has_usual_activation(config: PreTrainedConfig) -> bool:
    """Whether it is the one that the fused kernels apply for this family."""
    text = config.get_text_config()
    if text.model_type in GEMMA_4:
        return bool(text.hidden_activation == "gelu_pytorch_tanh")
    return bool(text.hidden_act == "silu")


def experts_per_token(config: PreTrainedConfig) -> int:
    text = config.get_text_config()
    return text.top_k_experts if text.model_type in GEMMA_4 else text.num_experts_per_tok


def count_cached_layers(config: PreTrainedConfig) -> int:
    """The layers that have a cache. Any later ones read the KV of the last of their own type."""
    text = config.get_text_config()
    shared = text.num_kv_shared_layers if text.model_type in GEMMA_4 else 0
    return text.num_hidden_layers - shared


def last_cached_layer(config: PreTrainedConfig, kind: str) -> int | None:
    cached = layer_types(config)[: count_cached_layers(config)]
    return max((layer for layer, other in enumerate(cached) if other == kind), default=None)
