"""Reads a prompt cell as text, or as a chat in any of its usual forms, and tools and schemas."""

import ast
import json
import re
from typing import Any

from batchgen.inputs.cells import Struct

Message = dict[str, Any]
Chat = list[Message]
Tools = list[dict[str, Any]]

SHAREGPT_ROLES = {"human": "user", "gpt": "assistant"}
# A turn that has a role and one of these is a message.
BODY_KEYS = {"content", "tool_calls", "function_call", "parts"}
# The other names of a call's arguments: Llama's, LangChain's and Anthropic's.
ARGUMENT_KEYS = ("arguments", "parameters", "args", "input")
CHAT_OPENING = re.compile(r"""\s*\[\s*\{\s*["']""")
CHAT_ROLE = re.compile(r"""(["'])(role|from)\1\s*:\s*\1(system|user|human|assistant|gpt)\1""")
# A quoted string, or else what numpy prints that Python can't read: `array(...)`, and no commas.
NUMPY_SYNTAX = re.compile(
    r"""('(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+")|(?<=\})(\s+)(?=\{)|array\(|(?:,\s*dtype=\w+)?\)"""
)
JSON = json.JSONDecoder(parse_constant=lambda name: None)  # NaN is null


class BadPrompt(Exception):
    """This row can't be generated. The message goes in its `error` column."""

    def __init__(self, message: str, tokens: int = 0) -> None:
        super().__init__(message)
        self.tokens = tokens  # the prompt's length if it is too long and was fully counted, else 0


def read_prompt(cell: Any, edition: int) -> str | Chat:
    if isinstance(cell, bytes):
        cell = cell.decode()
    if isinstance(cell, str):
        cell = (_saved_chat(cell) if edition > 1 else _json_chat(cell)) or cell
    if cell is None:
        raise BadPrompt("the prompt is null")
    if not isinstance(cell, list | dict):
        # A JSON column may hold a number among its texts.
        text = cell if isinstance(cell, str) else json.dumps(cell)
        if not text.strip():
            raise BadPrompt("the prompt is blank")
        return text

    return read_chat(_turns_of(cell) if isinstance(cell, dict) else cell, edition)


def read_chat(turns: list[Any], edition: int) -> Chat:
    chat = list(map(_message if edition > 1 else _plain_message, turns))
    if not any(str(message.get("content", "")).strip() for message in chat):
        raise BadPrompt("the prompt is blank")
    return chat


def read_tools(cell: Any, column: str) -> Tools | None:
    """A list of tools' JSON schemas, or one, or either as JSON text. None if there is no tool."""
    if isinstance(cell, bytes):
        cell = cell.decode()
    if not (cell.strip() if isinstance(cell, str) else cell):
        return None
    tools = decoded(cell)
    tools = [decoded(tool) for tool in (tools if isinstance(tools, list) else [tools])]
    if tools != [None] and not all(isinstance(tool, dict) for tool in tools):
        raise BadPrompt(
            f"column {column!r} is not a list of tools' JSON schemas; "
            "--tools-column '' leaves it out"
        )
    return _unpadded([tool for tool in tools if tool]) or None


def read_schema(cell: Any, column: str) -> str | None:
    """A JSON schema, or its JSON text, as JSON with its keys in order. None for an empty cell."""
    cell = cell.decode() if isinstance(cell, bytes) else cell
    if (isinstance(cell, str) and not cell.strip()) or (schema := decoded(cell)) is None:
        return None
    if not isinstance(schema, dict):
        raise BadPrompt(f"column {column!r} holds {str(cell)[:40]!a}, which is not a JSON schema")
    try:
        return json.dumps(_unpadded(schema))
    except TypeError as error:
        raise BadPrompt(f"column {column!r} is not a JSON schema: {error}") from error


def value_at(cell: Any, keys: list[str]) -> Any:
    """Follow keys, or positions in a list, into a struct or JSON. None if one is absent."""
    for key in keys:
        cell = decoded(cell.decode() if isinstance(cell, bytes) else cell)
        if isinstance(cell, list):
            cell = cell[int(key)] if key.isdecimal() and int(key) < len(cell) else None
        elif isinstance(cell, dict):
            cell = cell.get(key)
        elif cell is not None and cell != "":
            raise BadPrompt(f"{str(cell)[:40]!a} is not a JSON object, and so has no key {key!r}")
        else:
            return None
    return cell


def decoded(value: Any) -> Any:
    """Parse JSON text, however often it was encoded, or a Python literal as pandas writes in CSV.

    Any other value comes back as it is.
    """
    try:
        while isinstance(value, str):
            value = JSON.decode(value)
    except (ValueError, RecursionError):
        if re.match(r"\s*\[?\s*\{\s*'", value) and value.rstrip().endswith(("]", "}")):
            try:
                literal = NUMPY_SYNTAX.sub(lambda m: m[1] or "," * bool(m[2]), value.strip())
                return JSON.decode(json.dumps(ast.literal_eval(literal)))
            except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                pass
    return value


def _saved_chat(text: str) -> Any:
    """Parse a chat that was saved as text. None for any other text or JSON."""
    if not text.lstrip().startswith(("[", "{", '"[')):
        return None
    value = decoded(text)
    if isinstance(value, list):
        if value and isinstance(value[0], list) and any(map(_is_message, value[0])):
            raise BadPrompt("the prompt is a list of chats; give each chat its own row")
        return value if any(_is_message(decoded(turn)) for turn in value) else None
    if isinstance(value, dict):
        is_struct_of_lists = isinstance(value.get("role", value.get("from")), list)
        is_message = _is_message(value) and (is_struct_of_lists or CHAT_ROLE.search(text))
        return value if is_message or _holds_chat(value) else None
    if CHAT_OPENING.match(text) and CHAT_ROLE.search(text) and not _only_quotes_json(text):
        raise BadPrompt("the prompt begins as a saved chat, but is cut short or is not valid JSON")
    return None


def _only_quotes_json(text: str) -> bool:
    """Whether it begins with a whole JSON value, and so goes on with other text."""
    try:
        return bool(JSON.raw_decode(text.lstrip()))
    except (ValueError, RecursionError):
        return False


def _holds_chat(value: dict[str, Any]) -> bool:
    lists = (value.get(key) for key in ("messages", "conversations"))
    return any(isinstance(turns, list) and any(map(_is_message, turns)) for turns in lists)


def _is_message(turn: Any) -> bool:
    keys = turn.keys() if isinstance(turn, dict) else set()
    is_mixed = "content" in keys and turn.get("from") in ("system", *SHAREGPT_ROLES)
    return ("role" in keys and bool(keys & BODY_KEYS)) or keys >= {"from", "value"} or is_mixed


def _turns_of(columns: dict[str, Any]) -> list[Any]:
    """Turn a struct of lists into a list of structs. A lone message is a chat of one turn."""
    if _holds_chat(columns):
        raise BadPrompt(
            "the prompt is an object with a chat inside; give the chat its own column, or name it "
            "by a path, as in --prompt-column body.messages"
        )
    if isinstance(columns.get("role", columns.get("from")), str):
        return [columns]
    lists = {name: values for name, values in columns.items() if isinstance(values, list)}
    if not lists or len({len(values) for values in lists.values()}) > 1:
        raise BadPrompt("the prompt is a struct, but not one of equally long lists")
    return [dict(zip(lists, turn, strict=True)) for turn in zip(*lists.values(), strict=True)]


def _message(turn: Any) -> Message:
    """A message in transformers' form, with its tool calls' arguments parsed as vLLM does."""
    if not _is_message(turn := decoded(turn)):
        raise BadPrompt("a message has neither role and content, nor from and value")
    message = {name: _unpadded(value) for name, value in turn.items() if value is not None}
    if "role" not in message:
        names = {"from": "role", "value": "content"}
        message = {names.get(name, name): value for name, value in message.items()}
        # LLaMA-Factory's ShareGPT has two more roles.
        if message.get("role") == "function_call":
            message |= {"role": "assistant", "tool_calls": message.pop("content", "")}
        elif message.get("role") == "observation":
            message["role"] = "tool"
    if not isinstance(role := message.get("role"), str):
        raise BadPrompt("a message's role is not text")
    message["role"] = SHAREGPT_ROLES.get(role, role)
    if "parts" in message and "content" not in message:
        message["content"] = message.pop("parts")

    content = message.get("content")
    # A tool's result may be any JSON.
    if isinstance(content, list) and (role != "tool" or any(map(_is_typed_text, content))):
        message["content"] = _joined(content)
    elif role != "tool" and not isinstance(content, str | None):
        raise BadPrompt("a message's content is not text")

    if call := message.pop("function_call", None):  # OpenAI's older form
        message.setdefault("tool_calls", [call])
    if calls := message.get("tool_calls"):
        calls = decoded(calls)
        message["tool_calls"] = list(map(_call, calls if isinstance(calls, list) else [calls]))
    return message


def _call(call: Any) -> dict[str, Any]:
    if not isinstance(call := decoded(call), dict):
        raise BadPrompt("a tool call is not an object")
    if "function" not in call:
        inner = {key: call[key] for key in ("name", *ARGUMENT_KEYS) if key in call}
        outer = {key: value for key, value in call.items() if key not in inner}
        call = {"type": "function"} | outer | {"function": inner}
    if not isinstance(function := decoded(call["function"]), dict):
        raise BadPrompt("a tool call's function is not an object")
    key = next((key for key in ARGUMENT_KEYS if key in function), "arguments")
    function = {"arguments" if name == key else name: value for name, value in function.items()}
    arguments = decoded(function.get("arguments"))
    if isinstance(arguments, str) and arguments.strip():
        raise BadPrompt(f"a tool call's arguments are not valid JSON: {arguments[:60]!a}")
    return call | {"function": function | {"arguments": arguments or {}}}


def _is_typed_text(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") == "text"


def _joined(parts: list[Any]) -> str:
    if not all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in parts):
        raise BadPrompt("a message has a part that is not text")
    return "".join(part["text"] for part in parts)


def _unpadded(value: Any) -> Any:
    """Parquet gives every struct the fields of all rows, with nulls where a row had none."""
    if isinstance(value, dict):
        padded = isinstance(value, Struct)
        return {k: _unpadded(v) for k, v in value.items() if v is not None or not padded}
    return list(map(_unpadded, value)) if isinstance(value, list) else value


# A job of edition 1 reads chats by the functions below, which know no tool calls.


def _json_chat(text: str) -> list[Any] | None:
    if not text.lstrip().startswith("["):
        return None
    try:
        turns = json.loads(text)
    except (ValueError, RecursionError):
        return None
    return turns if all(map(_is_plain_message, turns)) else None


def _is_plain_message(turn: Any) -> bool:
    keys = turn.keys() if isinstance(turn, dict) else set()
    return keys >= {"role", "content"} or keys >= {"from", "value"}


def _plain_message(turn: Any) -> Message:
    if not _is_plain_message(turn):
        raise BadPrompt("a message has neither role and content, nor from and value")
    message = {name: value for name, value in turn.items() if value is not None}
    role = message.pop("role", None) or message.pop("from", None)
    content = message.pop("content", None) or message.pop("value", "")
    content = _joined(content) if isinstance(content, list) else content
    if not isinstance(role, str) or not isinstance(content, str):
        raise BadPrompt("a message's role or content is not text")
    return message | {"role": SHAREGPT_ROLES.get(role, role), "content": content}
