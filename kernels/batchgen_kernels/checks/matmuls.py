"""Checks of the matmuls, and random inputs on which to time them."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.testing import assert_close

from batchgen_kernels import REFERENCE, Kernels, fp8, mxfp4
from batchgen_kernels.checks.base import TOLERANCE, RandomInputs
from batchgen_kernels.fp8 import Quantized
from batchgen_kernels.matmul import MatmulShape, Matrix
from batchgen_kernels.routing import route

# A chip's FP8 matmul may accumulate with less precision than float32.
FP8_TOLERANCE = 2e-2
# The root mean square of all finite FP8 numbers, and of all FP4 numbers.
FP8_SPREAD, FP4_SPREAD = 100, 3
# The reference is slow, so only about this many tokens of a larger batch are compared.
COMPARED_TOKENS = 256


class Operands(NamedTuple):
    x: Tensor | Quantized  # [tokens or pairs, inputs]
    matrix: Matrix
    chosen: Tensor | None  # [tokens, choices] int64, for experts
    split: bool

    def bind(self, kernels: Kernels) -> Callable[[], Tensor]:
        x, matrix, chosen, split = self
        if chosen is None:
            return lambda: kernels.matmul(x, matrix, split)
        routing = route(chosen, len(matrix.weight))
        return lambda: kernels.expert_matmul(x, matrix, routing, split)


class MatmulChecks(RandomInputs):
    def matmul(self, shape: MatmulShape, tokens: int) -> None:
        """Check one of a model's matmuls, with the config that this many tokens get."""
        self._compare(self._operands(shape, tokens, skewed=True), tokens)

    def matmul_launcher(self, shape: MatmulShape, tokens: int) -> Callable[[], Tensor]:
        """Return a function for timing the matmul. Each call uses the currently chosen config."""
        operands = self._operands(shape, tokens, skewed=False)
        if isinstance(x := operands.x, Tensor) and operands.matrix.quantizes_inputs:
            operands = operands._replace(x=Quantized(*fp8.quantize(x, shape.split), x.dtype))
        return operands.bind(self.kernels)

    def matmul_by_sizes(
        self, tokens: int, outputs: int, inputs: int, groups: int, experts: int = 0
    ) -> None:
        """`groups` is the number of scales in a row of FP8 weights, or 0 for plain weights."""
        shape = MatmulShape(outputs, inputs, has_bias=True, experts=experts)
        if groups:
            height = next(size for size in (128, 32, 2, 1) if outputs % size == 0)
            block = (height if groups > 1 else 1, inputs // groups)
            shape = shape._replace(format="fp8", block=block)
        for split in (False, True):
            self.matmul(shape._replace(split=split, choices=2 if experts else 1), tokens)

    def _compare(self, operands: Operands, tokens: int) -> None:
        x, matrix, chosen, split = operands
        # An odd stride reaches every row of a tile in turn. The last token is always compared.
        stride = tokens // COMPARED_TOKENS | 1
        some = torch.arange((tokens - 1) % stride, tokens, stride, device=self.device)
        rows = torch.arange(len(x), device=self.device).view(tokens, -1)[some].flatten()
        sample = Operands(x[rows], matrix, None if chosen is None else chosen[some], split)
        found = operands.bind(self.kernels)().unflatten(0, (tokens, -1))[some].flatten(0, 1)
        tolerance = FP8_TOLERANCE if matrix.quantizes_inputs else TOLERANCE[self.dtype]
        assert_close(found, sample.bind(REFERENCE)(), rtol=tolerance, atol=tolerance)

    def _operands(self, shape: MatmulShape, tokens: int, skewed: bool) -> Operands:
        """If `skewed`, every token chooses the first expert, and none the last."""
        # Generate on the device: weights of a real model's size would take seconds on the host.
        seed = int(torch.randint(2**31, (), generator=self.generator))
        random = None if self.device.type == "meta" else torch.Generator(self.device)
        random = random and random.manual_seed(seed)
        chosen = None
        if shape.experts:
            logits = self._empty(torch.float32, tokens, shape.experts).uniform_(generator=random)
            if skewed:
                logits[:, -1], logits[:, 0] = -1, 2
            chosen = logits.topk(shape.choices).indices
            chosen[::2] = chosen[::2].flip(1)
        rows = tokens * (shape.choices if shape.split else 1)
        x = self._empty(self.dtype, rows, shape.inputs).normal_(generator=random)
        return Operands(x, self._matrix(shape, random), chosen, shape.split)

    def _matrix(self, shape: MatmulShape, random: torch.Generator | None) -> Matrix:
        """Return random weights, scaled so that the outputs' standard deviation is about 1."""
        stack, spread = (shape.experts,) if shape.experts else (), shape.inputs**-0.5
        rows = (*stack, shape.outputs)
        bias = self._empty(self.dtype, *rows).normal_(generator=random) if shape.has_bias else None
        if shape.format == "plain":
            weight = self._empty(self.dtype, *rows, shape.inputs)
            return Matrix(weight.normal_(0, spread, generator=random), None, bias)
        if shape.format == "mxfp4":
            pairs = self._empty(torch.uint8, *rows, shape.inputs // 2).random_(generator=random)
            most = mxfp4.EXPONENT_BIAS - int(FP4_SPREAD / spread).bit_length() + 1
            exponents = self._empty(torch.uint8, *rows, shape.inputs // mxfp4.BLOCK)
            exponents.random_(most - 3, most + 1, generator=random)
            return Matrix(pairs, exponents, bias)
        assert shape.block is not None
        bits = self._empty(torch.uint8, *rows, shape.inputs).random_(generator=random)
        for unused in (0x7F, 0xFF, fp8.NEGATIVE_ZERO):
            bits.masked_fill_(bits == unused, 0)
        blocks = (shape.outputs // shape.block[0], shape.inputs // shape.block[1])
        scale = self._empty(torch.float32, *stack, *blocks).uniform_(0.5, 2, generator=random)
        dtype = self.kernels.fp8_dtype(self.device)
        return Matrix(*fp8.reinterpret(bits, scale * spread / FP8_SPREAD, dtype), bias)

    def _empty(self, dtype: torch.dtype, *shape: int) -> Tensor:
        return torch.empty(shape, dtype=dtype, device=self.device)
