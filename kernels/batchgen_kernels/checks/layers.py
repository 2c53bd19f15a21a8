"""Checks of the fused layers and of expert routing."""

import torch
from torch import Tensor
from torch.testing import assert_close

from batchgen_kernels import REFERENCE, fp8
from batchgen_kernels.attention import PAGE_SIZE
from batchgen_kernels.checks.base import TOLERANCE
from batchgen_kernels.checks.matmuls import MatmulChecks
from batchgen_kernels.layers import GELU, HeadLayout, Sandwich
from batchgen_kernels.matmul import MatmulShape
from batchgen_kernels.routing import Mixture, Routing

# The arguments of `silu_mul`: the defaults, gpt-oss's and Gemma's.
GATES = ((), (7.0, 1.702), GELU)


class LayerChecks(MatmulChecks):
    def layers(
        self, tokens: int, width: int, inner: int, heads: int, kv_heads: int, head_dim: int
    ) -> None:
        """Check the fused layers, with and without a residual update and QK norms."""
        update, weight = self._normal(tokens, width), self._normal(width)
        residual = (3 * self._normal(tokens, 2 * width))[:, width:]
        gate_up = 4 * self._normal(tokens, 2 * inner)
        qkv = self._normal(tokens, heads + 2 * kv_heads, head_dim)
        rotation, norms = self._normal(tokens, head_dim).float() / 2, self._normal(2, head_dim)
        slot_mapping = torch.randperm(tokens * PAGE_SIZE, generator=self.generator)[:tokens]

        results, stored = [], []
        for kernels in (self.kernels, REFERENCE):
            found = [kernels.silu_mul(gate_up, *gate) for gate in GATES]
            for added, weights in ((update, norms), (None, None)):
                caches = self._allocate(kernels, tokens, kv_heads, head_dim)
                inputs = (qkv, rotation, weights, 0.1, *caches, slot_mapping.to(self.device))
                found += [kernels.rotate_and_store(*inputs)]
                found += kernels.add_norm(added, residual, weight, 0.1)
                stored.append([fp8.decode(cache) for cache in caches])
            results.append(found)
        tolerance = TOLERANCE[self.dtype]
        assert_close(*results, rtol=tolerance, atol=tolerance)
        # A key that differs in its last bit may round to the next FP8 value.
        assert_close(stored[:2], stored[2:], rtol=tolerance + self.fp8_cache / 8, atol=tolerance)
        self.rotary_table(tokens, head_dim)

    def head_layout(
        self,
        tokens: int,
        heads: int,
        kv_heads: int,
        head_dim: int,
        rotated: int,
        layout: HeadLayout,
    ) -> None:
        """Check `rotate_and_store` on part of each head. Either number of heads may be 0."""
        all_heads = heads * (1 + layout.gated) + kv_heads * (2 - layout.values_are_keys)
        qkv, rotation = self._normal(tokens, all_heads, head_dim), self._normal(tokens, rotated)
        inputs = (qkv, rotation.float() / 2, self._normal(2, head_dim).float(), 0.1)
        slot_mapping = torch.randperm(tokens * PAGE_SIZE, generator=self.generator)[:tokens]
        queries, stored, tolerance = [], [], TOLERANCE[self.dtype]
        for kernels in (self.kernels, REFERENCE):
            caches = self._allocate(kernels, tokens, kv_heads, head_dim) if kv_heads else ()
            places = (*(caches or (None, None)), slot_mapping.to(self.device), layout)
            queries.append(kernels.rotate_and_store(*inputs, *places))
            stored.append([fp8.decode(cache) for cache in caches])
        assert_close(*queries, rtol=tolerance, atol=tolerance)
        assert_close(*stored, rtol=tolerance + self.fp8_cache / 8, atol=tolerance)

    def gates_and_sandwiches(self, tokens: int, width: int, heads: int, head_dim: int) -> None:
        """Check what Qwen3.5's and Gemma 4's layers have beside Llama's."""
        x, gain = self._normal(tokens, heads, head_dim), self._normal(head_dim)
        gate = 3 * self._normal(tokens, 2 * heads, head_dim)[:, 1::2]
        update, residual = self._normal(2, tokens, width)
        weights, scale = self._normal(2, width), self._normal(1).float()
        results = [
            [
                kernels.gate_heads(x, gate),
                kernels.gate_heads(x, gate, gain, 0.1),
                kernels.soft_cap(9 * update, 3.0),
                kernels.add_norm(update, residual, weights[0].float(), 0.1),
                kernels.add_norm(Sandwich(update, weights[1]), residual, weights[0], 0.1),
                kernels.add_norm(Sandwich(update, None, scale), residual, weights[0], 0.1),
            ]
            for kernels in (self.kernels, REFERENCE)
        ]
        assert_close(*results, rtol=TOLERANCE[self.dtype], atol=TOLERANCE[self.dtype])

    def rotary_table(self, tokens: int, head_dim: int) -> None:
        """Check with positions up to 2**20, which need an accurate sine of large angles."""
        positions = self._integers(0, 2**20, tokens) >> self._integers(0, 16, tokens)
        frequencies = torch.logspace(0, -6, head_dim // 2).to(self.device)
        tables = [k.rotary_table(positions, frequencies, 1.25) for k in (self.kernels, REFERENCE)]
        assert_close(*tables, rtol=0, atol=2e-6)

    def around_matmul(self, shape: MatmulShape, tokens: int) -> None:
        """Check the FP8 quantisation and expert routing kernels that go with such a matmul."""
        narrows = shape.format == "fp8" and self.kernels.fp8_dtype(self.device) != torch.uint8
        if narrows and shape.split:
            self.silu_mul_fp8(tokens, shape.inputs)
        elif narrows:
            self.add_norm_fp8(tokens, shape.inputs)
        if shape.experts and shape.split:
            self.combine(tokens, shape.choices, shape.outputs)
        elif shape.experts:
            self.routing(tokens, shape.experts, shape.choices)

    def add_norm_fp8(self, tokens: int, width: int) -> None:
        residual, weight = 3 * self._normal(tokens, width), self._normal(width)
        tolerance = TOLERANCE[self.dtype]
        for update, keep in ((None, False), (self._normal(tokens, width), True)):
            found, stream = self.kernels.add_norm_fp8(update, residual, weight, 0.1, keep)
            normed, expected = REFERENCE.add_norm(update, residual, weight, 0.1)
            assert_close(stream, expected, rtol=tolerance, atol=tolerance)
            self._assert_quantized(found, normed, power_of_two=False)
            assert_close(found.plain, normed if keep else None, rtol=tolerance, atol=tolerance)

    def silu_mul_fp8(self, tokens: int, inner: int) -> None:
        gate_up = 4 * self._normal(tokens, 2 * inner)
        # In some rows, the last feature decides the scale.
        gate_up[::2, inner - 1 :: inner] = 30
        for gate in GATES:
            found = self.kernels.silu_mul_fp8(gate_up, *gate)
            self._assert_quantized(found, REFERENCE.silu_mul(gate_up, *gate), power_of_two=True)

    def _assert_quantized(self, found: fp8.Quantized, plain: Tensor, power_of_two: bool) -> None:
        """Compare values, not bytes: an error in the last bit may round to the next FP8 value."""
        tolerance, wide = TOLERANCE[self.dtype], plain.float()
        assert found.dtype == self.dtype and not (found.bits == fp8.NEGATIVE_ZERO).any()
        slack = found.scale / fp8.quantize(plain)[1]
        if power_of_two:
            assert (torch.frexp(found.scale).mantissa == 0.5).all(), "a scale is no power of two"
        most = (1 + power_of_two) * (1 + tolerance)
        assert ((1 - tolerance <= slack) & (slack <= most)).all(), "a scale doesn't fit its row"
        # Allow half the spacing of FP8 values, which is never less than 2**-9.
        allowed = wide.abs() * (1 / 16 + tolerance) + found.scale * 2**-10 + tolerance
        error = (fp8.decode(found.bits) * found.scale - wide).abs()
        assert (error <= allowed).all(), f"quantised inputs are off by up to {error.max():.3g}"

    def routing(self, tokens: int, experts: int, choices: int) -> None:
        """Check routing, also with padding tokens, whose logits are NaN, infinite or tied."""
        # These logits are distinct even in bfloat16, so there is only one right choice.
        order = torch.rand((tokens, experts), generator=self.generator).argsort(1)
        logits = ((order - experts // 2) * 2.0 ** (3 - experts.bit_length())).to(self.dtype)
        logits, tolerance = logits.to(self.device), TOLERANCE[self.dtype]
        # The sigmoids differ by less than 1, so this bias alone decides the choice.
        bias = torch.randperm(experts, generator=self.generator).float().to(self.device)
        scales = 1 + bias / experts
        for options in (
            (False, None, bias),
            (True, scales, bias),
            (True, scales),
            (False,),
            (True,),
        ):
            routing, shares = self.kernels.choose_experts(logits, choices, *options)
            expected = REFERENCE.choose_experts(logits, choices, *options)
            assert_close(routing, expected[0])
            assert_close(shares, expected[1], rtol=tolerance, atol=0)

        for i, value in enumerate((torch.nan, torch.inf, -torch.inf, 0)):
            logits[2 * i + 1 :: 8] = value
        logits[1::16, ::3] = 0
        padded, padded_shares = self.kernels.choose_experts(logits, choices, True)
        chosen = _chosen(padded, choices)
        assert (chosen.sort(1).values.diff(dim=1) > 0).all(), "a token has an expert twice"
        assert_close(chosen[::2], _chosen(routing, choices)[::2])
        assert_close(padded_shares[::2], shares[::2], rtol=0, atol=0)

    def combine(self, tokens: int, choices: int, width: int) -> None:
        """Check the weighted sum of expert outputs, alone and fused into the norms."""
        shares = self._normal(tokens, choices).softmax(1)
        shared = (self._normal(tokens, width), self._normal(tokens, 1))
        for extras in (shared, shared[:1], ()):
            mixture = Mixture(self._normal(tokens, choices, width), shares, *extras)
            operands = (mixture, self._normal(tokens, width), self._normal(width), 0.1)
            kernels = (self.kernels, REFERENCE)
            results = [(k.combine(mixture), k.add_norm(*operands)) for k in kernels]
            assert_close(*results, rtol=TOLERANCE[self.dtype], atol=TOLERANCE[self.dtype])
        found, _ = self.kernels.add_norm_fp8(*operands, False)
        self._assert_quantized(found, results[0][1][0], power_of_two=False)


def _chosen(routing: Routing, choices: int) -> Tensor:  # [tokens, choices]
    """Assert that the routing lists every pair once, and return each pair's expert."""
    order, starts = routing
    pairs = torch.arange(len(order), device=order.device)
    assert_close(order.sort().values, pairs)
    assert starts[0] == 0 and starts[-1] == len(order) and (starts.diff() >= 0).all()
    experts = torch.searchsorted(starts.long(), pairs, right=True) - 1
    return experts[order.argsort()].view(-1, choices)
