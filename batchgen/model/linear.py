"""Matrix products with fixed weights. On a CPU, packing them once is much faster."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from batchgen_kernels.cpu import products


class Linear(nn.Module):
    def __init__(self, weight: Tensor, bias: Tensor | None = None) -> None:
        super().__init__()
        self._weight, self._bias = weight.detach(), None if bias is None else bias.detach()
        self._in_panels = products.can_multiply(weight)
        if self._in_panels:
            self._weight = products.pack_panels(self._weight)
        elif can_pack(weight):
            self._weight = torch.ops.mkldnn._reorder_linear_weight(self._weight.contiguous())

    def forward(self, inputs: Tensor) -> Tensor:
        operands = (inputs, self._weight, self._bias)
        if self._in_panels:
            output = products.multiply(inputs, self._weight)
            return output if self._bias is None else output.add_(self._bias)
        if self._weight.is_mkldnn:
            return torch.ops.mkldnn._linear_pointwise(*operands, "none", [], "")
        return nn.functional.linear(*operands)


def merged(weights: Mapping[str, Tensor], *names: str) -> Linear:
    """One product for the named layers, with their outputs side by side."""

    def joined(kind: str) -> Tensor:
        parts = [weights[f"{name}.{kind}"] for name in names]
        return torch.cat(parts) if len(parts) > 1 else parts[0]

    return Linear(joined("weight"), joined("bias") if f"{names[0]}.bias" in weights else None)


def can_pack(weight: Tensor) -> bool:
    if not (weight.is_cpu and torch.backends.mkldnn.is_available()):
        return False
    if weight.dtype == torch.bfloat16:
        return bool(torch.ops.mkldnn._is_mkldnn_bf16_supported())
    return weight.dtype == torch.float32


def pack_linear_layers(module: nn.Module) -> None:
    """Replace them one at a time, so that the weights are never held twice."""
    for name in [name for name, _ in module.named_children()]:
        child = getattr(module, name)
        if type(child) in (nn.Linear, Conv1D) and can_pack(child.weight):
            weight = child.weight if type(child) is nn.Linear else child.weight.T
            setattr(module, name, Linear(weight, child.bias))
        else:
            pack_linear_layers(child)


def count_weights(module: nn.Module) -> int:
    """Those that each token is multiplied by."""
    return sum(m.weight.numel() for m in module.modules() if isinstance(m, nn.Linear | Conv1D))
