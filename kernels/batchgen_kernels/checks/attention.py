"""Checks of the KV write and paged attention."""

from collections.abc import Sequence

import torch
from torch.testing import assert_close

from batchgen_kernels import TWINS
from batchgen_kernels.checks.base import TOLERANCE, RandomInputs, starts_of
from batchgen_kernels.kv_cache import PAGE_SIZE

FP8_NAN = 0x7F


class AttentionChecks(RandomInputs):
    def attention(
        self,
        heads: int,
        kv_heads: int,
        head_dim: int,
        requests: Sequence[tuple[int, int]],
        window: int = 0,
        softcap: float = 0.0,
        skipped_pages: int = 0,
        has_sinks: bool = False,
    ) -> None:
        """Check the KV write and attention. `requests` holds each slot's (fed, context).

        The pages in use lie after `skipped_pages` others. Cells that no request owns hold NaN.
        """
        fed, context = torch.tensor(requests, dtype=torch.int32, device=self.device).T.contiguous()
        width = -(-int(context.max()) // PAGE_SIZE)
        owned = torch.arange(width, device=self.device) * PAGE_SIZE < context[:, None]
        pages = 1 + int(owned.sum())
        table = torch.zeros_like(owned, dtype=torch.int64)
        table[owned] = 1 + torch.randperm(pages - 1, generator=self.generator).to(self.device)
        places = torch.arange(width * PAGE_SIZE, device=self.device)
        cells = table[:, places // PAGE_SIZE] * PAGE_SIZE + places % PAGE_SIZE
        cells = cells[places < context[:, None]]
        key = self._normal(len(cells), 2 * kv_heads, head_dim)[:, :kv_heads]
        value = self._normal(kv_heads, len(cells), head_dim).transpose(0, 1)
        query = 2 * self._normal(heads, int(fed.sum()) + 3, head_dim).transpose(0, 1)
        sinks = 4 + 3 * self._normal(heads).float() if has_sinks else None

        results = []
        for kernels, skip in ((self.kernels, skipped_pages), (TWINS, 0)):
            caches = self._allocate(kernels, skip + pages, kv_heads, head_dim)
            used = [
                cache[skip:].fill_(FP8_NAN if self.fp8_cache else torch.nan) for cache in caches
            ]
            kernels.write_kv(key, value, *caches, cells + skip * PAGE_SIZE)
            layout = ((table + skip).int(), starts_of(fed), context)
            output = kernels.paged_attention(
                query, *caches, *layout, head_dim**-0.5, window, softcap, sinks
            )
            results.append((used, output))
        (stored, output), (expected_stored, expected) = results
        assert_close(stored, expected_stored, rtol=0, atol=0, equal_nan=True)
        assert_close(output, expected, rtol=TOLERANCE[self.dtype], atol=TOLERANCE[self.dtype])
