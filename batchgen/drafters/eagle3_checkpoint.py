"""An EAGLE-3 head's files, in its authors' format or in that of the `speculators` package."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import AutoConfig

from batchgen.distributed.group import CPU
from batchgen.drafters.base import FLAG
from batchgen.errors import Refusal
from batchgen.model.checkpoint import Checkpoint
from batchgen.model.loader import sequential
from batchgen.model.loader.files import find_weight_files, is_pickled, open_tensors
from batchgen.model.repository import Repository, opening

AUX_LAYERS_KEY = "eagle_aux_hidden_state_layer_ids"
# Keys of the authors' config that describe the head rather than its layer.
HEAD_KEYS = {"model_type", "architectures", "auto_map", "eagle_config"}


def describes_head(config: dict[str, Any]) -> bool:
    named = "eagle" in str(config.get("architectures")).lower()
    return named or bool(config.keys() & {"draft_vocab_size", "speculators_config"})


def _read_file(path: Path, device: torch.device) -> dict[str, Tensor]:
    if is_pickled(path) or not sequential.reads_sequentially(device):
        return dict(open_tensors(path))
    tensors = sequential.SequentialReader(device).read(sequential.list_entries(path))
    return {entry.name: tensor for entry, tensor in tensors}


class HeadCheckpoint:
    """Refuses a head whose config doesn't fit the target's, before any weights are loaded."""

    def __init__(
        self, name: str, config: dict[str, Any], target: Checkpoint, weights: bool = True
    ) -> None:
        self.name = name
        self._target_name = target.name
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

        text = target.config.get_text_config()
        self.target_width: int = config.get("target_hidden_size") or self.layer.hidden_size
        self.draft_vocab: int = config.get("draft_vocab_size") or self.layer.vocab_size
        self.norm_before_residual = bool(config.get("norm_before_residual"))
        self.norm_before_fc = bool(config.get("norm_before_fc"))
        self.fc_norm = bool(config.get("fc_norm"))
        self.norm_output = bool(config.get("norm_output"))
        layers = text.num_hidden_layers
        aux_layers = config.get(AUX_LAYERS_KEY) or (config.get("eagle_config") or {}).get(
            AUX_LAYERS_KEY
        )
        self.aux_layers: tuple[int, ...] = tuple(aux_layers or (2, layers // 2, layers - 3))

        verifier = (config.get("speculators_config") or {}).get("verifier") or {}
        made_for, found = verifier.get("architectures"), target.config.architectures
        if made_for and found and not set(made_for) & set(found):
            raise self.misfit(f"it is for {made_for[0]}, and the model is a {found[0]}")
        for what, ours, theirs in (
            ("hidden size", self.target_width, text.hidden_size),
            ("vocabulary", self.layer.vocab_size, text.vocab_size),
        ):
            if ours != theirs:
                raise self.misfit(f"it expects a {what} of {ours}, and the model's is {theirs}")
        if not all(0 <= aux_layer < layers for aux_layer in self.aux_layers):
            raise self.misfit(
                f"it reads layers {list(self.aux_layers)}, and the model has {layers}"
            )

        self._files: list[Path] = []
        if weights:
            explicit = config.get("transformers_weights")
            self._files = find_weight_files(Repository(name, None, FLAG), explicit)
            if not self._files:
                raise self.unusable("it has no weights")

    def read_weights(self, device: torch.device = CPU) -> dict[str, Tensor]:
        """The layer's weights lose their prefix, which differs between the formats.

        Those in safetensors files come on `device`, except for the table of token ids.
        """
        parts = [_read_file(file, device) for file in self._files]
        return {
            name.removeprefix("midlayer.").removeprefix("layers.0."): (
                weight.cpu() if name == "d2t" else weight
            )
            for part in parts
            for name, weight in part.items()
            if name != "t2d" and not name.startswith("verifier")
        }

    def unusable(self, reason: str) -> Refusal:
        return Refusal(
            f"{FLAG} {self.name} is not an EAGLE-3 head that batchgen can run: {reason}."
        )

    def misfit(self, reason: str) -> Refusal:
        return Refusal(
            f"{FLAG} {self.name} was made for another model than {self._target_name}: {reason}. "
            "Choose a head that was trained for this model, or --speculate ngram."
        )
