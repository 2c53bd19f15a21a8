"""Llama-like models on batchgen's fused kernels, with merged QKV and gate/up products."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from batchgen.model.attention import Batch
from batchgen.model.cache import KVCache
from batchgen.model.experts import EXPERT_TYPES, Experts
from batchgen.model.linear import merged
from batchgen.model.mlp import MLP, DenseMLP, RoutedMLP, Update
from batchgen.model.ranks import ALONE, Ranks
from batchgen_kernels import TWINS, Kernels
from batchgen_kernels.fp8 import Quantized

FUSED_TYPES = {"llama", "mistral", "qwen2", "qwen3", *EXPERT_TYPES}


def can_fuse(module: PreTrainedModel) -> bool:
    """A mixture of experts also needs its experts as batchgen's own loader leaves them."""
    if module.config.model_type not in FUSED_TYPES or module.config.hidden_act != "silu":
        return False
    return all(isinstance(m.experts, Experts) for m in module.modules() if hasattr(m, "experts"))


def rotation(
    rotary: Any,
    positions: Tensor,  # [tokens] int64
    kernels: Kernels = TWINS,
) -> Tensor:  # [tokens, head_dim] float32
    """Cosines, then sines, from the frequencies of one of transformers' rotary modules."""
    return kernels.rotary_table(positions, rotary.inv_freq, rotary.attention_scaling)


class FusedLayer:
    """`weights` has transformers' names, relative to the layer. Without `mlp`, it has that too."""

    def __init__(
        self,
        weights: Mapping[str, Tensor],
        eps: float,
        cache: KVCache,
        number: int,
        ranks: Ranks = ALONE,
        mlp: MLP | None = None,
    ) -> None:
        self._input_norm = weights["input_layernorm.weight"]
        self._eps, self._cache, self._number, self._ranks = eps, cache, number, ranks
        self._qkv = merged(weights, cache.kernels, *(f"self_attn.{name}_proj" for name in "qkv"))
        self._head_norms = None
        if "self_attn.q_norm.weight" in weights:
            self._head_norms = torch.stack([weights[f"self_attn.{n}_norm.weight"] for n in "qk"])
        self._sinks = weights["self_attn.sinks"].float() if "self_attn.sinks" in weights else None
        self._output = merged(weights, cache.kernels, "self_attn.o_proj", split=True)
        self._mlp_norm = weights["post_attention_layernorm.weight"]
        self._mlp = mlp or DenseMLP(weights, cache.kernels, ranks)
        self.matmuls = (self._qkv.shape, self._output.shape, *self._mlp.matmuls)

    def begin(self, update: Update | None, stream: Tensor) -> tuple[Tensor | Quantized, Tensor]:
        """Add the previous layer's output to the stream. Return attention's input, and that."""
        kernels, operands = self._cache.kernels, (update, stream, self._input_norm, self._eps)
        if self._qkv.narrows_inputs:
            return kernels.add_norm_fp8(*operands, keep=False)
        return kernels.add_norm(*operands)

    def store(self, normed: Tensor | Quantized, turn: Tensor, batch: Batch) -> Tensor:
        """Write the tokens' keys and values, and return their queries."""
        cache = self._cache
        qkv = self._qkv(normed).view(len(normed), -1, cache.shapes[self._number].head_dim)
        return cache.kernels.rotate_and_store(
            qkv, turn, self._head_norms, self._eps, *cache.destination(self._number, batch)
        )

    def attend(self, normed: Tensor | Quantized, turn: Tensor, batch: Batch) -> Tensor:
        query = self.store(normed, turn, batch)
        return self._cache.attend(self._number, query, batch, self._sinks).flatten(1)

    def finish(self, attended: Tensor, stream: Tensor) -> tuple[Update, Tensor]:
        """The MLP's output, and the residual stream that it has yet to be added to."""
        update = self._ranks.sum(self._output(attended))
        return self._mlp(update, stream, self._mlp_norm, self._eps)


class FusedDecoder:
    """The body ends at the last layer's attention, since only sampled rows need the rest."""

    def __init__(self, module: PreTrainedModel, cache: KVCache, ranks: Ranks) -> None:
        model, last = module.model, cache.shapes[-1]
        self.widths: tuple[int, ...] = (last.heads * last.head_dim, module.config.hidden_size)
        self._kernels, self._ranks = cache.kernels, ranks
        self._eps: float = module.config.rms_norm_eps
        self._embedding, self._rotary = model.embed_tokens, model.rotary_emb
        self._norm = model.norm.weight.detach()
        self._logits = merged(module.state_dict(), cache.kernels, "lm_head")
        del module.lm_head
        self._layers: list[FusedLayer] = []
        # One at a time, so that the weights are never held twice.
        while model.layers:
            number, layer = len(self._layers), model.layers.pop(0)
            routed = hasattr(layer.mlp, "experts")
            mlp = RoutedMLP(layer.mlp, module.config, cache.kernels, ranks) if routed else None
            self._layers.append(
                FusedLayer(layer.state_dict(), self._eps, cache, number, ranks, mlp)
            )
        self.matmuls = [*(m for layer in self._layers for m in layer.matmuls), self._logits.shape]

    def body(self, batch: Batch, taps: Sequence[int]) -> tuple[list[Tensor], list[Tensor]]:
        turn, tapped = rotation(self._rotary, batch.positions, self._kernels), {}
        update: Update | None = None
        stream = self._embedding(batch.tokens)
        for number, layer in enumerate(self._layers):
            normed, stream = layer.begin(update, stream)
            if number in taps:
                tapped[number] = stream
            attended = layer.attend(normed, turn, batch)
            if layer is not self._layers[-1]:
                update, stream = layer.finish(attended, stream)
        return [attended, stream], [tapped[number] for number in taps]

    def head(self, carried: Sequence[Tensor]) -> Tensor:
        update, stream = self._layers[-1].finish(*carried)
        normed, _ = self._kernels.add_norm(update, stream, self._norm, self._eps)
        return self._ranks.gather(self._logits(normed))
