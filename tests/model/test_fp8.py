"""FP8 numbers, kernels, checkpoints and settings."""

import json
import math
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file

from batchgen.errors import Refusal
from batchgen.model.checkpoint import Checkpoint
from batchgen.model.loader.load import (
    COMPARED_TOKENS,
    disagreement,
    load_weights,
    make_paged,
    paged_logits,
    stock_logits,
)
from batchgen.store.folder import OutputFolder
from batchgen.store.manifest import read_manifest
from batchgen_kernels import REFERENCE, fp8, fp8_triton
from batchgen_kernels.checks import Checks
from batchgen_kernels.matmul import Matrix
from checkpoints import BACKEND, CPU, FP8_FORMATS, WIDE, busy_model, load, save_fp8
from command import ids, refused, run
from engines import assert_logits_as
from gpu import TRITON, checks_for
from random_models import VOCAB, save_model

BYTES = torch.arange(256, dtype=torch.uint8)
FNUZ = torch.float8_e4m3fnuz


def e4m3fn(byte):
    """By the OCP 8-bit floating point specification."""
    exponent, fraction = byte >> 3 & 15, byte & 7
    size = (fraction / 8 + 1) * 2.0 ** (exponent - 7) if exponent else fraction * 2.0**-9
    return math.nan if byte & 127 == 127 else -size if byte & 128 else size


VALUES = torch.tensor([e4m3fn(byte) for byte in range(256)])


@pytest.mark.parametrize("dtype", [FNUZ, torch.float8_e4m3fn, torch.uint8])
def test_each_of_the_256_bytes_keeps_its_value_in_each_chip_s_format(dtype):
    bits = fp8.clean(BYTES.view(torch.float8_e4m3fn))
    matrix = Matrix(*fp8.reinterpret(bits[:, None], torch.full((256, 1), 3.0), dtype))
    assert matrix.weight.dtype == dtype
    found = REFERENCE.matmul(torch.ones(1, 1), matrix, split=True)[0]
    torch.testing.assert_close(found, 3 * VALUES, rtol=0, atol=0, equal_nan=True)


def test_triton_reads_every_finite_byte():
    finite = ~VALUES.isnan()
    matrix = Matrix(BYTES[finite, None].contiguous(), torch.ones(254, 1))
    assert torch.equal(TRITON.matmul(torch.ones(1, 1), matrix)[0], VALUES[finite])


def test_triton_rounds_every_float16_as_torch_does():
    x = torch.arange(-(2**15), 2**15).to(torch.int16).view(torch.float16).nan_to_num()
    caches = REFERENCE.allocate_kv(1, 1, len(x), torch.uint8, CPU)
    TRITON.write_kv(x[None, None], x[None, None], *caches, torch.tensor([0]))
    assert torch.equal(caches[0][0, 0, 0], fp8.encode(x))
    assert fp8.NEGATIVE_ZERO not in caches[0] and not fp8.decode(caches[0]).isnan().any()


def test_under_a_power_of_two_a_row_rounds_alike_in_any_share_of_it():
    x = torch.randn(5, 2500, generator=torch.Generator().manual_seed(0))
    x = (x + x.sign() / 50) * torch.tensor([1, 1e-6, 300, 0, 7])[:, None]
    for power_of_two in (False, True):
        bits, scale = fp8.quantize(x, power_of_two)
        found = fp8_triton.quantize(x, power_of_two)
        torch.testing.assert_close(found, (bits, scale), rtol=0, atol=0)
        torch.testing.assert_close(fp8.decode(bits) * scale, x, rtol=1 / 16, atol=0)
    few_bits, few_scale = fp8.quantize(x[:, :4], power_of_two=True)
    assert torch.equal(fp8.decode(few_bits) * few_scale, (fp8.decode(bits) * scale)[:, :4])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_the_kernels_match_their_references(dtype):
    checks = checks_for(TRITON, dtype, fp8_cache=True)
    checks.attention(4, 2, 32, [(1, 70), (0, 5), (5, 33), (40, 50)], window=40)
    checks.layers(3, 64, 96, 4, 2, 16)
    for tokens, groups in ((1, 1), (70, 1), (300, 3)):
        checks.matmul_by_sizes(tokens, 70, 96, groups)


@pytest.mark.parametrize(("groups", "experts"), [(1, 0), (3, 0), (1, 5)])
def test_matmul_with_quantised_inputs_match_their_reference(groups, experts):
    native = replace(TRITON, fp8_dtype=lambda device: torch.float8_e4m3fn)
    Checks(native, CPU, torch.float16).matmul_by_sizes(20, 70, 96, groups, experts)


def test_the_quantising_norm_and_silu_match_their_references():
    checks = checks_for(TRITON, torch.float16)
    checks.add_norm_fp8(3, 96)
    # The second is wider than a program holds.
    for inner in (96, 17000):
        checks.silu_mul_fp8(2, inner)


@pytest.mark.parametrize("name", ["llama", "mixtral"])
def test_fused_layers_quantise_the_inputs_that_the_stock_layers_would(name, tmp_path):
    """There each matmul quantises its own inputs, by a power of two if ranks would split them."""
    kernels = replace(REFERENCE, fp8_dtype=lambda device: FNUZ)
    checkpoint = Checkpoint(save_model(tmp_path, busy_model(name, num_hidden_layers=1)))
    module = load_weights(checkpoint, torch.float32, CPU, kernels, quantize=True).eval()
    tokens = torch.randint(VOCAB, (2, COMPARED_TOKENS), generator=torch.manual_seed(0))
    expected = stock_logits(module, tokens)
    found = paged_logits(make_paged(module, kernels, VOCAB), tokens)
    # A last place may tip the rounding of a few tokens. Another scale would move them all.
    assert (found - expected).abs().amax(2).median() < 1e-4


def test_a_matmul_is_the_same_in_fnuz():
    x, (bits, scale) = torch.randn(9, 64), fp8.quantize(torch.randn(32, 64))
    fn, fnuz = (Matrix(*fp8.reinterpret(bits, scale, d)) for d in (torch.float8_e4m3fn, FNUZ))
    assert torch.equal(REFERENCE.matmul(x, fn), REFERENCE.matmul(x, fnuz))


@pytest.mark.parametrize("name", ["llama", "gemma2", "qwen3_moe"])
@pytest.mark.parametrize("form", FP8_FORMATS)
def test_a_checkpoint_gives_the_logits_of_the_weights_that_it_stands_for(name, form, tmp_path):
    module = save_fp8(tmp_path, busy_model(name, **WIDE), form)
    assert_logits_as(module, load(tmp_path).target)


@pytest.mark.slow
def test_a_checkpoint_with_experts_runs_in_the_interpreter(tmp_path):
    module = save_fp8(tmp_path, busy_model("mixtral", **WIDE, num_hidden_layers=1), "block")
    assert_logits_as(module, load(tmp_path, replace(BACKEND, kernels=TRITON)).target)


@pytest.mark.parametrize("setting", ["quantization", "kv_cache_dtype"])
@pytest.mark.parametrize("name", ["qwen2", "gemma3_text"])
def test_fp8_takes_a_byte_a_number_and_changes_the_logits_a_little(name, setting, tmp_path):
    save_model(tmp_path, busy_model(name, initializer_range=0.05))
    plain, narrow = load(tmp_path).target, load(tmp_path, **{setting: "fp8"}).target
    tokens = torch.randint(VOCAB, (2, COMPARED_TOKENS))
    error = disagreement(*(paged_logits(m, tokens) for m in (narrow, plain)))
    assert 0.003 < error < 0.15
    if setting == "quantization":
        assert narrow.weights.dense_bytes == plain.weights.body + 4 * plain.weights.head
    else:
        assert 4 * narrow.cache.pages[0].nbytes == plain.cache.pages[0].nbytes


def test_the_settings_are_pinned_and_speed_settings_still_change_nothing(tiny, prompts, tmp_path):
    flags = ("--quantization=fp8", "--kv-cache-dtype=fp8")
    rows = run(tiny, prompts, tmp_path / "a", *flags, "--speculate=off")
    recipe = read_manifest(OutputFolder(tmp_path / "a")).recipe
    assert (recipe.quantization, recipe.kv_cache_dtype) == ("fp8", "fp8")
    message = refused(tiny, prompts, tmp_path / "a")
    assert '--quantization was "fp8"' in message and '--kv-cache-dtype was "fp8"' in message
    fast = (f"--draft-model={tiny}", "--num-speculative-tokens=3", "--max-num-seqs=2")
    assert ids(run(tiny, prompts, tmp_path / "b", *flags, *fast)) == ids(rows)
    assert ids(run(tiny, prompts, tmp_path / "c")) != ids(rows)


@pytest.mark.parametrize(
    ("name", "tensor", "reason"),
    [
        ("weight_scale", None, "with a scale"),
        ("weight_scale", torch.ones(3, 7), "don't fit"),
        ("weight", None, "lacks the weight model.layers.1"),
        ("weight", torch.ones(4, 4), "by the model's config"),
        ("weight", torch.ones(128, 128), "Only some"),
    ],
)
def test_a_damaged_checkpoint_is_refused(name, tensor, reason, tmp_path):
    save_fp8(tmp_path, busy_model(**WIDE), "channel")
    file, key = tmp_path / "model.safetensors", f"model.layers.1.mlp.up_proj.{name}"
    tensors = load_file(file) | {key: tensor}
    save_file({k: t.clone() for k, t in tensors.items() if t is not None}, file)
    with pytest.raises(Refusal, match=reason):
        load(tmp_path)


@pytest.mark.parametrize("place", ["compression_config", "hf_quant_config.json", "nowhere"])
def test_scales_are_never_dropped_wherever_the_exporter_described_them(place, tmp_path):
    module = save_fp8(tmp_path, busy_model(), "channel")
    config = json.loads((tmp_path / "config.json").read_text())
    config[place] = config.pop("quantization_config")
    (tmp_path / "config.json").write_text(json.dumps(config))
    if place.endswith(".json"):
        (tmp_path / place).write_text('{"quantization": {"quant_algo": "FP8"}}')
    if place == "nowhere":
        with pytest.raises(Refusal, match="no quantization_config"):
            load(tmp_path)
    else:
        assert_logits_as(module, load(tmp_path).target)


def test_saved_buffers_are_loaded_too(tmp_path):
    module = busy_model("apertus")
    module.model.layers[0].mlp.act_fn.beta += 1
    assert_logits_as(save_fp8(tmp_path, module, "channel"), load(tmp_path).target)
