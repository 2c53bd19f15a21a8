"""However a model is saved, every path loads what transformers does."""

import json
import shutil
import signal
from itertools import count
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoConfig

from batchgen.distributed.group import SINGLE_RANK, Ranks
from batchgen.drafters.eagle3_checkpoint import HeadCheckpoint
from batchgen.engine.engine import Engine
from batchgen.engine.request import Sample
from batchgen.errors import Refusal
from batchgen.model.checkpoint import Checkpoint
from batchgen.model.loader import check, sequential
from batchgen.model.loader.edition_one import weights_are_unknown
from batchgen.model.loader.load import COMPARED_TOKENS, load_weights, paged_logits
from batchgen.runtime.model_settings import identify
from batchgen_kernels import REFERENCE, Kernels
from checkpoints import CPU, WIDE, busy_model, load, save_fp8, save_mxfp4
from command import ids, invoke, run, run_arguments
from engines import assert_logits_as
from random_models import VOCAB, save_model, vision_model
from saved_models import (
    HEAD,
    INDEX,
    LAYOUTS,
    FakeHub,
    describe,
    edit_json,
    older,
    save_somehow,
    shards,
    single,
    write,
)

# Any 15 seeds in a row have each layout once.
SEEDS = [
    pytest.param(
        seed, id=", ".join(describe(seed)), marks=[pytest.mark.slow] * (seed not in (3, 4))
    )
    for seed in range(30)
]


def stored(folder):
    """Take a saved model's tensors out of its folder."""
    file = Path(folder, "model.safetensors")
    tensors = {key: tensor.clone() for key, tensor in load_file(file).items()}
    file.unlink()
    return tensors


@pytest.mark.parametrize("seed", SEEDS)
def test_every_path_gives_the_logits_of_transformers(seed, tiny, tmp_path, monkeypatch):
    module = save_somehow(folder := tmp_path / "model", seed)
    assert_logits_as(module, load(folder).target)
    # FP8 has no oracle in transformers on a CPU. The same weights, plainly saved, stand in.
    module.config.tie_word_embeddings, module.config.transformers_weights = False, None
    module.config.save_pretrained(plain := tmp_path / "plain")
    write(plain / "model.safetensors", module.state_dict())
    shutil.copy(folder / "tokenizer.json", plain)
    tokens = torch.randint(VOCAB, (2, COMPARED_TOKENS))
    found, expected = (load(each, quantization="fp8").target for each in (folder, plain))
    assert torch.equal(paged_logits(found, tokens), paged_logits(expected, tokens))
    monkeypatch.setattr(sequential, "reads_sequentially", lambda device: True)
    assert_logits_as(module, load(tiny, drafter=str(folder)).decoders[1])


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_hub_is_asked_for_the_weights_that_count_and_only_they_identify(
    layout, tiny, tmp_path, monkeypatch
):
    hub = FakeHub(tmp_path, monkeypatch)
    folder = shutil.copytree(tiny, hub.commit("org/model", "c1"), dirs_exist_ok=True)
    LAYOUTS[layout](folder, stored(folder))
    explicit = json.loads((folder / "config.json").read_text()).get("transformers_weights")
    files, _ = check.modeling_utils._get_resolved_checkpoint_files(
        folder, None, None, None, None, False, explicit
    )
    wanted = {Path(file).relative_to(folder).as_posix() for file in files}
    identity = identify(Checkpoint("org/model")).weights
    assert {file for file in hub.downloaded if file.endswith((".bin", "tensors"))} == wanted
    assert identify(Checkpoint(str(folder))).weights == identity
    write(Path(files[-1]), {"other": torch.ones(1)})
    assert identify(Checkpoint(str(folder))).weights != identity


def test_an_eagle3_head_s_files_follow_the_same_rules(tiny, tmp_path):
    config = json.loads(Path(tiny, "config.json").read_text())
    config |= {"num_hidden_layers": 1, "eagle_aux_hidden_state_layer_ids": [0]}
    weights = {f"{name}.weight": torch.randn(4, 4) for name in ("fc", "norm", "lm_head")}
    for number, layout in enumerate(("stale shards", "a stale pickle", "an old pickle")):
        (folder := tmp_path / str(number)).mkdir()
        LAYOUTS[layout](folder, weights)
        found = HeadCheckpoint(str(folder), config, Checkpoint(tiny)).read_weights()
        torch.testing.assert_close(found, weights, rtol=0, atol=0)


def test_a_tied_matrix_that_is_stored_twice_is_held_once(tmp_path):
    module = busy_model(tie_word_embeddings=True)
    write(Path(save_model(tmp_path, module), "model.safetensors"), module.state_dict())
    loaded = load_weights(Checkpoint(str(tmp_path)), torch.float32, CPU, REFERENCE, quantize=True)
    assert loaded.lm_head.weight.data_ptr() == loaded.model.embed_tokens.weight.data_ptr()


def test_shards_without_an_index_load_unless_they_repeat_a_tensor(tmp_path):
    tensors = stored(save_model(tmp_path, module := busy_model()))
    shards(tmp_path, tensors, index=None)
    assert_logits_as(module, load(tmp_path).target)
    single(tmp_path, older(tensors), "old.safetensors")
    with pytest.raises(Refusal, match=r"has no model\.safetensors\.index\.json, and both"):
        load(tmp_path)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        (INDEX, "{", "not valid JSON"),
        (INDEX, '{"weight_map": []}', "has no weight_map"),
        (INDEX, '{"weight_map": {"a": "gone.safetensors"}}', "gone.safetensors is missing"),
        (INDEX, '{"weight_map": {"a": "../a.safetensors"}}', "outside its folder"),
        ("pytorch_model.bin", "version https://git-lfs", "Can't load the weights"),
        ("pytorch_model.bin", "", "Can't load the weights"),
        ("shard-00001-model-00001-of-00001.safetensors", "", "training checkpoint"),
        ("README.md", "", "has no weights"),
    ],
)
def test_a_folder_without_usable_weights_is_refused(name, content, message, tiny, tmp_path):
    stored(shutil.copytree(tiny, tmp_path, dirs_exist_ok=True))
    (tmp_path / name).write_text(content)
    with pytest.raises(Refusal, match=message):
        load(tmp_path)


class TestTheCheckAtLoad:
    @pytest.mark.parametrize("quantization", [None, "fp8"])
    @pytest.mark.parametrize("key", [HEAD, "model.layers.1.self_attn.o_proj.weight"])
    def test_it_refuses_a_loader_that_takes_one_stale_tensor(
        self, key, quantization, tiny, tmp_path, monkeypatch
    ):
        shutil.copytree(tiny, tmp_path, dirs_exist_ok=True)
        shards(tmp_path, tensors := stored(tmp_path))
        single(tmp_path, older({key: tensors[key]}), "stale.safetensors")
        monkeypatch.setattr(
            "batchgen.model.checkpoint.find_weight_files",
            lambda repository, explicit: repository.safetensors,
        )
        with pytest.raises(Refusal, match=f"{key} is not what transformers finds"):
            load(tmp_path, quantization=quantization)

    @pytest.mark.slow
    @pytest.mark.parametrize("form", ["llama", "mixtral", "fp8", "fnuz", "mxfp4", "vision"])
    def test_each_rank_passes_only_as_itself(self, form, tmp_path):
        kernels = Kernels(packs_mxfp4=lambda device: True)
        if form == "fnuz":
            kernels = Kernels(fp8_dtype=lambda device: torch.float8_e4m3fnuz)
        if form == "fp8":
            save_fp8(tmp_path, busy_model("qwen3_moe", **WIDE), "block")
        elif form == "mxfp4":
            save_mxfp4(tmp_path, busy_model("gpt_oss"))
        elif form == "vision":
            save_model(tmp_path, vision_model())
        else:
            save_model(tmp_path, busy_model(form.replace("fnuz", "llama"), attention_bias=True))
        checkpoint, size = Checkpoint(str(tmp_path)), 2 if form == "fp8" else 4
        for rank in (0, size - 1):
            ranks = Ranks(rank, size)
            module = load_weights(checkpoint, torch.bfloat16, CPU, kernels, ranks, form == "fnuz")
            check.check_weights(module, checkpoint, ranks)
        wrong = check.Comparison(module, check.Reference(checkpoint), Ranks(0, size))
        sharded = sum(name.endswith("_proj") for name, _ in module.named_modules())
        sharded += 2 * sum(name.endswith(".experts") for name, _ in module.named_modules())
        assert (
            sum("_proj" in name and "bias" not in name for name in wrong.differences()) == sharded
        )

    def test_it_reads_four_rows_of_each_matrix(self, tiny, monkeypatch):
        checkpoint, readable, rows = Checkpoint(tiny), check._readable, []

        def counted(tensor, scale):
            shape, read = readable(tensor, scale)
            counts = rows if len(shape) > 1 else []
            return check.Stored(shape, lambda part: counts.append(len(got := read(part))) or got)

        monkeypatch.setattr(check, "_readable", counted)
        module = load_weights(checkpoint, torch.float16, CPU, REFERENCE)
        check.check_weights(module, checkpoint, SINGLE_RANK)
        assert rows == [4] * (2 + 7 * AutoConfig.from_pretrained(tiny).num_hidden_layers)


def test_a_job_of_the_first_release_keeps_its_weights_or_knows_that_it_can_t(tmp_path):
    def first_release(quantize):
        checkpoint = Checkpoint(str(tmp_path), edition=1)
        module = load_weights(checkpoint, torch.float32, CPU, REFERENCE, quantize=quantize)
        return module.lm_head.weight, weights_are_unknown(checkpoint, quantize)

    tensors = stored(save_model(tmp_path, busy_model()))
    shards(tmp_path, tensors)
    assert not first_release(False)[1]
    single(tmp_path, stale := older(tensors), "stale.safetensors")
    # FP8 read every file, whatever -tp was. Without it, that depended on -tp.
    for quantize, expected in ((True, stale), (False, tensors)):
        head, unknown = first_release(quantize)
        assert torch.equal(head, expected[HEAD]) and unknown != quantize
    (tmp_path / "stale.safetensors").unlink()
    edit_json(tmp_path / "config.json", tie_word_embeddings=True)
    assert torch.equal(first_release(True)[0], tensors["model.embed_tokens.weight"])
    assert first_release(False)[1]


@pytest.mark.slow
def test_samples_that_may_be_from_other_weights_start_again(tiny, prompts, tmp_path, monkeypatch):
    folder, output = shutil.copytree(tiny, tmp_path / "model"), tmp_path / "out"
    single(folder, busy_model(seed=1).state_dict(), "stale.safetensors")
    step, steps = Engine.step, count()

    def interrupted(engine):
        if next(steps) == 12:
            signal.raise_signal(signal.SIGTERM)
        return step(engine)

    # It begins as under the first release with -tp 2, which took the stale file.
    with monkeypatch.context() as patch:
        patch.setattr("batchgen.runtime.prepare.EDITION", 1)
        patch.setattr("batchgen.model.loader.edition_one.reads_every_file", lambda *_: True)
        patch.setattr("batchgen.model.loader.load.check_weights", lambda *_: None)
        # That release's journals have no keys.
        patch.setattr(Sample, "key", property(lambda sample: 0, lambda sample, key: None))
        patch.setattr(Engine, "step", interrupted)
        invoke(*run_arguments(folder, prompts, output, "--ignore-eos", "--speculate=off"), code=75)
    assert b'"tokens":[' in b"".join(f.read_bytes() for f in output.glob(".batchgen/*/work-*/*"))
    expected = ids(run(tiny, prompts, tmp_path / "fresh", "--ignore-eos"))
    assert ids(run(folder, prompts, output, "--ignore-eos")) == expected
