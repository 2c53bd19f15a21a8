"""The Llama family on batchgen's fused kernels, with merged QKV and gate/up products."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from batchgen.model.attention import Batch
from batchgen.model.cache import KVCache
from batchgen.model.linear import merged

FUSED_TYPES = {"llama", "mistral", "qwen2", "qwen3"}


def can_fuse(module: PreTrainedModel) -> bool:
    return module.config.model_type in FUSED_TYPES and module.config.hidden_act == "silu"


def rotation(rotary: Any, positions: Tensor) -> Tensor:  # [tokens, head_dim] float32
    """Cosines, then sines, from the frequencies of one of transformers' rotary modules."""
    angles = positions[:, None].float() * rotary.inv_freq.float()
    return torch.cat([angles.cos(), angles.sin()], 1) * rotary.attention_scaling


class FusedLayer:
    """`weights` has transformers' names, relative to the layer."""

    def __init__(
        self, weights: Mapping[str, Tensor], eps: float, cache: KVCache, number: int
    ) -> None:
        self.input_norm = weights["input_layernorm.weight"]
        self._eps, self._cache, self._number = eps, cache, number
        self._qkv = merged(weights, *(f"self_attn.{name}_proj" for name in "qkv"))
        self._head_norms = None
        if "self_attn.q_norm.weight" in weights:
            self._head_norms = torch.stack([weights[f"self_attn.{n}_norm.weight"] for n in "qk"])
        self._output = merged(weights, "self_attn.o_proj")
        self._mlp_norm = weights["post_attention_layernorm.weight"]
        self._gate_up = merged(weights, "mlp.gate_proj", "mlp.up_proj")
        self._down = merged(weights, "mlp.down_proj")

    def store(self, normed: Tensor, turn: Tensor, batch: Batch) -> Tensor:
        """Write the tokens' keys and values, and return their queries."""
        cache = self._cache
        qkv = self._qkv(normed).view(len(normed), -1, cache.shapes[self._number].head_dim)
        return cache.kernels.rotate_and_store(
            qkv, turn, self._head_norms, self._eps, *cache.layers[self._number], batch.cells
        )

    def attend(self, normed: Tensor, turn: Tensor, batch: Batch) -> Tensor:
        return self._cache.attend(self._number, self.store(normed, turn, batch), batch).flatten(1)

    def finish(self, attended: Tensor, stream: Tensor) -> tuple[Tensor, Tensor]:
        """The MLP's output, and the residual stream that it has yet to be added to."""
        kernels = self._cache.kernels
        normed, stream = kernels.add_norm(self._output(attended), stream, self._mlp_norm, self._eps)
        return self._down(kernels.silu_mul(self._gate_up(normed))), stream


class FusedDecoder:
    """The body ends at the last layer's attention, since only sampled rows need the rest."""

    def __init__(self, module: PreTrainedModel, cache: KVCache) -> None:
        model, last = module.model, cache.shapes[-1]
        self.widths: tuple[int, ...] = (last.heads * last.head_dim, module.config.hidden_size)
        self._kernels = cache.kernels
        self._eps: float = module.config.rms_norm_eps
        self._embedding, self._rotary = model.embed_tokens, model.rotary_emb
        self._norm = model.norm.weight.detach()
        self._logits = merged(module.state_dict(), "lm_head")
        self._layers: list[FusedLayer] = []
        # One at a time, so that the weights are never held twice.
        while model.layers:
            weights = model.layers.pop(0).state_dict()
            self._layers.append(FusedLayer(weights, self._eps, cache, len(self._layers)))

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
        return self._logits(self._kernels.add_norm(update, stream, self._norm, self._eps)[0])
