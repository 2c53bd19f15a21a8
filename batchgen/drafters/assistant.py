"""Gemma 4's assistant: a few narrow layers that attend to the target's own keys and values.

It has no cache and reads no prompt, so it costs nothing while it is paused.
"""

from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from batchgen.drafters.base import FLAG, DraftCheckpoint
from batchgen.drafters.chained import SHIFT, chained_spec
from batchgen.drafters.head import Head, HeadSource, fill_head
from batchgen.drafters.head_files import HeadFiles
from batchgen.model import families
from batchgen.model.attention import FINAL_NORM, Batch
from batchgen.model.cache import KVCache
from batchgen.model.checkpoint import Checkpoint
from batchgen.model.footprint import count_weights
from batchgen.model.fused.decoder import LayerStack
from batchgen.model.linear import merged
from batchgen.model.loader.skeleton import build_skeleton
from batchgen.model.loader.tensors import Tensors
from batchgen.model.paged import PagedModel
from batchgen.model.repository import Repository, opening
from batchgen.model.support import read_config
from batchgen.settings import Precision

ORDERING = "masked_embedding.token_ordering"


class AssistantHead(Head):
    name, aux_layers = "assistant", (FINAL_NORM,)

    def __init__(self, module: PreTrainedModel, tensors: Tensors, target: PagedModel) -> None:
        config, kernels, weights = module.config, target.kernels, module.state_dict()
        self.ranks, self.width, self.cache = target.ranks, config.backbone_hidden_size, KVCache([])
        self.weights, self._target = count_weights(module).used, target
        self._first, self._last, self._logits = (
            merged(weights, kernels, name)
            for name in ("pre_projection", "post_projection", "lm_head")
        )
        self._clusters: Tensor | None = None
        if config.use_ordered_embeddings:
            self._centroids = merged(weights, kernels, "masked_embedding.centroids")
            self._chosen: int = config.centroid_intermediate_top_k
            vocab = config.text_config.vocab_size
            places = torch.arange(vocab, device=target.device)
            if ORDERING in tensors:
                places = tensors.read(ORDERING, vocab).to(target.device).argsort()
            self._clusters = places[: target.vocab] // (vocab // config.num_centroids)
        heads = config.text_config.num_attention_heads // self.ranks.size
        self.shapes = [shape._replace(heads=heads) for shape in target.cache.shapes]
        self._stack = LayerStack(module.model, target.cache, self.ranks, owner=target.config)

    def forward(self, batch: Batch, hidden: Tensor) -> tuple[Tensor, Tensor]:
        """The batch is at the target's last position, and the token follows it without any KV."""
        x = self._first(torch.cat([self._target.embed(batch.tokens), hidden], 1))
        batch = batch._replace(positions=batch.positions + SHIFT)
        normed, _ = self._stack.finish(self._stack.run(x, batch)[0])
        logits = self.ranks.gather(self._logits(normed))[:, : self._target.vocab]
        if self._clusters is not None:
            # It was trained to score only the tokens of the likeliest clusters.
            scores = self._centroids(normed)
            unlikely = scores < scores.topk(self._chosen).values[:, -1:]
            logits = logits.masked_fill(unlikely.index_select(1, self._clusters), -torch.inf)
        return logits, self._last(normed)


class AssistantSource(HeadSource):
    def __init__(self, name: str, target: Checkpoint) -> None:
        self.files = files = HeadFiles(name, "an assistant", target)
        with opening(name, FLAG):
            self._config = read_config(Repository(name, None, FLAG).folder)
        text = self._config.text_config
        if target.config.model_type not in families.GEMMA_4:
            raise files.misfit("it is for Gemma 4")
        if not families.has_usual_activation(text):
            raise files.unusable(f"its activation is {text.hidden_activation}")
        files.check_sizes(target, self._config.backbone_hidden_size, text.vocab_size)
        for layer, kind in enumerate(families.layer_types(text)):
            if (source := families.last_cached_layer(target.config, kind)) is None:
                raise files.misfit(f"it reads {kind} layers, and the model has none")
            ours, theirs = (
                f"{families.count_kv_heads(*at)} KV heads of {families.layer_config(*at).head_dim}"
                for at in ((text, layer), (target.config, source))
            )
            if ours != theirs:
                raise files.misfit(f"it reads {ours}, and the model has {theirs}")

    def skeleton(self, dtype: torch.dtype) -> PreTrainedModel:
        return build_skeleton(self._config, dtype)

    def load(self, target: PagedModel, precision: Precision) -> AssistantHead:
        tensors = self.files.open(module := self.skeleton(target.dtype), target)
        fill_head(module, tensors, target)
        return AssistantHead(module, tensors, target)


def describes_assistant(config: dict[str, Any]) -> bool:
    return config.get("model_type") in ("gemma4_assistant", "gemma4_unified_assistant")


def open_assistant(
    name: str, config: dict[str, Any], target: Checkpoint, weights: bool
) -> DraftCheckpoint:
    source = AssistantSource(name, target)
    if weights and not target.dummy:
        source.files.fetch(config)
    return DraftCheckpoint(
        name,
        lambda model, loader: chained_spec(loader.head(source)),
        head=source,
        aux_layers=AssistantHead.aux_layers,
    )
