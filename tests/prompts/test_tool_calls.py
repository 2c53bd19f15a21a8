"""A call that a published chat template writes is parsed back into the same call."""

import json

import pytest

from batchgen.prompts.detokenizer import Detokenizer
from batchgen.prompts.tool_calls import CALL_TOKENS, parse_tool_calls
from batchgen.settings import EDITION, Recipe
from row_prompts import published_tokenizer, with_template

PARAMETERS = {
    "text": ({"type": "string"}, ' a "quoted" {line},\n\\n <b>é</b> </tool_call>\n'),
    "digits": ({"type": "string"}, "7"),
    "code": ({"$ref": "#/$defs/Code"}, "12"),
    "word": ({"type": "string"}, "None"),
    "count": ({"type": "integer"}, -7),
    "share": ({"type": "number"}, 2.5e-9),
    "flag": ({"type": "boolean"}, True),
    "nothing": ({"type": "string", "nullable": True}, None),
    "either": ({"type": "string", "anyOf": [{"type": "string"}, {"type": "number"}]}, 3),
    "items": ({"type": "array"}, [1, "a, b", None, []]),
    "inner": ({"type": "object"}, {"two words": {"x": False}}),
}
SCHEMA = {
    "type": "object",
    "properties": {k: {"description": k} | schema for k, (schema, _) in PARAMETERS.items()},
    "$defs": {"Code": {"enum": ["12", "13"]}},
}
TOOLS = [
    {
        "type": "function",
        "function": {"name": "files.find", "description": "", "parameters": SCHEMA},
    }
]


def call(**arguments):
    return {"type": "function", "function": {"name": "files.find", "arguments": arguments}}


def as_generated(name, turn):
    """An assistant's turn as the model would write it, after the detokenizer."""
    tokenizer = published_tokenizer(name)
    tokenizer = with_template(
        tokenizer.chat_template, *tokenizer.get_added_vocab(), *CALL_TOKENS, "<|tool_response>"
    )
    chat = [{"role": "user", "content": "Look."}]
    options = {"tools": TOOLS, "tokenize": False, "enable_thinking": False}
    whole = tokenizer.apply_chat_template([*chat, turn], **options)
    text = whole.split("Look.")[1].split("</think>")[-1]
    for header in ("assistant<|end_header_id|>", "<|im_start|>assistant", "<|turn>model"):
        text = text.split(header)[-1]
    recipe = Recipe(max_model_len=9, edition=EDITION, tool_calls=True)
    return Detokenizer(tokenizer, recipe).decode(tokenizer.encode(text, add_special_tokens=False))


@pytest.mark.parametrize(
    "name",
    [
        *("qwen2_5", "qwen3", "qwen3_5_think", "qwen3_6", "qwen3_coder", "qwen3_coder_v2"),
        *("gemma4", "gemma4_v10", "glm4moe", "glm4_7", "llama3_1", "mistral_medium_3_5"),
    ],
)
def test_calls_come_back_from_each_familys_template(name):
    calls, content = [call(**{k: value for k, (_, value) in PARAMETERS.items()}), call()], "Sure."
    if name == "llama3_1":  # It shows one call, and no text beside it.
        calls, content = calls[:1], ""
    text = as_generated(name, {"role": "assistant", "content": content, "tool_calls": calls})
    found = parse_tool_calls(text, TOOLS)
    assert json.dumps(found, sort_keys=True) == json.dumps([content, calls], sort_keys=True)

    # Wherever the sample is cut, no call is made up and nothing is lost.
    for end in range(len(text)):
        rest, some = parse_tool_calls(text[:end], TOOLS)
        assert some == calls[: len(some)] and (some or rest == text[:end])


ONE = '{"name": "files.find", "arguments": {"count": 1}}'


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (f'[TOOL_CALLS] [{ONE[:-1]}, "id": "a1"}}, {ONE}]', [{"id": "a1"}, {}]),
        ('[TOOL_CALLS]files.find[CALL_ID]a1[ARGS]{"count": 1}', [{"id": "a1"}]),
        (f"<|python_tag|>{ONE}; {ONE}", [{}, {}]),
        ('<tool_call>{"name": "files.find", "arguments": "{\\"count\\": 1}"}</tool_call>', [{}]),
    ],
)
def test_older_and_looser_forms_are_read(text, expected):
    assert parse_tool_calls(text, TOOLS) == ("", [more | call(count=1) for more in expected])


@pytest.mark.parametrize(
    "text",
    [
        "<tool_call>hello</tool_call>",
        '<tool_call>{"name": "files.find", "arguments": [1]}</tool_call>',
        '<tool_call>{"name": "files.find", "count": 1}</tool_call>',
        '<tool_call>{"name": "files.find", "arguments": {"count": NaN}}</tool_call>',
        '<tool_call>{"name": "files.find", "arguments": {"text": "\\ud800"}}</tool_call>',
        "<tool_call><function=f><parameter=a>\n1\n<parameter=b>\n2\n</parameter></function>"
        "</tool_call>",
        "<tool_call>f<arg_key>a</arg_key><arg_value>1<arg_key>b</arg_key><arg_value>2</arg_value>"
        "</tool_call>",
        "<|tool_call>call:f{a:word}<tool_call|>",
        pytest.param("<|tool_call>call:f{a:" + "[" * 5000, id="deep"),
        "[TOOL_CALLS][]",
        '{"name": "Ada", "parameters": {}}',
        f"<think>Perhaps <tool_call>{ONE}</tool_call></think>No.",
    ],
)
def test_what_is_no_whole_call_stays_text_beside_one_that_is(text):
    assert parse_tool_calls(text, TOOLS) == (text, [])
    followed = f"{text}\n<tool_call>{ONE}</tool_call>"
    assert parse_tool_calls(followed, TOOLS) == (text, [call(count=1)])


def test_a_chat_without_tools_has_no_calls_and_a_job_without_them_no_markup():
    text = f"<tool_call>{ONE}</tool_call>"
    assert parse_tool_calls(text, None) == (text, [])
    tokenizer = with_template("", *CALL_TOKENS)
    detokenizer = Detokenizer(tokenizer, Recipe(max_model_len=9, edition=EDITION))
    assert detokenizer.decode(tokenizer.encode(text)) == ONE
