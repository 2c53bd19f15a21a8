"""What a model takes on each rank, from its config alone."""

from typing import NamedTuple

from torch import nn
from transformers import PreTrainedModel

from batchgen.distributed.sharding import Sharding
from batchgen.engine.cache_layout import CacheSpec
from batchgen.model.attention import LayerShape
from batchgen.model.cache import CACHE_KINDS, KVCache, layer_types
from batchgen.model.experts import EXPERT_TYPES
from batchgen.model.loader.formats import stored_format
from batchgen.settings import Precision
from batchgen_kernels import REFERENCE, mxfp4

SCALE_BYTES = 4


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

    def matrix_bytes(rows: int, weights: int, has_bias: bool) -> int:
        return (weights + SCALE_BYTES * rows if fp8 else weights * size) + size * rows * has_bias

    for name, child in skeleton.named_modules():
        own = sum(weight.numel() for weight in child.parameters(recurse=False))
        if child is embedding:
            weight_bytes += size * own // (1 if whole_embedding else ranks)
        elif child is head:
            used += (own := -(-head.out_features // ranks) * head.in_features)
            weight_bytes += 0 if head.weight is embedding.weight and ranks == 1 else size * own
        elif type(child) is nn.Linear:
            rows, columns = child.weight[sharding.shard(name, *child.weight.shape)].shape
            weight_bytes += matrix_bytes(rows, rows * columns, child.bias is not None)
            used += rows * columns
        elif name.endswith(".experts") and text.model_type in EXPERT_TYPES:
            experts, width = len(child.down_proj), text.hidden_size
            whole, block = child.down_proj[0].numel() // width, mxfp4.BLOCK if packed else 1
            inner = block * sharding.blocks(whole, block).stop
            rows, weights = experts * (2 * inner + width), 3 * experts * inner * width
            if packed:
                weight_bytes += weights // 2 + weights // block + size * rows
            else:
                weight_bytes += matrix_bytes(rows, weights, hasattr(child, "down_proj_bias"))
            used += weights * text.num_experts_per_tok / experts
        else:
            weight_bytes += size * own

    head_dim = getattr(text, "head_dim", None) or text.hidden_size // text.num_attention_heads
    window, layers = getattr(text, "sliding_window", None) or 0, []
    for kind in layer_types(skeleton.config):
        sizes = (sharding.heads, sharding.kv_heads, head_dim)
        shape = LayerShape(*sizes, window * (kind == "sliding_attention"))
        layers.append(CACHE_KINDS[kind](shape, REFERENCE, skeleton.dtype, skeleton.device))
    cache = KVCache(layers)
    if precision.fp8_cache:
        cache.use_fp8()
    return Footprint(weight_bytes, fp8, int(used), cache.specs)
