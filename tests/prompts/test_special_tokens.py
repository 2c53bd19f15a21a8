"""Cells stay text, a raw prompt may hold special tokens, and the tokenizer adds one start token."""

import pytest
from tokenizers import AddedToken, processors

from random_models import CHAT_TEMPLATE, byte_tokenizer
from row_prompts import sentencepiece_tokenizer, with_template


def asked(text):
    return f"⟦<s>⟧user:{text}⟦<turn>⟧assistant:"


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        ("{{ a }}", "<s>40</s> <S"),
        ("{{ a | lower }}>", "<s>40</s> <s>"),
        ("{{ a[:2] }}{{ b }}", "<s>"),
        ("{{ a | length }}{{ a[:3] }}", "12<s>"),
        ("</s>{{ a }}{{ '<turn>' if b }}", "⟦</s>⟧<s>40</s> <S⟦<turn>⟧"),
        ("<turn>{{ a | replace('<s>', '') }}", "⟦<turn>⟧40</s> <S"),
    ],
)
def test_only_the_special_tokens_that_a_template_spells_are_tokens(rows, template, expected):
    given = [{"a": "<s>40</s> <S", "b": ">"}]
    assert rows.texts(given, prompt_template=template) == [asked(expected)]
    assert rows.texts(given, prompt_template=template, no_chat_template=True) == [
        f"⟦<s>⟧{expected}"
    ]


def test_a_prompt_column_is_text_in_a_chat_and_tokens_when_raw(rows, caplog):
    assert rows.texts([{"text": "a<turn>"}], no_chat_template=True) == ["⟦<s>⟧a⟦<turn>⟧"]
    assert not caplog.text
    assert rows.texts([{"text": "a<turn>"}] * 2) == [asked("a<turn>")] * 2
    assert caplog.text.count("spells a special token") == 1


def test_flags_may_hold_special_tokens_and_escaped_json_may_not(rows):
    saved = r'[{"role": "user", "content": "\u003cs\u003e"}]'
    [text] = rows.texts([{"messages": saved}], system_prompt="</s>")
    assert text == "⟦<s>⟧system:⟦</s>⟧⟦<turn>⟧user:<s>⟦<turn>⟧assistant:"


def test_a_template_still_finds_its_markup_in_an_assistant_turn(rows):
    answer = "m.content.split('<end>')[-1] if m.role == 'assistant' else m.content"
    tokenizer = with_template(CHAT_TEMPLATE.replace("m.content", answer), "<end>")
    turns = [("user", "a<end>"), ("assistant", "hm<end>b<s>"), ("user", "c")]
    [text] = rows.texts([{"messages": [{"role": r, "content": c} for r, c in turns]}], tokenizer)
    assert text == asked("a<end>⟦<turn>⟧assistant:b<s>⟦<turn>⟧user:c")


def test_a_special_token_that_cannot_stay_text_fails_its_row(rows):
    tokenizer = with_template("{{ messages[0].content[:5] | replace('<turn', '') }}")
    texts = rows.texts([{"text": "<s> and more"}, {"text": "<turn>"}, {"text": "a"}], tokenizer)
    assert "a cell holds '<s>'" in texts[0] and texts[1:] == [
        "error: the prompt has no tokens",
        "a",
    ]


def test_the_text_around_a_special_token_is_tokenized_as_ever(rows):
    """SentencePiece puts a space before a text, and this token absorbs the one after it."""
    tokenizer = sentencepiece_tokenizer()
    tokenizer.add_tokens([AddedToken("<go>", special=True, rstrip=True, normalized=False)])
    tokenizer.chat_template = "the<go> the {{ messages[0].content }}</s>is"
    plain, spelled = rows.prompts([{"text": "<b> is"}, {"text": "<s> is"}], tokenizer)
    b, s = tokenizer.convert_tokens_to_ids(["b", "s"])
    assert plain.tokens.tolist() == tokenizer.encode(
        "the<go>the <b> is</s>is", add_special_tokens=False
    )
    assert spelled.tokens.tolist() == [s if t == b else t for t in plain.tokens.tolist()]


def test_documents_are_cut_and_split_by_their_length_as_text(rows):
    given = [{"text": "<turn>" * 40}]
    [cut] = rows.prompts(given, truncate_documents=True, max_model_len=100, max_tokens=10)
    assert len(cut.tokens) == 90 and cut.cut_characters == 240 - (90 - 17)
    assert rows.texts(given, split_tokens=60) == [asked("<turn>" * 10)] * 4


@pytest.mark.parametrize("frame", ["<s> $A", "<s> $A </s>"])
def test_a_raw_prompt_has_one_start_token_and_nothing_else_added(rows, frame):
    tokenizer = byte_tokenizer()
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
        frame, special_tokens=[("<s>", 0), ("</s>", 1)]
    )
    given = [{"text": text} for text in ("a", "<s>a", "\n<s>a", "a<s>", "a</s>")]
    assert rows.texts(given, tokenizer, no_chat_template=True) == [
        *("⟦<s>⟧a", "⟦<s>⟧a", "\n⟦<s>⟧a", "⟦<s>⟧a⟦<s>⟧", "⟦<s>⟧a⟦</s>⟧")
    ]
    templated = rows.texts(
        given[:1], tokenizer, no_chat_template=True, prompt_template="<s>{{text}}"
    )
    assert templated == ["⟦<s>⟧a"]
