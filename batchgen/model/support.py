"""Which models batchgen would get wrong, found from the config and from a trial pass."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers
from huggingface_hub.errors import StrictDataclassError
from torch import Tensor
from torch.distributed import DistError
from transformers import (
    CONFIG_MAPPING,
    MODEL_FOR_CAUSAL_LM_MAPPING,
    AutoConfig,
    PreTrainedConfig,
    PreTrainedModel,
)

from batchgen.errors import Refusal
from batchgen.model.attention import AttentionCall, LayerShape
from batchgen.model.cache import CACHE_KINDS
from batchgen.model.families import (
    FUSED_ONLY,
    FUSED_TYPES,
    GEMMA_4,
    KNOWN_TO_WORK,
    QWEN3_5,
    has_usual_activation,
)
from batchgen.model.loader.formats import stored_format
from batchgen.model.repository import read_object

log = logging.getLogger(__name__)

LENGTH_DEPENDENT_ROPE = {"dynamic", "longrope"}
MACHINE_ERRORS = (OSError, MemoryError, torch.OutOfMemoryError, torch.AcceleratorError, DistError)


def unsupported(config: PreTrainedConfig, reason: str) -> Refusal:
    return _cannot_run(config.architectures, config.model_type, reason)


def _cannot_run(architectures: list[str] | None, model_type: str, reason: str) -> Refusal:
    return Refusal(
        f"batchgen can't run {(architectures or [model_type])[0]} (model type {model_type}): "
        f"{reason}. Choose another model: {KNOWN_TO_WORK} are known to work."
    )


def read_config(folder: Path) -> PreTrainedConfig:
    stated = read_object(path := folder / "config.json")
    if isinstance(model_type := stated.get("model_type"), str) and model_type not in CONFIG_MAPPING:
        reason = f"transformers {transformers.__version__} does not know it"
        reason += ", and a repository's own code is never run" * ("auto_map" in stated)
        raise _cannot_run(stated.get("architectures"), model_type, reason)
    try:
        return AutoConfig.from_pretrained(folder, trust_remote_code=False)
    except StrictDataclassError as error:
        raise Refusal(f"{path} is not a valid config: {' '.join(str(error).split())}") from error


@contextmanager
def trying_out(config: PreTrainedConfig) -> Iterator[None]:
    """For code that meets a model class first. transformers has hundreds, and any may surprise."""
    try:
        yield
    except (Refusal, *MACHINE_ERRORS):
        raise
    except Exception as error:
        if config.model_type in FUSED_TYPES or "allocate memory" in str(error):
            raise
        log.debug("The trial of %s failed", config.model_type, exc_info=True)
        reason = f"a trial run of its code in transformers failed with {type(error).__name__}"
        raise unsupported(config, reason) from error


def check_config(config: PreTrainedConfig) -> None:
    """Refuse a model if its config alone shows that batchgen can't run it."""
    if config.is_encoder_decoder or type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING:
        raise unsupported(config, "it is not a decoder-only language model")
    if config.model_type.endswith("_assistant"):
        raise unsupported(config, "it is a drafter, to be given as --draft-model")
    text = config.get_text_config()
    known = CACHE_KINDS.keys() | ({"linear_attention"} if config.model_type in QWEN3_5 else set())
    if others := set(getattr(text, "layer_types", None) or ()) - known:
        raise unsupported(config, f"it has {' and '.join(sorted(others))} layers")
    if getattr(text, "use_bidirectional_attention", None) in (True, "all"):
        raise unsupported(config, "its attention is not causal")
    if config.model_type in GEMMA_4 and text is not config and text.pad_token_id is None:
        raise unsupported(config, "its config has no pad_token_id")
    if config.model_type in FUSED_ONLY and not has_usual_activation(config):
        raise unsupported(config, "its activation function is not the usual one of its family")
    if stored_format(config) not in (None, "fp8", "mxfp4"):
        raise unsupported(config, f"its weights are quantised by {stored_format(config)}, not FP8")
    replaceable = MODEL_FOR_CAUSAL_LM_MAPPING[type(config)].is_backend_compatible()
    if not (replaceable or config.model_type in FUSED_ONLY):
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
        raise unsupported(config, "its attention can't be replaced") from error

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
