"""A transformers model together with its paged KV cache."""

import torch
from torch import Tensor
from transformers import PreTrainedModel

from batchgen.model.attention import AttentionCall, Batch
from batchgen.model.support import survey_layers
from batchgen_kernels import Kernels
from batchgen_kernels.kv_cache import PAGE_SIZE


class PagedModel:
    """`vocab` is the number of real tokens. Logits past it belong to padding, and are dropped."""

    def __init__(self, module: PreTrainedModel, kernels: Kernels, vocab: int) -> None:
        self.module = module
        self.kernels = kernels
        self.device: torch.device = module.device
        self.dtype: torch.dtype = module.dtype
        self._last_token: int = module.get_input_embeddings().num_embeddings - 1
        self.vocab = min(vocab, self._last_token + 1)
        self.layers = survey_layers(module)
        self._caches: list[tuple[Tensor, Tensor]] = []

    @property
    def page_bytes(self) -> int:
        items = sum(layer.kv_heads * layer.head_dim for layer in self.layers)
        return 2 * PAGE_SIZE * items * self.dtype.itemsize

    def allocate(self, pages: int) -> None:
        """Replace the cache with an empty one of this many pages."""
        self._caches.clear()
        for _, kv_heads, head_dim, _, _ in self.layers:
            cache = self.kernels.allocate_kv(pages, kv_heads, head_dim, self.dtype, self.device)
            self._caches.append(cache)

    def forward(
        self,
        batch: Batch,
        logit_tokens: Tensor,  # [rows] int64: indices into the batch
    ) -> Tensor:  # [rows, vocab]
        def attend(call: AttentionCall) -> Tensor:
            cache = self._caches[call.layer]
            layout = (batch.page_table, batch.query_start, batch.context)
            self.kernels.write_kv(call.key, call.value, *cache, batch.cells)
            return self.kernels.paged_attention(
                call.query, *cache, *layout, call.scale, call.window, call.softcap
            )

        output = self.module(
            # A drafter's table may lack the last few tokens of the target's.
            input_ids=batch.tokens.long().clamp(max=self._last_token)[None],
            position_ids=batch.positions[None],
            logits_to_keep=logit_tokens,
            use_cache=False,
            attend=attend,
        )
        return output.logits[0, :, : self.vocab]
