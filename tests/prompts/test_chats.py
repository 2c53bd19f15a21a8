"""Chats and their tools reach the model as transformers would show them."""

import copy
import json
import random
import re

import jinja2
import pandas as pd
import pyarrow as pa
import pytest

from row_prompts import TOOL_TEMPLATE, published_tokenizer, with_template

TOOL = {
    "type": "function",
    "function": {"name": "tide", "description": "d", "parameters": {"type": "object"}},
}
CALL = {"type": "function", "function": {"name": "tide", "arguments": {"port": "Oslo"}}}
ASKED = {"role": "user", "content": "When?"}
CHAT = [ASKED, {"role": "assistant", "tool_calls": [CALL]}, {"role": "tool", "content": "5"}]
SHOWN = '⟦<s>⟧user:When?⟦<turn>⟧assistant:tide{"port": "Oslo"}⟦<turn>⟧tool:5⟦<turn>⟧assistant:'
STAND_INS = "ЖФЮЯ"  # letters that take the place of special tokens, for the expected value


def random_json(rng, words, depth=2):
    scalars = [18, 2.5, 3.0, 2**53 + 1, -1, True, False, None, "", "2024-01-02", "18"]
    kind = rng.random() if depth else 1
    if kind < 0.2:
        return [random_json(rng, words, depth - 1) for _ in range(rng.randrange(3))]
    if kind < 0.4:
        return random_object(rng, words, depth - 1)
    return rng.choice(scalars) if rng.random() < 0.7 else random_text(rng, words)


def random_object(rng, words, depth=2):
    return {key: random_json(rng, words, depth) for key in rng.sample("abcd", rng.randrange(4))}


def random_text(rng, words):
    return "w" + "".join(rng.choices([*words, " tide", "\n", "é🙂", '"', "<", "{{ x }}"], k=3))


def random_row(rng, words):
    """A row, and the same with its calls' arguments parsed."""
    chat = [{"role": "system", "content": random_text(rng, words)}] * rng.randrange(2)
    for _ in range(rng.randrange(3)):
        chat.append({"role": "user", "content": random_text(rng, words)})
        if rng.random() < 0.7:
            function = {"name": "tide", "arguments": random_object(rng, words)}
            call = {"id": "abcdefghi", "type": "function", "function": function}
            content = rng.choice([{}, {"content": None}, {"content": ""}])
            chat.append({"role": "assistant", **content, "tool_calls": [call]})
            result = random_text(rng, words)
            chat.append({"role": "tool", "tool_call_id": "abcdefghi", "content": result})
        chat.append({"role": "assistant", "content": random_text(rng, words)})
    parsed = {"messages": [*chat, {"role": "user", "content": random_text(rng, words)}]}
    if rng.random() < 0.7:
        fields = {k: {"type": "string", "description": "d"} for k in rng.sample("abc", 2)}
        schema = {"type": "object", "properties": fields, "required": []}
        about = {"name": "tide", "description": random_text(rng, words), "parameters": schema}
        parsed["tools"] = [{"type": "function", "function": about}]
    row = copy.deepcopy(parsed)
    for message in row["messages"]:
        for call in message.get("tool_calls", ()):
            if rng.random() < 0.5:
                call["function"]["arguments"] = json.dumps(call["function"]["arguments"])
    return row, parsed


def expected_tokens(tokenizer, text, words):
    """Tokenize a prompt whose cells had stand-ins, which become the text of `words` again."""
    special = {t.content: i for i, t in tokenizer.added_tokens_decoder.items()}
    tokens, restore = [], dict(zip(map(ord, STAND_INS), words, strict=True))
    for piece in re.split(f"({'|'.join(map(re.escape, special))})", text):
        spelled = tokenizer.backend_tokenizer.pre_tokenizer.pre_tokenize_str(
            piece.translate(restore)
        )
        letters = [letter for word, _ in spelled for letter in word]
        tokens += [special[piece]] if piece in special else tokenizer.convert_tokens_to_ids(letters)
    return tokens


@pytest.mark.parametrize("name", ["own", "qwen3", "llama3_1", "gptoss", "gemma4", "mistral_v3"])
def test_a_chats_prompt_is_what_transformers_gives_for_that_row_alone(rows, name):
    tokenizer = with_template(TOOL_TEMPLATE) if name == "own" else published_tokenizer(name)
    added = [token.content for token in tokenizer.added_tokens_decoder.values()]
    # These are what Gemma's template itself looks for in a turn.
    words = ["<s>", "</s>", *[word for word in added if "channel" not in word][-2:]]
    given = [random_row(random.Random(seed), words)[0] for seed in range(40)]
    compared = 0
    for seed, prompt in enumerate(rows.prompts(given, tokenizer)):
        row = random_row(random.Random(seed), STAND_INS)[1]
        try:
            text = tokenizer.apply_chat_template(
                row["messages"], tools=row.get("tools"), add_generation_prompt=True, tokenize=False
            )
        except (jinja2.TemplateError, TypeError):
            continue
        assert prompt.tokens.tolist() == expected_tokens(tokenizer, text, words), seed
        compared += 1
    assert compared >= 10  # Mistral's template takes only some of these chats.


def test_a_json_rows_prompt_holds_its_own_values(rows):
    source, words = "{{ a }} {{ b.a }} {{ b }}", ["<s>", "</s>", "<turn>", "x"]

    def row(seed, words):
        rng = random.Random(seed)
        return {"a": [random_json(rng, words)], "b": random_object(rng, words) | {"a": seed or 0.5}}

    tokenizer, template = with_template(TOOL_TEMPLATE), jinja2.Template(source)
    prompts = rows.prompts([row(seed, words) for seed in range(200)], prompt_template=source)
    for seed, prompt in enumerate(prompts):
        chat = [{"role": "user", "content": template.render(row(seed, STAND_INS))}]
        text = tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
        assert prompt.tokens.tolist() == expected_tokens(tokenizer, text, words), seed


def with_call(**message):
    return [ASKED, {"role": "assistant", **message}, CHAT[2]]


@pytest.mark.parametrize(
    "saved",
    [
        CHAT,
        json.dumps(CHAT),
        json.dumps(CHAT, indent=2),
        json.dumps(json.dumps(CHAT)),
        repr(CHAT),
        json.dumps([json.dumps(message) for message in CHAT]),
        {
            "role": ["user", "assistant", "tool"],
            "content": ["When?", None, "5"],
            "tool_calls": [None, [CALL], None],
        },
        with_call(content=None, tool_calls=json.dumps([CALL])),
        with_call(tool_calls=[CALL["function"]]),
        with_call(tool_calls=[{"name": "tide", "parameters": {"port": "Oslo"}}]),
        with_call(tool_calls=[{"name": "tide", "args": {"port": "Oslo"}}]),
        json.dumps([{"from": "human", "content": "When?"}, *CHAT[1:]]),
        with_call(function_call={"name": "tide", "arguments": '{"port": "Oslo"}'}),
        [*CHAT[:2], {"role": "tool", "content": 5}],
        [
            {"from": "human", "value": "When?"},
            {"from": "function_call", "value": json.dumps(CALL["function"])},
            {"from": "observation", "value": "5"},
        ],
    ],
)
def test_whatever_was_saved_as_a_chat_is_read_as_one(rows, saved):
    assert rows.texts([{"messages": saved}]) == [SHOWN]


def test_chats_that_pandas_wrote_to_csv_are_read(rows, tmp_path):
    pd.DataFrame({"messages": [CHAT], "tools": [[TOOL]]}).to_csv(tmp_path / "in.csv")
    tools = f"⟦<s>⟧{json.dumps([TOOL])}⟦<turn>⟧"
    assert rows.texts(tmp_path / "in.csv") == [SHOWN.replace("⟦<s>⟧", tools)]


@pytest.mark.parametrize("as_lists", [False, True])
def test_chats_that_went_from_parquet_to_csv_are_read(rows, tmp_path, as_lists):
    """Those are printed by numpy, with no commas between turns."""
    odd = "} {'a' array(, dtype=object)\n\""
    turns = {"id": [1, 2], "role": ["system", "user"], "content": ["a", odd]}
    lists = {"messages": [turns if as_lists else pa.table(turns).to_pylist()]}
    pa.table(lists).to_pandas().to_csv(tmp_path / "in.csv")
    expected = f"⟦<s>⟧system:a⟦<turn>⟧user:{odd}⟦<turn>⟧assistant:"
    assert rows.texts(tmp_path / "in.csv") == [expected]


@pytest.mark.parametrize(
    ("saved", "cause"),
    [
        (json.dumps(CHAT)[:70], "is cut short"),
        (repr([{"id": 1} | ASKED, ...]), "not valid JSON"),
        (json.dumps([CHAT]), "a list of chats"),
        (json.dumps({"messages": CHAT}), "give the chat its own column"),
        (json.dumps([ASKED, {"speaker": "me"}]), "neither role and content"),
        (with_call(tool_calls=[{"name": "tide", "arguments": "{port"}]), "not valid JSON: '{port'"),
    ],
)
def test_a_chat_that_cannot_be_read_is_not_sent_as_text(rows, saved, cause):
    assert cause in rows.texts([{"messages": saved}])[0]


@pytest.mark.parametrize(
    "text",
    ['[{"role": "cook", "name": "A"}]', json.dumps([ASKED]) + " Is this valid?", "[1] Why?", "{}"],
)
def test_text_that_only_looks_like_a_chat_stays_text(rows, text):
    assert rows.texts([{"prompt": text}]) == [f"⟦<s>⟧user:{text}⟦<turn>⟧assistant:"]


def test_parquets_padding_does_not_reach_arguments_or_schemas(rows):
    other = {"name": "time", "arguments": {"zone": 1}}
    chats = [CHAT, with_call(tool_calls=[{"type": "function", "function": other}])]
    tools = [[TOOL], [{"type": "function", "function": {"name": "time", "strict": True}}]]
    texts = rows.texts(pa.table({"messages": chats, "tools": tools}))
    assert texts[0] == SHOWN.replace("⟧", f"⟧{json.dumps([TOOL])}⟦<turn>⟧", 1)
    assert 'time{"zone": 1}' in texts[1] and "null" not in texts[1]


def test_a_tools_column_goes_with_chats_and_with_text_only_if_named(rows, caplog):
    given = [{"prompt": [ASKED], "tools": json.dumps([TOOL])}, {"prompt": "When?", "tools": TOOL}]
    assert ["tide" in text for text in rows.texts(given)] == [True, False]
    assert "--tools-column tools" in caplog.text
    assert ["tide" in text for text in rows.texts(given, tools_column="tools")] == [True, True]
    assert ["tide" in text for text in rows.texts(given, tools_column="")] == [False, False]
    assert "--tools-column ''" in rows.texts([{"messages": [ASKED], "tools": "a saw"}])[0]


def test_rows_with_tools_take_the_models_tool_use_template(rows):
    tokenizer = with_template({"default": "plain", "tool_use": "{{ tools[0].function.name }}"})
    given = [{"messages": [ASKED], "tools": [TOOL]}, {"messages": [ASKED], "tools": []}]
    assert rows.texts(given, tokenizer) == ["tide", "plain"]


def test_templates_that_need_content_or_arguments_as_text_get_them(rows):
    turns = "{% for m in messages %}{{ '' + m.content }}{% for c in m.tool_calls %}"
    tokenizer = with_template(turns + "{{ '' + c.function.arguments }}{% endfor %}{% endfor %}")
    assert rows.texts([{"messages": CHAT}], tokenizer) == ['When?{"port": "Oslo"}5']


def test_what_a_template_leaves_out_is_named(rows, caplog):
    shown = "{% for m in messages if m.role != 'Human' %}{{ m.content }}{% endfor %}"
    given = [{"messages": CHAT, "tools": [TOOL]}, {"messages": [ASKED | {"role": "Human"}, ASKED]}]
    assert "leaves out turns with the role 'Human'" in rows.texts(given, with_template(shown))[1]
    assert "Row 0 has tools," in caplog.text and "Row 0 has tool calls," in caplog.text


@pytest.mark.parametrize(
    ("name", "chat", "warning"),
    [
        ("phi4", CHAT, "has a tool turn,"),
        ("gptoss", [ASKED, {"role": "system", "content": "Late"}, ASKED], "has a system turn,"),
        ("deepseek_r1_distill", CHAT, "has tool calls,"),
        ("qwen3", CHAT, None),
    ],
)
def test_what_a_published_template_passes_over_is_named(rows, caplog, name, chat, warning):
    assert "error" not in rows.texts([{"messages": chat}], published_tokenizer(name))[0]
    assert warning in caplog.text if warning else "does not show" not in caplog.text
