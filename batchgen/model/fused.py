"""Llama-like models on batchgen's fused kernels, with merged QKV and gate/up matmuls."""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol, cast

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel

from batchgen.distributed.group import SINGLE_RANK, Ranks
from batchgen.model.attention import Batch
from batchgen.model.cache import AttentionCache, KVCache
from batchgen.model.experts import EXPERT_TYPES, Experts
from batchgen.model.linear import merged
from batchgen_kernels import REFERENCE, Kernels
from batchgen_kernels.fp8 import Quantized
from batchgen_kernels.matmul import MatmulShape
from batchgen_kernels.routing import Mixture

# What the next norm adds to the residual stream: [tokens, width], or experts' outputs to combine.
Update = Tensor | Mixture

FUSED_TYPES = {"llama", "mistral", "qwen2", "qwen3", *EXPERT_TYPES}


class MLP(Protocol):
    """It includes the norm before it, which also quantises if the first matmul takes FP8."""

    matmuls: tuple[MatmulShape, ...]

    def __call__(
        self, update: Tensor, residual: Tensor, norm: Tensor, eps: float
    ) -> tuple[Update, Tensor]:
        """Add `update` to the residual. Return the MLP's output, and the residual."""


class DenseMLP:
    def __init__(self, weights: Mapping[str, Tensor], kernels: Kernels, ranks: Ranks) -> None:
        self._gate_up = merged(weights, kernels, "mlp.gate_proj", "mlp.up_proj")
        self._down = merged(weights, kernels, "mlp.down_proj", split=True)
        self._activation = kernels.silu_mul_fp8 if self._down.quantizes_inputs else kernels.silu_mul
        self._kernels, self._ranks = kernels, ranks
        self.matmuls: tuple[MatmulShape, ...] = (self._gate_up.shape, self._down.shape)

    def __call__(
        self, update: Tensor, residual: Tensor, norm: Tensor, eps: float
    ) -> tuple[Update, Tensor]:
        x: Tensor | Quantized
        if self._gate_up.quantizes_inputs:
            x, residual = self._kernels.add_norm_fp8(update, residual, norm, eps, keep=False)
        else:
            x, residual = self._kernels.add_norm(update, residual, norm, eps)
        return self._ranks.sum(self._down(self._activation(self._gate_up(x)))), residual


class RoutedMLP:
    """A mixture of experts. It takes the place of transformers' `block`, and uses its router."""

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
        self, update: Tensor, residual: Tensor, norm: Tensor, eps: float
    ) -> tuple[Update, Tensor]:
        kernels = self._kernels
        x: Tensor | Quantized
        if self._experts.matrices[0].quantizes_inputs:
            x, residual = kernels.add_norm_fp8(update, residual, norm, eps, keep=True)
            assert x.plain is not None
            logits = nn.functional.linear(x.plain, *self._router)
        else:
            x, residual = kernels.add_norm(update, residual, norm, eps)
            logits = nn.functional.linear(x, *self._router)
        routing, routing_weights = kernels.choose_experts(logits, self._choices, self._renormalize)
        mixture = self._experts.mixture(x, routing, routing_weights)
        if self._ranks.size == 1:
            # The next norm combines them, which saves a launch.
            return mixture, residual
        return self._ranks.sum(kernels.combine(mixture)), residual


def can_fuse(module: PreTrainedModel, cache: KVCache) -> bool:
    """It takes a known family, with attention in every layer, and `Experts` for any experts."""
    if len(cache.shapes) != len(cache.layers):
        return False
    if module.config.model_type not in FUSED_TYPES or module.config.hidden_act != "silu":
        return False
    return all(isinstance(m.experts, Experts) for m in module.modules() if hasattr(m, "experts"))


def rotation(
    rotary: Any,
    positions: Tensor,  # [tokens] int64
    kernels: Kernels = REFERENCE,
) -> Tensor:  # [tokens, head_dim] float32
    """Cosines, then sines, from the frequencies of one of transformers' rotary modules."""
    return kernels.rotary_table(positions, rotary.inv_freq, rotary.attention_scaling)


class FusedLayer:
    """One decoder layer. `weights` has transformers' names, and a dense MLP's if `mlp` is None."""

    def __init__(
        self,
        weights: Mapping[str, Tensor],
        eps: float,
        cache: KVCache,
        number: int,
        ranks: Ranks = SINGLE_RANK,
        mlp: MLP | None = None,
    ) -> None:
        self._kernels = kernels = cache.layers[number].kernels
        self._input_norm = weights["input_layernorm.weight"]
        self._eps, self._cache, self._number, self._ranks = eps, cache, number, ranks
        self._qkv = merged(weights, kernels, *(f"self_attn.{name}_proj" for name in "qkv"))
        self._head_norms = None
        if "self_attn.q_norm.weight" in weights:
            self._head_norms = torch.stack([weights[f"self_attn.{n}_norm.weight"] for n in "qk"])
        self._sinks = weights["self_attn.sinks"].float() if "self_attn.sinks" in weights else None
        self._output = merged(weights, kernels, "self_attn.o_proj", split=True)
        self._mlp_norm = weights["post_attention_layernorm.weight"]
        self._mlp = mlp or DenseMLP(weights, kernels, ranks)
        self.matmuls = (self._qkv.shape, self._output.shape, *self._mlp.matmuls)

    def begin(self, update: Update | None, residual: Tensor) -> tuple[Tensor | Quantized, Tensor]:
        """Add the previous layer's output to the residual stream. Return it normed, and as is."""
        kernels, operands = self._kernels, (update, residual, self._input_norm, self._eps)
        if self._qkv.quantizes_inputs:
            return kernels.add_norm_fp8(*operands, keep=False)
        return kernels.add_norm(*operands)

    def store(self, normed: Tensor | Quantized, cos_sin: Tensor, batch: Batch) -> Tensor:
        """Write the tokens' keys and values, and return their queries."""
        cache = self._cache.layers[self._number]
        qkv = self._qkv(normed).view(len(normed), -1, cache.shape.head_dim)
        return self._kernels.rotate_and_store(
            qkv, cos_sin, self._head_norms, self._eps, *cache.pages, batch.slot_mapping[cache.group]
        )

    def attend(self, normed: Tensor | Quantized, cos_sin: Tensor, batch: Batch) -> Tensor:
        cache = cast(AttentionCache, self._cache.layers[self._number])
        return cache.attend(self.store(normed, cos_sin, batch), batch, self._sinks).flatten(1)

    def finish(self, attended: Tensor, residual: Tensor) -> tuple[Update, Tensor]:
        """The MLP's output, and the residual stream that it has yet to be added to."""
        update = self._ranks.sum(self._output(attended))
        return self._mlp(update, residual, self._mlp_norm, self._eps)


class FusedDecoder:
    """The body ends after the last layer's attention, since only sampled tokens need its MLP."""

    def __init__(self, module: PreTrainedModel, cache: KVCache, ranks: Ranks) -> None:
        model, last = module.model, cache.shapes[-1]
        self.widths: tuple[int, ...] = (last.heads * last.head_dim, module.config.hidden_size)
        self._kernels, self._ranks = cache.layers[0].kernels, ranks
        self._eps: float = module.config.rms_norm_eps
        self._embedding, self._rotary = model.embed_tokens, model.rotary_emb
        self._norm = model.norm.weight.detach()
        self._logits = merged(module.state_dict(), self._kernels, "lm_head")
        del module.lm_head
        self._layers: list[FusedLayer] = []
        # One at a time, so that the weights are never held twice.
        while model.layers:
            number, layer = len(self._layers), model.layers.pop(0)
            routed = hasattr(layer.mlp, "experts")
            mlp = RoutedMLP(layer.mlp, module.config, self._kernels, ranks) if routed else None
            self._layers.append(
                FusedLayer(layer.state_dict(), self._eps, cache, number, ranks, mlp)
            )
        self.matmuls = [*(m for layer in self._layers for m in layer.matmuls), self._logits.shape]

    def body(self, batch: Batch, aux_layers: Sequence[int]) -> tuple[list[Tensor], list[Tensor]]:
        cos_sin, aux_states = rotation(self._rotary, batch.positions, self._kernels), {}
        update: Update | None = None
        residual = self._embedding(batch.tokens)
        for number, layer in enumerate(self._layers):
            normed, residual = layer.begin(update, residual)
            if number in aux_layers:
                aux_states[number] = residual
            attended = layer.attend(normed, cos_sin, batch)
            if layer is not self._layers[-1]:
                update, residual = layer.finish(attended, residual)
        return [attended, residual], [aux_states[number] for number in aux_layers]

    def head(self, hidden: Sequence[Tensor]) -> Tensor:
        update, residual = self._layers[-1].finish(*hidden)
        normed, _ = self._kernels.add_norm(update, residual, self._norm, self._eps)
        return self._ranks.gather(self._logits(normed))
