"""How a checkpoint's weights are stored, by its config."""

import json
import re
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedConfig

from batchgen.errors import Refusal
from batchgen.model.families import FUSED_ONLY

# Routers, gates and the like are small, and published FP8 checkpoints leave them alone too.
SMALL_MATRICES = re.compile(r"router\.proj|expert_gate|in_proj_(a|b|ba)$|per_layer_|\bfc$")


def gather_quantization(config: PreTrainedConfig, folder: Path) -> None:
    """Move the settings to `quantization_config` from where older exporters put them."""
    if getattr(config, "quantization_config", None):
        return
    settings = getattr(config.get_text_config(), "quantization_config", None)
    settings = settings or getattr(config, "compression_config", None)
    if not settings and (path := folder / "hf_quant_config.json").exists():
        listed = json.loads(path.read_bytes()).get("quantization") or {}
        settings = listed.get("quant_algo") and listed | {"quant_method": "modelopt"}
    if settings:
        config.quantization_config = settings


def drop_quantization(config: PreTrainedConfig) -> None:
    for each in (config, config.get_text_config()):
        vars(each).pop("quantization_config", None)


def is_quantized_on_load(config: PreTrainedConfig, name: str) -> bool:
    """Whether --quantization applies to the linear layer of this name."""
    return not (config.model_type in FUSED_ONLY and SMALL_MATRICES.search(name))


def stored_format(config: PreTrainedConfig) -> str | None:
    """None for plain weights, "fp8", "mxfp4", or the name of a method that batchgen can't read."""
    settings: dict[str, Any] | None = getattr(config, "quantization_config", None)
    if not settings:
        return None
    method = str(settings.get("quant_method"))
    if method == "mxfp4":
        return method if config.model_type == "gpt_oss" else "mxfp4 outside gpt-oss"
    return "fp8" if _is_fp8(method, settings) else method.replace("fp8", "an unusual fp8")


def _is_fp8(method: str, settings: dict[str, Any]) -> bool:
    if method == "compressed-tensors":
        weights = [group["weights"] or {} for group in settings.get("config_groups", {}).values()]
        plain = settings.get("format") in ("float-quantized", "naive-quantized")
        return (
            plain
            and not settings.get("transform_config")
            and all(
                (w.get("type"), w.get("num_bits")) == ("float", 8)
                and _powers_of_two(w.get("block_structure") or [w.get("group_size") or 1])
                for w in weights
            )
        )
    if method == "quark":
        weight = (settings.get("global_quant_config") or {}).get("weight")
        return isinstance(weight, dict) and weight.get("dtype") == "fp8_e4m3"
    if method == "modelopt":
        return settings.get("quant_algo") == "FP8"
    return method in ("fp8", "fbgemm_fp8") and _powers_of_two(settings.get("weight_block_size"))


def _powers_of_two(sizes: list[int] | None) -> bool:
    """Whether all block sizes are powers of two, so that the scales' shape implies them."""
    return all(size & (size - 1) == 0 for size in sizes or ())


def fp8_blocks(name: str, scale: Tensor, shape: torch.Size) -> tuple[Tensor, int, int]:
    """A per-tensor, per-row or per-block FP8 scale as a grid, with a block's height and width."""
    blocks = scale.float() if scale.dim() == 2 else scale.float().reshape(-1, 1)
    height, width = (
        1 << (-(-length // count) - 1).bit_length()
        for length, count in zip(shape, blocks.shape, strict=True)
    )
    if not scale.is_floating_point() or blocks.shape != (
        -(-shape[0] // height),
        -(-shape[1] // width),
    ):
        raise Refusal(f"The scales of {name}, {list(scale.shape)}, don't fit its {list(shape)}.")
    return blocks, height, width
