"""A fused layer's MLP, dense or with experts, from the residual stream to its update."""

from collections.abc import Mapping
from typing import Protocol

from torch import Tensor, nn
from transformers import PreTrainedConfig

from batchgen.distributed.group import Ranks
from batchgen.model.experts import Experts
from batchgen.model.families import GLM
from batchgen.model.linear import merged
from batchgen_kernels import Kernels
from batchgen_kernels.fp8 import Quantized
from batchgen_kernels.layers import Update
from batchgen_kernels.matmul import MatmulShape
from batchgen_kernels.routing import Mixture


def norm_for(
    kernels: Kernels,
    quantize: bool,
    operands: tuple[Update | None, Tensor, Tensor, float],  # those of `add_norm`
    keep: bool = False,
) -> tuple[Tensor | Quantized, Tensor]:
    """The norm before a matmul, which also quantises if the matmul takes FP8."""
    return kernels.add_norm_fp8(*operands, keep=keep) if quantize else kernels.add_norm(*operands)


def sum_mixture(mixture: Mixture, kernels: Kernels, ranks: Ranks) -> Tensor | Mixture:
    """On one rank the next norm combines the experts' outputs, which saves a launch."""
    return mixture if ranks.size == 1 else ranks.sum(kernels.combine(mixture))


class MLP(Protocol):
    """It includes the norm before it."""

    matmuls: tuple[MatmulShape, ...]

    def __call__(
        self, update: Update, residual: Tensor, norm: Tensor, eps: float
    ) -> tuple[Tensor | Mixture, Tensor]:
        """Add `update` to the residual. Return the MLP's output, and the residual."""


class DenseMLP:
    def __init__(
        self,
        weights: Mapping[str, Tensor],
        kernels: Kernels,
        ranks: Ranks,
        name: str = "mlp",
        gate: tuple[float, ...] = (),  # the arguments of `silu_mul`
    ) -> None:
        self._gate_up = merged(weights, kernels, f"{name}.gate_proj", f"{name}.up_proj")
        self._down = merged(weights, kernels, f"{name}.down_proj", split=True)
        self._activation = kernels.silu_mul_fp8 if self._down.quantizes_inputs else kernels.silu_mul
        self._kernels, self._ranks, self._gate = kernels, ranks, gate
        self.matmuls: tuple[MatmulShape, ...] = (self._gate_up.shape, self._down.shape)

    def __call__(
        self, update: Update, residual: Tensor, norm: Tensor, eps: float
    ) -> tuple[Tensor | Mixture, Tensor]:
        operands = (update, residual, norm, eps)
        x, residual = norm_for(self._kernels, self._gate_up.quantizes_inputs, operands)
        return self._ranks.sum(self.share(x)), residual

    def share(self, normed: Tensor | Quantized) -> Tensor:
        """This rank's term of the output."""
        return self._down(self._activation(self._gate_up(normed), *self._gate))


class RoutedMLP:
    """A mixture of experts. It takes the place of transformers' `block`, and uses its router."""

    def __init__(
        self, block: nn.Module, config: PreTrainedConfig, kernels: Kernels, ranks: Ranks
    ) -> None:
        assert isinstance(block.experts, Experts)
        self._experts, self._kernels, self._ranks = block.experts, kernels, ranks
        weights, router = block.state_dict(), "router" if config.model_type == "gpt_oss" else "gate"
        matrix, bias = weights[f"{router}.weight"], weights.get(f"{router}.bias")
        # These always renormalise, whatever a config says.
        always = config.model_type in ("mixtral", "gpt_oss", "qwen3_5_moe_text")
        self._choosing = (config.num_experts_per_tok, always or bool(config.norm_topk_prob))
        self._corrections: tuple[Tensor, ...] = ()
        if config.model_type in GLM:
            matrix, correction = matrix.float(), weights["gate.e_score_correction_bias"].float()
            scales = correction.new_full(correction.shape, config.routed_scaling_factor)
            self._corrections = (scales, correction)
        self._router = (matrix, bias)
        logits = MatmulShape(len(matrix), matrix.shape[1], has_bias=bias is not None)
        self.matmuls: tuple[MatmulShape, ...] = (logits, *block.experts.shapes)

        self._shared = self._shared_gate = None
        for name in ("shared_expert", "shared_experts"):
            if len(weights.get(f"{name}.gate_proj.weight", ())):
                self._shared = DenseMLP(weights, kernels, ranks, name)
                self.matmuls += self._shared.matmuls
        if self._shared and "shared_expert_gate.weight" in weights:
            self._shared_gate = merged(weights, kernels, "shared_expert_gate")

    def __call__(
        self, update: Update, residual: Tensor, norm: Tensor, eps: float
    ) -> tuple[Tensor | Mixture, Tensor]:
        kernels, quantize = self._kernels, self._experts.matrices[0].quantizes_inputs
        x, residual = norm_for(kernels, quantize, (update, residual, norm, eps), keep=True)
        plain = x.plain if isinstance(x, Quantized) else x
        assert plain is not None
        logits = nn.functional.linear(plain.to(self._router[0].dtype), *self._router)
        chosen = kernels.choose_experts(logits, *self._choosing, *self._corrections)
        mixture = self._experts.mixture(x, *chosen)
        if self._shared is not None:
            gate = None if self._shared_gate is None else self._shared_gate(x)
            mixture = mixture._replace(shared=self._shared.share(x), shared_gate=gate)
        return sum_mixture(mixture, kernels, self._ranks), residual
