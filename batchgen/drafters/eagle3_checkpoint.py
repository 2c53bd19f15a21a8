"""An EAGLE-3 head's files, in its authors' format or in that of the `speculators` package."""

from typing import Any

import torch
from torch import Tensor
from transformers import AutoConfig

from batchgen.distributed.group import CPU
from batchgen.drafters.base import FLAG
from batchgen.drafters.head_files import HeadFiles
from batchgen.model.checkpoint import Checkpoint
from batchgen.model.repository import opening

AUX_LAYERS_KEY = "eagle_aux_hidden_state_layer_ids"
# Keys of the authors' config that describe the head rather than its layer.
HEAD_KEYS = {"model_type", "architectures", "auto_map", "eagle_config"}


def describes_head(config: dict[str, Any]) -> bool:
    named = "eagle" in str(config.get("architectures")).lower()
    return named or bool(config.keys() & {"draft_vocab_size", "speculators_config"})


class HeadCheckpoint(HeadFiles):
    """Refuses a head whose config doesn't fit the target's, before any weights are loaded."""

    def __init__(
        self, name: str, config: dict[str, Any], target: Checkpoint, weights: bool = True
    ) -> None:
        super().__init__(name, "an EAGLE-3 head", target)
        kind = config.get("speculators_model_type", "eagle3")
        layer = config.get("transformer_layer_config") or config
        family = layer.get("model_type", "llama")
        if kind != "eagle3" or family not in ("llama", "qwen3"):
            raise self.unusable(f"it is a {kind} drafter with {family} layers")
        with opening(name, FLAG):
            self.layer = AutoConfig.for_model(
                family, **{key: value for key, value in layer.items() if key not in HEAD_KEYS}
            )
        if self.layer.num_hidden_layers != 1 or self.layer.hidden_act != "silu":
            raise self.unusable("it is not a single layer with SiLU")

        config = (config.get("eagle_config") or {}) | {
            k: v for k, v in config.items() if v is not None
        }
        self.target_width: int = config.get("target_hidden_size") or self.layer.hidden_size
        self.draft_vocab: int = config.get("draft_vocab_size") or self.layer.vocab_size
        self.norm_before_residual = bool(config.get("norm_before_residual"))
        self.norm_before_fc = bool(config.get("norm_before_fc"))
        self.fc_norm = bool(config.get("fc_norm"))
        self.norm_output = bool(config.get("norm_output"))
        layers = target.config.get_text_config().num_hidden_layers
        ids = config.get(AUX_LAYERS_KEY) or (2, layers // 2, layers - 3)
        # SpecForge names a layer for its output, and others for its input. Nothing in the config
        # says which, so this follows SGLang: only SpecForge's lists begin with 1.
        by_output = ids[0] == 1 and "speculators_config" not in config
        self.aux_layers: tuple[int, ...] = tuple(layer + by_output for layer in ids)

        self.check_architecture(target, config)
        self.check_sizes(target, self.target_width, self.layer.vocab_size)
        self.check_aux_layers(target, self.aux_layers)
        if weights:
            self.fetch(config)

    def read_weights(self, device: torch.device = CPU) -> dict[str, Tensor]:
        """The layer's weights lose their prefix, which differs between the formats.

        Those in safetensors files come on `device`, except for the table of token ids.
        """
        return {
            name.removeprefix("midlayer.").removeprefix("layers.0."): (
                weight.cpu() if name == "d2t" else weight
            )
            for name, weight in self.read(device).items()
            if name != "t2d" and not name.startswith("verifier")
        }
