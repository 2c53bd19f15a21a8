"""Penalties, minimum lengths, logprobs, grammars, loops and reasoning, through the command."""

import json
import re
from pathlib import Path

import jsonschema
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, LogitsProcessor

from batchgen.engine.stops import find_loop, join_thinking, split_thinking
from command import PROMPTS, ids, refused, run, status
from engines import slightly_different
from random_models import END, byte_tokenizer, random_model, save_model

TAGS = ("<think>", "</think>")
SCHEMA = {
    "type": "object",
    "properties": {
        "verdict": {"enum": ["accepted", "rejected"]},
        "scores": {
            "type": "array",
            "items": {"type": "integer", "minimum": 0, "maximum": 9},
            "maxItems": 3,
        },
        "author": {
            "type": "object",
            "properties": {
                "name": {"type": "string", "maxLength": 5},
                "known": {"type": "boolean"},
            },
            "required": ["name", "known"],
            "additionalProperties": False,
        },
    },
    "required": ["verdict", "scores", "author"],
    "additionalProperties": False,
}


@pytest.fixture(scope="module")
def drafting(tmp_path_factory):
    drafter = save_model(tmp_path_factory.mktemp("draft"), slightly_different(random_model()))
    return ("--draft-model", drafter, "--num-speculative-tokens", 3)


def prompt_tokens(model, text):
    chat = [{"role": "user", "content": text}]
    return AutoTokenizer.from_pretrained(model).apply_chat_template(
        chat, add_generation_prompt=True, return_tensors="pt"
    )["input_ids"]


class CountPenalties(LogitsProcessor):
    """OpenAI's formula, which transformers lacks."""

    def __init__(self, start, presence, frequency):
        self.start, self.presence, self.frequency = start, presence, frequency

    def __call__(self, input_ids, scores):
        counts = torch.bincount(input_ids[0, self.start :], minlength=scores.shape[1])
        return scores - self.frequency * counts - self.presence * (counts > 0)


@pytest.mark.parametrize(
    ("repetition", "presence", "frequency"),
    [(1.4, 0, 0), (0.7, 0, 0), (1, 0.8, 0), (1.2, -0.5, 0.3)],
)
def test_penalties_and_logprobs_match_transformers_across_drafts(
    tiny, prompts, tmp_path, drafting, repetition, presence, frequency
):
    flags = [f"--repetition-penalty={repetition}", f"--presence-penalty={presence}"]
    flags += [f"--frequency-penalty={frequency}", "--temperature=0", "--logprobs", *drafting]
    rows, module = run(tiny, prompts, tmp_path, *flags), AutoModelForCausalLM.from_pretrained(tiny)
    assert sum(row["accepted_tokens"] for row in rows) > 20
    for text, row in zip(PROMPTS, rows, strict=True):
        prompt = prompt_tokens(tiny, text)
        output = module.generate(
            prompt,
            do_sample=False,
            max_new_tokens=24,
            repetition_penalty=float(repetition),
            logits_processor=[CountPenalties(prompt.shape[1], presence, frequency)],
            output_logits=True,
            return_dict_in_generate=True,
        )
        tokens = output.sequences[0, prompt.shape[1] :]
        logprobs = torch.cat(output.logits).log_softmax(1)[range(len(tokens)), tokens]
        assert row["completion_token_ids"] == tokens.tolist()
        assert row["completion_logprobs"] == pytest.approx(logprobs.tolist(), abs=1e-4)
        assert row["cumulative_logprob"] == pytest.approx(logprobs.sum().item(), abs=1e-3)


def test_a_models_own_penalty_applies_unless_overridden(tiny, prompts, tmp_path):
    model = save_model(tmp_path / "model", random_model())
    Path(model, "generation_config.json").write_text('{"repetition_penalty": 1.5}')
    plain, flagged = (
        ids(run(tiny, prompts, tmp_path / p, f"--repetition-penalty={p}")) for p in ("1", "1.5")
    )
    assert ids(run(model, prompts, tmp_path / "a")) == flagged != plain
    assert ids(run(model, prompts, tmp_path / "b", "--repetition-penalty=1")) == plain


def test_min_tokens_matches_transformers(tiny, prompts, tmp_path, drafting):
    end = ids(run(tiny, prompts, tmp_path / "free", "--temperature=0"))[0][2]
    model = save_model(tmp_path / "model", random_model(eos_token_id=[END, end]))
    rows = run(model, prompts, tmp_path / "out", "--temperature=0", "--min-tokens=9", *drafting)
    module = AutoModelForCausalLM.from_pretrained(model)
    for text, tokens in zip(PROMPTS, ids(rows), strict=True):
        prompt = prompt_tokens(model, text)
        output = module.generate(prompt, do_sample=False, max_new_tokens=24, min_new_tokens=9)
        assert tokens == output[0, prompt.shape[1] :].tolist() and len(tokens) > 9


def test_samples_under_a_nested_schema_are_valid_and_the_same_with_any_drafts(
    tiny, prompts, tmp_path, drafting, monkeypatch
):
    (tmp_path / "schema.json").write_text(json.dumps(SCHEMA), encoding="utf-8-sig")
    flags = ("--json-schema", tmp_path / "schema.json", "--n=34", "--max-tokens=150")
    rows = run(tiny, prompts, tmp_path / "off", *flags, "--speculate=off")
    assert len(rows) >= 200 and {row["finish_reason"] for row in rows} == {"stop"}
    for row in rows:
        jsonschema.validate(json.loads(row["completion"]), SCHEMA)
    assert len({row["completion"] for row in rows}) > 150
    assert ids(run(tiny, prompts, tmp_path / "auto", *flags)) == ids(rows)
    # An admission that expects no growth makes preemption certain.
    monkeypatch.setattr("batchgen.engine.forecast.DEVIATIONS", -1000)
    cramped = ("--kv-cache-memory-bytes=1M", "--max-examples=1", *drafting)
    assert ids(run(tiny, prompts, tmp_path / "draft", *flags, *cramped)) == ids(rows[:34])
    assert status(tmp_path / "draft")["preemptions"] > 0
    forced = status(tmp_path / "draft")["speculation"]["by_drafter"]["grammar"]
    assert forced["accepted_tokens"] == forced["draft_tokens"] > 10 * 34


def test_a_regex_and_choices_bound_the_text(tiny, prompts, tmp_path):
    rows = run(tiny, prompts, tmp_path / "regex", "--regex", r"[A-C]{2}-[0-9]{1,3}", "--n=5")
    assert all(re.fullmatch(r"[A-C]{2}-[0-9]{1,3}", row["completion"]) for row in rows)
    choices = {"yes", "yes.*", 'né"e'}
    rows = run(tiny, prompts, tmp_path / "choice", *(f"--choice={c}" for c in choices), "--n=30")
    assert {row["completion"] for row in rows} == choices


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--regex", "(a"], "--regex can't be used"),
        (["--json-schema", '{"type": "strnig"}'], "--json-schema can't be used"),
        (["--json-schema", "missing.json"], "Can't read missing.json"),
        (["--regex", "a", "--choice", "b"], "--regex and --choice can't be used together"),
        (["--choice", "a", "--ignore-eos"], "can't be used together"),
    ],
)
def test_an_unusable_grammar_is_refused(tiny, prompts, tmp_path, flags, message):
    assert message in refused(tiny, prompts, tmp_path, *flags)


def test_a_loop_ends_at_the_same_token_with_any_drafts(tiny, prompts, tmp_path):
    flags = ("--regex=x(abc){70}", "--max-tokens=170", "--stop-on-loop")
    for name, speed in (("off", "--speculate=off"), ("on", "--num-speculative-tokens=7")):
        rows = run(tiny, prompts, tmp_path / name, *flags, speed)
        assert {(r["finish_reason"], r["completion"]) for r in rows} == {
            ("loop", ("x" + "abc" * 50)[:129])
        }
        assert status(tmp_path / name)["loops"] == len(PROMPTS)


def test_repeats_with_a_difference_are_no_loop():
    table = [token for row in range(200) for token in (5, 6, 7, 8, 1000 + row)]
    assert find_loop(table, 0) is None
    assert find_loop([*table, *list(range(50)) * 5], 0) == len(table) + 200


@pytest.mark.parametrize(
    ("text", "opened", "expected"),
    [
        ("<think>\nhm\n</think>\n\nYes", False, ("hm", "Yes")),
        ("hm\n</think>\n\nYes", True, ("hm", "Yes")),
        ("<think>\nhm, so", False, ("hm, so", "")),
        ("Write </think> to end it", False, (None, "Write </think> to end it")),
    ],
)
def test_thinking_is_told_from_the_answer_and_joined_again(text, opened, expected):
    assert split_thinking(text, TAGS, opened) == expected
    assert join_thinking(*expected, TAGS, opened) == text


@pytest.mark.parametrize(
    ("special", "channel"), [(False, ""), (True, ""), (True, "final<message>")]
)
def test_thinking_has_its_own_column_and_a_grammar_holds_only_after_it(
    prompts, tmp_path, special, channel
):
    """As gpt-oss's does, the end tag may go on with text and more special tokens."""
    module, tokenizer = random_model(vocab_size=261 + bool(channel)), byte_tokenizer()
    tokenizer.add_tokens(
        [*TAGS, "<message>"][: module.config.vocab_size - 259], special_tokens=special
    )
    tokenizer.chat_template += "<think>\n"
    module.lm_head.weight.data[260] *= 3
    module.save_pretrained(tmp_path / "model")
    tokenizer.save_pretrained(tmp_path / "model")
    flags = ("--reasoning", "--choice=yes", "--choice=no", "--n=4", "--max-tokens=100")
    rows = run(
        tmp_path / "model", prompts, tmp_path / "out", *flags, f"--reasoning-end=</think>{channel}"
    )
    stopped = [row for row in rows if row["finish_reason"] == "stop"]
    assert len(stopped) > 8 and {row["completion"] for row in stopped} == {"yes", "no"}
    for row in stopped:
        tokens = row["completion_token_ids"]
        thought = [t for t in tokens[: tokens.index(260)] if t > 2]
        assert row["reasoning"] == tokenizer.decode(thought).removeprefix("<think>").strip("\n")
