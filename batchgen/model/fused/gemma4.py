"""What Gemma 4 has beside Llama: norms after each block, experts beside the MLP, more inputs."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig

from batchgen.distributed.group import Ranks
from batchgen.model.experts import Experts
from batchgen.model.fused.attention import Attention
from batchgen.model.fused.layer import FusedLayer
from batchgen.model.fused.mlp import DenseMLP, norm_for, sum_mixture
from batchgen.model.linear import merged
from batchgen_kernels import Kernels
from batchgen_kernels.layers import GELU, Sandwich, Update


class GemmaLayer(FusedLayer):
    def __init__(
        self, layer: nn.Module, eps: float, mixer: Attention, kernels: Kernels, ranks: Ranks
    ) -> None:
        weights = layer.state_dict()
        mlp = DenseMLP(weights, kernels, ranks, gate=GELU)
        super().__init__(weights, eps, mixer, kernels, ranks, mlp)
        self._norms = {name.partition(".")[0]: w for name, w in weights.items() if "norm" in name}
        self._scale = weights["layer_scalar"].float()
        self._experts: Experts | None = getattr(layer, "experts", None)
        if self._experts is not None:
            scale = weights["router.scale"].float()
            self._router_norm = scale * len(scale) ** -0.5
            self._router = merged(weights, kernels, "router.proj")
            self._expert_scales = weights["router.per_expert_scale"].float()
            self.matmuls += (self._router.shape, *self._experts.shapes)
        if "per_layer_input_gate.weight" in weights:
            self._own_gate = merged(weights, kernels, "per_layer_input_gate")
            self._own_output = merged(weights, kernels, "per_layer_projection")
            self.matmuls += (self._own_gate.shape, self._own_output.shape)

    def finish(self, mixed: Tensor, residual: Tensor, *own_inputs: Tensor) -> tuple[Update, Tensor]:
        kernels, norms, eps = self._kernels, self._norms, self._eps
        attended = Sandwich(self._ranks.sum(self.mixer.output(mixed)), self._mixer_norm)
        dense, residual = self._mlp(attended, residual, norms["pre_feedforward_layernorm"], eps)
        last_norm = norms["post_feedforward_layernorm"]
        if self._experts is None:
            update = Sandwich(dense, last_norm)
        else:
            dense, _ = kernels.add_norm(None, dense, norms["post_feedforward_layernorm_1"], eps)
            both, _ = kernels.add_norm(self._route(self._experts, residual), dense, last_norm, eps)
            update = Sandwich(both, None)
        if own_inputs:
            _, residual = kernels.add_norm(update, residual, last_norm, eps)
            inner = kernels.silu_mul(torch.cat([self._own_gate(residual), *own_inputs], 1), *GELU)
            update = Sandwich(self._own_output(inner), norms["post_per_layer_input_norm"])
        return update._replace(scale=self._scale), residual

    def _route(self, experts: Experts, residual: Tensor) -> Sandwich:
        kernels, norms, eps = self._kernels, self._norms, self._eps
        logits = self._router(kernels.add_norm(None, residual, self._router_norm, eps)[0])
        chosen = kernels.choose_experts(
            logits, experts.shapes[0].choices, True, self._expert_scales
        )
        operands = (None, residual, norms["pre_feedforward_layernorm_2"], eps)
        x, _ = norm_for(kernels, experts.matrices[0].quantizes_inputs, operands)
        mixture = sum_mixture(experts.mixture(x, *chosen), kernels, self._ranks)
        return Sandwich(mixture, norms["post_feedforward_layernorm_2"])


class PerLayerInputs:
    """The smaller models' second embedding, of which each layer gets a slice."""

    def __init__(self, model: Any, kernels: Kernels) -> None:
        self.width: int = model.hidden_size_per_layer_input
        self._kernels, self._eps = kernels, model.config.rms_norm_eps
        self._embedding = model.embed_tokens_per_layer
        self._projection = merged(model.state_dict(), kernels, "per_layer_model_projection")
        self._scales = (model.per_layer_model_projection_scale, model.per_layer_input_scale)
        self._norm = model.per_layer_projection_norm.weight.detach()

    def __call__(self, tokens: Tensor, embedded: Tensor) -> Tensor:  # [tokens, layers, width]
        projected = (self._projection(embedded) * self._scales[0]).view(-1, self.width)
        normed, _ = self._kernels.add_norm(None, projected, self._norm, self._eps)
        own = self._embedding(tokens).unflatten(1, (-1, self.width))
        return (normed.view_as(own) + own) * self._scales[1]


def without_placeholders(config: PreTrainedConfig, device: torch.device) -> Tensor | None:
    """What each token is embedded as: the multimodal class reads those of images as padding."""
    text, names = config.get_text_config(), ("image_token_id", "video_token_id", "audio_token_id")
    ids = [getattr(config, name, None) for name in names]
    if not (placeholders := [i for i in ids if i is not None and i < text.vocab_size]):
        return None
    tokens = torch.arange(text.vocab_size, dtype=torch.int32)
    tokens[placeholders] = text.pad_token_id
    return tokens.to(device)
