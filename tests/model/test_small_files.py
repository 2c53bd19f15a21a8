"""A checkpoint's tokenizer, chat templates, generation config and context."""

import io
import json
import shutil
from pathlib import Path

import pytest
import sentencepiece
from transformers import AutoConfig, AutoTokenizer, GenerationConfig

from batchgen.errors import Refusal
from batchgen.model.checkpoint import Checkpoint
from batchgen.model.support import context_limit
from batchgen.runtime import generation_config
from batchgen.runtime.model_settings import identify_tokenizer, model_settings
from batchgen.settings import TextSettings
from checkpoints import load
from engines import assert_generates_as, random_prompts
from saved_models import FakeHub, by_transformers, edit_json

YARN = {"factor": 4.0, "original_max_position_embeddings": 32}


@pytest.fixture
def folder(tiny, tmp_path):
    return shutil.copytree(tiny, tmp_path / "model")


def settings(folder, edition=2, **flags):
    return model_settings(TextSettings(**flags), Checkpoint(str(folder), edition=edition))


def test_chat_template_json_counts_only_where_the_tokenizer_has_no_template(folder):
    def template(edition=2):
        return Checkpoint(str(folder), edition=edition).tokenizer.chat_template

    (folder / "chat_template.json").write_text('{"chat_template": "processor"}')
    edit_json(folder / "tokenizer_config.json", chat_template="config")
    assert template() == AutoTokenizer.from_pretrained(folder).chat_template != "config"
    (folder / "chat_template.jinja").unlink()
    assert template() == AutoTokenizer.from_pretrained(folder).chat_template == "config"
    edit_json(folder / "tokenizer_config.json", chat_template=None)
    assert (template(), template(edition=1)) == ("processor", None)
    (folder / "chat_template.json").write_text('{"chat_template": 3}')
    with pytest.raises(Refusal, match=r"chat_template\.json is neither text"):
        template()


def test_a_hub_model_s_tool_template_is_used_and_pinned(tiny, tmp_path, monkeypatch):
    hub, tokenizer = FakeHub(tmp_path, monkeypatch), AutoTokenizer.from_pretrained(tiny)
    identities = set()
    for commit in ("c1", "c2"):
        folder = shutil.copytree(tiny, hub.commit("org/model", commit), dirs_exist_ok=True)
        tokenizer.chat_template = {"default": "plain", "tool_use": f"tools of {commit}"}
        tokenizer.save_pretrained(folder)
        shutil.copytree(tiny, folder / "original")
        found = (checkpoint := Checkpoint("org/model")).tokenizer.get_chat_template
        assert (found(), found(tools=[{}])) == ("plain", f"tools of {commit}")
        identities.add(identify_tokenizer(checkpoint))
    assert len(identities) == 2
    assert not any(file.startswith("original/") and "jinja" not in file for file in hub.downloaded)


def test_a_sentencepiece_model_alone_is_a_tokenizer(folder):
    text, model = "the tide rises twice a day", io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([text, "owls hunt at night"]),
        model_writer=model,
        model_type="bpe",
        vocab_size=40,
        normalization_rule_name="identity",
        minloglevel=2,
    )
    (folder / "tokenizer.json").unlink()
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "LlamaTokenizer"}')
    with pytest.raises(Refusal, match="has no vocabulary"):
        len(Checkpoint(str(folder)).tokenizer)
    (folder / "tokenizer.model").write_bytes(model.getvalue())
    expected = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue()).encode(text)
    assert Checkpoint(str(folder)).tokenizer.encode(text, add_special_tokens=False) == expected


def test_mistral_common_does_not_replace_the_tokenizer(folder, monkeypatch):
    """Its tokenizer has no template. transformers asks this function whether to use it."""
    asked, auto = [], "transformers.models.auto.tokenization_auto"

    def use_mistral_format(name, mistral_format=None, **_):
        asked.append(mistral_format)
        return mistral_format is not False

    monkeypatch.setattr(f"{auto}._use_mistral_format", use_mistral_format)
    names = f"{auto}.TOKENIZER_MAPPING_NAMES"
    monkeypatch.setattr(names, {"mistral": "MistralCommonBackend"})
    edit_json(folder / "config.json", model_type="mistral")
    assert Checkpoint(str(folder)).tokenizer.chat_template and set(asked) == {False}
    (folder / "tokenizer.json").rename(folder / "tekken.json")
    (folder / "tokenizer_config.json").unlink()
    with pytest.raises(Refusal, match=r"has only tekken\.json"):
        len(Checkpoint(str(folder)).tokenizer)


def test_without_a_generation_config_its_keys_come_from_the_model_s_config(folder):
    edit_json(folder / "config.json", temperature=0.3, do_sample=True, suppress_tokens=[9, 7, 999])
    assert settings(folder)["temperature"] == 1
    (folder / "generation_config.json").unlink()
    found, expected = settings(folder), by_transformers(folder).generation_config
    assert found["temperature"] == expected.temperature == 0.3
    assert found["suppress_tokens"] == (7, 9)
    assert settings(folder, edition=1)["temperature"] == 1


@pytest.mark.parametrize(
    ("key", "on", "off"),
    [
        ("do_sample", False, True),
        ("num_beams", 4, 1),
        ("typical_p", 0.9, 1.0),
        ("no_repeat_ngram_size", 3, 0),
        ("bad_words_ids", [[5]], []),
        ("forced_bos_token_id", 0, None),
        ("min_new_tokens", 5, 0),
        ("max_new_tokens", 7, 1024),
        ("max_length", 20, 256),
        ("stop_strings", ["END"], []),
        ("next_year_s_sampler", 0.5, 0),
    ],
)
def test_a_key_that_would_decide_the_text_is_named(key, on, off, folder, caplog):
    for value, warned in ((off, False), (on, True)):
        edit_json(folder / "generation_config.json", **{key: value})
        settings(folder)
        assert (f"{key}={json.dumps(value)}" in caplog.text) == warned == bool(caplog.text)


def test_flags_and_harmless_keys_raise_no_warning(folder, caplog):
    keys = {"do_sample": False, "stop_strings": "END", "min_new_tokens": 2, "max_new_tokens": 99}
    edit_json(folder / "generation_config.json", **keys, use_cache=True, pad_token_id=0, top_k=5)
    settings(folder, temperature=0.7, stop=["END"], min_tokens=2, max_tokens=50)
    assert not caplog.text
    # A misspelt entry would warn of a harmless key.
    unknown = generation_config.HARMLESS - vars(GenerationConfig()).keys()
    assert unknown == {"attn_implementation", "trust_remote_code"}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"temperature": "hot"}, 'sets temperature to "hot"'),
        ({"top_p": 0}, "sets top_p to 0"),
        ({"suppress_tokens": "5"}, "list of token ids"),
        ({"suppress_tokens": list(range(259))}, "suppresses every token"),
        ([], "must hold a JSON object"),
    ],
)
def test_a_bad_generation_config_is_refused(content, message, folder):
    (folder / "generation_config.json").write_text(json.dumps(content))
    with pytest.raises(Refusal, match=message):
        settings(folder)


@pytest.mark.parametrize("key", ["rope_type", "type"])
def test_yarn_as_qwen_s_cards_set_it_extends_the_context(key, folder):
    config = json.loads((path := Path(folder, "config.json")).read_text())
    del config["rope_parameters"]
    config |= {"rope_theta": 500.0, "rope_scaling": YARN | {key: "yarn"}}
    path.write_text(json.dumps(config | {"max_position_embeddings": 40}))
    assert settings(folder)["max_model_len"] == 128
    assert settings(folder, edition=1)["max_model_len"] == 40
    with pytest.raises(Refusal, match=r"at most 128.*YaRN"):
        settings(folder, max_model_len=129)
    assert_generates_as(by_transformers(folder), load(folder), random_prompts(120), 8, context=128)


def test_yarn_never_shortens_the_context_or_extends_it_twice():
    for stated in (128, 200):
        rope = YARN | {"rope_type": "yarn", "rope_theta": 1e4}
        config = AutoConfig.for_model("qwen3", max_position_embeddings=stated, rope_parameters=rope)
        assert context_limit(config)[0] == stated


def test_rope_scaling_that_would_drop_the_model_s_theta_is_refused(folder):
    rope = {"rope_type": "default", "rope_theta": 1e6}
    edit_json(folder / "config.json", rope_parameters=rope, rope_scaling=YARN | {"type": "yarn"})
    assert AutoConfig.from_pretrained(folder).rope_parameters["rope_theta"] != 1e6
    with pytest.raises(Refusal, match="Move the keys of rope_scaling into rope_parameters"):
        Checkpoint(str(folder))
