"""Fills a model with a rank's shard of its weights, one matrix at a time.

The result is still transformers' class, with fewer heads and narrower layers, so its stock
forward pass works on every rank.
"""

from collections.abc import Callable, Container
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel

from batchgen.distributed.group import Ranks
from batchgen.distributed.sharding import ALL, Sharding
from batchgen.model.cache import delta_shape
from batchgen.model.experts import Experts
from batchgen.model.families import EXPERT_TYPES, has_usual_activation
from batchgen.model.linear import Projection
from batchgen.model.loader.formats import is_quantized_on_load, stored_format
from batchgen.model.loader.matrices import MatrixReader
from batchgen.model.support import unsupported
from batchgen_kernels import Kernels, mxfp4
from batchgen_kernels.matmul import Matrix


def fill(
    module: PreTrainedModel,
    reader: MatrixReader,
    kernels: Kernels,
    ranks: Ranks,
    whole_embedding: bool,
) -> None:
    """Load the skeleton `module` in place. The embedding is sharded unless `whole_embedding`.

    A drafter's skeleton may lack the embedding and the output layer.
    """
    config, sharding = module.config, Sharding(module.config, ranks.rank, ranks.size)
    embedding, head = module.get_input_embeddings(), module.get_output_embeddings()
    names, saved = (
        {child: name for name, child in module.named_modules()},
        module.state_dict().keys(),
    )
    tied = None not in (embedding, head) and head.weight is embedding.weight
    # The largest tensors come first, while there is the most room for a copy.
    if embedding is not None:
        shape = tuple(embedding.weight.shape)
        part = (ALL, ALL if whole_embedding else sharding.span(shape[1]))
        _set(embedding, "weight", reader.plain(f"{names[embedding]}.weight", shape, part))
        if embedding.weight.shape != shape:
            embedding.register_forward_hook(lambda _, inputs, output: ranks.gather(output))
    if head is not None:
        source = names[embedding if tied and not reader.has(f"{names[head]}.weight") else head]
        if source != names[head] and ranks.size == 1 and head.bias is None:
            matrix = Matrix(embedding.weight.data)
        else:
            matrix = _head(head, source, names[head], reader, sharding, ranks)
            # Many checkpoints store a tied matrix twice.
            comparable = tied and ranks.size == 1 and not matrix.weight.is_meta
            if comparable and torch.equal(matrix.weight, embedding.weight):
                matrix = matrix._replace(weight=embedding.weight.data)
        module.set_submodule(names[head], Projection(matrix, kernels, ranks.gather))

    for child, name in names.items():
        if child is embedding or child is head:
            continue
        if type(child) is nn.Linear:
            shard = sharding.shard(name, child.out_features, child.in_features)
            sizes = (tuple(child.weight.shape), child.bias is not None, shard)
            matrix = reader.linear(name, *sizes, is_quantized_on_load(config, name))
            join: Callable[[Tensor], Tensor] | None = None if shard.columns == ALL else ranks.sum
            module.set_submodule(
                name, Projection(matrix, kernels, join, sharding.splits_inputs(name))
            )
        elif name.endswith(".experts"):
            matrices = _experts(child, name, config, reader, sharding, kernels)
            module.set_submodule(name, Experts(*matrices, config, kernels, ranks))
        else:
            _fill_vectors(child, name, reader, sharding, saved)
            if hasattr(child, "num_key_value_groups") and ranks.size > 1:
                child.num_key_value_groups = sharding.group(f"{name}.")
            if name.endswith(".linear_attn"):
                _narrow_delta_net(child, config, ranks)
    for child in module.modules():
        if not isinstance(child, Projection):
            for key, buffer in child.named_buffers(recurse=False):
                # One that was made empty is on the meta device, and is for its owner to read.
                setattr(child, key, buffer if buffer.is_meta else buffer.to(reader.device))


def _experts(
    child: Any,
    name: str,
    config: PreTrainedConfig,
    reader: MatrixReader,
    sharding: Sharding,
    kernels: Kernels,
) -> tuple[Matrix, Matrix]:
    if config.model_type not in EXPERT_TYPES or not has_usual_activation(config):
        raise unsupported(config, "its kind of experts can't be shared or quantised")
    width = config.get_text_config().hidden_size
    sizes = (len(child.down_proj), width, inner := child.down_proj[0].numel() // width)
    packed = stored_format(config) == "mxfp4" and kernels.packs_mxfp4(reader.device)
    if packed and reader.can_pack(name):
        return reader.packed_experts(name, sizes, sharding.blocks(inner, mxfp4.BLOCK))
    return reader.experts(name, sizes, sharding.span(inner), config.model_type == "gpt_oss")


def _fill_vectors(
    child: nn.Module, name: str, reader: MatrixReader, sharding: Sharding, saved: Container[str]
) -> None:
    """Load a module's own weights, and the buffers among them that are `saved`."""
    for key, weight in list(child.named_parameters(recurse=False)):
        by_head = key == "sinks" or name.endswith(".linear_attn")
        part = (sharding.span(len(weight)),) if by_head else ()
        tensor = reader.plain(f"{name}.{key}", tuple(weight.shape), part)
        if name.endswith(".linear_attn.conv1d"):
            tensor = torch.cat([tensor[rows] for rows in sharding.channels()])
        _set(child, key, tensor)
    for key, buffer in list(child.named_buffers(recurse=False)):
        if buffer.is_floating_point() and f"{name}.{key}" in saved:
            setattr(child, key, reader.plain(f"{name}.{key}", tuple(buffer.shape)).to(buffer.dtype))


def _narrow_delta_net(child: Any, config: PreTrainedConfig, ranks: Ranks) -> None:
    shape = delta_shape(config, ranks.size)
    child.num_k_heads, child.num_v_heads = shape.key_heads, shape.value_heads
    _, child.key_dim, child.value_dim = shape.sections
    child.conv_dim = child.conv1d.groups = sum(shape.sections)


def _head(
    head: nn.Linear, source: str, name: str, reader: MatrixReader, sharding: Sharding, ranks: Ranks
) -> Matrix:
    """Read this rank's vocabulary shard of the LM head, padded with zeros to equal size."""
    own, each = (sharding.span(head.out_features),), -(-head.out_features // ranks.size)

    def padded_shard(key: str, shape: torch.Size) -> Tensor:
        rows = reader.plain(key, tuple(shape), own)
        spare = rows.new_zeros((each - len(rows), *shape[1:]))
        return torch.cat([rows, spare]) if len(spare) else rows

    bias = None if head.bias is None else padded_shard(f"{name}.bias", head.bias.shape)
    return Matrix(padded_shard(f"{source}.weight", head.weight.shape), None, bias)


def _set(module: nn.Module, name: str, tensor: Tensor) -> None:
    setattr(module, name, nn.Parameter(tensor, requires_grad=False))
