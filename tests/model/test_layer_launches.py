"""What a layer with experts or FP8 launches on a GPU, beside a dense one in bfloat16."""

from functools import cache
from types import SimpleNamespace

import pytest
import torch

from batchgen.model.attention import Batch
from batchgen.model.experts import Experts
from batchgen.model.fused.decoder import rotation
from batchgen.model.linear import Projection
from batchgen_kernels import triton_kernels
from checkpoints import EXPERTS
from launches import record_launches
from meta_steps import META, meta_model, meta_weights
from random_models import TINY

SHAPE = TINY | {"hidden_size": 256, "intermediate_size": 256, "head_dim": 64, "vocab_size": 512}
STORED = {"mxfp4": {"quantization_config": {"quant_method": "mxfp4"}}}


def with_block_scales(matrix):
    *stack, outputs, inputs = matrix.weight.shape
    return matrix._replace(scale=matrix.scale.new_empty((*stack, outputs // 64, inputs // 64)))


def meta_batch(tokens, slots):
    def empty(*shape, dtype=torch.int32):
        return torch.empty(shape, dtype=dtype, device=META)

    positions = empty(tokens, dtype=torch.int64)
    tables = [empty(slots, 16)]
    return Batch(empty(tokens), positions, [positions], tables, empty(slots + 1), empty(slots), {})


@cache
def layer_launches(chip, name, weights):
    """The difference between passes of models with three layers and with two."""
    counts = []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("batchgen_kernels.chips.chip_name", lambda: chip)
        for layers in (2, 3):
            shape = SHAPE | EXPERTS.get(name, {}) | STORED.get(weights, {})
            fp8 = weights in ("rows", "blocks")
            module = meta_weights(name, shape | {"num_hidden_layers": layers}, fp8=fp8)
            for child in module.model.modules() if weights == "blocks" else ():
                if isinstance(child, Projection):
                    child.scale = with_block_scales(child.matrix).scale
                elif isinstance(child, Experts):
                    child.matrices = tuple(map(with_block_scales, child.matrices))
            with record_launches() as names:
                model = meta_model(module)
                model.cache.allocate(100, slots=1)
                batch = meta_batch(tokens=256, slots=64)
                names.clear()
                model.head(model.body(batch)[0])
            counts.append(len(names))
    return counts[1] - counts[0]


@pytest.mark.parametrize(
    ("chip", "name", "weights", "more"),
    [
        # The router's matmul, the choice and the grouping.
        *(("gfx942", name, "plain", 3) for name in EXPERTS),
        ("gfx942", "gpt_oss", "mxfp4", 3),
        # Quantising attention's output, on a chip that computes in FP8.
        *(("gfx942", "llama", scales, 1) for scales in ("rows", "blocks")),
        *(("gfx942", name, scales, 4) for name in EXPERTS for scales in ("rows", "blocks")),
        ("gfx90a", "llama", "rows", 0),
        ("gfx90a", "mixtral", "rows", 3),
        ("gfx90a", "qwen3_moe", "blocks", 3),
        ("gfx90a", "gpt_oss", "mxfp4", 3),
    ],
)
def test_experts_and_fp8_add_at_most_four_launches_to_a_layer(chip, name, weights, more):
    dense = layer_launches(chip, "llama", "plain")
    assert dense >= 9
    assert layer_launches(chip, name, weights) == dense + more


def test_the_rotary_table_is_one_launch():
    rotary = SimpleNamespace(inv_freq=torch.empty(64, device=META), attention_scaling=1.25)
    positions = torch.empty(256, dtype=torch.int64, device=META)
    with record_launches() as names:
        rotation(rotary, positions, triton_kernels())
    assert len(names) == 1
