"""Compare a set of kernels with the twins on random inputs. A mismatch is an AssertionError."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.testing import assert_close

from batchgen_kernels import TWINS, Kernels, fp8
from batchgen_kernels.acceptance import Sequences
from batchgen_kernels.kv_cache import PAGE_SIZE
from batchgen_kernels.ngrams import KINDS
from batchgen_kernels.products import Matrix, route
from batchgen_kernels.shaping import WORD_BITS, Penalties
from batchgen_kernels.verification import SamplingTable

TOLERANCE = {torch.float32: 2e-5, torch.float16: 3e-3, torch.bfloat16: 2e-2}
FP8_NAN = 0x7F
# A chip's FP8 products may add in less than float32.
FP8_TOLERANCE = 2e-2


@dataclass
class Checks:
    kernels: Kernels
    device: torch.device
    dtype: torch.dtype
    fp8_cache: bool = False
    generator: torch.Generator = field(default_factory=lambda: torch.Generator().manual_seed(0))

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
            layout = ((table + skip).int(), _starts(fed), context)
            output = kernels.paged_attention(
                query, *caches, *layout, head_dim**-0.5, window, softcap, sinks
            )
            results.append((used, output))
        (stored, output), (expected_stored, expected) = results
        assert_close(stored, expected_stored, rtol=0, atol=0, equal_nan=True)
        assert_close(output, expected, rtol=TOLERANCE[self.dtype], atol=TOLERANCE[self.dtype])

    def sampling(self, rows: int, vocab: int) -> None:
        """Check greedy rows and every mix of cuts. One row in 200 may flip on rounding."""
        logits = (3 * self._normal(rows, vocab + 16))[:, :vocab]
        logits[0, vocab // 2] = torch.nan
        logits[1::5, 3:] = -torch.inf
        slots = torch.arange(rows, device=self.device).flip(0)

        def cycle(values: list[float], period: int) -> Tensor:
            return torch.tensor(values, device=self.device)[slots // period % len(values)]

        table = SamplingTable(
            key=self._integers(-(2**63), 2**63 - 1, rows),
            temperature=cycle([0.0, 0.7, 1.0, 1.6], 1),
            top_k=cycle([0, 20, vocab + 1], 1).int(),
            top_p=cycle([1.0, 0.9], 4),
            min_p=cycle([0.0, 0.05], 8),
        )
        inputs = (logits, slots, self._integers(0, 5000, rows), table)
        wrong = int((self.kernels.sample(*inputs) != TWINS.sample(*inputs)).sum())
        if wrong > rows // 200:
            raise AssertionError(f"sampling differs from its twin in {wrong} of {rows} rows")

    def shaping(self, rows: int, vocab: int, width: int) -> None:
        """Check each penalty alone and all at once, on tokens that repeat, and then a mask."""
        logits = (3 * self._normal(rows, vocab + 16))[:, :vocab]
        tokens = (vocab - 1 - self._integers(0, min(vocab, width // 2), 3, width)).int()
        starts, ends = self._integers(0, width + 1, 2, rows).sort(0).values
        inputs = (logits, tokens, self._integers(0, 3, rows), starts, ends)
        for numbers in ((1.3, 0, 0), (1, 0.5, 0), (1, 0, -0.3), (0.8, 1.5, 0.1)):
            assert_close(*(k.penalize(*inputs, Penalties(*numbers)) for k in (self.kernels, TWINS)))

        allowed = self._integers(-(2**31), 2**31, rows + 1, vocab // WORD_BITS + 2).int()
        allowed[:, 1::3], allowed[:, 2::3] = -1, 0
        expected = logits.clone()
        TWINS.restrict(expected, allowed)
        self.kernels.restrict(logits, allowed)
        assert_close(logits, expected, rtol=0, atol=0)

    def acceptance(self, slots: int, most: int) -> None:
        """Check with mostly right drafts, frequent end tokens and near limits."""
        rows = self._integers(0, most + 1, slots)
        length = self._integers(1, 20, slots).int()
        limit = length + self._integers(1, most + 3, slots).int()
        tokens = self._integers(0, 12, slots, 24 + most).int()
        steps = torch.arange(most, device=self.device)
        drafts = tokens.gather(1, length[:, None] + steps)
        sampled = (drafts + (self._integers(0, 6, slots, most) == 0))[steps < rows[:, None]]
        sampled = torch.cat([sampled, sampled.new_zeros(1)])
        ends = sampled.new_tensor([-1, 3, 7])

        results = []
        for kernels in (self.kernels, TWINS):
            state = Sequences(tokens.clone(), length.clone(), length + 2, limit.clone())
            results.append((kernels.accept(sampled, _starts(rows), ends, state, most), *state))
        assert_close(*results)

    def lookup(self, slots: int, width: int, count: int) -> None:
        """Check on slots with 1 to `slots` different tokens, so matches have every length."""
        variety = torch.arange(1, slots + 1, device=self.device)[:, None]
        tokens = (self._integers(0, 2**20, slots, width) % variety).int()
        length = self._integers(0, width + 1, slots).int()
        length[-3:] = length.new_tensor([0, 1, width])
        assert_close(*(k.lookup(tokens, length, count) for k in (self.kernels, TWINS)))

    def ngram_table(self, slots: int, length: int, count: int) -> None:
        """Check learning, a few tokens a step, and then drafting from a table that has learned."""
        noise = self._integers(0, 3, slots, length) * (self._integers(0, 6, slots, length) == 0)
        # No two slots share a token, so their updates race only where two hashes collide.
        first = 8 * torch.arange(slots, device=self.device)[:, None]
        tokens = (first + torch.arange(length, device=self.device) % 5 + noise).int()
        tables = [tokens.new_zeros(2**22, dtype=torch.int64) for _ in range(2)]
        # Other contexts hold every second entry.
        tables[0][::2] = tables[1][::2] = 1 << 32 | 2 << 4
        known = torch.ones_like(tokens[:, 0])
        while (known < length).any():
            counts = torch.minimum(self._integers(0, count + 2, slots).int(), length - known)
            known += counts
            for kernels, table in zip((self.kernels, TWINS), tables, strict=True):
                kernels.learn(table, tokens, known, counts)
        wrong, used = int((tables[0] != tables[1]).sum()), int((tables[1] >> 32 > 1).sum())
        if wrong > used // 200:
            raise AssertionError(f"the table differs from its twin in {wrong} of {used} entries")

        known = self._integers(0, length + 1, slots).int()
        known[0] = 0
        copied, match = TWINS.lookup(tokens, known, count)
        chance = torch.rand(KINDS, generator=self.generator).to(self.device)
        for table in (tables[1], tables[1][:1]):
            inputs = (table, tokens, known, copied, match, chance)
            assert_close(self.kernels.guess(*inputs), TWINS.guess(*inputs))

    def layers(
        self, tokens: int, width: int, inner: int, heads: int, kv_heads: int, head_dim: int
    ) -> None:
        """Check the fused layers, with and without an update and the heads' norms."""
        update, weight = self._normal(tokens, width), self._normal(width)
        residual = (3 * self._normal(tokens, 2 * width))[:, width:]
        gate_up = 4 * self._normal(tokens, 2 * inner)
        qkv = self._normal(tokens, heads + 2 * kv_heads, head_dim)
        rotation, norms = self._normal(tokens, head_dim).float() / 2, self._normal(2, head_dim)
        cells = torch.randperm(tokens * PAGE_SIZE, generator=self.generator)[:tokens]

        results, stored = [], []
        for kernels in (self.kernels, TWINS):
            found = [kernels.silu_mul(gate_up), kernels.silu_mul(gate_up, 7.0, 1.702)]
            for added, weights in ((update, norms), (None, None)):
                caches = self._allocate(kernels, tokens, kv_heads, head_dim)
                inputs = (qkv, rotation, weights, 0.1, *caches, cells.to(self.device))
                found += [kernels.rotate_and_store(*inputs)]
                found += kernels.add_norm(added, residual, weight, 0.1)
                stored.append([fp8.decode(cache) for cache in caches])
            results.append(found)
        tolerance = TOLERANCE[self.dtype]
        assert_close(*results, rtol=tolerance, atol=tolerance)
        # A key that differs in its last place may round to the next FP8 number.
        assert_close(stored[:2], stored[2:], rtol=tolerance + self.fp8_cache / 8, atol=tolerance)

    def products(
        self, tokens: int, outputs: int, inputs: int, groups: int, experts: int = 0
    ) -> None:
        """`groups` is the number of scales in a row of FP8 weights, or 0 for plain weights.

        Each token chooses two experts. The first is always chosen, and the last never.
        """
        stack = (experts,) if experts else ()
        weight, scale = self._normal(*stack, outputs, inputs), None
        if groups:
            spread = 0.5 + self._normal(*stack, outputs, groups).float().abs()
            dtype = self.kernels.fp8_dtype(self.device)
            weight, scale = fp8.reinterpret(fp8.encode(weight), spread / inputs**0.5, dtype)
        else:
            weight /= inputs**0.5
        matrix = Matrix(weight, scale, self._normal(*stack, outputs))
        tolerance = FP8_TOLERANCE if matrix.narrows_inputs else TOLERANCE[self.dtype]
        x, both = self._normal(2 * tokens, inputs), (self.kernels, TWINS)
        chosen = self._integers(1, max(experts - 1, 2), tokens, 2)
        chosen[::2, 0] = chosen[1::2, 1] = 0
        for rows, split in ((x[:tokens], False), (x, True)):
            results = [
                k.expert_product(rows, matrix, route(chosen, experts), split)
                if experts
                else k.product(rows[:tokens], matrix, split)
                for k in both
            ]
            assert_close(*results, rtol=tolerance, atol=tolerance)

    def _allocate(self, kernels: Kernels, *sizes: int) -> tuple[Tensor, Tensor]:
        dtype = torch.uint8 if self.fp8_cache else self.dtype
        return kernels.allocate_kv(*sizes, dtype, self.device)

    def _normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self.generator).to(self.device, self.dtype)

    def _integers(self, low: int, high: int, *shape: int) -> Tensor:
        return torch.randint(low, high, shape, generator=self.generator).to(self.device)


def _starts(counts: Tensor) -> Tensor:
    return torch.nn.functional.pad(counts.cumsum(0), (1, 0)).int()
