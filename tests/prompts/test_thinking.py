"""Thinking and answer each land on their own side, and stop strings are for the answer."""

import math
import random
import re

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from batchgen.engine.engine import Engine
from batchgen.engine.request import Request, Sample
from batchgen.engine.stops import StopRules, split_thinking
from batchgen.settings import Sampling
from command import run
from fake_runner import END, drain, fake_engine
from random_models import CHAT_TEMPLATE, random_model
from row_prompts import save_rows, with_template

TAGS = ("<think>", "</think>")
ASKED = {"role": "user", "content": "Think inside <think> tags"}


def thoughts(rows, *arguments, **settings):
    return [prompt.thought for prompt in rows.prompts(*arguments, reasoning=True, **settings)]


@pytest.mark.parametrize("special", [(), TAGS])
def test_a_chat_opens_the_thinking_only_in_the_turn_that_is_being_written(rows, special):
    begun = ["<think>Let me " + "see " * 40, "<think>\n", "<think>hm</think>So", "So"]
    chats = [[ASKED, {"role": "assistant", "content": text}] for text in begun]
    given = [{"messages": chat} for chat in [[ASKED], *chats]]
    found = thoughts(
        rows, given, with_template(CHAT_TEMPLATE, *special), continue_final_message=True
    )
    assert found == [None, "Let me " + "see " * 40, "\n", None, None]
    opening = with_template(CHAT_TEMPLATE + "<think>\nOkay,", *special)
    assert thoughts(rows, given[:1], opening) == ["\nOkay,"]


def test_a_raw_prompt_opens_the_thinking_unless_it_only_mentions_the_tag(rows):
    texts = {
        "Q: a\nA: <think>Let me": "Let me",
        "Q: a\n<think> Let me": " Let me",
        "Use <think>": "",
        "Think inside <think> tags. Q: a": None,
        "Use these: <think> and so on.\nA:": None,
        "Tag: <think>. What is it?": None,
        "Write `<think>` first. Q: a": None,
        "user:<think>\nfirst<turn>assistant:": None,
    }
    given = [{"text": text} for text in texts]
    assert thoughts(rows, given, no_chat_template=True) == list(texts.values())


def test_a_continued_thought_keeps_its_first_line_break():
    assert split_thinking("\nSo\n</think>\n\n5", TAGS, True, continued=True) == ("\nSo", "5")


def generate(text, strings, opened, drafts):
    """Run a model that writes `text`, and return the text that is kept."""
    script = [*(ord(character) for character in text), END]
    _, runner = fake_engine(
        drafts=drafts, accuracy=1, model=lambda _, seen: script[min(len(seen) - 1, len(text))]
    )
    stops = StopRules((END,), strings, lambda tokens: "".join(map(chr, tokens)), tags=TAGS)
    prompt, sample = torch.ones(1, dtype=torch.int32).numpy(), Sample(begins_thinking=opened)
    drain(
        Engine(runner, runner.capacity, stops), [Request(0, 0, prompt, 250, Sampling(), 0, sample)]
    )
    return stops.text(sample.tokens, opened), len(sample.tokens)


def test_a_stop_string_ends_a_sample_at_its_first_place_in_the_answer():
    rng = random.Random(0)
    for _ in range(150):
        thought, answer = ("".join(rng.choices("abcdefg\n", k=rng.randrange(60))) for _ in "12")
        answer, stop = f"x{answer}", rng.choice(["\n\n", "\n", "ab", "k>", "<"])
        before, opened = rng.choice(
            [
                ("", False),
                (f"\n\n<think>{thought}</think>\n\n", False),
                (f"{thought}</think>", True),
            ]
        )
        kept = before + answer.partition(stop)[0]
        tokens = len(kept) + (len(stop) if stop in answer else 1)
        assert generate(before + answer, (stop,), opened, rng.choice([0, 5])) == (kept, tokens)


def test_a_stop_string_that_is_the_end_tag_keeps_only_the_thinking():
    assert generate("<think>hm</think>Five", ("</think>",), False, 0) == ("<think>hm", 17)


@pytest.fixture(scope="module")
def thinker(tmp_path_factory):
    """A model that often writes its special end tag, and <turn>."""
    folder, module = tmp_path_factory.mktemp("thinker"), random_model(vocab_size=261)
    module.lm_head.weight.data[260] *= 3
    module.lm_head.weight.data[2] = module.lm_head.weight.data[260]
    module.save_pretrained(folder)
    with_template(CHAT_TEMPLATE, *TAGS).save_pretrained(folder)
    return folder


def begun_chats(tmp_path):
    chats = [
        [{"role": "user", "content": c}, {"role": "assistant", "content": "<think>So"}]
        for c in "abcd"
    ]
    return save_rows(tmp_path, [{"messages": chat} for chat in chats])


def test_a_special_token_that_is_a_stop_string_counts_only_in_the_answer(thinker, tmp_path):
    flags = ("--reasoning", "--continue-final-message", "--n=6", "--max-tokens=100", "--ignore-eos")
    source = begun_chats(tmp_path)
    free = run(thinker, source, tmp_path / "free", *flags)
    passed = 0
    for whole, row in zip(
        free, run(thinker, source, tmp_path / "out", *flags, "--stop=<turn>"), strict=True
    ):
        tokens = whole["completion_token_ids"]
        stopped = re.match("(.*?\u0104.*?\x02)", "".join(map(chr, tokens)), re.S)
        assert row["completion_token_ids"] == tokens[: stopped and stopped.end()]
        passed += bool(stopped) and 2 in tokens[: tokens.index(260)]
    assert passed


@pytest.mark.parametrize("thinks", [False, True])
def test_a_labels_probability_leaves_out_the_thinking_and_the_end_token(thinker, tmp_path, thinks):
    flags = ["--choice=yes", "--choice=no", "--logprobs", "--continue-final-message", "--n=2"]
    flags += ["--reasoning", "--max-tokens=100"] * thinks
    samples = run(thinker, begun_chats(tmp_path), tmp_path / "out", *flags)
    model, tokenizer = (
        kind.from_pretrained(thinker) for kind in (AutoModelForCausalLM, AutoTokenizer)
    )
    labelled = [sample for sample in samples if sample["finish_reason"] == "stop"]
    assert len(labelled) > 3
    for sample in labelled:
        prompt = tokenizer.encode(f"user:{sample['messages'][0]['content']}<turn>assistant:")
        prompt += tokenizer.encode(
            "<think>So", add_special_tokens=False, split_special_tokens=not thinks
        )
        tokens = torch.tensor([prompt + sample["completion_token_ids"][:-1]])
        with torch.no_grad():
            chances = model(tokens).logits[0, :-1].softmax(-1).gather(1, tokens[0, 1:, None])
        expected = chances[-len(sample["completion"]) :].double().prod().item()
        assert math.isclose(sample["choice_probability"], expected, rel_tol=1e-3)
    unlabelled = (s for s in samples if s["completion"] not in ("yes", "no"))
    assert all(sample["choice_probability"] is None for sample in unlabelled)
