"""Llama-like models on batchgen's fused kernels, with merged QKV and gate/up products."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from batchgen.model.attention import Batch
from batchgen.model.cache import KVCache
from batchgen.model.experts import EXPERT_TYPES
from batchgen.model.linear import Layer, merged
from batchgen.model.ranks import ALONE, Ranks
from batchgen_kernels import Kernels

FUSED_TYPES = {"llama", "mistral", "qwen2", "qwen3", *EXPERT_TYPES}


def can_fuse(module: PreTrainedModel) -> bool:
    return module.config.model_type in FUSED_TYPES and module.config.hidden_act == "silu"


def rotation(rotary: Any, positions: Tensor) -> Tensor:  # [tokens, head_dim] float32
    """Cosines, then sines, from the frequencies of one of transformers' rotary modules."""
    angles = positions[:, None].float() * rotary.inv_freq.float()
    return torch.cat([angles.cos(), angles.sin()], 1) * rotary.attention_scaling


def dense_mlp(weights: Mapping[str, Tensor], kernels: Kernels, ranks: Ranks) -> Layer:
    gate_up = merged(weights, kernels, "mlp.gate_proj", "mlp.up_proj")
    down = merged(weights, kernels, "mlp.down_proj", split=True)
    return lambda x: ranks.sum(down(kernels.silu_mul(gate_up(x))))


def routed_mlp(block: nn.Module) -> Layer:
    def mlp(x: Tensor) -> Tensor:
        output = block(x[None])
        # gpt-oss adds its router's scores.
        return (output[0] if isinstance(output, tuple) else output)[0]

    return mlp


class FusedLayer:
    """`weights` has transformers' names, relative to the layer. Without `mlp`, it has that too."""

    def __init__(
        self,
        weights: Mapping[str, Tensor],
        eps: float,
        cache: KVCache,
        number: int,
        ranks: Ranks = ALONE,
        mlp: Layer | None = None,
    ) -> None:
        self.input_norm = weights["input_layernorm.weight"]
        self._eps, self._cache, self._number, self._ranks = eps, cache, number, ranks
        self._qkv = merged(weights, cache.kernels, *(f"self_attn.{name}_proj" for name in "qkv"))
        self._head_norms = None
        if "self_attn.q_norm.weight" in weights:
            self._head_norms = torch.stack([weights[f"self_attn.{n}_norm.weight"] for n in "qk"])
        self._sinks = weights["self_attn.sinks"].float() if "self_attn.sinks" in weights else None
        self._output = merged(weights, cache.kernels, "self_attn.o_proj", split=True)
        self._mlp_norm = weights["post_attention_layernorm.weight"]
        self._mlp = mlp or dense_mlp(weights, cache.kernels, ranks)

    def store(self, normed: Tensor, turn: Tensor, batch: Batch) -> Tensor:
        """Write the tokens' keys and values, and return their queries."""
        cache = self._cache
        qkv = self._qkv(normed).view(len(normed), -1, cache.shapes[self._number].head_dim)
        return cache.kernels.rotate_and_store(
            qkv, turn, self._head_norms, self._eps, *cache.destination(self._number, batch)
        )

    def attend(self, normed: Tensor, turn: Tensor, batch: Batch) -> Tensor:
        query = self.store(normed, turn, batch)
        return self._cache.attend(self._number, query, batch, self._sinks).flatten(1)

    def finish(self, attended: Tensor, stream: Tensor) -> tuple[Tensor, Tensor]:
        """The MLP's output, and the residual stream that it has yet to be added to."""
        update = self._ranks.sum(self._output(attended))
        normed, stream = self._cache.kernels.add_norm(update, stream, self._mlp_norm, self._eps)
        return self._mlp(normed), stream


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
            mlp = routed_mlp(layer.mlp) if hasattr(layer.mlp, "experts") else None
            self._layers.append(
                FusedLayer(layer.state_dict(), self._eps, cache, number, ranks, mlp)
            )

    def body(self, batch: Batch, taps: Sequence[int]) -> tuple[list[Tensor], list[Tensor]]:
        turn, tapped = rotation(self._rotary, batch.positions), {}
        update, stream = None, self._embedding(batch.tokens)
        for number, layer in enumerate(self._layers):
            normed, stream = self._kernels.add_norm(update, stream, layer.input_norm, self._eps)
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
