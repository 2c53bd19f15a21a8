"""Fills a model with a rank's shard of its weights, one matrix at a time.

The result is still transformers' class, with fewer heads and narrower layers, so its stock
forward pass works on every rank.
"""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from batchgen.distributed.group import Ranks
from batchgen.distributed.sharding import ALL, Sharding
from batchgen.model.experts import EXPERT_TYPES, Experts
from batchgen.model.linear import Projection
from batchgen.model.loader.formats import stored_format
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
    """Load the skeleton `module` in place. The embedding is sharded unless `whole_embedding`."""
    config, sharding = module.config, Sharding(module.config, ranks.rank, ranks.size)
    embedding, head = module.get_input_embeddings(), module.get_output_embeddings()
    names = {child: name for name, child in module.named_modules()}
    tied, saved = head.weight is embedding.weight, module.state_dict().keys()
    # The largest tensors come first, while there is the most room for a copy.
    shape = tuple(embedding.weight.shape)
    columns = ALL if whole_embedding else sharding.span(shape[1])
    _set(embedding, "weight", reader.plain(f"{names[embedding]}.weight", shape, (ALL, columns)))
    if embedding.weight.shape != shape:
        embedding.register_forward_hook(lambda _, inputs, output: ranks.gather(output))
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

    packed = stored_format(config) == "mxfp4" and kernels.packs_mxfp4(embedding.weight.device)
    for child, name in names.items():
        if child is embedding or child is head:
            continue
        if type(child) is nn.Linear:
            shard = sharding.shard(name, child.out_features, child.in_features)
            matrix = reader.linear(name, tuple(child.weight.shape), child.bias is not None, shard)
            join: Callable[[Tensor], Tensor] | None = None if shard.columns == ALL else ranks.sum
            module.set_submodule(
                name, Projection(matrix, kernels, join, sharding.splits_inputs(name))
            )
        elif name.endswith(".experts"):
            if config.model_type not in EXPERT_TYPES or config.hidden_act != "silu":
                raise unsupported(config, "its kind of experts can't be shared or quantised")
            experts, width = child.down_proj.shape[0], config.hidden_size
            inner, gpt_oss = child.down_proj[0].numel() // width, config.model_type == "gpt_oss"
            sizes = (experts, width, inner)
            if packed and reader.can_pack(name):
                matrices = reader.packed_experts(name, sizes, sharding.blocks(inner, mxfp4.BLOCK))
            else:
                matrices = reader.experts(name, sizes, sharding.span(inner), gpt_oss)
            module.set_submodule(name, Experts(*matrices, config, kernels, ranks))
        else:
            for key, weight in list(child.named_parameters(recurse=False)):
                part = (sharding.span(len(weight)),) if key == "sinks" else ()
                _set(child, key, reader.plain(f"{name}.{key}", tuple(weight.shape), part))
            for key, buffer in list(child.named_buffers(recurse=False)):
                if buffer.is_floating_point() and f"{name}.{key}" in saved:
                    buffer.copy_(reader.plain(f"{name}.{key}", tuple(buffer.shape)))
            if hasattr(child, "num_key_value_groups") and ranks.size > 1:
                child.num_key_value_groups = sharding.heads // sharding.kv_heads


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
