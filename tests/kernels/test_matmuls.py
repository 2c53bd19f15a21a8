"""The matmul's candidate configs, compact block scales, and packed MXFP4."""

from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file
from torch.testing import assert_close

from batchgen.distributed.group import SINGLE_RANK
from batchgen.distributed.sharding import Sharding, WeightShard
from batchgen.errors import Refusal
from batchgen.model.checkpoint import Checkpoint
from batchgen.model.experts import Experts
from batchgen.model.linear import combine
from batchgen.model.loader.load import load_weights
from batchgen.model.loader.matrices import MatrixReader
from batchgen_kernels import REFERENCE, fp8, mxfp4, triton_kernels
from batchgen_kernels.checks import Checks
from batchgen_kernels.chips import CHIPS
from batchgen_kernels.matmul import MatmulShape
from batchgen_kernels.matmul_configs import tuning_tokens
from checkpoints import BACKEND, CPU, WIDE, busy_model, load, save_fp8, save_mxfp4
from engines import assert_logits_as
from launches import record_launches
from random_models import VOCAB, save_model

META = torch.device("meta")
PACKING = replace(REFERENCE, packs_mxfp4=lambda device: True)


class Stored(dict):
    """A checkpoint's tensors in memory."""

    def read(self, name, *shape):
        assert not shape or self[name].shape == shape
        return self[name]


def reader_of(tensors):
    return MatrixReader(Stored(tensors), CPU, torch.float32, torch.uint8, quantize=False)


@pytest.mark.parametrize(
    "shape",
    [
        MatmulShape(128, 128, "fp8", (128, 64)),
        MatmulShape(40, 160, "mxfp4", has_bias=True),
    ],
    ids=str,
)
def test_every_candidate_gives_the_reference_s_result(shape):
    kernels = triton_kernels(CHIPS["gfx90a"])
    checks, table = Checks(kernels, CPU, torch.float16), kernels.launch_table
    for tokens in (3, 17, 257):
        table.offered.clear()
        checks.matmul_launcher(shape, tokens)()
        ((case, candidates),) = table.offered.items()
        for table.chosen[case] in candidates[: 2 if tokens > 256 else None]:
            checks.matmul(shape, tokens)


@pytest.mark.parametrize("chip", CHIPS)
@pytest.mark.parametrize(
    "shape",
    [MatmulShape(6144, 4096, "fp8", (1, 4096)), MatmulShape(1536, 2048, experts=128, choices=8)],
    ids=str,
)
def test_each_bucket_of_rows_offers_a_few_configs_and_launches_the_chosen_one(chip, shape):
    kernels = triton_kernels(CHIPS[chip])
    checks, table = Checks(kernels, META, torch.bfloat16), kernels.launch_table
    for tokens in tuning_tokens(shape, 8192):
        launch = checks.matmul_launcher(shape, tokens)
        with record_launches() as first:
            launch()
        case, candidates = list(table.offered.items())[-1]
        table.chosen[case] = candidates[-1]
        with record_launches() as last:
            launch()
        assert 3 <= len(set(candidates)) == len(candidates) <= 5
        in_library = shape.format == "fp8" and chip != "gfx90a"
        assert first == ["_scaled_mm" if in_library else "matmul_kernel"]
        assert last == ["matmul_kernel"]
    assert len(table.offered) == 3


def test_the_check_of_a_large_batch_sees_a_wrong_last_row():
    def matmul(x, matrix, split):
        output = REFERENCE.matmul(x, matrix, split)
        output[-1] = 0
        return output

    shape = MatmulShape(16, 32, "fp8", (1, 32))
    Checks(REFERENCE, CPU, torch.float32).matmul(shape, 2000)
    with pytest.raises(AssertionError):
        Checks(replace(REFERENCE, matmul=matmul), CPU, torch.float32).matmul(shape, 2000)


def test_a_model_lists_each_matmul_once_at_its_merged_shape(tmp_path):
    save_fp8(tmp_path, busy_model("qwen3_moe", **WIDE), "block")
    blocks, routed = {"format": "fp8", "block": (64, 64)}, {"experts": 6, "choices": 3}
    assert load(tmp_path).target.matmuls == (
        MatmulShape(128 + 64 + 64, 128, **blocks),
        MatmulShape(128, 128, **blocks, split=True),
        MatmulShape(6, 128),
        MatmulShape(2 * 64, 128, **blocks, **routed),
        # One block of inputs is a scale for each row.
        MatmulShape(128, 64, "fp8", (1, 64), **routed, split=True),
        MatmulShape(VOCAB, 128),
    )


def test_a_model_without_fused_layers_lists_its_matmuls_too(tmp_path):
    found = load(save_model(tmp_path, busy_model("gemma2"))).target.matmuls
    sizes = {(64, 64), (32, 64), (96, 64), (64, 96), (VOCAB, 64)}
    assert sorted(found) == sorted(MatmulShape(*size) for size in sizes)


@pytest.mark.parametrize(
    ("cuts", "scales"),
    [
        ([WeightShard(slice(0, 256)), WeightShard(slice(128, 256))], (3, 2)),
        # A shard that begins within a block, and a last block that is short.
        ([WeightShard(slice(64, 256))], (3, 2)),
        ([WeightShard(slice(0, 128)), WeightShard()], (13, 2)),
        (
            [
                WeightShard(slice(96, 192), slice(64, 256)),
                WeightShard(slice(0, 128), slice(64, 256)),
            ],
            (7, 3),
        ),
        # gpt-oss's gate and up rows alternate.
        ([WeightShard(slice(0, 256, 2)), WeightShard(slice(1, 256, 2))], (4, 2)),
    ],
)
def test_block_scales_stay_compact_where_shards_and_merges_cut_blocks(cuts, scales):
    torch.manual_seed(0)
    weight, scale = torch.randn(288, 256).to(torch.float8_e4m3fn), torch.rand(3, 2) + 0.5
    whole = weight.float() * torch.kron(scale, torch.ones(128, 128))[:288]
    reader = reader_of({"w.weight": weight, "w.weight_scale_inv": scale})
    matrix = combine([reader.linear("w", (288, 256), False, cut) for cut in cuts], torch.cat)
    assert matrix.scale.shape == scales
    x = torch.randn(2, matrix.inputs)
    expected = x @ torch.cat([whole[cut.rows, cut.columns] for cut in cuts]).T
    for kernels in (REFERENCE, triton_kernels()):
        assert_close(kernels.matmul(x, matrix), expected, rtol=1e-4, atol=1e-4)


@pytest.fixture(scope="module")
def gpt_oss(tmp_path_factory):
    """Its experts have three blocks of 32 inner features."""
    folder = tmp_path_factory.mktemp("mxfp4")
    return folder, save_mxfp4(folder, busy_model("gpt_oss", num_hidden_layers=1))


def test_packed_experts_give_transformers_logits_from_17_bytes_for_32_weights(gpt_oss):
    folder, module = gpt_oss
    packed = load(folder, replace(BACKEND, kernels=PACKING)).target
    assert packed.weights.expert_bytes == 4 * 3 * 64 * 96 * 17 // 32
    assert_logits_as(module, packed)
    assert packed.weights.body == load(folder).target.weights.body


@pytest.mark.parametrize("ranks", [2, 4])
def test_ranks_that_do_not_divide_the_blocks_hold_equal_shards_that_add_up(gpt_oss, ranks):
    folder, module = gpt_oss
    tensors = load_file(folder / "model.safetensors")
    x, shares = torch.randn(5, 64), torch.rand(5, 2)
    chosen, name = torch.rand(5, 4).topk(2).indices, "model.layers.0.mlp.experts"
    shards = []
    for rank in range(ranks):
        own = Sharding(module.config, rank, ranks).blocks(96, 32)
        matrices = reader_of(tensors).packed_experts(name, (4, 64, 96), own)
        shards.append(Experts(*matrices, module.config, REFERENCE, SINGLE_RANK))
    assert len({shard.shapes for shard in shards}) == 1
    with torch.no_grad():
        expected = module.get_submodule(name)(x, chosen, shares)
    assert_close(sum(shard(x, chosen, shares) for shard in shards), expected)


def test_quantising_mxfp4_to_fp8_is_the_same_where_it_could_stay_packed(gpt_oss):
    folder, module = gpt_oss
    loaded = load_weights(Checkpoint(str(folder)), torch.float32, CPU, PACKING, quantize=True)
    weight, scale, _ = loaded.model.layers[0].mlp.experts.matrices[1]
    assert torch.equal(fp8.decode(weight) * scale, module.model.layers[0].mlp.experts.down_proj.mT)


def test_dummy_weights_are_packed_too_and_have_the_usual_spread(gpt_oss):
    checkpoint = Checkpoint(str(gpt_oss[0]), dummy=True)
    module = load_weights(checkpoint, torch.bfloat16, CPU, PACKING)
    for weight, scale, _ in module.model.layers[0].mlp.experts.matrices:
        values = mxfp4.decode(weight.flatten(0, 1), scale.flatten(0, 1))
        assert len(values.unique()) == 15 and 0.015 < values.std() < 0.03


def test_mxfp4_scales_that_are_not_bytes_are_refused(gpt_oss):
    tensors, name = load_file(gpt_oss[0] / "model.safetensors"), "model.layers.0.mlp.experts"
    tensors[f"{name}.down_proj_scales"] = tensors[f"{name}.down_proj_scales"].float()
    with pytest.raises(Refusal, match="not bytes"):
        reader_of(tensors).packed_experts(name, (4, 64, 96), slice(0, 3))
