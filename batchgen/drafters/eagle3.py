"""An EAGLE-3 head: one decoder layer over the target's aux hidden states."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

from batchgen.drafters.base import DraftCheckpoint
from batchgen.drafters.chained import chained_spec
from batchgen.drafters.eagle3_checkpoint import HeadCheckpoint
from batchgen.drafters.head import Head
from batchgen.drafters.head_files import rising_ids
from batchgen.model.attention import Batch, LayerShape
from batchgen.model.cache import AttentionCache, KVCache
from batchgen.model.checkpoint import Checkpoint
from batchgen.model.fused.attention import Attention
from batchgen.model.fused.decoder import rotation
from batchgen.model.fused.layer import FusedLayer
from batchgen.model.linear import merged
from batchgen.model.paged import PagedModel

EMBEDDING = "embed_tokens.weight"
COMPARED_ROWS = 4096
# The cosine between the head's embeddings and the target's. Unrelated models are near 0.
LEAST_COSINE = 0.5


class Eagle3Head(Head):
    """In a batch for this head, the token at a position is the one that follows that position."""

    name = "eagle3"

    def __init__(self, checkpoint: HeadCheckpoint, target: PagedModel) -> None:
        config, stored = checkpoint.layer, checkpoint.read_weights(target.device)
        _check_shapes(checkpoint, stored)
        offsets = stored.pop("d2t", torch.zeros(checkpoint.draft_vocab))
        ids, order = rising_ids(checkpoint, offsets, config.vocab_size, target.vocab)
        stored |= {name: w[order] for name, w in stored.items() if name.startswith("lm_head.")}
        weights = {name: w.to(target.device, target.dtype) for name, w in stored.items()}
        self._embedding = _choose_embedding(checkpoint, weights.pop(EMBEDDING, None), target)

        self.aux_layers, self.width = checkpoint.aux_layers, config.hidden_size
        self.weights = sum(weight.numel() for weight in weights.values())
        sliding = "sliding_attention" in (getattr(config, "layer_types", None) or ())
        heads = (config.num_attention_heads, config.num_key_value_heads, config.head_dim)
        shape = LayerShape(*heads, config.sliding_window if sliding else 0, 0.0, heads[2] ** -0.5)
        self._kernels = target.kernels
        self.cache = KVCache([AttentionCache(shape, target.kernels, target.dtype, target.device)])
        self._checkpoint, self._columns = checkpoint, len(ids)
        self.ids = None if ids[-1] == len(ids) - 1 else ids.to(target.device, torch.int32)
        self._norms = {name: w for name, w in weights.items() if "norm" in name}
        self._rotary = LlamaRotaryEmbedding(config).to(target.device)
        self._attention = Attention(weights, config.rms_norm_eps, self.cache, 0, stores_alone=True)
        self._layer = FusedLayer(weights, config.rms_norm_eps, self._attention, target.kernels)
        self._mix, self._logits = (merged(weights, target.kernels, n) for n in ("fc", "lm_head"))

    def mix(self, aux_states: Sequence[Tensor]) -> Tensor:  # [tokens, width]
        """The head's hidden states, from the target's aux hidden states."""
        joined = torch.cat(list(aux_states), 1)
        if self._checkpoint.norm_before_fc:
            joined = self._normed("input_norm", joined)
        if self._checkpoint.fc_norm:
            parts = enumerate(joined.chunk(len(aux_states), 1))
            joined = torch.cat([self._normed(f"fc_norm.{i}", part) for i, part in parts], 1)
        return self._mix(joined)

    def store(self, batch: Batch, hidden: Tensor) -> None:
        """Only write keys and values. With one layer, that needs no attention."""
        inputs, _ = self._inputs(batch, hidden)
        self._attention.store(inputs, self._rotation(batch), batch)

    def forward(self, batch: Batch, hidden: Tensor) -> tuple[Tensor, Tensor]:
        """Logits for the tokens in `ids`, and the hidden states for the next position."""
        inputs, residual = self._inputs(batch, hidden)
        attended = self._attention(inputs, self._rotation(batch), batch)
        update, residual = self._layer.finish(attended, residual)
        layer = self._checkpoint.layer
        normed, residual = self._kernels.add_norm(
            update, residual, self._norms["norm.weight"], layer.rms_norm_eps
        )
        logits = self._logits(normed)[:, : self._columns]
        return logits, normed if self._checkpoint.norm_output else residual

    def _inputs(self, batch: Batch, hidden: Tensor) -> tuple[Tensor, Tensor]:
        """The attention's input, and the residual stream."""
        # A failed sample's NO_TOKEN reads the last row, and nothing uses the result.
        embedded = self._normed("input_layernorm", self._embedding[batch.tokens])
        normed = self._normed("hidden_norm", hidden)
        residual = normed if self._checkpoint.norm_before_residual else hidden
        return torch.cat([embedded, normed], 1), residual

    def _rotation(self, batch: Batch) -> Tensor:
        return rotation(self._rotary, batch.positions, self._kernels)

    def _normed(self, name: str, x: Tensor) -> Tensor:
        weight, eps = self._norms[f"{name}.weight"], self._checkpoint.layer.rms_norm_eps
        return self._kernels.add_norm(None, x, weight, eps)[0]


def _choose_embedding(checkpoint: HeadCheckpoint, own: Tensor | None, target: PagedModel) -> Tensor:
    shared = target.embedding.weight.detach()
    if own is None or own.shape != shared.shape:
        return shared if own is None else own
    ours, theirs = (table[:COMPARED_ROWS].flatten().float() for table in (own, shared))
    if not torch.cosine_similarity(ours, theirs, dim=0) >= LEAST_COSINE:
        raise checkpoint.misfit("its copy of the token embeddings is unlike the model's")
    return shared if torch.equal(own, shared) else own


def _check_shapes(checkpoint: HeadCheckpoint, weights: dict[str, Tensor]) -> None:
    config, aux_layers = checkpoint.layer, len(checkpoint.aux_layers)
    width, inner = config.hidden_size, config.intermediate_size
    queries = config.num_attention_heads * config.head_dim
    keys = config.num_key_value_heads * config.head_dim
    norms = ("norm", "hidden_norm", "input_layernorm", "post_attention_layernorm")
    shapes: dict[str, tuple[int, ...]] = dict.fromkeys(norms, (width,))
    shapes |= {
        "fc": (width, aux_layers * checkpoint.target_width),
        "lm_head": (checkpoint.draft_vocab, width),
        "self_attn.q_proj": (queries, 2 * width),
        "self_attn.k_proj": (keys, 2 * width),
        "self_attn.v_proj": (keys, 2 * width),
        "self_attn.o_proj": (width, queries),
        "mlp.gate_proj": (inner, width),
        "mlp.up_proj": (inner, width),
        "mlp.down_proj": (width, inner),
    }
    if config.model_type == "qwen3":
        shapes |= {f"self_attn.{name}_norm": (config.head_dim,) for name in "qk"}
    if checkpoint.norm_before_fc:
        shapes["input_norm"] = (aux_layers * checkpoint.target_width,)
    if checkpoint.fc_norm:
        shapes |= {
            f"fc_norm.{aux_layer}": (checkpoint.target_width,) for aux_layer in range(aux_layers)
        }
    if EMBEDDING in weights or width != checkpoint.target_width:
        shapes["embed_tokens"] = (config.vocab_size, width)

    expected = {f"{name}.weight": shape for name, shape in shapes.items()}
    expected |= {f"{n}.bias": shape[:1] for n, shape in shapes.items() if f"{n}.bias" in weights}
    if "d2t" in weights or checkpoint.draft_vocab != config.vocab_size:
        expected["d2t"] = (checkpoint.draft_vocab,)
    for name in sorted(expected.keys() | weights.keys()):
        found = list(weights[name].shape) if name in weights else "absent"
        wanted = list(expected[name]) if name in expected else "absent"
        if found != wanted:
            raise checkpoint.unusable(f"{name} is {found}, and by its config should be {wanted}")


def open_head(
    name: str, config: dict[str, Any], target: Checkpoint, weights: bool
) -> DraftCheckpoint:
    """Rank 0 alone holds a head. It is one layer, which the memory plan's margin covers."""
    head = HeadCheckpoint(name, config, target, weights)
    return DraftCheckpoint(
        name,
        lambda model, _: chained_spec(Eagle3Head(head, model)),
        reads_embedding=True,
        aux_layers=head.aux_layers,
    )
