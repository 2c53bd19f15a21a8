"""One decoder layer of the Llama kind: a norm and a mixer, then a norm and an MLP."""

from collections.abc import Mapping

from torch import Tensor

from batchgen.distributed.group import SINGLE_RANK, Ranks
from batchgen.model.fused.attention import Attention
from batchgen.model.fused.delta_net import DeltaNet
from batchgen.model.fused.mlp import MLP, DenseMLP, norm_for
from batchgen_kernels import Kernels
from batchgen_kernels.fp8 import Quantized
from batchgen_kernels.layers import Update


class FusedLayer:
    """`weights` has transformers' names, and a dense MLP's if `mlp` is None.

    A pass calls `begin`, then `mixer`, and then `finish`.
    """

    def __init__(
        self,
        weights: Mapping[str, Tensor],
        eps: float,
        mixer: Attention | DeltaNet,
        kernels: Kernels,
        ranks: Ranks = SINGLE_RANK,
        mlp: MLP | None = None,
    ) -> None:
        self.mixer, self._eps, self._kernels, self._ranks = mixer, eps, kernels, ranks
        self._input_norm = weights["input_layernorm.weight"]
        self._mixer_norm = weights["post_attention_layernorm.weight"]
        self._mlp = mlp or DenseMLP(weights, kernels, ranks)
        self.matmuls = (*mixer.matmuls, mixer.output.shape, *self._mlp.matmuls)

    def begin(self, update: Update | None, residual: Tensor) -> tuple[Tensor | Quantized, Tensor]:
        """Add the previous layer's output to the residual stream. Return it normed, and as is."""
        mixer, operands = self.mixer, (update, residual, self._input_norm, self._eps)
        return norm_for(self._kernels, mixer.quantizes_inputs, operands, mixer.needs_plain_inputs)

    def finish(self, mixed: Tensor, residual: Tensor, *own_inputs: Tensor) -> tuple[Update, Tensor]:
        """The MLP's output, and the residual stream that it has yet to be added to."""
        update = self._ranks.sum(self.mixer.output(mixed))
        return self._mlp(update, residual, self._mixer_norm, self._eps)
