"""Checks of the KV write and paged attention."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.testing import assert_close

from batchgen_kernels import REFERENCE
from batchgen_kernels.attention import PAGE_SIZE, Mask, PageScores
from batchgen_kernels.checks.base import TOLERANCE, RandomInputs, starts_of

FP8_NAN = 0x7F
# Enough prefill tiles that the largest chip runs them as such, and not as decode tiles.
PREFILL_PROGRAMS = 160

# Each is some slots, and how many leading pages the others take from the first of them.
Prefixes = Sequence[tuple[Sequence[int], int]]


def share(table: Tensor, prefixes: Prefixes) -> Tensor:
    for slots, pages in prefixes:
        table[list(slots), :pages] = table[slots[0], :pages].clone()
    return table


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
        mask: Mask = Mask.CAUSAL,
        prefixes: Prefixes = (),
        scored: bool = False,
    ) -> None:
        """Check the KV write and attention. `requests` has each slot's (queries, context).

        The pages in use come after `skipped_pages` unused ones. Their unwritten KV slots hold NaN.
        """
        fed, context = torch.tensor(requests, dtype=torch.int32, device=self.device).T.contiguous()
        width = -(-int(context.max()) // PAGE_SIZE)
        owned = torch.arange(width, device=self.device) * PAGE_SIZE < context[:, None]
        pages = 1 + int(owned.sum())
        table = torch.zeros_like(owned, dtype=torch.int64)
        table[owned] = 1 + torch.randperm(pages - 1, generator=self.generator).to(self.device)
        positions = torch.arange(width * PAGE_SIZE, device=self.device)
        slot_mapping = table[:, positions // PAGE_SIZE] * PAGE_SIZE + positions % PAGE_SIZE
        slot_mapping = slot_mapping[positions < context[:, None]]
        key = self._normal(len(slot_mapping), 2 * kv_heads, head_dim)[:, :kv_heads]
        value = self._normal(kv_heads, len(slot_mapping), head_dim).transpose(0, 1)
        query = 2 * self._normal(heads, int(fed.sum()) + 3, head_dim).transpose(0, 1)
        sinks = 4 + 3 * self._normal(heads).float() if has_sinks else None

        table, results, scores = share(table, prefixes), [], []
        for kernels, skip in ((self.kernels, skipped_pages), (REFERENCE, 0)):
            caches = self._allocate(kernels, skip + pages, kv_heads, head_dim)
            used = [
                cache[skip:].fill_(FP8_NAN if self.fp8_cache else torch.nan) for cache in caches
            ]
            kernels.write_kv(key, value, *caches, slot_mapping + skip * PAGE_SIZE)
            layout = ((table + skip).int(), starts_of(fed), context)
            scores.append(torch.zeros((skip + pages) * scored, heads, device=self.device))
            noted = PageScores(scores[-1], fed.new_ones(())) if scored else None
            output = kernels.paged_attention(
                query, *caches, *layout, head_dim**-0.5, window, softcap, sinks, None, mask, noted
            )
            results.append((used, output))
        (stored, output), (expected_stored, expected) = results
        assert_close(stored, expected_stored, rtol=0, atol=0, equal_nan=True)
        tolerance = TOLERANCE[self.dtype]
        assert_close(output, expected, rtol=tolerance, atol=tolerance)
        if scored:
            found, expected = scores[0][skipped_pages:], scores[1]
            alone = table[owned].bincount(minlength=pages) == 1
            assert_close(found[alone], expected[alone], rtol=tolerance, atol=tolerance)
            assert torch.equal(found.any(1), expected.any(1)), "a page has no scores"

    def attention_paths(
        self,
        heads: int,
        kv_heads: int,
        head_dim: int,
        window: int = 0,
        softcap: float = 0.0,
        has_sinks: bool = False,
        mask: Mask = Mask.CAUSAL,
        slots: int = 0,
        scored: bool = False,
    ) -> None:
        """Check split, unsplit and prefill tiles. Idle slots pad the batch to `slots`."""
        # Decodes with and without split-KV, drafts past the sliding window, and a prompt chunk.
        few = [(1, 1), (1, 600), (0, 7), (1, 70), (5, 200 + min(window, 8192)), (140, 270)]
        for requests in (few, few + [(33, 40)] * -(-PREFILL_PROGRAMS // kv_heads)):
            requests = requests + [(0, 0)] * (slots - len(requests))
            features = (window, softcap, 0, has_sinks, mask, (), scored)
            self.attention(heads, kv_heads, head_dim, requests, *features)

    def shared_prefixes(
        self, heads: int, kv_heads: int, head_dim: int, slots: int = 0, **features: Any
    ) -> None:
        """Check groups with drafts and idle slots, one inside another, beside a slot alone."""
        requests = [(1 + slot % 3 * 2, 560 + 9 * slot) for slot in range(18)] + [(0, 560), (1, 300)]
        prefixes = [(range(19), 17), (range(0, 19, 2), 33)]
        requests += [(0, 0)] * (slots - len(requests))
        self.attention(heads, kv_heads, head_dim, requests, prefixes=prefixes, **features)

    def attention_launcher(
        self,
        heads: int,
        kv_heads: int,
        head_dim: int,
        requests: Sequence[tuple[int, int]],
        window: int = 0,
        softcap: float = 0.0,
        has_sinks: bool = False,
        mask: Mask = Mask.CAUSAL,
        prefixes: Prefixes = (),
        scored: bool = False,  # the kernel that can note scores, in a step that wants none
    ) -> Callable[[], Tensor]:
        """Return a function for timing attention on these requests, with scattered pages."""
        fed, context = torch.tensor(requests, dtype=torch.int32).T.contiguous()
        owned = torch.arange(0, int(context.max()), PAGE_SIZE) < context[:, None]
        table, pages = torch.zeros_like(owned, dtype=torch.int32), int(owned.sum())
        table[owned] = torch.randperm(pages, generator=self.generator).int()
        caches = self._allocate(self.kernels, pages, kv_heads, head_dim)
        # Use random values: zeros draw less power, so the GPU would run at a higher clock.
        for cache in caches:
            cache.random_(0x40) if self.fp8_cache else cache.normal_()
        query = torch.randn(int(fed.sum()), heads, head_dim, dtype=self.dtype, device=self.device)
        layout = [
            tensor.to(self.device) for tensor in (share(table, prefixes), starts_of(fed), context)
        ]
        sinks = torch.zeros(heads, device=self.device) if has_sinks else None
        scores = torch.zeros((pages * scored, heads), device=self.device)
        noted = PageScores(scores, layout[2].new_zeros(())) if scored else None
        settings = (head_dim**-0.5, window, softcap, sinks, None, mask, noted)
        return partial(self.kernels.paged_attention, query, *caches, *layout, *settings)
