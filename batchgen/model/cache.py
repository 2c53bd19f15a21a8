"""One model's paged keys and values."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from batchgen.engine.cache_layout import group_layers
from batchgen.engine.capacity import ONE_GROUP, Groups
from batchgen.model.attention import Batch
from batchgen.model.support import LayerShape
from batchgen_kernels import Kernels
from batchgen_kernels.kv_cache import PAGE_SIZE


class Home(NamedTuple):
    """Where a layer's keys and values are."""

    group: int
    tensors: int  # which pair of them


class KVCache:
    """The groups use the same tensors, each at the pages that its own table lists."""

    def __init__(
        self,
        shapes: Sequence[LayerShape],
        kernels: Kernels,
        dtype: torch.dtype,
        device: torch.device,
    ) -> None:
        self.shapes = shapes
        self.kernels = kernels
        self.dtype = dtype
        self.device = device
        self.pairs: list[tuple[Tensor, Tensor]] = []
        self.arrange(ONE_GROUP)

    @property
    def is_fp8(self) -> bool:
        return self.dtype == torch.uint8

    @property
    def tensors(self) -> list[Tensor]:
        return [tensor for pair in self.pairs for tensor in pair]

    @property
    def page_bytes(self) -> int:
        items = sum(shape.kv_heads * shape.head_dim for shape in self._pair_shapes)
        return 2 * PAGE_SIZE * items * self.dtype.itemsize

    def best_groups(self, context: int, drafter_page_bytes: int) -> Groups:
        if len({(shape.kv_heads, shape.head_dim) for shape in self.shapes}) > 1:
            return ONE_GROUP
        drafter_layers = drafter_page_bytes / self.page_bytes * len(self._pair_shapes)
        return group_layers([shape.window for shape in self.shapes], context, drafter_layers).groups

    def arrange(self, groups: Groups) -> None:
        """Deal the layers out to the groups. The cache must be allocated after this."""
        dealt, self._homes = [0, 0], []
        for shape in self.shapes:
            slides = 0 < shape.window <= groups.window
            tensors, group = divmod(dealt[slides], groups.sliding if slides else groups.full)
            self._homes.append(Home(group + slides * groups.full, tensors))
            dealt[slides] += 1
        self._pair_shapes = self.shapes[: 1 + max(home.tensors for home in self._homes)]

    def allocate(self, pages: int) -> None:
        """Replace the cache with an empty one of this many pages."""
        self.pairs.clear()
        for shape in self._pair_shapes:
            sizes = (pages, shape.kv_heads, shape.head_dim)
            self.pairs.append(self.kernels.allocate_kv(*sizes, self.dtype, self.device))

    def destination(self, layer: int, batch: Batch) -> tuple[Tensor, Tensor, Tensor]:
        """A layer's keys and values, and the slot_mapping in them for the batch's tokens."""
        home = self._homes[layer]
        return *self.pairs[home.tensors], batch.slot_mapping[home.group]

    def attend(
        self,
        layer: int,
        query: Tensor,  # [tokens, heads, head_dim]
        batch: Batch,
        sinks: Tensor | None,  # [heads] float32
    ) -> Tensor:  # [tokens, heads, head_dim]
        shape, home = self.shapes[layer], self._homes[layer]
        layout = (batch.page_tables[home.group], batch.query_start, batch.context)
        settings = (shape.scale, shape.window, shape.softcap, sinks, batch.schedules)
        return self.kernels.paged_attention(query, *self.pairs[home.tensors], *layout, *settings)
