"""Checks of a sparse pass: the choice of pages, and attention over a table for each KV head."""

import torch
from torch.testing import assert_close

from batchgen_kernels import REFERENCE
from batchgen_kernels.attention import PAGE_SIZE
from batchgen_kernels.checks.base import TOLERANCE, RandomInputs, starts_of
from batchgen_kernels.sparse_kv import KeptPages, table_width

POSITIONS = (5, 2500, 700, 0, 150, 1103)  # of each slot's first token; the fourth slot is idle


class SparseChecks(RandomInputs):
    def chosen_pages(self, heads: int, kv_heads: int, layers: int = 2, most: int = 20) -> None:
        first = torch.tensor(POSITIONS, dtype=torch.int32, device=self.device)
        width = max(POSITIONS) // PAGE_SIZE + 1
        table = torch.randperm(len(first) * width, generator=self.generator).view(-1, width)
        scores = 3 * torch.randn((layers, table.numel(), heads), generator=self.generator)
        inputs = (scores.to(self.device), table.to(first), first, (first > 0).int())
        results = []
        for kernels in (self.kernels, REFERENCE):
            tables = first.new_zeros((layers, len(first), kv_heads, table_width(most, 4)))
            kept = KeptPages(tables, torch.zeros_like(first), most)
            kernels.choose_pages(*inputs, first.new_tensor(15), kept)
            results.append(kept)
        found, expected = results
        assert_close(found.skipped, expected.skipped)
        # Rounding can move a page to the next level, and so change a table now and then.
        differing = (found.tables != expected.tables).any(3)
        assert differing.sum() <= 1 + differing.numel() // 50, "other pages were chosen"

    def sparse_attention(
        self,
        heads: int,
        kv_heads: int,
        head_dim: int,
        window: int = 0,
        softcap: float = 0.0,
        has_sinks: bool = False,
    ) -> None:
        context = torch.tensor([3, 300, 77], dtype=torch.int32, device=self.device)
        table = self._integers(0, 40, len(context), kv_heads, 20).int()
        key, value = self._normal(2, 40 * PAGE_SIZE, kv_heads, head_dim)
        query, outputs = 2 * self._normal(len(context), heads, head_dim), []
        sinks = self._normal(heads).float() if has_sinks else None
        settings = (head_dim**-0.5, window, softcap, sinks)
        for kernels in (self.kernels, REFERENCE):
            caches = self._allocate(kernels, 40, kv_heads, head_dim)
            kernels.write_kv(key, value, *caches, torch.arange(len(key), device=self.device))
            layout = (table, starts_of(torch.ones_like(context)), context)
            outputs.append(kernels.paged_attention(query, *caches, *layout, *settings))
        assert_close(*outputs, rtol=TOLERANCE[self.dtype], atol=TOLERANCE[self.dtype])
