"""Cuts text to a budget of tokens, tokenizing little more than what it keeps."""

import re
from collections.abc import Iterator
from typing import Any, Protocol

from batchgen.prompts.chats import Chat

# A longer cell is an error row, whatever the settings.
MOST_CELL_BYTES = 2**23
CHARACTERS_A_TOKEN = 6  # more than most text has
# Paragraphs, lines, sentences and words.
BREAKS = [re.compile(p) for p in (r"\n\s*\n", r"\n", r"[.!?][\"')]?\s|[\u3002\uff01\uff1f]", r"\s")]


class Tokenizer(Protocol):
    def encode(self, text: str, **options: Any) -> list[int]: ...

    def decode(self, tokens: list[int], **options: Any) -> str: ...

    def apply_chat_template(self, conversation: Chat, **options: Any) -> str: ...


def leading_tokens(
    tokenizer: Tokenizer, text: str, enough: int, special: bool = False
) -> tuple[list[int], bool]:
    """The text's tokens and True, or else those of a start that has well over `enough`."""
    size = CHARACTERS_A_TOKEN * (enough + 64)
    while True:
        tokens = tokenizer.encode(text[:size], add_special_tokens=special, verbose=False)
        if size >= len(text) or len(tokens) > enough + 32:
            return tokens, size >= len(text)
        size *= 2


def fitting_length(tokenizer: Tokenizer, text: str, budget: int) -> int:
    """About the most leading characters that have `budget` tokens."""
    tokens, whole = leading_tokens(tokenizer, text, budget)
    if whole and len(tokens) <= budget:
        return len(text)
    start = tokenizer.decode(tokens[:budget], clean_up_tokenization_spaces=False)
    return min(len(start.rstrip("\ufffd")), len(text) - 1)


def split_document(tokenizer: Tokenizer, text: str, budget: int) -> Iterator[str]:
    """Pieces that add up to the text. Only a lone character can exceed the budget."""
    start = 0
    while start < len(text):
        piece = text[start : start + 32 * (budget + 64)]
        while len(piece) > 1:
            length = fitting_length(tokenizer, piece, budget)
            if length == len(piece):
                break
            piece = piece[: _last_break(piece[: max(length, 1)])]
        yield piece
        start += len(piece)


def _last_break(text: str) -> int:
    """The end of the strongest break in the second half."""
    for pattern in BREAKS:
        if ends := [match.end() for match in pattern.finditer(text, len(text) // 2)]:
            return ends[-1]
    return len(text)


def truncate_middle(text: str, most: int) -> str:
    """Keep `most` characters, from both ends."""
    if len(text) <= most:
        return text
    half = most // 2
    return f"{text[:half]}\n[... {len(text) - 2 * half:,} characters ...]\n{text[-half:]}"
