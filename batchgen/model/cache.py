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
from batchgen.model import families
from batchgen.model.attention import AttentionCall, Batch, LayerShape
from batchgen_kernels import Kernels, delta_rule
from batchgen_kernels.delta_rule import DeltaShape, DeltaState

STATE_ALIGNMENT = 256  # bytes


class LayerCache(ABC):
    """What one layer remembers of earlier tokens: in pages, in state for each slot, or in both.

    `commit` and `forward` run inside graphs and on every rank. So they may not read a tensor on the
    host, and must work in place on `pages` and `state`.
    """

    # Whether a pass that feeds no prompt leaves the same `state` if it is run again.
    repeatable = False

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

    def part_of(self, pages: Sequence[Tensor], part: int) -> Sequence[Tensor]:
        """Its own pages within those of a layer that has the same format, and may be larger."""
        return [
            other.as_strided(
                (len(other), *own.shape[1:]),
                (other.stride(0), *own.stride()[1:]),
                other.storage_offset() + part * own.numel(),
            )
            for other, own in zip(pages, self.new_pages(1), strict=True)
        ]

    def new_state(self, slots: int) -> Sequence[Tensor]:  # each [slots, ...]
        """Only the shapes and dtypes count. A slot's state starts as zeros."""
        return ()

    def commit(self, batch: Batch) -> None:  # noqa: B027 (only a layer with state needs it)
        """Bring `state` up to date before a pass, in each slot that the batch feeds.

        The positions before a slot's first fed token are final. Any later ones that the last pass
        fed were rejected drafts. If that token is at position 0, the slot has a new request.
        """

    def forward(self, call: AttentionCall, batch: Batch) -> Tensor:  # [tokens, heads, head_dim]
        """For transformers' own layers: write the batch to the cache, and return their output."""
        raise NotImplementedError


class AttentionCache(LayerCache):
    """Paged keys and values. Those of a rejected draft are simply overwritten by the next step."""

    @property
    def spec(self) -> CacheSpec:
        heads, size = self.shape.kv_heads, self.shape.head_dim
        token_bytes = 2 * heads * size * (1 if self.fp8 else self.dtype.itemsize)
        return CacheSpec(token_bytes, self.shape.window, page_format="kv")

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
        table, context = batch.kept_pages.get(self, (batch.page_tables[self.group], batch.context))
        layout, shape = (table, batch.query_start, context), self.shape
        settings = (shape.scale, shape.window, shape.softcap, sinks, batch.schedules, shape.mask)
        scores = batch.page_scores.get(self)
        return self.kernels.paged_attention(query, *self.pages, *layout, *settings, scores)


class DeltaCache(LayerCache):
    """A Gated DeltaNet's checkpoint and log, which batchgen_kernels/delta_rule.py describes."""

    repeatable = True

    def __init__(
        self, sizes: DeltaShape, kernels: Kernels, dtype: torch.dtype, device: torch.device
    ) -> None:
        shape = LayerShape(sizes.value_heads, sizes.key_heads, sizes.value_dim, 0)
        super().__init__(shape, kernels, dtype, device)
        self.sizes = sizes

    @property
    def spec(self) -> CacheSpec:
        slot_bytes = sum(tensor.nbytes for tensor in self.new_state(1))
        return CacheSpec(slot_bytes=slot_bytes, max_drafts=delta_rule.LOG - 1)

    def new_state(self, slots: int) -> Sequence[Tensor]:
        return delta_rule.new_state(slots, self.sizes, self.dtype, torch.device("meta"))

    def commit(self, batch: Batch) -> None:
        self.kernels.fold_log(DeltaState(*self.state), batch.query_start, batch.context)


# By the names in a config's `layer_types`. Qwen3.5 also has `DeltaCache`. Any other is refused.
CACHE_KINDS: dict[str, type[LayerCache]] = {
    "full_attention": AttentionCache,
    "sliding_attention": AttentionCache,
}


def delta_shape(config: PreTrainedConfig, ranks: int = 1) -> DeltaShape:
    text = config.get_text_config()
    heads = (text.linear_num_key_heads // ranks, text.linear_num_value_heads // ranks)
    sizes = (text.linear_key_head_dim, text.linear_value_head_dim, text.linear_conv_kernel_dim)
    return DeltaShape(*heads, *sizes)


def caches_by_config(
    config: PreTrainedConfig, ranks: int, kernels: Kernels, dtype: torch.dtype, device: torch.device
) -> list[LayerCache]:
    """One rank's caches. For a family without fused layers, only their sizes can be trusted."""
    caches: list[LayerCache] = []
    for layer, kind in enumerate(
        families.layer_types(config)[: families.count_cached_layers(config)]
    ):
        own = families.layer_config(config, layer)
        if kind == "linear_attention" and own.model_type in families.QWEN3_5:
            caches.append(DeltaCache(delta_shape(config, ranks), kernels, dtype, device))
            continue
        size = getattr(own, "head_dim", None) or own.hidden_size // own.num_attention_heads
        shape = LayerShape(
            heads=own.num_attention_heads // ranks,
            kv_heads=max(families.count_kv_heads(config, layer) // ranks, 1),
            head_dim=size,
            window=(getattr(own, "sliding_window", None) or 0) * (kind == "sliding_attention"),
            scale=1.0 if own.model_type in families.GEMMA_4 else size**-0.5,
        )
        caches.append(CACHE_KINDS[kind](shape, kernels, dtype, device))
    return caches


class KVCache:
    """The caches of all of a model's layers."""

    def __init__(self, layers: Sequence[LayerCache]) -> None:
        self.layers = layers
        self.is_fp8 = False
        self.pages: list[Tensor] = []  # each column's tensors
        # [slots + snapshots, bytes]: all layers' state, so that one launch copies a slot's.
        self._rows = torch.empty(0)

    @property
    def specs(self) -> list[CacheSpec]:
        return [layer.spec for layer in self.layers]

    @property
    def shapes(self) -> list[LayerShape]:
        """Those of the layers that run the paged attention kernel."""
        return [layer.shape for layer in self.layers if isinstance(layer, AttentionCache)]

    @property
    def delta_shapes(self) -> list[DeltaShape]:
        return [layer.sizes for layer in self.layers if isinstance(layer, DeltaCache)]

    @property
    def state(self) -> list[Tensor]:
        return [tensor for layer in self.layers for tensor in layer.state]

    def use_fp8(self) -> None:
        """It takes effect at the next `allocate`."""
        self.is_fp8 = True
        for layer in self.layers:
            layer.fp8 = True

    def allocate(
        self, pages: int, slots: int, groups: Groups = ONE_GROUP, snapshots: int = 0
    ) -> None:
        """Replace the cache with an empty one.

        The layers in one column use the same tensors, each at its own group's pages.
        """
        self.pages, self._rows = [], torch.empty(0)
        for layer in self.layers:
            layer.pages = layer.state = ()
        # The states come first. Pages would be cut from the block that the old ones have just left
        # in torch's cache, and a GPU has no room for another of that size.
        self._allocate_state(slots, snapshots)
        columns: dict[int, Sequence[Tensor]] = {}
        largest = max(self.layers, key=lambda layer: layer.spec.token_bytes, default=None)
        for number, (group, column, part) in place_layers(self.specs, groups).items():
            layer = self.layers[number]
            if column not in columns:
                columns[column] = (largest if largest and groups.sliding else layer).new_pages(
                    pages
                )
            layer.group, layer.pages = group, layer.part_of(columns[column], part)
        self.pages = [tensor for tensors in columns.values() for tensor in tensors]

    def _allocate_state(self, slots: int, snapshots: int) -> None:
        def aligned(tensor: Tensor) -> int:
            return -(-tensor.nbytes // STATE_ALIGNMENT) * STATE_ALIGNMENT

        examples = {layer: state for layer in self.layers if (state := layer.new_state(1))}
        if not examples:
            return
        size = (slots + snapshots, sum(aligned(t) for state in examples.values() for t in state))
        self._rows = rest = torch.zeros(size, dtype=torch.uint8, device=self.layers[0].device)
        for layer, state in examples.items():
            views = []
            for tensor in state:
                own, rest = rest[:slots, : tensor.nbytes], rest[:, aligned(tensor) :]
                views.append(own.view(tensor.dtype).view(slots, *tensor.shape[1:]))
            layer.state = views

    def copy_state(self, copies: Sequence[tuple[int, int]]) -> None:
        """As in a plan."""
        for source, target in copies:
            self._rows[target] = self._rows[source]

    def commit(self, batch: Batch) -> None:
        for layer in self.layers:
            if layer.state:
                layer.commit(batch)
