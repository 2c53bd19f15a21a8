"""Models with random weights and a tokenizer of single bytes, made without a network."""

from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedModel, PreTrainedTokenizerFast

START, END, TURN = 0, 1, 2
VOCAB = 259
CHAT_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ m.role }}:{{ m.content }}<turn>{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)
TINY = {
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 256,
    # Large enough that attention, and so the whole context, decides each token.
    "initializer_range": 0.15,
}
LLAMA_3_8B = {
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "max_position_embeddings": 8192,
    "initializer_range": 0.02,
    "vocab_size": 128256,
}
LLAMA_3_70B = LLAMA_3_8B | {
    "hidden_size": 8192,
    "intermediate_size": 28672,
    "num_hidden_layers": 80,
    "num_attention_heads": 64,
}
# The class's own defaults are those of this model.
GPT_OSS_120B = {"num_hidden_layers": 36, "vocab_size": 201088}
# These are the text models' configs, with the defaults of transformers' classes left out.
GEMMA_4 = {
    "sliding_window": 1024,
    "attention_k_eq_v": True,
    "hidden_size_per_layer_input": 0,
    "final_logit_softcapping": 30.0,
    "max_position_embeddings": 262144,
}
GEMMA_4_31B = GEMMA_4 | {
    "hidden_size": 5376,
    "intermediate_size": 21504,
    "num_hidden_layers": 60,
    "num_attention_heads": 32,
    "num_key_value_heads": 16,
    "num_global_key_value_heads": 4,
}
GEMMA_4_26B_A4B = GEMMA_4 | {
    "hidden_size": 2816,
    "intermediate_size": 2112,
    "num_hidden_layers": 30,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "num_global_key_value_heads": 2,
    "enable_moe_block": True,
    "num_experts": 128,
    "top_k_experts": 8,
    "moe_intermediate_size": 704,
}
QWEN3_5 = {"max_position_embeddings": 262144, "mtp_num_hidden_layers": 1}
QWEN3_6_27B = QWEN3_5 | {
    "hidden_size": 5120,
    "intermediate_size": 17408,
    "num_hidden_layers": 64,
    "num_attention_heads": 24,
    "num_key_value_heads": 4,
    "linear_num_value_heads": 48,
}
QWEN3_5_122B_A10B = QWEN3_5 | {
    "hidden_size": 3072,
    "num_hidden_layers": 48,
    "num_attention_heads": 32,
    "num_key_value_heads": 2,
    "linear_num_value_heads": 64,
    "num_experts": 256,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 1024,
    "shared_expert_intermediate_size": 1024,
}


def byte_tokenizer(extra_tokens: int = 0) -> PreTrainedTokenizerFast:
    """Like Llama's, it adds a start token itself and also writes one in its chat template."""
    names = ["<s>", "</s>", "<turn>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    names += [f"[{number}]" for number in range(extra_tokens)]
    backend = Tokenizer(models.BPE({name: i for i, name in enumerate(names)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.post_processor = processors.TemplateProcessing(
        "<s> $A", special_tokens=[("<s>", START)]
    )
    return PreTrainedTokenizerFast(
        tokenizer_object=backend,
        bos_token="<s>",
        eos_token="</s>",
        extra_special_tokens=["<turn>"],
        chat_template=CHAT_TEMPLATE,
    )


def random_model(model_type: str = "llama", seed: int = 0, **settings: Any) -> PreTrainedModel:
    tokens = {"vocab_size": VOCAB, "bos_token_id": START, "eos_token_id": END, "pad_token_id": None}
    config = AutoConfig.for_model(model_type, **TINY | tokens | settings)
    torch.manual_seed(seed)
    return AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()


def vision_model() -> PreTrainedModel:
    """A Gemma 3 with a vision tower."""
    text = {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]}
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    config = AutoConfig.for_model(
        "gemma3",
        text_config=TINY | text | {"vocab_size": VOCAB, "tie_word_embeddings": False},
        vision_config=vision | {"num_attention_heads": 2, "image_size": 16, "patch_size": 4},
        mm_tokens_per_image=4,
        initializer_range=0.15,
        tie_word_embeddings=False,
    )
    torch.manual_seed(0)
    return AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()


def save_model(folder: Path, model: PreTrainedModel, extra_tokens: int = 0) -> str:
    model.save_pretrained(folder)
    byte_tokenizer(extra_tokens).save_pretrained(folder)
    return str(folder)
