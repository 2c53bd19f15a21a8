"""Which models batchgen would get wrong, found from the config and from a trial pass."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, PreTrainedConfig, PreTrainedModel

from batchgen.errors import Refusal
from batchgen.model.attention import AttentionCall, LayerShape
from batchgen.model.cache import CACHE_KINDS
from batchgen.model.loader.formats import stored_format
from batchgen.model.repository import read_object

LENGTH_DEPENDENT_ROPE = {"dynamic", "longrope"}


def unsupported(config: PreTrainedConfig, reason: str) -> Refusal:
    name = (config.architectures or [config.model_type])[0]
    return Refusal(
        f"batchgen can't run {name} (model type {config.model_type}): {reason}. Choose another "
        "model: Llama, Qwen2, Qwen3, Qwen3-MoE, Mistral, Mixtral, gpt-oss, Gemma 2, Gemma 3 and "
        "GPT-2 are known to work."
    )


def check_config(config: PreTrainedConfig) -> None:
    """Refuse a model if its config alone shows that batchgen can't run it."""
    if config.is_encoder_decoder or type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING:
        raise unsupported(config, "it is not a decoder-only language model")
    types = getattr(config.get_text_config(), "layer_types", None) or ()
    if others := set(types) - CACHE_KINDS.keys():
        raise unsupported(config, f"it has {' and '.join(sorted(others))} layers")
    if stored_format(config) not in (None, "fp8", "mxfp4"):
        raise unsupported(config, f"its weights are quantised by {stored_format(config)}, not FP8")
    if not MODEL_FOR_CAUSAL_LM_MAPPING[type(config)].is_backend_compatible():
        raise unsupported(config, "its attention can't be replaced")


def check_rope_scaling(config: PreTrainedConfig, path: Path) -> None:
    """Model cards say to add `rope_scaling`, which in a newer file replaces `rope_parameters`."""
    stated = read_object(path)
    stated = stated.get("text_config") or stated
    if not stated.get("rope_scaling"):
        return
    theta = (stated.get("rope_parameters") or {}).get("rope_theta")
    used = (getattr(config.get_text_config(), "rope_parameters", None) or {}).get("rope_theta")
    if None not in (theta, used) and theta != used:
        raise Refusal(
            f"{path} has both rope_scaling and rope_parameters, so transformers would take a "
            f"rope_theta of {used} for {theta}. Move the keys of rope_scaling into rope_parameters."
        )


def context_limit(config: PreTrainedConfig, yarn: bool = True) -> tuple[int, str]:
    """The longest context that batchgen gets right, and the reason for that limit.

    YaRN extends the context even if `max_position_embeddings` was left alone, unless not `yarn`.
    """
    text = config.get_text_config()
    limit = getattr(text, "max_position_embeddings", None)
    if limit is None:
        raise unsupported(config, "its config gives no max_position_embeddings")
    rope: dict[str, Any] = getattr(text, "rope_parameters", None) or {}
    for parameters in (rope, *(value for value in rope.values() if isinstance(value, dict))):
        if (kind := parameters.get("rope_type")) in LENGTH_DEPENDENT_ROPE:
            original = parameters.get("original_max_position_embeddings", limit)
            reason = f"past it, {kind} rotary scaling lets a request change its neighbours' text"
            return min(limit, original), reason
    # Where each type of layer has its own parameters, a sliding layer sees no long distances.
    full = rope.get("full_attention") or rope
    if yarn and full.get("rope_type") == "yarn" and full.get("factor"):
        extended = int(full["factor"] * full.get("original_max_position_embeddings", limit))
        if extended > limit:
            return extended, "that is its original context times YaRN's factor"
    return limit, "that is its max_position_embeddings"


def freeze_rotary(module: PreTrainedModel) -> None:
    """Turn off length-dependent rotary scaling, which would read positions on the host."""

    def frozen(kind: str) -> str:
        return "default" if kind in LENGTH_DEPENDENT_ROPE else kind

    for layer in module.modules():
        kind = getattr(layer, "rope_type", None)
        if isinstance(kind, str):
            layer.rope_type = frozen(kind)
        elif isinstance(kind, dict):
            layer.rope_type = {name: frozen(value) for name, value in kind.items()}


@torch.inference_mode()
def survey_layers(module: PreTrainedModel) -> list[LayerShape]:
    """Run two tokens to learn what each layer asks of attention, and check that we can give it."""
    calls: list[AttentionCall] = []

    def attend(call: AttentionCall) -> Tensor:
        calls.append(call)
        return call.query.new_zeros((*call.query.shape[:2], call.value.shape[2]))

    positions = torch.arange(2, device=module.device)[None]
    config, text = module.config, module.config.get_text_config()
    try:
        module(input_ids=positions, position_ids=positions, use_cache=False, attend=attend)
    except TypeError as error:
        raise unsupported(config, f"its attention can't be replaced ({error})") from error

    if [call.layer for call in calls] != list(range(text.num_hidden_layers)):
        raise unsupported(config, "not every layer attends exactly once")
    if any(call.key.shape != call.value.shape for call in calls):
        raise unsupported(config, "its keys and values differ in size")
    # A model may apply its window only through the attention mask, which batchgen ignores. The
    # comparison at load time is too short to notice that.
    if types := getattr(text, "layer_types", None):
        sliding = [kind == "sliding_attention" for kind in types]
        if any(expected and not call.window for expected, call in zip(sliding, calls, strict=True)):
            raise unsupported(config, "it does not pass its sliding window to attention")
    return [_shape_of(call) for call in calls]


def _shape_of(call: AttentionCall) -> LayerShape:
    heads, (_, kv_heads, size), sinks = call.query.shape[1], call.key.shape, call.sinks is not None
    return LayerShape(heads, kv_heads, size, call.window, call.softcap, call.scale, sinks)
