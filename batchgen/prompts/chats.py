"""Reads a prompt cell as text, or as a chat in any of its usual forms."""

import json
from typing import Any

Chat = list[dict[str, Any]]

SHAREGPT_ROLES = {"human": "user", "gpt": "assistant"}


class BadPrompt(Exception):
    """This row can't be generated. The message goes in its `error` column."""

    def __init__(self, message: str, tokens: int = 0) -> None:
        super().__init__(message)
        self.tokens = tokens  # the prompt's length if it is too long and was fully counted, else 0


def read_prompt(cell: Any) -> str | Chat:
    if isinstance(cell, bytes):
        cell = cell.decode()
    if isinstance(cell, str):
        cell = _stored_chat(cell) or cell
    if cell is None:
        raise BadPrompt("the prompt is null")
    if isinstance(cell, str):
        if not cell.strip():
            raise BadPrompt("the prompt is blank")
        return cell

    chat = [_message(turn) for turn in (_turns_of(cell) if isinstance(cell, dict) else cell)]
    if not any(message["content"].strip() for message in chat):
        raise BadPrompt("the prompt is blank")
    return chat


def _stored_chat(text: str) -> list[Any] | None:
    """Parse a chat that was saved as a JSON string. None for any other text or JSON."""
    if not text.lstrip().startswith("["):
        return None
    try:
        turns = json.loads(text)
    except (ValueError, RecursionError):
        return None
    return turns if all(map(_is_message, turns)) else None


def _is_message(turn: Any) -> bool:
    keys = turn.keys() if isinstance(turn, dict) else set()
    return keys >= {"role", "content"} or keys >= {"from", "value"}


def _turns_of(columns: dict[str, Any]) -> list[dict[str, Any]]:
    """Turn a struct of lists into a list of structs."""
    lists = {name: values for name, values in columns.items() if isinstance(values, list)}
    if not lists or len({len(values) for values in lists.values()}) > 1:
        raise BadPrompt("the prompt is a struct, but not one of equally long lists")
    return [dict(zip(lists, turn, strict=True)) for turn in zip(*lists.values(), strict=True)]


def _message(turn: Any) -> dict[str, Any]:
    if not _is_message(turn):
        raise BadPrompt("a message has neither role and content, nor from and value")
    # Parquet gives every message the fields of all, and templates test whether a field is there.
    message = {name: value for name, value in turn.items() if value is not None}
    role = message.pop("role", None) or message.pop("from", None)
    content = message.pop("content", None) or message.pop("value", "")
    if isinstance(content, list):
        if not all(isinstance(p, dict) and isinstance(p.get("text"), str) for p in content):
            raise BadPrompt("a message has a part that is not text")
        content = "".join(part["text"] for part in content)
    if not isinstance(role, str) or not isinstance(content, str):
        raise BadPrompt("a message's role or content is not text")
    return message | {"role": SHAREGPT_ROLES.get(role, role), "content": content}
