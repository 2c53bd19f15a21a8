"""A fused layer's attention, from its normed input to the input of its output matmul."""

from collections.abc import Mapping
from typing import cast

import torch
from torch import Tensor

from batchgen.model.attention import Batch
from batchgen.model.cache import AttentionCache, KVCache
from batchgen.model.linear import merged
from batchgen_kernels.fp8 import Quantized
from batchgen_kernels.layers import PLAIN_HEADS, HeadLayout


class Attention:
    """It attends to layer `number` of `cache`, and writes there if it has key weights."""

    needs_plain_inputs = False

    def __init__(
        self,
        weights: Mapping[str, Tensor],
        eps: float,
        cache: KVCache,
        number: int,
        layout: HeadLayout = PLAIN_HEADS,
        stores_alone: bool = False,  # whether `store` will be called, which takes another matrix
    ) -> None:
        self._kernels = kernels = cache.layers[number].kernels
        self._eps, self._cache, self._number = eps, cache, number
        names = [name for n in "qkv" if f"{(name := f'self_attn.{n}_proj')}.weight" in weights]
        self._stores, self._layout = (
            len(names) > 1,
            layout._replace(values_are_keys=len(names) == 2),
        )
        self._qkv = merged(weights, kernels, *names)
        self._kv = merged(weights, kernels, *names[1:]) if stores_alone else self._qkv
        self._norms = None
        if (norm := weights.get("self_attn.q_norm.weight")) is not None:
            self._norms = torch.stack([norm, weights.get("self_attn.k_norm.weight", norm)])
        self._sinks = weights["self_attn.sinks"].float() if "self_attn.sinks" in weights else None
        self.output = merged(weights, kernels, "self_attn.o_proj", split=True)
        self.quantizes_inputs, self.matmuls = self._qkv.quantizes_inputs, (self._qkv.shape,)

    def __call__(self, normed: Tensor | Quantized, cos_sin: Tensor, batch: Batch) -> Tensor:
        heads = self._qkv(normed).view(len(normed), -1, self._layer_cache.shape.head_dim)
        query = self._rotate_and_store(heads, cos_sin, batch)
        attended = self._layer_cache.attend(query, batch, self._sinks)
        if self._layout.gated:
            attended = self._kernels.gate_heads(attended, heads[:, 1 : 2 * query.shape[1] : 2])
        return attended.flatten(1)

    def store(self, normed: Tensor | Quantized, cos_sin: Tensor, batch: Batch) -> None:
        """Only write the tokens' keys and values."""
        heads = self._kv(normed).view(len(normed), -1, self._layer_cache.shape.head_dim)
        self._rotate_and_store(heads, cos_sin, batch)

    @property
    def _layer_cache(self) -> AttentionCache:
        return cast(AttentionCache, self._cache.layers[self._number])

    def _rotate_and_store(self, heads: Tensor, cos_sin: Tensor, batch: Batch) -> Tensor:
        cache = self._layer_cache
        places = (*(cache.pages if self._stores else (None, None)), batch.slot_mapping[cache.group])
        return self._kernels.rotate_and_store(
            heads, cos_sin, self._norms, self._eps, *places, self._layout
        )
