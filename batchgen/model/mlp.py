"""The fused layers' MLPs: a dense one, and a mixture of experts."""

from collections.abc import Mapping
from typing import Protocol

from torch import Tensor, nn
from transformers import PreTrainedConfig

from batchgen.model.experts import Experts
from batchgen.model.linear import merged
from batchgen.model.ranks import Ranks
from batchgen_kernels import Kernels
from batchgen_kernels.fp8 import Quantized
from batchgen_kernels.products import MatmulShape
from batchgen_kernels.routing import Mixture

# What the next norm adds to the residual stream: [tokens, width], or experts' outputs to combine.
Update = Tensor | Mixture


class MLP(Protocol):
    """With the norm before it, which quantises for an MLP whose first matmul wants that."""

    matmuls: tuple[MatmulShape, ...]

    def __call__(
        self, update: Tensor, stream: Tensor, norm: Tensor, eps: float
    ) -> tuple[Update, Tensor]:
        """Add `update` to the stream. Return the MLP's output, and the stream."""


class DenseMLP:
    def __init__(self, weights: Mapping[str, Tensor], kernels: Kernels, ranks: Ranks) -> None:
        self._gate_up = merged(weights, kernels, "mlp.gate_proj", "mlp.up_proj")
        self._down = merged(weights, kernels, "mlp.down_proj", split=True)
        self._activation = kernels.silu_mul_fp8 if self._down.narrows_inputs else kernels.silu_mul
        self._kernels, self._ranks = kernels, ranks
        self.matmuls: tuple[MatmulShape, ...] = (self._gate_up.shape, self._down.shape)

    def __call__(
        self, update: Tensor, stream: Tensor, norm: Tensor, eps: float
    ) -> tuple[Update, Tensor]:
        x: Tensor | Quantized
        if self._gate_up.narrows_inputs:
            x, stream = self._kernels.add_norm_fp8(update, stream, norm, eps, keep=False)
        else:
            x, stream = self._kernels.add_norm(update, stream, norm, eps)
        return self._ranks.sum(self._down(self._activation(self._gate_up(x)))), stream


class RoutedMLP:
    """Takes the place of transformers' `block`, with its router's weights."""

    def __init__(
        self, block: nn.Module, config: PreTrainedConfig, kernels: Kernels, ranks: Ranks
    ) -> None:
        assert isinstance(block.experts, Experts)
        router = block.get_submodule("router" if config.model_type == "gpt_oss" else "gate")
        weights = router.state_dict()
        self._router = (weights["weight"], weights.get("bias"))
        self._renormalize: bool = config.model_type != "qwen3_moe" or config.norm_topk_prob
        self._choices: int = config.num_experts_per_tok
        self._experts, self._kernels, self._ranks = block.experts, kernels, ranks
        experts, width = weights["weight"].shape
        logits = MatmulShape(experts, width, has_bias="bias" in weights)
        self.matmuls: tuple[MatmulShape, ...] = (logits, *block.experts.shapes)

    def __call__(
        self, update: Tensor, stream: Tensor, norm: Tensor, eps: float
    ) -> tuple[Update, Tensor]:
        kernels = self._kernels
        x: Tensor | Quantized
        if self._experts.matrices[0].narrows_inputs:
            x, stream = kernels.add_norm_fp8(update, stream, norm, eps, keep=True)
            assert x.plain is not None
            logits = nn.functional.linear(x.plain, *self._router)
        else:
            x, stream = kernels.add_norm(update, stream, norm, eps)
            logits = nn.functional.linear(x, *self._router)
        routing, shares = kernels.choose_experts(logits, self._choices, self._renormalize)
        mixture = self._experts.mixture(x, routing, shares)
        if self._ranks.size == 1:
            # The next norm combines them, which saves a launch.
            return mixture, stream
        return self._ranks.sum(kernels.combine(mixture)), stream
