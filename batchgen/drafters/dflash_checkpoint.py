"""A DFlash or DSpark head's config, in the formats of `speculators`, of z-lab and of DeepSpec."""

from typing import Any

import torch
from torch import nn
from transformers import AutoConfig, PreTrainedConfig, PreTrainedModel

from batchgen.drafters.base import FLAG
from batchgen.drafters.head import add_children
from batchgen.drafters.head_files import HeadFiles
from batchgen.model.checkpoint import Checkpoint
from batchgen.model.families import GEMMA_4, has_usual_activation
from batchgen.model.loader.skeleton import build_skeleton
from batchgen.model.repository import opening
from batchgen_kernels.attention import Mask

# All but DeepSpec's heads for Gemma 4 have Qwen3's layers, whatever model type they name.
LAYER_KEYS = (
    *("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"),
    *("num_key_value_heads", "hidden_act", "rms_norm_eps", "attention_bias"),
    *("max_position_embeddings", "rope_theta", "rope_scaling", "rope_parameters"),
)
MARKOV_TYPES = ("vanilla", "gated", "rnn")


def block_kind(config: dict[str, Any]) -> str | None:
    """Either "dflash" or "dspark", or None for another drafter. DeepSpec has one class for both."""
    if kind := config.get("speculators_model_type"):
        return kind if kind in ("dflash", "dspark") else None
    named = str(config.get("architectures")).lower()
    if not ("dflash_config" in config or "dflash" in named or "dspark" in named):
        return None
    return (
        "dspark" if config.get("markov_rank") or config.get("enable_confidence_head") else "dflash"
    )


class BlockCheckpoint(HeadFiles):
    """Refuses a head whose config doesn't fit the target's, before any weights are loaded."""

    def __init__(self, name: str, config: dict[str, Any], target: Checkpoint) -> None:
        self.kind = block_kind(config) or "dflash"
        super().__init__(
            name, "a DSpark head" if self.kind == "dspark" else "a DFlash head", target
        )
        speculators = "speculators_model_type" in config
        deepspec = not speculators and "markov_rank" in config and "target_layer_ids" in config
        own = config | (config.get("dflash_config") or {})
        layer = config.get("transformer_layer_config") or config
        with opening(name, FLAG):
            self.layers = self._layer_config(layer, deepspec)
        if not has_usual_activation(self.layers):
            raise self.unusable("its activation function is not the usual one")

        self.block_size: int = self._required(own, "block_size")
        self.mask_token: int = self._required(own, "mask_token_id")
        # Whether the first draft comes from the last known token, or else from the first mask.
        from_anchor = deepspec or self.kind == "dspark"
        self.from_anchor = bool(own.get("sample_from_anchor", from_anchor))
        self.draft_vocab: int = own.get("draft_vocab_size") or self.layers.vocab_size
        # Otherwise it uses the target's. `speculators` leaves out Gemma's scale of embeddings.
        self.has_embedding, self.scaled_embedding = deepspec, not speculators
        self.has_output = deepspec or self.draft_vocab != self.layers.vocab_size
        self.cap: float | None = own.get("final_logit_softcapping") if not speculators else None

        defaults = speculators and self.kind == "dspark"
        self.markov_rank: int = own.get("markov_rank", 256 * defaults)
        self.markov_type: str = own.get("markov_head_type", "vanilla")
        self.has_confidence = bool(own.get("enable_confidence_head", defaults))
        self.confidence_sees_token = bool(own.get("confidence_head_with_markov", defaults))
        if self.markov_type not in MARKOV_TYPES:
            raise self.unusable(f"its Markov head is of the type {self.markov_type}")
        if self.block_size - (not self.from_anchor) < 1:
            raise self.unusable(f"its blocks of {self.block_size} have no room for a draft")

        kinds = layer.get("layer_types") or ["full_attention"] * self.layers.num_hidden_layers
        window = layer.get("sliding_window") or 0
        self.windows = [window * (kind == "sliding_attention") for kind in kinds]
        two_way = own.get("sliding_window_non_causal") or own.get("causal") is False
        self.masks = [
            Mask.CAUSAL_BLOCK if own.get("causal") or (window and not two_way) else Mask.BLOCK
            for window in self.windows
        ]

        # The authors name a layer for its output, and `speculators` for its input.
        if speculators:
            self.aux_layers = tuple(self._required(own, "aux_hidden_state_layer_ids"))
        else:
            self.aux_layers = tuple(i + 1 for i in self._required(own, "target_layer_ids"))
        self.check_architecture(target, config)
        self.check_sizes(target, self.layers.hidden_size, self.layers.vocab_size)
        self.check_aux_layers(target, self.aux_layers)
        layers = target.config.get_text_config().num_hidden_layers
        if (trained_on := own.get("num_target_layers", layers)) != layers:
            raise self.misfit(f"it expects {trained_on} layers, and the model has {layers}")

    def skeleton(self, dtype: torch.dtype) -> PreTrainedModel:
        module, width, rank = (
            build_skeleton(self.layers, dtype),
            self.layers.hidden_size,
            self.markov_rank,
        )
        with torch.device("meta"):
            add_children(
                module,
                fc=nn.Linear(len(self.aux_layers) * width, width, False),
                hidden_norm=nn.RMSNorm(width),
                lm_head=nn.Linear(width, self.draft_vocab, False) if self.has_output else None,
            )
            if rank:
                markov = {
                    "markov_w1": nn.Embedding(self.layers.vocab_size, rank),
                    "markov_w2": nn.Linear(rank, self.draft_vocab, False),
                }
                if self.markov_type == "gated":
                    markov["gate_proj"] = nn.Linear(width + rank, rank)
                elif self.markov_type == "rnn":
                    markov["joint_proj"] = nn.Linear(width + 2 * rank, 3 * rank)
                add_children(module, markov_head=nn.ModuleDict(markov))
            if self.has_confidence:
                projection = nn.Linear(width + rank * self.confidence_sees_token, 1)
                add_children(module, confidence_head=nn.ModuleDict({"proj": projection}))
        if not self.has_embedding:
            add_children(module.model, embed_tokens=None)
        return module

    def _layer_config(self, stated: dict[str, Any], deepspec: bool) -> PreTrainedConfig:
        if deepspec and stated.get("model_type") in GEMMA_4:
            dropped = ("model_type", "architectures", "num_kv_shared_layers")
            kept = {key: value for key, value in stated.items() if key not in dropped}
            # The target's own, for layers that the head may not have.
            if "global_head_dim" in kept:
                kept.pop("per_layer_config", None)
            return AutoConfig.for_model(stated["model_type"], **kept)
        kept = {key: stated[key] for key in LAYER_KEYS if stated.get(key) is not None}
        if "sliding_attention" in (rope := kept.get("rope_parameters") or {}):
            kept["rope_parameters"] = rope["sliding_attention"]
        width, heads = (
            self._required(stated, key) for key in ("hidden_size", "num_attention_heads")
        )
        return AutoConfig.for_model(
            "qwen3", head_dim=stated.get("head_dim") or width // heads, **kept
        )

    def _required(self, config: dict[str, Any], key: str) -> Any:
        if config.get(key) is None:
            raise self.unusable(f"its config.json has no {key}")
        return config[key]
