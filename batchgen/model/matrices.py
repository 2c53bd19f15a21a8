"""Reads a rank's share of a matrix, from plain, FP8 or MXFP4 weights."""

import math
from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor

from batchgen.errors import Refusal
from batchgen.model.linear import combine
from batchgen.model.sharing import ALL, Cut
from batchgen.model.tensors import Tensors
from batchgen_kernels import fp8
from batchgen_kernels.products import Matrix

# In spite of its name, the second also multiplies.
SCALE_NAMES = ("weight_scale", "weight_scale_inv")
LEAST_GROUP = 32  # inputs under one scale, for the chips' FP8 products
# Gate, up and down: Mixtral's names, and Qwen's.
EXPERT_NAMES = (("w1", "w3", "w2"), ("gate_proj", "up_proj", "down_proj"))
FP4_SIZES, FP4_BLOCK = (0, 0.5, 1, 1.5, 2, 3, 4, 6), 32


class MatrixReader:
    """`fp8_dtype` is what FP8 weights become. With `quantize`, plain ones become that too."""

    def __init__(
        self,
        tensors: Tensors,
        device: torch.device,
        dtype: torch.dtype,
        fp8_dtype: torch.dtype,
        quantize: bool,
    ) -> None:
        self._tensors, self._device, self._dtype = tensors, device, dtype
        self._fp8_dtype, self._quantize = fp8_dtype, quantize

    def plain(self, name: str, shape: tuple[int, ...], part: tuple[slice, ...] = ()) -> Tensor:
        tensor = self._tensors.read(name, *shape)
        if tensor.element_size() == 1:
            raise Refusal(f"{name} is in {tensor.dtype}, and only a layer's matrices may be.")
        return self._copy(tensor[part], self._dtype)

    def linear(self, name: str, shape: tuple[int, ...], has_bias: bool, cut: Cut) -> Matrix:
        weight = self._tensors.read(f"{name}.weight", *shape)
        bias = self._tensors.read(f"{name}.bias", shape[0]) if has_bias else None
        scales = [f"{name}.{kind}" for kind in SCALE_NAMES if f"{name}.{kind}" in self._tensors]
        scale = self._tensors.read(scales[0]) if scales else None
        return self._take(name, Matrix(weight, scale, bias), cut)

    def experts(
        self, name: str, sizes: tuple[int, int, int], own: slice, gpt_oss: bool
    ) -> tuple[Matrix, Matrix]:
        """Gate above up, and down. `sizes` are the experts, the model's width and an expert's."""
        (experts, width, inner), gate, down = sizes, Cut(own), Cut(columns=own)
        if f"{name}.down_proj" in self._tensors or f"{name}.down_proj_blocks" in self._tensors:
            up = Cut(slice(inner + own.start, inner + own.stop))
            if gpt_oss:
                gate, up = (Cut(slice(2 * own.start + i, 2 * own.stop, 2)) for i in range(2))
            firsts = self._stacked(f"{name}.gate_up_proj", (experts, 2 * inner, width), gpt_oss)
            seconds = self._stacked(f"{name}.down_proj", (experts, width, inner), gpt_oss)
            halves = [[take(gate), take(up)] for take in firsts]
            downs = [take(down) for take in seconds]
        else:
            *first, second = EXPERT_NAMES[f"{name}.0.w1.weight" not in self._tensors]
            names = [f"{name}.{expert}" for expert in range(experts)]
            halves = [
                [self.linear(f"{n}.{half}", (inner, width), False, gate) for half in first]
                for n in names
            ]
            downs = [self.linear(f"{n}.{second}", (width, inner), False, down) for n in names]
        halves.reverse()
        gate_ups = [combine(halves.pop(), torch.cat) for _ in range(experts)]
        return combine(gate_ups, torch.stack), combine(downs, torch.stack)

    def _stacked(
        self, name: str, shape: tuple[int, int, int], gpt_oss: bool
    ) -> Iterator[Callable[[Cut], Matrix]]:
        """For each expert in a tensor that holds them all, what takes a cut of it."""
        (experts, outputs, inputs), read = shape, self._tensors.read
        biases = read(f"{name}_bias", experts, outputs) if gpt_oss else [None] * experts
        scales = read(f"{name}_scale_inv") if f"{name}_scale_inv" in self._tensors else None
        if from_fp4 := f"{name}_blocks" in self._tensors:
            blocks = (experts, outputs, inputs // FP4_BLOCK)
            packed = (
                read(f"{name}_blocks", *blocks, FP4_BLOCK // 2),
                read(f"{name}_scales", *blocks),
            )
            weights = map(self._unpack_fp4, *packed)
        else:
            weights = iter(
                read(name, experts, inputs, outputs).mT if gpt_oss else read(name, *shape)
            )
        for expert, weight in enumerate(weights):
            scale = None if scales is None else scales[expert]
            yield partial(
                self._take, name, Matrix(weight, scale, biases[expert]), from_fp4=from_fp4
            )

    def _unpack_fp4(
        self,
        blocks: Tensor,  # [outputs, blocks, FP4_BLOCK / 2] uint8: two numbers each, low first
        exponents: Tensor,  # [outputs, blocks] uint8
    ) -> Tensor:  # [outputs, inputs] float32
        sizes, blocks = torch.tensor(FP4_SIZES, device=self._device), blocks.to(self._device)
        codes = torch.stack([blocks & 0xF, blocks >> 4], 3).flatten(2).int()
        factors = torch.exp2(exponents.to(self._device).float() - 127)
        return (torch.cat([sizes, -sizes])[codes] * factors[..., None]).flatten(1)

    def _take(self, name: str, whole: Matrix, cut: Cut, from_fp4: bool = False) -> Matrix:
        weight, bias = whole.weight[cut.rows, cut.columns], None
        if whole.bias is not None:
            # Outputs that are summed need the bias from one rank only.
            bias = self._copy(whole.bias[cut.rows], self._dtype) * (not cut.columns.start)
        if weight.element_size() > 1:
            if not self._quantize:
                return Matrix(self._copy(weight, self._dtype), None, bias)
            # Whole rows, so that their scales don't depend on the number of ranks.
            rows = whole.weight[cut.rows].to(self._device)
            bits, scale = fp8.quantize(rows, power_of_two=from_fp4)
            bits = bits[:, cut.columns].contiguous()
        elif weight.dtype == torch.float8_e4m3fn and whole.scale is not None:
            bits = fp8.clean(self._copy(weight.view(torch.uint8), torch.uint8))
            scale = self._copy(
                _cut_scale(name, whole.scale, whole.weight.shape, cut), torch.float32
            )
        else:
            raise Refusal(f"{name} is in {weight.dtype}, not in float8_e4m3fn with a scale.")
        return Matrix(*fp8.reinterpret(bits, scale, self._fp8_dtype), bias)

    def _copy(self, tensor: Tensor, dtype: torch.dtype) -> Tensor:
        """It never shares memory with the file."""
        return tensor.to(self._device, dtype, copy=True, memory_format=torch.contiguous_format)


def _cut_scale(name: str, scale: Tensor, shape: torch.Size, cut: Cut) -> Tensor:
    """From one for the tensor, for each row or for each block, to [rows, groups of columns]."""
    blocks = scale.float() if scale.dim() == 2 else scale.float().reshape(-1, 1)
    height, width = (
        1 << (-(-length // count) - 1).bit_length()
        for length, count in zip(shape, blocks.shape, strict=True)
    )
    if not scale.is_floating_point() or blocks.shape != (
        -(-shape[0] // height),
        -(-shape[1] // width),
    ):
        raise Refusal(f"The scales of {name}, {list(scale.shape)}, don't fit its {list(shape)}.")
    rows = blocks[torch.arange(shape[0])[cut.rows] // height]
    if blocks.shape[1] == 1:
        return rows
    start, stop, _ = cut.columns.indices(shape[1])
    if (group := math.gcd(width, start, stop)) < LEAST_GROUP:
        advice = "" if cut.columns == ALL else " Use a lower -tp."
        raise Refusal(f"The FP8 blocks of {name} leave only {group} inputs to a scale.{advice}")
    return rows[:, torch.arange(start, stop, group) // width]
