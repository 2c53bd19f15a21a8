"""batchgen's attention function for transformers' model classes."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn
from transformers import AttentionInterface

from batchgen_kernels.attention import Mask, PageScores

ATTENTION_NAME = "batchgen"
# Among aux layers, whose inputs a drafter reads: the output of the final norm. The number after the
# last layer's stands for that norm's input.
FINAL_NORM = -1


class LayerShape(NamedTuple):
    heads: int
    kv_heads: int
    head_dim: int
    window: int  # 0 is none
    softcap: float = 0.0
    scale: float = 1.0
    has_sinks: bool = False
    mask: Mask = Mask.CAUSAL

    def reads_all(self, context: int) -> bool:
        """Whether each token attends to all earlier ones, in sequences up to this long."""
        return not (self.mask or 0 < self.window < context)


class Batch(NamedTuple):
    """One ragged batch, flattened to a single sequence, with its attention metadata."""

    tokens: Tensor  # [tokens] int32
    positions: Tensor  # [tokens] int64
    slot_mapping: Sequence[Tensor]  # [tokens] int64 for each group of layers
    page_tables: Sequence[Tensor]  # [slots, pages a slot] int32 for each group
    query_start: Tensor  # [slots + 1] int32: where each slot's tokens begin. Padding comes last
    context: Tensor  # [slots] int32: each slot's length, with these tokens
    # The first layer of each shape leaves its attention schedule here for the others.
    schedules: dict[Any, Any] | None = None
    # Both are by a layer's cache. A step notes the attention that pages get. A sparse pass then has
    # a shorter page table for the layer, with each slot's length in it.
    page_scores: Mapping[object, PageScores] = {}
    kept_pages: Mapping[object, tuple[Tensor, Tensor]] = {}


class AttentionCall(NamedTuple):
    """What one of transformers' layers passes to attention."""

    layer: int
    query: Tensor  # [tokens, heads, head_dim]
    key: Tensor  # [tokens, kv_heads, head_dim]
    value: Tensor  # [tokens, kv_heads, head_dim]
    scale: float
    window: int
    softcap: float
    sinks: Tensor | None  # [heads]


def attention(
    module: nn.Module,
    query: Tensor,  # [1, heads, tokens, head_dim]
    key: Tensor,  # [1, kv_heads, tokens, head_dim]
    value: Tensor,  # [1, kv_heads, tokens, head_dim]
    attention_mask: Tensor | None,
    *,
    attend: Callable[[AttentionCall], Tensor],
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **_: Any,
) -> tuple[Tensor, None]:  # [1, tokens, heads, head_dim]
    """Pass the call on to `attend`, which the model's caller gave it as a keyword argument."""
    call = AttentionCall(
        layer=getattr(module, "layer_idx", -1),
        query=query[0].transpose(0, 1),
        key=key[0].transpose(0, 1),
        value=value[0].transpose(0, 1),
        scale=float(query.shape[-1] ** -0.5 if scaling is None else scaling),
        window=sliding_window or 0,
        softcap=float(softcap or 0),
        sinks=s_aux,
    )
    return attend(call)[None], None


AttentionInterface.register(ATTENTION_NAME, attention)
