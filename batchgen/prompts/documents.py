"""Truncates or splits text to a token budget, tokenizing little more than what is kept."""

import re
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

CHARACTERS_PER_TOKEN = 6  # more than most text has
# Where to split a document, best first: after a paragraph, a line, a sentence or a word.
BREAKS = [re.compile(p) for p in (r"\n\s*\n", r"\n", r"[.!?][\"')]?\s|[\u3002\uff01\uff1f]", r"\s")]


class TextTokenizer(NamedTuple):
    """Tokenizes a document with nothing added, as it will be read inside a prompt."""

    encode: Callable[[str], list[int]]
    decode: Callable[[list[int]], str]


def text_tokenizer(tokenizer: Any, edition: int) -> TextTokenizer:
    """Special tokens count as the text that spells them, except in edition 1."""
    options = {"add_special_tokens": False, "split_special_tokens": edition > 1, "verbose": False}
    decode = partial(tokenizer.decode, clean_up_tokenization_spaces=False)
    return TextTokenizer(partial(tokenizer.encode, **options), decode)


def leading_tokens(
    encode: Callable[[str], list[int]], text: str, enough: int
) -> tuple[list[int], bool]:
    """Tokenize the text, or a prefix of well over `enough` tokens. The flag is True for all."""
    size = CHARACTERS_PER_TOKEN * (enough + 64)
    while True:
        tokens = encode(text[:size])
        if size >= len(text) or len(tokens) > enough + 32:
            return tokens, size >= len(text)
        size *= 2


def fitting_length(tokenizer: TextTokenizer, text: str, budget: int) -> int:
    """Estimate how many leading characters of the text fit in `budget` tokens."""
    tokens, whole = leading_tokens(tokenizer.encode, text, budget)
    if whole and len(tokens) <= budget:
        return len(text)
    start = tokenizer.decode(tokens[:budget])
    return min(len(start.rstrip("\ufffd")), len(text) - 1)


def split_document(tokenizer: TextTokenizer, text: str, budget: int) -> Iterator[str]:
    """Split text into pieces of at most `budget` tokens. Only a lone character may exceed it."""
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
    """The position after the last of the best kind of break in the text's second half."""
    for pattern in BREAKS:
        if ends := [match.end() for match in pattern.finditer(text, len(text) // 2)]:
            return ends[-1]
    return len(text)


def truncate_middle(text: str, most: int) -> str:
    """Shorten text for display, keeping `most` characters from its two ends."""
    if len(text) <= most:
        return text
    half = most // 2
    return f"{text[:half]}\n[... {len(text) - 2 * half:,} characters ...]\n{text[-half:]}"
