"""The multi-token prediction (MTP) head that Qwen3.5's and GLM's checkpoints hold.

It joins the next token's embedding to the target's last hidden state, and runs one more of the
target's kind of layer, and then the target's output matrix.
"""

import logging
from collections.abc import Collection
from copy import deepcopy
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from batchgen.drafters.base import DraftCheckpoint
from batchgen.drafters.chained import chained_spec
from batchgen.drafters.head import Head, HeadSource, add_children, fill_head
from batchgen.model.attention import FINAL_NORM, Batch
from batchgen.model.cache import KVCache, caches_by_config
from batchgen.model.checkpoint import Checkpoint
from batchgen.model.families import GLM, QWEN3_5
from batchgen.model.footprint import count_weights
from batchgen.model.fused.attention import Attention
from batchgen.model.fused.decoder import LayerStack, has_fused_layers, norm_weight
from batchgen.model.linear import merged
from batchgen.model.loader.files import ENTRY_FILES, list_tensors
from batchgen.model.loader.formats import stored_format
from batchgen.model.loader.skeleton import build_skeleton
from batchgen.model.loader.tensors import RandomTensors, StoredTensors, Tensors
from batchgen.model.paged import PagedModel
from batchgen.model.repository import read_object
from batchgen.model.support import freeze_rotary
from batchgen.settings import Precision

log = logging.getLogger(__name__)

# For each of the skeleton's prefixes: Qwen's stored one, and GLM's within the layer after its last.
STORED_AS = {
    "model.layers.0.": ("mtp.layers.0.", ""),
    "model.norm.": ("mtp.norm.", "shared_head.norm."),
    "fc.": ("mtp.fc.", "eh_proj."),
    "token_norm.": ("mtp.pre_fc_norm_embedding.", "enorm."),
    "hidden_norm.": ("mtp.pre_fc_norm_hidden.", "hnorm."),
}


class MtpHead(Head):
    name, aux_layers = "mtp", (FINAL_NORM,)

    def __init__(self, module: PreTrainedModel, target: PagedModel) -> None:
        config, kernels = module.config, target.kernels
        self.ranks, self.width = target.ranks, config.hidden_size
        self.weights = count_weights(module).body + target.weights.head
        where = (kernels, target.dtype, target.device)
        self.cache = KVCache(caches_by_config(config, self.ranks.size, *where))
        self._target, self._eps = target, config.rms_norm_eps
        self._fc = merged(module.state_dict(), kernels, "fc")
        self._norms = [
            norm_weight(m.weight, config) for m in (module.token_norm, module.hidden_norm)
        ]
        self._stack = LayerStack(module.model, self.cache, self.ranks, stores_alone=True)

    def store(self, batch: Batch, hidden: Tensor) -> None:
        ((layer, cos_sin),) = self._stack.with_rotations(batch)
        assert isinstance(layer.mixer, Attention)
        layer.mixer.store(layer.begin(None, self._join(batch, hidden))[0], cos_sin, batch)

    def forward(self, batch: Batch, hidden: Tensor) -> tuple[Tensor, Tensor]:
        normed, _ = self._stack.finish(self._stack.run(self._join(batch, hidden), batch)[0])
        return self._target.decoder.logits(normed)[:, : self._target.vocab], normed

    def _join(self, batch: Batch, hidden: Tensor) -> Tensor:
        add_norm = self._target.kernels.add_norm
        pairs = zip((self._target.embed(batch.tokens), hidden), self._norms, strict=True)
        return self._fc(torch.cat([add_norm(None, *pair, self._eps)[0] for pair in pairs], 1))


def stored_name(target: Checkpoint, name: str) -> str:
    """The name in the checkpoint of a weight of the head's skeleton."""
    prefix = next(prefix for prefix in STORED_AS if name.startswith(prefix))
    qwen, glm = STORED_AS[prefix]
    if target.config.model_type in GLM:
        return f"model.layers.{target.config.num_hidden_layers}.{glm}{name.removeprefix(prefix)}"
    return qwen + name.removeprefix(prefix)


@dataclass
class RenamedTensors:
    target: Checkpoint
    stored: Tensors

    def __contains__(self, name: str) -> bool:
        return stored_name(self.target, name) in self.stored

    def read(self, name: str, *shape: int) -> Tensor:
        return self.stored.read(stored_name(self.target, name), *shape)


@dataclass
class MtpSource(HeadSource):
    target: Checkpoint

    def precision(self, target: Precision) -> Precision:
        """A layer of experts takes gigabytes, so it is quantised if the others are."""
        return target

    def skeleton(self, dtype: torch.dtype) -> PreTrainedModel:
        config = deepcopy(self.target.config.get_text_config())
        config.layer_types, config.num_hidden_layers = ["full_attention"], 1
        config.first_k_dense_replace, config.mlp_only_layers, config.decoder_sparse_step = 0, [], 1
        if settings := getattr(self.target.config, "quantization_config", None):
            config.quantization_config = settings
        module, width = build_skeleton(config, dtype), config.hidden_size
        with torch.device("meta"):
            fc, norms = nn.Linear(2 * width, width, False), (nn.RMSNorm(width), nn.RMSNorm(width))
        add_children(module, fc=fc, token_norm=norms[0], hidden_norm=norms[1], lm_head=None)
        add_children(module.model, embed_tokens=None)
        return module

    def load(self, target: PagedModel, precision: Precision) -> MtpHead:
        module, is_fp8 = self.skeleton(target.dtype), stored_format(self.target.config) == "fp8"
        tensors: Tensors
        if self.target.dummy:
            tensors = RandomTensors(set(module.state_dict()), target.dtype, target.device)
            quantize = precision.fp8_weights or is_fp8
        else:
            quantize = precision.fp8_weights and not is_fp8
            stored = StoredTensors(self.target, target.dtype, target.device, precision.fp8_weights)
            tensors = RenamedTensors(self.target, stored)
        fill_head(module, tensors, target, quantize)
        freeze_rotary(module)
        return MtpHead(module, target)


def find_mtp_head(target: Checkpoint, weights: bool) -> DraftCheckpoint | None:
    """A model that transformers has saved again has lost its head, though its config names one."""
    text = target.config.get_text_config()
    if text.model_type not in QWEN3_5 | GLM or not has_fused_layers(target.config):
        return None
    keys = ("mtp_num_hidden_layers", "num_mtp_layers", "num_nextn_predict_layers")
    declared = text.model_type == "qwen3_next" or any(getattr(text, key, 0) for key in keys)
    names = None if target.dummy else _stored_names(target, weights)
    if not (declared if names is None else stored_name(target, "fc.weight") in names):
        if declared:
            log.info("%s was saved without its MTP head", target.name)
        return None
    source = MtpSource(target)
    return DraftCheckpoint(
        "its MTP head",
        lambda model, loader: chained_spec(loader.head(source)),
        head=source,
        aux_layers=MtpHead.aux_layers,
    )


def _stored_names(target: Checkpoint, weights: bool) -> Collection[str] | None:
    """None if only a download of the weights could tell."""
    if weights or not target.base.commit:
        return list_tensors(target.weight_files) or None
    return read_object(target.base.folder / ENTRY_FILES[1]).get("weight_map")
