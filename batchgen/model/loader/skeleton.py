"""A model's modules without their weights."""

from copy import deepcopy
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.overrides import TorchFunctionMode
from transformers import AutoModelForCausalLM, PreTrainedConfig, PreTrainedModel


class EmptyIsMeta(TorchFunctionMode):
    """Puts `torch.empty` on the meta device, as login nodes limit even untouched address space."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return func(*args, **(kwargs or {}) | ({"device": "meta"} if func is torch.empty else {}))


def build_skeleton(config: PreTrainedConfig, dtype: torch.dtype) -> PreTrainedModel:
    """Build the model with meta parameters and real buffers, and without any vision tower."""

    def to_meta(module: nn.Module, name: str, weight: nn.Parameter) -> nn.Parameter | None:
        return None if weight.is_meta else nn.Parameter(weight.to("meta"), requires_grad=False)

    with EmptyIsMeta(), register_module_parameter_registration_hook(to_meta):  # type: ignore[arg-type]
        module = AutoModelForCausalLM.from_config(
            deepcopy(config), dtype=dtype, attn_implementation="eager"
        )
    if config.get_text_config() is not config:
        decoder = module.get_decoder()
        for name, child in list(module.base_model.named_children()):
            if module.base_model is not decoder and child is not decoder:
                setattr(module.base_model, name, None)
    return module
