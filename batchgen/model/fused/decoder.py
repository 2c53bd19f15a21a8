"""A model's layers, fused, and the decoder that runs them between its embedding and its logits."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel

from batchgen.distributed.group import Ranks
from batchgen.model import families
from batchgen.model.attention import FINAL_NORM, Batch
from batchgen.model.cache import KVCache
from batchgen.model.experts import Experts
from batchgen.model.families import GEMMA_4, QWEN3_5
from batchgen.model.fused.attention import Attention
from batchgen.model.fused.delta_net import DeltaNet
from batchgen.model.fused.gemma4 import GemmaLayer, PerLayerInputs, without_placeholders
from batchgen.model.fused.layer import FusedLayer
from batchgen.model.fused.mlp import RoutedMLP
from batchgen.model.linear import merged
from batchgen_kernels import REFERENCE, Kernels
from batchgen_kernels.layers import HeadLayout, Update


def has_fused_layers(config: PreTrainedConfig) -> bool:
    """It takes a known family, and a router that chooses among all experts at once."""
    if config.model_type not in families.FUSED_TYPES or getattr(config, "n_group", 1) > 1:
        return False
    usual = config.model_type in QWEN3_5 or "linear_attention" not in families.layer_types(config)
    return usual and families.has_usual_activation(config)


def can_fuse(module: PreTrainedModel) -> bool:
    routed = (child for child in module.modules() if hasattr(child, "experts"))
    return has_fused_layers(module.config) and all(isinstance(m.experts, Experts) for m in routed)


def rotation(
    rotary: Any,
    positions: Tensor,  # [tokens] int64
    kernels: Kernels = REFERENCE,
    kind: str = "",  # the type of layer, where each has its own frequencies
) -> Tensor:  # [tokens, rotated features] float32
    """Cosines, then sines, from the frequencies of one of transformers' rotary modules."""
    names = (f"{kind}_{name}".lstrip("_") for name in ("inv_freq", "attention_scaling"))
    return kernels.rotary_table(positions, *(getattr(rotary, name) for name in names))


def norm_weight(weight: Tensor, config: PreTrainedConfig) -> Tensor:
    """Qwen3.5 stores its distance from 1, which 16 bits would round away after the addition."""
    return 1 + weight.detach().float() if config.model_type in QWEN3_5 else weight.detach()


class LayerStack:
    """It takes over the layers and the final norm of `model`, a text model of transformers'.

    A layer without a cache of its own reads that of the last layer of its type in `owner`, the
    config that `cache` is for.
    """

    def __init__(
        self,
        model: Any,
        cache: KVCache,
        ranks: Ranks,
        owner: PreTrainedConfig | None = None,
        stores_alone: bool = False,
    ) -> None:
        self._config = config = model.config
        self._kernels, self._ranks = cache.layers[0].kernels, ranks
        self._eps: float = config.rms_norm_eps
        self._rotary, self._norm = model.rotary_emb, norm_weight(model.norm.weight, config)
        kinds, own_caches = families.layer_types(config), families.count_cached_layers(config)
        self._rotary_kinds = kinds if config.model_type in GEMMA_4 else [""] * len(kinds)
        self.layers: list[FusedLayer] = []
        # One at a time, so that the weights are never held twice.
        for number, kind in enumerate(kinds):
            shared = families.last_cached_layer(owner or config, kind)
            source = number if number < own_caches or shared is None else shared
            self.layers.append(self._fuse(model.layers.pop(0), cache, source, stores_alone))
        self.matmuls = [matmul for layer in self.layers for matmul in layer.matmuls]

    def run(
        self,
        residual: Tensor,  # [tokens, width]
        batch: Batch,
        own_inputs: Tensor | None = None,  # [tokens, layers, width]
        aux_layers: Sequence[int] = (),
    ) -> tuple[list[Tensor], dict[int, Tensor]]:
        """Run up to the last mixer. Return what `finish` takes, and the inputs of `aux_layers`."""
        inputs = {}
        update: Update | None = None
        for number, (layer, cos_sin) in enumerate(self.with_rotations(batch)):
            normed, residual = layer.begin(update, residual)
            if number in aux_layers:
                inputs[number] = residual
            hidden = [layer.mixer(normed, cos_sin, batch), residual]
            hidden += [] if own_inputs is None else [own_inputs[:, number]]
            if layer is not self.layers[-1]:
                update, residual = layer.finish(*hidden)
        return hidden, inputs

    def finish(self, hidden: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        """The last layer's output, after the final norm and before it."""
        update, residual = self.layers[-1].finish(*hidden)
        return self._kernels.add_norm(update, residual, self._norm, self._eps)

    def with_rotations(self, batch: Batch) -> list[tuple[FusedLayer, Tensor]]:
        kinds, inputs = self._rotary_kinds, (self._rotary, batch.positions, self._kernels)
        tables = {kind: rotation(*inputs, kind) for kind in dict.fromkeys(kinds)}
        return [(layer, tables[kind]) for layer, kind in zip(self.layers, kinds, strict=True)]

    def _fuse(self, layer: nn.Module, cache: KVCache, number: int, alone: bool) -> FusedLayer:
        config, kernels, ranks, eps = self._config, self._kernels, self._ranks, self._eps
        weights = {
            name: norm_weight(w, config)
            if name.endswith(("layernorm.weight", "_norm.weight"))
            else w
            for name, w in layer.state_dict().items()
        }
        is_gemma = config.model_type in GEMMA_4
        layout = HeadLayout(gated=config.model_type in QWEN3_5, norms_values=is_gemma)
        mixer: Attention | DeltaNet
        if hasattr(layer, "linear_attn"):
            mixer = DeltaNet(weights, eps, cache, number)
        else:
            mixer = Attention(weights, eps, cache, number, layout, alone)
            if is_gemma:
                return GemmaLayer(layer, eps, mixer, kernels, ranks)
        block = layer.get_submodule("mlp")
        mlp = RoutedMLP(block, config, kernels, ranks) if hasattr(block, "experts") else None
        return FusedLayer(weights, eps, mixer, kernels, ranks, mlp)


class FusedDecoder:
    """The body ends after the last layer's attention, since only sampled tokens need its MLP."""

    def __init__(self, module: PreTrainedModel, cache: KVCache, ranks: Ranks) -> None:
        model, text = module.get_decoder(), module.config.get_text_config()
        self._kernels, self._ranks, self._embedding = (
            cache.layers[0].kernels,
            ranks,
            model.embed_tokens,
        )
        self._cap = self._embedded_as = self._own_inputs = None
        if text.model_type in GEMMA_4:
            self._cap = text.final_logit_softcapping
            self._embedded_as = without_placeholders(module.config, module.device)
            if getattr(text, "hidden_size_per_layer_input", 0):
                self._own_inputs = PerLayerInputs(model, self._kernels)
        self._logits = merged(module.state_dict(), self._kernels, "lm_head")
        del module.lm_head
        self._stack = LayerStack(model, cache, ranks)
        self.matmuls = [*self._stack.matmuls, self._logits.shape]
        self._width: int = text.hidden_size
        self.widths: tuple[int, ...] = (
            self._stack.layers[-1].mixer.output.shape.inputs,
            self._width,
        )
        self.widths += (self._own_inputs.width,) if self._own_inputs else ()
        self._whole = False

    def finish_in_body(self) -> None:
        self._whole, self.widths = True, (self._width,)

    def body(self, batch: Batch, aux_layers: Sequence[int]) -> tuple[list[Tensor], list[Tensor]]:
        tokens = batch.tokens if self._embedded_as is None else self._embedded_as[batch.tokens]
        embedded = self._embedding(tokens)
        own_inputs = self._own_inputs(tokens, embedded) if self._own_inputs else None
        hidden, states = self._stack.run(embedded, batch, own_inputs, aux_layers)
        if self._whole:
            states[FINAL_NORM], states[len(self._stack.layers)] = self._stack.finish(hidden)
            hidden = [states[FINAL_NORM]]
        return hidden, [states[number] for number in aux_layers]

    def head(self, hidden: Sequence[Tensor]) -> Tensor:
        logits = self.logits(hidden[0] if self._whole else self._stack.finish(hidden)[0])
        return self._kernels.soft_cap(logits, self._cap) if self._cap else logits

    def logits(self, normed: Tensor) -> Tensor:
        return self._ranks.gather(self._logits(normed))
