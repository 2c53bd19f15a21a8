"""The experts of a mixture-of-experts layer, which replace transformers' own module."""

from torch import Tensor, nn
from transformers import PreTrainedConfig

from batchgen.distributed.group import Ranks
from batchgen.model.families import GEMMA_4, experts_per_token
from batchgen_kernels import Kernels
from batchgen_kernels.fp8 import Quantized
from batchgen_kernels.layers import GELU
from batchgen_kernels.matmul import MatmulShape, Matrix
from batchgen_kernels.routing import Mixture, Routing, combine, route

# Older releases of transformers have these in their code rather than in the config.
GPT_OSS_LIMIT, GPT_OSS_SLOPE = 7.0, 1.702


class Experts(nn.Module):
    """A layer's experts. A rank holds a shard of each, so work is balanced for any routing."""

    def __init__(
        self,
        gate_up: Matrix,
        down: Matrix,
        config: PreTrainedConfig,
        kernels: Kernels,
        ranks: Ranks,
    ) -> None:
        super().__init__()
        self.matrices = (gate_up, down)
        choices = experts_per_token(config)
        self.active_fraction = choices / len(down.weight)
        self.shapes = tuple(
            MatmulShape.of(matrix, split, choices)
            for matrix, split in ((gate_up, False), (down, True))
        )
        self._kernels, self._ranks = kernels, ranks
        self._activation = kernels.silu_mul_fp8 if down.quantizes_inputs else kernels.silu_mul
        self._gate: tuple[float, ...] = GELU if config.model_type in GEMMA_4 else ()
        if config.model_type == "gpt_oss":
            limit = getattr(config, "swiglu_limit", GPT_OSS_LIMIT)
            self._gate = (float(limit), getattr(config, "swiglu_alpha", GPT_OSS_SLOPE))

    def forward(
        self,
        x: Tensor,  # [tokens, width]
        chosen: Tensor,  # [tokens, choices] int64
        shares: Tensor,  # [tokens, choices]
    ) -> Tensor:  # [tokens, width]
        """Run the experts that transformers' own router chose. The fused layers use `mixture`."""
        routing = route(chosen, self.shapes[0].experts)
        return self._ranks.sum(combine(self.mixture(x, routing, shares.to(x.dtype))))

    def mixture(
        self,
        x: Tensor | Quantized,  # [tokens, width]
        routing: Routing,
        shares: Tensor,  # [tokens, choices]
    ) -> Mixture:
        """Run this rank's shard of the chosen experts, leaving the weighted sum to the caller."""
        kernels, (gate_up, down) = self._kernels, self.matrices
        inner = self._activation(kernels.expert_matmul(x, gate_up, routing), *self._gate)
        outputs = kernels.expert_matmul(inner, down, routing, split=True)
        return Mixture(outputs.unflatten(0, shares.shape), shares)
