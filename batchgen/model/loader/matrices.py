"""Reads a rank's shard of a matrix, from plain, FP8 or MXFP4 weights."""

import math
from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor

from batchgen.distributed.sharding import ALL, WeightShard
from batchgen.errors import Refusal
from batchgen.model.linear import combine
from batchgen.model.loader.formats import fp8_blocks
from batchgen.model.loader.tensors import SCALE_ENDINGS, RandomTensors, Tensors
from batchgen_kernels import fp8, mxfp4
from batchgen_kernels.matmul import Matrix

LEAST_GROUP = 32  # the fewest inputs per scale that the GPUs' FP8 matmuls can use
# Gate, up and down: Mixtral's names, and Qwen's.
EXPERT_NAMES = (("w1", "w3", "w2"), ("gate_proj", "up_proj", "down_proj"))
# These are stored in float32, and 16 bits would change a decay or the choice of an expert.
IN_FLOAT32 = ("linear_attn.A_log", "linear_attn.dt_bias", "gate.e_score_correction_bias")
# Random 4-bit numbers times 2**-7 have about the spread of the other random weights.
RANDOM_EXPONENT = mxfp4.EXPONENT_BIAS - 7


class MatrixReader:
    """Copies shards of a checkpoint's weights to `device`, in the format that the kernels use.

    FP8 weights become `fp8_dtype`. With `quantize`, plain linear and expert weights do too.
    """

    def __init__(
        self,
        tensors: Tensors,
        device: torch.device,
        dtype: torch.dtype,
        fp8_dtype: torch.dtype,
        quantize: bool,
    ) -> None:
        self._tensors, self.device, self._dtype = tensors, device, dtype
        self._fp8_dtype, self._quantize = fp8_dtype, quantize

    def has(self, name: str) -> bool:
        return name in self._tensors

    def plain(self, name: str, shape: tuple[int, ...], part: tuple[slice, ...] = ()) -> Tensor:
        """Read the slices `part` of an unquantised tensor, usually in the model's dtype."""
        tensor = self._tensors.read(name, *shape)
        if tensor.element_size() == 1:
            raise Refusal(f"{name} is in {tensor.dtype}, and only a layer's matrices may be.")
        return self._copy(tensor[part], torch.float32 if name.endswith(IN_FLOAT32) else self._dtype)

    def linear(
        self,
        name: str,
        shape: tuple[int, ...],
        has_bias: bool,
        shard: WeightShard,
        may_quantize: bool = True,
    ) -> Matrix:
        weight = self._tensors.read(f"{name}.weight", *shape)
        bias = self._tensors.read(f"{name}.bias", shape[0]) if has_bias else None
        scales = [key for end in SCALE_ENDINGS if (key := f"{name}.weight{end}") in self._tensors]
        scale = self._tensors.read(scales[0]) if scales else None
        whole = Matrix(weight, scale, bias)
        parts = [
            self._load_shard(name, whole, shard._replace(rows=rows), may_quantize=may_quantize)
            for rows in (shard.rows, *shard.more_rows)
        ]
        return combine(parts, torch.cat) if shard.more_rows else parts[0]

    def experts(
        self, name: str, sizes: tuple[int, int, int], own: slice, gpt_oss: bool
    ) -> tuple[Matrix, Matrix]:
        """Read the stacked gate_up and down matrices, for the intermediate features `own`.

        `sizes` is (number of experts, hidden size, intermediate size).
        """
        (experts, width, inner), gate, down = sizes, WeightShard(own), WeightShard(columns=own)
        if f"{name}.down_proj" in self._tensors or f"{name}.down_proj_blocks" in self._tensors:
            up = WeightShard(slice(inner + own.start, inner + own.stop))
            if gpt_oss:
                gate, up = (
                    WeightShard(slice(2 * own.start + i, 2 * own.stop, 2)) for i in range(2)
                )
            firsts = self._stacked(f"{name}.gate_up_proj", (experts, 2 * inner, width), gpt_oss)
            seconds = self._stacked(f"{name}.down_proj", (experts, width, inner), gpt_oss)
            halves = [[load(gate), load(up)] for load in firsts]
            downs = [load(down) for load in seconds]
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

    def can_pack(self, name: str) -> bool:
        """Whether the experts of a model that is stored in MXFP4 may stay so."""
        is_random = isinstance(self._tensors, RandomTensors)
        return not self._quantize and (is_random or f"{name}.down_proj_blocks" in self._tensors)

    def packed_experts(
        self, name: str, sizes: tuple[int, int, int], own: slice
    ) -> tuple[Matrix, Matrix]:
        """Like `experts`, but keeps gpt-oss's weights in MXFP4. `own` counts MXFP4 blocks.

        Blocks past the end of the intermediate size are filled with zeros, which add nothing.
        """
        (experts, width, inner), block = sizes, mxfp4.BLOCK
        count, gate_up, down = own.stop - own.start, f"{name}.gate_up_proj", f"{name}.down_proj"

        def gate_above_up(rows: Tensor, dtype: torch.dtype) -> Tensor:  # stored interleaved
            halves = rows[:, 2 * block * own.start : 2 * block * own.stop].to(self.device, dtype)
            result = halves.new_zeros((experts, 2, count * block, *rows.shape[2:]))
            for half in range(2):
                result[:, half, : halves.shape[1] // 2] = halves[:, half::2]
            return result.flatten(1, 2)

        def own_blocks(blocks: Tensor) -> Tensor:
            part = blocks[:, :, own]
            result = part.new_zeros((experts, width, count, *part.shape[3:]), device=self.device)
            result[:, :, : part.shape[2]] = part
            return result

        parts = self._read_mxfp4(gate_up, (experts, 2 * inner, width))
        pairs, exponents = (gate_above_up(part, torch.uint8) for part in parts)
        bias = self._tensors.read(f"{gate_up}_bias", experts, 2 * inner)
        first = Matrix(pairs.flatten(2), exponents, gate_above_up(bias, self._dtype))
        pairs, exponents = map(own_blocks, self._read_mxfp4(down, (experts, width, inner)))
        # A row-parallel layer's outputs are all-reduced, so only rank 0 adds the bias.
        bias = self.plain(f"{down}_bias", (experts, width)) * (not own.start)
        return first, Matrix(pairs.flatten(2), exponents, bias)

    def _stacked(
        self, name: str, shape: tuple[int, int, int], gpt_oss: bool
    ) -> Iterator[Callable[[WeightShard], Matrix]]:
        """For each expert in a tensor that stacks them all, yield a function to load a shard."""
        (experts, outputs, inputs), read = shape, self._tensors.read
        biases = read(f"{name}_bias", experts, outputs) if gpt_oss else [None] * experts
        scales = read(f"{name}_scale_inv") if f"{name}_scale_inv" in self._tensors else None
        weights: Iterator[Tensor]
        if from_fp4 := f"{name}_blocks" in self._tensors:
            weights = (
                mxfp4.decode(pairs.to(self.device).flatten(1), exponents.to(self.device))
                for pairs, exponents in zip(*self._read_mxfp4(name, shape), strict=True)
            )
        else:
            stored = read(name, experts, inputs, outputs).mT if gpt_oss else read(name, *shape)
            weights = iter(stored)
        for expert, weight in enumerate(weights):
            scale = None if scales is None else scales[expert]
            yield partial(
                self._load_shard, name, Matrix(weight, scale, biases[expert]), from_fp4=from_fp4
            )

    def _read_mxfp4(
        self, name: str, shape: tuple[int, int, int]
    ) -> tuple[Tensor, Tensor]:  # [experts, outputs, blocks, 16] and [experts, outputs, blocks]
        blocks = (*shape[:2], shape[2] // mxfp4.BLOCK)
        pairs = self._tensors.read(f"{name}_blocks", *blocks, mxfp4.BLOCK // 2)
        if isinstance(self._tensors, RandomTensors):
            # The lowest byte of a random float is a random byte.
            pairs = pairs.view(torch.uint8)[..., :: pairs.itemsize]
            return pairs, pairs.new_full(blocks, RANDOM_EXPONENT)
        exponents = self._tensors.read(f"{name}_scales", *blocks)
        if pairs.dtype != torch.uint8 or exponents.dtype != torch.uint8:
            raise Refusal(f"The blocks and scales of {name} are not bytes, as MXFP4's must be.")
        return pairs, exponents

    def _load_shard(
        self,
        name: str,
        whole: Matrix,
        shard: WeightShard,
        from_fp4: bool = False,
        may_quantize: bool = True,
    ) -> Matrix:
        weight, bias = whole.weight[shard.rows, shard.columns], None
        if whole.bias is not None:
            # A row-parallel layer's outputs are all-reduced, so only rank 0 adds the bias.
            bias = self._copy(whole.bias[shard.rows], self._dtype) * (not shard.columns.start)
        if weight.element_size() > 1:
            if not (self._quantize and may_quantize):
                return Matrix(self._copy(weight, self._dtype), None, bias)
            # Quantise whole rows, so that their scales don't depend on the number of ranks.
            rows = whole.weight[shard.rows].to(self.device)
            bits, scale = fp8.quantize(rows, power_of_two=from_fp4)
            bits = bits[:, shard.columns].contiguous()
        elif weight.dtype == torch.float8_e4m3fn and whole.scale is not None:
            bits = fp8.clean(self._copy(weight.view(torch.uint8), torch.uint8))
            scale = self._copy(
                _shard_scale(name, whole.scale, whole.weight.shape, shard), torch.float32
            )
        else:
            raise Refusal(f"{name} is in {weight.dtype}, not in float8_e4m3fn with a scale.")
        return Matrix(*fp8.reinterpret(bits, scale, self._fp8_dtype), bias)

    def _copy(self, tensor: Tensor, dtype: torch.dtype) -> Tensor:
        """Copy to the device. The result never shares memory with the mapped file."""
        return tensor.to(self.device, dtype, copy=True, memory_format=torch.contiguous_format)


def _shard_scale(name: str, scale: Tensor, shape: torch.Size, shard: WeightShard) -> Tensor:
    """Convert a per-tensor, per-row or per-block FP8 scale to a grid of blocks for the shard.

    The blocks are all of one size: the largest that fits the borders of both the stored blocks and
    the shard. A scale that is constant along a row becomes one per row, as BLAS libraries want.
    """
    blocks, height, width = fp8_blocks(name, scale, shape)
    owners = torch.arange(shape[0])[shard.rows] // height
    if blocks.shape[1] == 1:
        return blocks[owners]
    borders = owners.diff().nonzero().flatten() + 1
    rows = blocks[owners[:: math.gcd(height, len(owners), *borders.tolist())]]
    start, stop, _ = shard.columns.indices(shape[1])
    if (group := math.gcd(width, start, stop)) < LEAST_GROUP:
        advice = "" if shard.columns == ALL else " Use a lower -tp."
        raise Refusal(f"The FP8 blocks of {name} leave only {group} inputs to a scale.{advice}")
    return rows[:, torch.arange(start, stop, group) // width]
