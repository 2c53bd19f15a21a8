"""A model's cache on the device: an interface for one layer's, and the kinds that exist.

A new kind is a subclass of `LayerCache` with a row in `CACHE_KINDS`. The scheduler and the memory
plan see only its `CacheSpec`.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import torch
from torch import Tensor
from transformers import PreTrainedConfig

from batchgen.engine.cache_layout import ONE_GROUP, CacheSpec, Groups, place_layers
from batchgen.model.attention import AttentionCall, Batch, LayerShape
from batchgen_kernels import Kernels


class LayerCache(ABC):
    """What one layer remembers of earlier tokens: in pages, in state for each slot, or in both.

    `commit` and `forward` run inside graphs and on every rank. So they may not read a tensor on the
    host, and must work in place on `pages` and `state`.
    """

    def __init__(
        self, shape: LayerShape, kernels: Kernels, dtype: torch.dtype, device: torch.device
    ) -> None:
        self.shape, self.kernels, self.dtype, self.device = shape, kernels, dtype, device
        self.fp8 = False  # whether --kv-cache-dtype asks for it
        # `KVCache.allocate` sets these. The group says which of a batch's page tables to use.
        self.group = 0
        self.pages: Sequence[Tensor] = ()
        self.state: Sequence[Tensor] = ()

    @property
    @abstractmethod
    def spec(self) -> CacheSpec:
        """What it needs for a request, and whether a shared prefix can be handed on."""

    def new_pages(self, count: int) -> Sequence[Tensor]:  # each [count, ...]
        return ()

    def new_state(self, slots: int) -> Sequence[Tensor]:  # each [slots, ...]
        return ()

    def commit(self, batch: Batch) -> None:  # noqa: B027 (only a layer with state needs it)
        """Bring `state` up to date before a pass, in each slot that the batch feeds.

        The positions before a slot's first fed token are final. Any later ones that the last pass
        fed were rejected drafts. If that token is at position 0, the slot has a new request.
        """

    @abstractmethod
    def forward(self, call: AttentionCall, batch: Batch) -> Tensor:  # [tokens, heads, head_dim]
        """Write the batch's tokens to the cache, and return the layer's output for them."""


class AttentionCache(LayerCache):
    """Paged keys and values. Those of a rejected draft are simply overwritten by the next step."""

    @property
    def spec(self) -> CacheSpec:
        heads, size = self.shape.kv_heads, self.shape.head_dim
        token_bytes = 2 * heads * size * (1 if self.fp8 else self.dtype.itemsize)
        return CacheSpec(token_bytes, self.shape.window, page_format=(heads, size))

    def new_pages(self, count: int) -> Sequence[Tensor]:
        shape, dtype = self.shape, torch.uint8 if self.fp8 else self.dtype
        return self.kernels.allocate_kv(count, shape.kv_heads, shape.head_dim, dtype, self.device)

    def forward(self, call: AttentionCall, batch: Batch) -> Tensor:
        self.kernels.write_kv(call.key, call.value, *self.pages, batch.slot_mapping[self.group])
        return self.attend(call.query, batch, None if call.sinks is None else call.sinks.float())

    def attend(
        self,
        query: Tensor,  # [tokens, heads, head_dim]
        batch: Batch,
        sinks: Tensor | None,  # [heads] float32
    ) -> Tensor:  # [tokens, heads, head_dim]
        """Attention alone. The fused layers write the keys and values as they rotate them."""
        layout = (batch.page_tables[self.group], batch.query_start, batch.context)
        settings = (self.shape.scale, self.shape.window, self.shape.softcap, sinks, batch.schedules)
        return self.kernels.paged_attention(query, *self.pages, *layout, *settings)


# By the names in a config's `layer_types`. A model with any other type of layer is refused.
CACHE_KINDS: dict[str, type[LayerCache]] = {
    "full_attention": AttentionCache,
    "sliding_attention": AttentionCache,
}


def layer_types(config: PreTrainedConfig) -> list[str]:
    text = config.get_text_config()
    usual = "sliding_attention" if getattr(text, "sliding_window", None) else "full_attention"
    return getattr(text, "layer_types", None) or [usual] * text.num_hidden_layers


class KVCache:
    """The caches of all of a model's layers."""

    def __init__(self, layers: Sequence[LayerCache]) -> None:
        self.layers = layers
        self.is_fp8 = False

    @property
    def specs(self) -> list[CacheSpec]:
        return [layer.spec for layer in self.layers]

    @property
    def shapes(self) -> list[LayerShape]:
        """Those of the layers that run the paged attention kernel."""
        return [layer.shape for layer in self.layers if isinstance(layer, AttentionCache)]

    @property
    def pages(self) -> list[Tensor]:
        return list({id(t): t for layer in self.layers for t in layer.pages}.values())

    @property
    def state(self) -> list[Tensor]:
        return [tensor for layer in self.layers for tensor in layer.state]

    def use_fp8(self) -> None:
        """It takes effect at the next `allocate`."""
        self.is_fp8 = True
        for layer in self.layers:
            layer.fp8 = True

    def allocate(self, pages: int, slots: int, groups: Groups = ONE_GROUP) -> None:
        """Replace the cache with an empty one.

        The n-th layers of all groups use the same tensors, each at its own group's pages.
        """
        for layer in self.layers:
            layer.pages = layer.state = ()
        tensors: dict[int, Sequence[Tensor]] = {}
        for number, (group, index) in place_layers(self.specs, groups).items():
            layer = self.layers[number]
            tensors[index] = tensors.get(index) or layer.new_pages(pages)
            layer.group, layer.pages = group, tensors[index]
        for layer in self.layers:
            layer.state = layer.new_state(slots)

    def commit(self, batch: Batch) -> None:
        for layer in self.layers:
            if layer.state:
                layer.commit(batch)
