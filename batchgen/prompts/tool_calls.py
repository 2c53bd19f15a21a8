"""Finds the calls of tools in a completion. The markup itself shows which family's format it is.

transformers' `parse_response` needs a response template, which most checkpoints lack.
"""

import ast
import json
import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from batchgen.prompts.chats import Tools
from batchgen.store.json_types import JSON, misfit

Call = dict[str, Any]  # {id?, type, function: {name, arguments}}

QUOTE = '<|"|>'  # Gemma 4's, around a string
# The markup that is a special token in some family's tokenizer.
CALL_TOKENS = frozenset(
    (
        *("<tool_call>", "</tool_call>", "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"),
        *("<|tool_call>", "<tool_call|>", QUOTE, "<|python_tag|>"),
        *("[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"),
    )
)
OPENING = re.compile(r"<tool_call>|<\|tool_call>|\[TOOL_CALLS\]|</think>")
NAME = r"([^\s<>{}\[\]\"]+)"
CONSTANTS = {"True": True, "False": False, "None": None}  # as Jinja prints them
TYPE_NAMES = {bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}
MALFORMED = (ValueError, RecursionError)


def parse_tool_calls(text: str, tools: Tools | None) -> tuple[str, list[Call]]:
    """The text around the calls, and the calls. A call that is malformed or cut stays text."""
    if not tools or (text.lstrip().startswith("<think>") and "</think>" not in text):
        return text, []
    reader = _Reader(text, tools)
    with suppress(*MALFORMED):
        return "", reader.llama()
    formats = {"<tool_call>": reader.tagged, "<|tool_call>": reader.gemma}
    content, calls, copied, searched = "", list[Call](), 0, 0
    while opening := OPENING.search(text, searched):
        reader.position = searched = opening.end()
        if opening[0] == "</think>":
            if text.index("</think>") == opening.start():  # Any calls so far were only thought of.
                content, calls, copied = "", [], 0
            continue
        with suppress(*MALFORMED):
            calls += formats.get(opening[0], reader.mistral)()
            content += text[copied : opening.start()]
            copied = searched = reader.position
    return ((content + text[copied:]).strip() if calls else text), calls


class _Reader:
    """Each method reads on from `position`, and raises ValueError if the text is otherwise."""

    def __init__(self, text: str, tools: Tools) -> None:
        self._text, self.position = text, 0
        functions = (_mapping(tool.get("function", tool)) for tool in tools)
        self._parameters = {str(f.get("name")): _mapping(f.get("parameters")) for f in functions}

    def llama(self) -> list[Call]:
        """The whole text is JSON objects. With no markup, only a tool's name makes one a call."""
        self._skip(r"<\|python_tag\|>")
        calls = self._items(lambda: _from_json(self._json()), ";", r"\Z")
        if not calls or any(call["function"]["name"] not in self._parameters for call in calls):
            raise ValueError
        return calls

    def tagged(self) -> list[Call]:
        if function := self._skip(f"<function={NAME}>"):  # Qwen3.5 and Qwen3-Coder
            pair = r"<parameter=([^<>\n]+)>\n?((?:(?!<parameter=).)*?)\n?</parameter>"
            call = self._from_pairs(function[1], pair + r"(?=\s*<(?:parameter=|/function>))")
            self._expect("</function>")
        elif function := self._skip(NAME):  # GLM
            pair = r"<arg_key>([^<>\n]+)</arg_key>\s*<arg_value>((?:(?!<arg_key>).)*?)</arg_value>"
            call = self._from_pairs(function[1], pair + r"(?=\s*<(?:arg_key>|/tool_call>))")
            if not call["function"]["arguments"] and function[1] not in self._parameters:
                raise ValueError  # It is just a word between the tags.
        else:  # Hermes, Qwen2.5 and Qwen3
            call = _from_json(self._json())
        self._expect("</tool_call>")
        return [call]

    def mistral(self) -> list[Call]:
        if named := self._skip(rf"{NAME}(?:\[CALL_ID\](\w+))?\[ARGS\]"):
            return [_call(named[1], self._json(), named[2])]
        self._expect(r"\[(?=\s*\{)")
        return self._items(lambda: _from_json(self._json()), ",", r"\]")

    def gemma(self) -> list[Call]:
        call = _call(self._expect(f"call:{NAME}")[1], self._gemma_value())
        self._expect(r"<tool_call\|>")
        return [call]

    def _gemma_value(self) -> Any:
        """JSON with QUOTE around strings, no escapes in them, and keys that may be bare."""
        string = f"{re.escape(QUOTE)}(.*?){re.escape(QUOTE)}"

        def pair() -> tuple[str, Any]:
            key = self._skip(string) or self._expect(r"([^{}\[\],:<]*[^{}\[\],:<\s])")
            self._expect(":")
            return key[1], self._gemma_value()

        if self._skip(r"\{"):
            return dict(self._items(pair, ",", r"\}"))
        if self._skip(r"\["):
            return self._items(self._gemma_value, ",", r"\]")
        if found := self._skip(string):
            return found[1]
        return None if self._skip("None") else self._json()

    def _from_pairs(self, name: str, pattern: str) -> Call:
        parameters, arguments = self._parameters.get(name, {}), {}
        declared = _mapping(parameters.get("properties", parameters))
        while pair := self._skip(pattern):
            arguments[pair[1]] = _typed(pair[2], _types(declared.get(pair[1]), parameters))
        return _call(name, arguments)

    def _items(self, item: Callable[[], Any], separator: str, end: str) -> list[Any]:
        items: list[Any] = []
        while not self._skip(end):
            items.append(item())
            self._expect(f"{separator}|(?={end})")
        return items

    def _json(self) -> Any:
        self._skip("")
        value, self.position = json.JSONDecoder().raw_decode(self._text, self.position)
        return value

    def _skip(self, pattern: str) -> re.Match[str] | None:
        """Pass any white space and the pattern, if that comes next."""
        if found := re.compile(rf"\s*+(?:{pattern})", re.DOTALL).match(self._text, self.position):
            self.position = found.end()
        return found

    def _expect(self, pattern: str) -> re.Match[str]:
        if found := self._skip(pattern):
            return found
        raise ValueError


def _mapping(value: Any) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def _from_json(value: Any) -> Call:
    call = _mapping(value)
    arguments = call.get("arguments", call.get("parameters", {} if len(call) == 1 else None))
    arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
    return _call(call.get("name"), arguments, call.get("id"))


def _call(name: Any, arguments: Any, call_id: Any = None) -> Call:
    call: Call = {"id": call_id} if isinstance(call_id, str) else {}
    call |= {"type": "function", "function": {"name": name, "arguments": arguments}}
    is_call = name and isinstance(name, str) and isinstance(arguments, dict)
    if not is_call or misfit(json.dumps(call), JSON):
        raise ValueError
    return call


def _types(schema: Any, parameters: dict[str, Any], depth: int = 0) -> set[str]:
    """The names of the JSON types that a parameter may have. Empty if its schema does not say."""
    schema = _mapping(schema) if depth < 4 else {}

    def listed(*keys: str) -> list[Any]:
        values = (schema[key] for key in keys if key in schema)
        return [item for v in values for item in (v if isinstance(v, list) else [v])]

    definitions = _mapping(parameters.get("$defs", parameters.get("definitions")))
    others = [definitions.get(str(reference).split("/")[-1]) for reference in listed("$ref")]
    types = {"string" if str(name).startswith("str") else str(name) for name in listed("type")}
    types |= set(map(_type_name, listed("enum", "const")))
    for other in others + listed("anyOf", "oneOf", "allOf"):
        types |= _types(other, parameters, depth + 1)
    return types | {"null"} if schema.get("nullable") else types


def _type_name(value: Any) -> str:
    return "null" if value is None else TYPE_NAMES.get(type(value), "string")


def _typed(text: str, types: set[str]) -> Any:
    """These formats write a string without quotes, so only the schema tells "7" from 7."""
    try:
        value = _literal(text.strip())
    except (*MALFORMED, SyntaxError, TypeError, MemoryError):
        return text
    kind = _type_name(value)
    allowed = "string" not in types or kind in types or (kind == "integer" and "number" in types)
    return value if allowed and kind != "string" else text


def _literal(text: str) -> Any:
    """JSON, or a value as Python prints it, which some chat templates do."""
    if text in CONSTANTS:
        return CONSTANTS[text]
    try:
        return json.loads(text)
    except ValueError:
        if not text.startswith(("[", "{")):
            raise
        return json.loads(json.dumps(ast.literal_eval(text)))
