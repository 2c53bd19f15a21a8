"""A model's size on one rank: counted from its loaded weights, or predicted from its config."""

from typing import NamedTuple

from torch import nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from batchgen.distributed.sharding import Sharding
from batchgen.engine.cache_layout import CacheSpec
from batchgen.model.cache import KVCache, caches_by_config
from batchgen.model.experts import Experts
from batchgen.model.families import EXPERT_TYPES, experts_per_token
from batchgen.model.linear import Projection
from batchgen.model.loader.formats import is_quantized_on_load, stored_format
from batchgen.settings import Precision
from batchgen_kernels import REFERENCE, mxfp4
from batchgen_kernels.matmul import MatmulShape, Matrix

SCALE_BYTES = 4


class Weights(NamedTuple):
    """The size of one rank's matrices."""

    body: int  # active parameters per token, without the LM head
    head: int  # parameters of the LM head
    dense_bytes: int
    expert_bytes: int
    expert_share: float  # the fraction of a layer's experts that one token uses
    quantizes_inputs: bool  # whether any matmul quantises its inputs to FP8

    @property
    def used(self) -> int:
        return self.body + self.head


def count_weights(module: PreTrainedModel) -> Weights:
    dense = [m.matrix for m in module.modules() if isinstance(m, Projection)]
    dense += [Matrix(m.weight) for m in module.modules() if isinstance(m, nn.Linear | Conv1D)]
    layers = [m for m in module.modules() if isinstance(m, Experts)]
    stacked = [matrix for layer in layers for matrix in layer.matrices]
    fraction = layers[0].active_fraction if layers else 0.0
    head = (
        0
        if module.get_output_embeddings() is None
        else module.get_output_embeddings().weight.numel()
    )
    used = sum(map(_count, dense)) + fraction * sum(map(_count, stacked))
    return Weights(
        body=int(used) - head,
        head=head,
        dense_bytes=sum(map(_bytes, dense)),
        expert_bytes=sum(map(_bytes, stacked)),
        expert_share=fraction,
        quantizes_inputs=any(m.quantizes_inputs for m in dense + stacked),
    )


def _count(matrix: Matrix) -> int:
    return matrix.weight.shape[:-1].numel() * matrix.inputs


def _bytes(matrix: Matrix) -> int:
    """A matrix's size. MXFP4's scales add a sixteenth, and FP8's are too few to count."""
    if matrix.scale is not None and matrix.format == "mxfp4":
        return matrix.weight.nbytes + matrix.scale.nbytes
    return matrix.weight.nbytes


def matmul_shapes(module: nn.Module) -> list[MatmulShape]:
    """List the matmul shapes of a model that runs its stock layers, with nothing merged."""
    shapes: list[MatmulShape] = []
    for child in module.modules():
        if isinstance(child, Projection):
            shapes.append(child.shape)
        elif isinstance(child, nn.Linear | Conv1D):
            weight = child.weight if isinstance(child, nn.Linear) else child.weight.T
            shapes.append(MatmulShape.of(Matrix(weight, None, child.bias)))
    return shapes


class Footprint(NamedTuple):
    weight_bytes: int
    fp8_weights: bool
    used_weights: int  # how many a token is multiplied by
    caches: list[CacheSpec]  # one for each layer


def measure_footprint(
    skeleton: PreTrainedModel,
    ranks: int,
    precision: Precision,
    whole_embedding: bool = False,
    on_gpu: bool = False,
) -> Footprint:
    """The scales of FP8 weights are counted as one for each row. A GPU keeps MXFP4 packed."""
    text, size = skeleton.config.get_text_config(), skeleton.dtype.itemsize
    sharding, weight_bytes, used = Sharding(skeleton.config, 0, ranks), 0, 0.0
    fp8 = precision.fp8_weights or stored_format(skeleton.config) == "fp8"
    packed = on_gpu and not fp8 and stored_format(skeleton.config) == "mxfp4"
    embedding, head = skeleton.get_input_embeddings(), skeleton.get_output_embeddings()

    def matrix_bytes(name: str, rows: int, weights: int, has_bias: bool) -> int:
        narrow = fp8 and is_quantized_on_load(skeleton.config, name)
        return (weights + SCALE_BYTES * rows if narrow else weights * size) + size * rows * has_bias

    for name, child in skeleton.named_modules():
        own = sum(weight.numel() for weight in child.parameters(recurse=False))
        if child is embedding:
            weight_bytes += size * own // (1 if whole_embedding else ranks)
        elif child is head:
            used += (own := -(-head.out_features // ranks) * head.in_features)
            weight_bytes += (
                0
                if head.weight is getattr(embedding, "weight", None) and ranks == 1
                else size * own
            )
        elif type(child) is nn.Linear:
            rows, columns = sharding.shard(name, *child.weight.shape).size(*child.weight.shape)
            weight_bytes += matrix_bytes(name, rows, rows * columns, child.bias is not None)
            used += rows * columns
        elif name.endswith(".experts") and text.model_type in EXPERT_TYPES:
            experts, width = len(child.down_proj), text.hidden_size
            whole, block = child.down_proj[0].numel() // width, mxfp4.BLOCK if packed else 1
            inner = block * sharding.blocks(whole, block).stop
            rows, weights = experts * (2 * inner + width), 3 * experts * inner * width
            if packed:
                weight_bytes += weights // 2 + weights // block + size * rows
            else:
                weight_bytes += matrix_bytes(name, rows, weights, hasattr(child, "down_proj_bias"))
            used += weights * experts_per_token(text) / experts
        else:
            weight_bytes += size * own // (ranks if name.endswith("linear_attn.conv1d") else 1)

    cache = KVCache(caches_by_config(text, ranks, REFERENCE, skeleton.dtype, skeleton.device))
    if precision.fp8_cache:
        cache.use_fp8()
    return Footprint(weight_bytes, fp8, int(used), cache.specs)
