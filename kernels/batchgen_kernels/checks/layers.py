"""Checks of the fused layers and the matmuls."""

import torch
from torch.testing import assert_close

from batchgen_kernels import TWINS, fp8
from batchgen_kernels.checks.base import TOLERANCE, RandomInputs
from batchgen_kernels.kv_cache import PAGE_SIZE
from batchgen_kernels.products import Matrix, route

# A chip's FP8 products may add in less than float32.
FP8_TOLERANCE = 2e-2


class LayerChecks(RandomInputs):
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
