"""One model's paged keys and values."""

from collections.abc import Sequence

import torch
from torch import Tensor

from batchgen.model.attention import Batch
from batchgen.model.support import LayerShape
from batchgen_kernels import Kernels
from batchgen_kernels.kv_cache import PAGE_SIZE


class KVCache:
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
        self.layers: list[tuple[Tensor, Tensor]] = []

    @property
    def page_bytes(self) -> int:
        items = sum(shape.kv_heads * shape.head_dim for shape in self.shapes)
        return 2 * PAGE_SIZE * items * self.dtype.itemsize

    def allocate(self, pages: int) -> None:
        """Replace the cache with an empty one of this many pages."""
        self.layers.clear()
        for shape in self.shapes:
            sizes = (pages, shape.kv_heads, shape.head_dim)
            self.layers.append(self.kernels.allocate_kv(*sizes, self.dtype, self.device))

    def attend(
        self,
        layer: int,
        query: Tensor,  # [tokens, heads, head_dim]
        batch: Batch,
    ) -> Tensor:  # [tokens, heads, head_dim]
        shape, layout = self.shapes[layer], (batch.page_table, batch.query_start, batch.context)
        return self.kernels.paged_attention(
            query, *self.layers[layer], *layout, shape.scale, shape.window, shape.softcap
        )
