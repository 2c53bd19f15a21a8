"""A fused layer's Gated DeltaNet, from its normed input to the input of its output matmul."""

from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import cast

import torch
from torch import Tensor

from batchgen.model.attention import Batch
from batchgen.model.cache import DeltaCache, KVCache
from batchgen.model.linear import Matmul, matrix_named, merged, take_rows
from batchgen_kernels.delta_rule import DeltaState
from batchgen_kernels.fp8 import Quantized
from batchgen_kernels.matmul import Matrix

PREFIX = "linear_attn."


class DeltaNet:
    # The gates' small matrix is seldom in FP8.
    needs_plain_inputs = True

    def __init__(
        self, weights: Mapping[str, Tensor], eps: float, cache: KVCache, number: int
    ) -> None:
        self._eps, self._cache, self._number = eps, cache, number
        self._kernels = kernels = self._layer_cache.kernels
        own = {name.removeprefix(PREFIX): weight for name, weight in weights.items()}
        if "in_proj_qkvz.weight" in own:
            key_heads, value_heads, key_dim, value_dim, _ = self._layer_cache.sizes
            group = value_heads // key_heads
            sizes = (key_dim, key_dim, group * value_dim, group * value_dim)
            self._qkvz = Matmul(_by_kind(matrix_named(own, "in_proj_qkvz"), sizes), kernels)
            self._gates = Matmul(_by_kind(matrix_named(own, "in_proj_ba"), (group, group)), kernels)
        else:
            self._qkvz = merged(own, kernels, "in_proj_qkv", "in_proj_z")
            self._gates = merged(own, kernels, "in_proj_b", "in_proj_a")
        self._taps = own["conv1d.weight"][:, 0].T.contiguous()
        self._rates = torch.stack([-own["A_log"].float().exp(), own["dt_bias"].float()])
        self._norm = own["norm.weight"]
        self.output = merged(own, kernels, "out_proj", split=True)
        self.quantizes_inputs = self._qkvz.quantizes_inputs
        self.matmuls = (self._qkvz.shape, self._gates.shape)

    def __call__(self, normed: Tensor | Quantized, cos_sin: Tensor, batch: Batch) -> Tensor:
        kernels, state = self._kernels, DeltaState(*self._layer_cache.state)
        qkv, gate = self._qkvz(normed).tensor_split([self._taps.shape[1]], 1)
        layout = (state, batch.query_start, batch.context, batch.schedules)
        mixed = kernels.causal_conv(qkv, self._taps, *layout)
        read = kernels.delta_rule(mixed, self._gates(normed), self._rates, *layout)
        return kernels.gate_heads(read, gate.view(read.shape), self._norm, self._eps).flatten(1)

    @property
    def _layer_cache(self) -> DeltaCache:
        return cast(DeltaCache, self._cache.layers[self._number])


def _by_kind(matrix: Matrix, sizes: Sequence[int]) -> Matrix:
    """Qwen3-Next has rows of these `sizes` for each key head in turn. Put like rows together."""
    heads = range(0, len(matrix.weight), sum(sizes))
    kinds = zip(accumulate(sizes, initial=0), sizes, strict=False)
    return take_rows(matrix, [range(h + at, h + at + size) for at, size in kinds for h in heads])
