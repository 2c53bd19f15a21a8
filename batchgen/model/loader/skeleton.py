"""A model without weights, and the names that it gives to a checkpoint's tensors."""

from copy import deepcopy
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.overrides import TorchFunctionMode
from transformers import AutoModelForCausalLM, PreTrainedConfig, PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightRenaming, dot_natural_key, rename_source_key

from batchgen.model.loader.files import Location
from batchgen.model.support import trying_out


class EmptyIsMeta(TorchFunctionMode):
    """Puts `torch.empty` on the meta device, as login nodes limit even untouched address space."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return func(*args, **(kwargs or {}) | ({"device": "meta"} if func is torch.empty else {}))


def build_skeleton(
    config: PreTrainedConfig, dtype: torch.dtype, vision: bool = False
) -> PreTrainedModel:
    """Build the model with meta parameters and real buffers, by default without a vision tower."""

    def to_meta(module: nn.Module, name: str, weight: nn.Parameter) -> nn.Parameter | None:
        return None if weight.is_meta else nn.Parameter(weight.to("meta"), requires_grad=False)

    hook = register_module_parameter_registration_hook(to_meta)  # type: ignore[arg-type]
    with hook, trying_out(config), EmptyIsMeta():
        module = AutoModelForCausalLM.from_config(
            deepcopy(config), dtype=dtype, attn_implementation="eager"
        )
    if settings := getattr(config, "quantization_config", None):
        # Qwen3.5's class keeps only the text model's config.
        module.config.quantization_config = settings
    if config.get_text_config() is not config and not vision:
        decoder = module.get_decoder()
        for name, child in list(module.base_model.named_children()):
            if module.base_model is not decoder and child is not decoder:
                setattr(module.base_model, name, None)
    return module


class ModelNames:
    """The names and shapes of a model's modules and weights, with those of any vision tower."""

    def __init__(self, config: PreTrainedConfig) -> None:
        self.skeleton = skeleton = build_skeleton(config, torch.float32, vision=True)
        self.modules: dict[str, nn.Module] = dict(skeleton.named_modules())
        self.weights = skeleton.state_dict()
        names = {child: name for name, child in self.modules.items()}
        embedding, head = skeleton.get_input_embeddings(), skeleton.get_output_embeddings()
        self.embedding, self.head = f"{names[embedding]}.weight", f"{names[head]}.weight"
        self.tied = head.weight is embedding.weight
        self.conversions = get_model_conversion_mapping(skeleton)
        self._renamings = [c for c in self.conversions if isinstance(c, WeightRenaming)]

    def rename(self, key: str) -> str:
        """The model's name for a stored tensor, also for one it lacks, such as an FP8 scale."""
        prefix = self.skeleton.base_model_prefix
        name: str = rename_source_key(key, self._renamings, [], prefix, self.weights)[0]
        if name in self.weights or key in self.weights:
            return name if name in self.weights else key
        for candidate in (name, f"{prefix}.{name}", name.removeprefix(f"{prefix}.")):
            # The skeleton stacks its experts, so it has no module for a single one.
            module = candidate.rpartition(".")[0]
            if (
                module in self.modules
                or f"{module.partition('.experts.')[0]}.experts" in self.modules
            ):
                return candidate
        return name

    def locate(self, stored: dict[str, Location]) -> dict[str, Location]:
        """The tensors by the model's names. Of two keys for one weight, the earlier one counts."""
        ordered = sorted(stored, key=dot_natural_key, reverse=True)
        return {self.rename(key): stored[key] for key in ordered}
