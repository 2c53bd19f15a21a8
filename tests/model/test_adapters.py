"""LoRA adapters, against the forward pass of the real PEFT."""

import copy
import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from batchgen.errors import Refusal
from batchgen.model.checkpoint import Checkpoint
from batchgen.model.loader import lora, sequential
from batchgen.model.loader.load import COMPARED_TOKENS, paged_logits
from batchgen.runtime.builder import load_models
from batchgen.runtime.model_settings import identify
from checkpoints import BACKEND, WIDE, busy_model, load, save_fp8, save_mxfp4
from command import ids, refused, run
from engines import assert_logits_as
from random_models import VOCAB, byte_tokenizer, random_model, save_model, vision_model
from saved_models import FakeHub, by_transformers, edit_json, save_adapter, write

slow = pytest.mark.slow
CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
Q = "base_model.model.model.layers.0.self_attn.q_proj"
BIASED, TIED = {"attention_bias": True, "mlp_bias": True}, {"tie_word_embeddings": True}
ALL = {"target_modules": "all-linear"}
ENDS = {"target_modules": ["embed_tokens", "lm_head", "v_proj"]}
# The base's settings, and the adapter's.
OPTIONS = {
    "all linear layers": ({}, ALL),
    "rsLoRA and patterns": (
        {},
        ALL
        | {
            "use_rslora": True,
            "rank_pattern": {"k_proj": 2, "^model.layers.1.mlp.up_proj": 7},
            "alpha_pattern": {r"layers\.0\..*_proj": 3, "proj": 99},
        },
    ),
    "DoRA": (BIASED, ALL | {"use_dora": True}),
    "DoRA on embeddings": ({}, ENDS | {"use_dora": True}),
    "some layers": ({}, {"layers_to_transform": [1], "exclude_modules": ["v_proj"]}),
    "a regular expression": ({}, {"target_modules": r".*\.0\.mlp\..*_proj"}),
    "embeddings": ({}, ENDS),
    "a tied embedding": (TIED, {"target_modules": ["embed_tokens"]}),
    "a tied head": (TIED, {"target_modules": ["lm_head"]}),
    "a tie that is kept": (TIED, {"target_modules": ["embed_tokens"], "ensure_weight_tying": True}),
    "whole modules": ({}, {"modules_to_save": ["lm_head", "norm", "mlp"]}),
    "a whole tied embedding": (TIED, {"modules_to_save": ["embed_tokens"]}),
    "a whole tied head": (TIED, {"modules_to_save": ["lm_head"]}),
    "a whole tie": (TIED, {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
    "more tokens": ({}, {"vocab": 264, "modules_to_save": ["embed_tokens", "lm_head"]}),
    "more tokens, tied": (TIED, {"vocab": 264, "modules_to_save": ["embed_tokens"]}),
    "more tokens with LoRA": (TIED, {"vocab": 264, "target_modules": ["embed_tokens"]}),
    "all biases": (BIASED, {"bias": "all"}),
    "LoRA's bias": (BIASED, {"lora_bias": True, "bias": "lora_only"}),
    "tokens": ({}, {"trainable_token_indices": [200, 3]}),
    "tied tokens": (TIED, {"vocab": 264, "trainable_token_indices": [262, 5]}),
    "tokens by layer": (TIED, {"trainable_token_indices": {"embed_tokens": [3], "lm_head": [4]}}),
    "tokens of a tied head": (TIED, {"trainable_token_indices": {"lm_head": [4]}}),
    "tokens and whole norms": (TIED, {"trainable_token_indices": [3], "modules_to_save": ["norm"]}),
    **{
        f"{init} init": ({}, {"init_lora_weights": init})
        for init in ("gaussian", "orthogonal", "mica", "nora")
    },
    "GPT-2": ({"name": "gpt2"}, {"target_modules": ["c_attn", "c_proj", "wte", "wpe"]}),
    "GPT-2 with DoRA": ({"name": "gpt2"}, ALL | {"use_dora": True, "fan_in_fan_out": True}),
    "Gemma's scaled embedding": ({"name": "gemma2"}, ENDS),
    "attention beside experts": ({"name": "mixtral"}, {"target_modules": ["q_proj", "o_proj"]}),
}
QUICK = ("rsLoRA and patterns", "DoRA", "a tied embedding")


def assert_same_logits(module, model):
    tokens = torch.arange(2 * COMPARED_TOKENS).view(2, -1) * 5 % model.vocab
    tokens[0, :3] = torch.tensor([3, 200, model.vocab - 2])
    with torch.no_grad():
        expected = module(tokens).logits
    torch.testing.assert_close(paged_logits(model, tokens), expected, rtol=0, atol=2e-4)


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[slow] * (n not in QUICK)) for n in OPTIONS]
)
def test_an_adapter_gives_the_logits_of_peft(name, tmp_path, monkeypatch):
    monkeypatch.setattr(lora, "BLOCK_WEIGHTS", 1000)
    settings, options = OPTIONS[name]
    base, folder = save_model(tmp_path / "base", busy_model(**settings)), tmp_path / "tuned"
    module = save_adapter(folder, base, **options)
    if "vocab" in options:
        byte_tokenizer(options["vocab"] - VOCAB).save_pretrained(folder)
    assert_same_logits(module, load(folder).target)
    # Beside its base's files, and read as a GPU reads them.
    for file in ("config.json", "model.safetensors"):
        shutil.move(Path(base, file), folder)
    if "vocab" not in options:
        byte_tokenizer().save_pretrained(folder)
    monkeypatch.setattr(sequential, "reads_sequentially", lambda device: True)
    assert_same_logits(module, load(folder).target)


@pytest.fixture(scope="module")
def trained(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("tuned")
    return folder, save_adapter(folder, tiny, **ALL)


@pytest.fixture
def tuned(trained, tmp_path):
    return shutil.copytree(trained[0], tmp_path / "tuned")


@slow
def test_fp8_quantises_the_merged_weights(trained, tmp_path):
    merged = save_model(tmp_path, copy.deepcopy(trained[1]).merge_and_unload())
    tokens = torch.randint(VOCAB, (2, COMPARED_TOKENS))
    found, expected = (load(f, quantization="fp8").target for f in (trained[0], merged))
    difference = paged_logits(found, tokens) - paged_logits(expected, tokens)
    assert difference.abs().mean() < 0.01


def test_a_pickled_adapter_loads_as_a_draft_model(tiny, trained, tuned):
    write(tuned / "adapter_model.bin", load_file(tuned / WEIGHTS))
    (tuned / WEIGHTS).unlink()
    assert_logits_as(trained[1], load(tiny, drafter=str(tuned)).decoders[1])


@slow
@pytest.mark.parametrize("form", ["channel", "block", "mxfp4", "vision"])
def test_a_quantised_or_multimodal_base_is_merged_too(form, tmp_path):
    base, targets = tmp_path / "base", ["q_proj", "o_proj"]
    if form == "vision":
        save_model(base, plain := vision_model())
    elif form == "mxfp4":
        plain = save_mxfp4(base, busy_model("gpt_oss"))
    else:
        plain = save_fp8(base, busy_model(**WIDE), form)
    module = save_adapter(tmp_path, base, lambda: copy.deepcopy(plain), target_modules=targets)
    assert_logits_as(module, load(tmp_path).target)
    if form in ("channel", "block"):
        with pytest.raises(Refusal, match="round most of the adapter away"):
            load(tmp_path, quantization="fp8")


def test_a_lora_on_single_experts_is_merged_into_them(tmp_path):
    """PEFT wrote these before transformers stacked its experts."""
    base = Path(save_model(tmp_path / "base", busy_model("mixtral")))
    weights, adapter = load_file(base / "model.safetensors"), {}
    for key in [key for key in weights if key.endswith(("w1.weight", "w2.weight", "gate.weight"))]:
        down, up = 0.1 * torch.randn(2, weights[key].shape[1]), torch.randn(len(weights[key]), 2)
        name = f"base_model.model.{key.removesuffix('weight')}"
        adapter |= {f"{name}lora_A.weight": down, f"{name}lora_B.weight": up}
        weights[key] = weights[key] + 0.5 * up @ down
    write(shutil.copytree(base, tmp_path / "merged") / "model.safetensors", weights)
    write(tmp_path / WEIGHTS, adapter)
    config = {"peft_type": "LORA", "r": 2, "lora_alpha": 1, "target_modules": ["w1", "w2", "gate"]}
    (tmp_path / CONFIG).write_text(json.dumps(config | {"base_model_name_or_path": str(base)}))
    assert_logits_as(by_transformers(tmp_path / "merged"), load(tmp_path).target)


def test_a_merge_holds_only_a_block_in_float32(monkeypatch):
    monkeypatch.setattr(lora, "BLOCK_WEIGHTS", 100)
    weight, sizes = torch.ones(64, 20), []
    update = lora.Update((64, 20), 0.5, (torch.ones(64, 2), torch.ones(2, 20)))

    def read(rows):
        sizes.append(weight[rows].numel())
        return weight[rows]

    assert (update.merge(read, torch.bfloat16, weight.device) == 2).all()
    assert max(sizes) == 100 and sum(sizes) == weight.numel()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"peft_type": "IA3"}, "peft_type is IA3"),
        ({"task_type": "SEQ_CLS"}, "task_type is SEQ_CLS"),
        ({"init_lora_weights": "pissa_niter_4"}, "changed the base's weights"),
        ({"init_lora_weights": "olora"}, "changed the base's weights"),
        ({"alora_invocation_tokens": [5]}, "sets alora_invocation_tokens"),
        ({"target_parameters": ["experts.down_proj"]}, "sets target_parameters"),
        ({"layer_replication": [[0, 2]]}, "sets layer_replication"),
        ({"use_next_year_s_lora": True}, "sets use_next_year_s_lora"),
        ({"r": "four"}, 'r can\'t be "four"'),
        ({"r": 8}, r"is \[4, 96\], and .* should be \[8, 96\]"),
        ({"rank_pattern": {"(": 2}}, "not a regular expression"),
        ({"use_dora": True}, "lacks lora_magnitude_vector"),
        ({"target_modules": ["q_proj"]}, "no matrix that it targets"),
        (
            {"layers_to_transform": 1, "target_modules": ["down_proj"]},
            "layers.0.mlp.down.* no matrix",
        ),
        ({"base_model_name_or_path": None}, "no base_model_name_or_path"),
        ({"base_model_name_or_path": "/no/such/base"}, "base_model_name_or_path of .* /no/such"),
    ],
)
def test_settings_that_can_t_be_honoured_are_refused(settings, message, tuned):
    edit_json(tuned / CONFIG, **settings)
    with pytest.raises(Refusal, match=message):
        load(tuned)


@pytest.mark.parametrize(
    ("key", "message"),
    [
        ("base_model.model.score.weight", "belongs to no stored weight"),
        (Q.replace(".0.", ".7.") + ".lora_A.weight", "belongs to no stored weight"),
        (f"{Q}.lora_magnitude_vector", "its settings don't use"),
        (f"{Q}.lora_A.other.weight", "belongs to no stored weight"),
        (f"{Q}.base_layer.bias", "belongs to no stored weight"),
        ("prompt_embeddings", "belongs to no part"),
    ],
)
def test_a_tensor_that_would_go_unused_is_refused(key, message, tuned):
    write(tuned / WEIGHTS, load_file(tuned / WEIGHTS) | {key: torch.ones(64)})
    with pytest.raises(Refusal, match=message):
        Checkpoint(str(tuned))


def test_missing_tensors_are_named(tuned, caplog):
    tensors = load_file(tuned / WEIGHTS)
    write(tuned / WEIGHTS, {key: t for key, t in tensors.items() if not key.startswith(Q)})
    load(tuned)
    assert "no weights for 1 layers that it targets, such as model.layers.0.self" in caplog.text
    write(tuned / WEIGHTS, {})
    with pytest.raises(Refusal, match="holds no tensors"):
        load(tuned)


def test_the_adapter_s_own_small_files_come_before_its_base_s(tiny, tuned):
    # Some trainers save the config too, without weights.
    shutil.copy(Path(tiny, "config.json"), tuned)
    base, inherited = Checkpoint(tiny), Checkpoint(str(tuned))
    assert inherited.tokenizer.chat_template == base.tokenizer.chat_template
    assert inherited.generation_config == base.generation_config != {}
    tokenizer = byte_tokenizer(1)
    tokenizer.chat_template = None
    tokenizer.save_pretrained(tuned)
    own = Checkpoint(str(tuned)).tokenizer
    assert (len(own), own.chat_template) == (VOCAB + 1, base.tokenizer.chat_template)
    (tuned / "chat_template.jinja").write_text("own")
    (tuned / "generation_config.json").write_text('{"top_k": 3}')
    own = Checkpoint(str(tuned))
    assert (own.tokenizer.chat_template, own.generation_config) == ("own", {"top_k": 3})


def test_the_identity_covers_the_adapter_and_its_base_but_not_their_places(tiny, tuned, tmp_path):
    def weights():
        return identify(Checkpoint(str(tuned))).weights

    seen, moved = [identify(Checkpoint(tiny)).weights, weights()], tmp_path / "moved"
    edit_json(tuned / CONFIG, base_model_name_or_path=str(shutil.copytree(tiny, moved)))
    assert weights() == seen[-1]
    edit_json(tuned / CONFIG, lora_alpha=7)
    seen.append(weights())
    write(tuned / WEIGHTS, {key: 2 * t for key, t in load_file(tuned / WEIGHTS).items()})
    seen.append(weights())
    save_model(moved, random_model(seed=1))
    assert len({*seen, weights()}) == 5


@slow
def test_a_job_stays_on_the_commit_of_its_base(
    tiny, trained, tuned, prompts, tmp_path, monkeypatch
):
    hub, output = FakeHub(tmp_path, monkeypatch), tmp_path / "out"
    shutil.copytree(tiny, hub.commit("org/base", "c1"), dirs_exist_ok=True)
    edit_json(tuned / CONFIG, base_model_name_or_path="org/base")
    run(tuned, prompts, output, "--max-examples=2")
    save_model(hub.commit("org/base", "c2"), random_model(seed=1))
    merged = save_model(tmp_path / "merged", copy.deepcopy(trained[1]).merge_and_unload())
    assert ids(run(tuned, prompts, output)) == ids(run(merged, prompts, tmp_path / "merged-out"))
    assert Checkpoint(str(tuned)).base.commit == "c2"
    edit_json(tuned / CONFIG, revision="c1")
    assert Checkpoint(str(tuned)).base.commit == "c1"
    edit_json(tuned / CONFIG, lora_alpha=1)
    assert "other weights" in refused(tuned, prompts, output)


def test_a_hub_adapter_takes_its_named_base_over_merged_weights_beside_it(
    tiny, trained, tmp_path, monkeypatch
):
    hub = FakeHub(tmp_path, monkeypatch)
    shutil.copytree(tiny, hub.commit("org/base", "c1"), dirs_exist_ok=True)
    folder = shutil.copytree(trained[0], hub.commit("org/tuned", "c1"), dirs_exist_ok=True)
    edit_json(folder / CONFIG, base_model_name_or_path="org/base")
    save_model(folder, copy.deepcopy(trained[1]).merge_and_unload())
    assert_logits_as(trained[1], load("org/tuned").target)


def test_a_job_of_the_first_release_goes_on_without_the_adapter_beside_its_base(tiny, tuned):
    shutil.copytree(tiny, tuned, dirs_exist_ok=True)
    model = load_models(Checkpoint(str(tuned), edition=1), [], BACKEND).target
    assert_logits_as(by_transformers(tiny), model)
