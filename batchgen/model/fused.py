"""Llama-like models on batchgen's fused kernels, with merged QKV and gate/up matmuls."""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel

from batchgen.distributed.group import SINGLE_RANK, Ranks
from batchgen.model.attention import Batch
from batchgen.model.cache import KVCache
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


def can_fuse(module: PreTrainedModel) -> bool:
    """A mixture of experts also needs its experts as batchgen's own loader leaves them."""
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
    """`weights` has transformers' names, relative to the layer. Without `mlp`, it has that too."""

    def __init__(
        self,
        weights: Mapping[str, Tensor],
        eps: float,
        cache: KVCache,
        number: int,
        ranks: Ranks = SINGLE_RANK,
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
