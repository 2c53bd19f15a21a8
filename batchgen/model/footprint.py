"""A model's size, from its config alone."""

from copy import deepcopy
from typing import NamedTuple

import torch
from transformers import AutoModelForCausalLM, PreTrainedConfig


class Footprint(NamedTuple):
    parameters: int
    kv_values: int  # for each token


def measure_footprint(config: PreTrainedConfig) -> Footprint:
    with torch.device("meta"):
        module = AutoModelForCausalLM.from_config(deepcopy(config))
    text = config.get_text_config()
    kv_heads = getattr(text, "num_key_value_heads", None) or text.num_attention_heads
    head_dim = getattr(text, "head_dim", None) or text.hidden_size // text.num_attention_heads
    return Footprint(module.num_parameters(), 2 * text.num_hidden_layers * kv_heads * head_dim)
