"""Turns a completion's tokens into the text that they add to a prompt, and back."""

import re
from collections.abc import Iterator
from itertools import groupby
from typing import Any

from batchgen.prompts.tool_calls import CALL_TOKENS
from batchgen.settings import Recipe

REPLACEMENT = "\ufffd"


class Detokenizer:
    """Leaves out special tokens, but for those that the job keeps, stops at or parses."""

    def __init__(self, tokenizer: Any, recipe: Recipe) -> None:
        self._tokenizer = tokenizer
        tags = " ".join(recipe.reasoning_tags)
        markup = CALL_TOKENS if recipe.tool_calls or recipe.rollout else ()
        added = tokenizer.added_tokens_decoder
        self._hidden = {
            i
            for i, token in added.items()
            if token.special
            and not (recipe.keep_special_tokens or token.content in tags or token.content in markup)
            and (token.content not in recipe.stop or i in recipe.end_tokens)
        }
        self._unseen = {added[i].content for i in self._hidden.difference(recipe.end_tokens)}
        # SentencePiece drops the space that opens a text, so a completion is decoded after a word.
        # Any word does, since a prompt never ends inside a character.
        self._anchor: list[int] = []
        self._bytes: dict[int, int] = {}  # SentencePiece's byte fallback, by token id
        if recipe.edition > 1:
            self._anchor = tokenizer.encode("a", add_special_tokens=False)
            names = [f"<0x{byte:02X}>" for byte in range(256)]
            ids = enumerate(tokenizer.convert_tokens_to_ids(names))
            self._bytes = {i: b for b, i in ids if i not in (None, tokenizer.unk_token_id)}
        self._anchor_length = len(self._plain(self._anchor))

    def hides(self, text: str) -> bool:
        """Whether `text` is a special token that is left out, and that does not end a sample."""
        return text in self._unseen

    def decode(self, tokens: list[int]) -> str:
        """Bytes that make no character, as where a sample was cut, become U+FFFD."""
        shown = [token for token in tokens if token not in self._hidden]
        text = self._after_anchor(shown)
        if not self._bytes or REPLACEMENT not in text:
            return text
        # For one bad byte, the tokenizer replaces its whole run of bytes, good characters too.
        return "".join(
            bytes(map(self._bytes.__getitem__, run)).decode(errors="replace")
            if are_bytes
            else self._after_anchor(list(run))
            for are_bytes, run in groupby(shown, self._bytes.__contains__)
        )

    def encode(self, text: str) -> list[int] | None:
        """Tokens that decode to `text`, less any cut character. None if none are found."""
        text = re.sub(f"{REPLACEMENT}{{1,3}}$", "", text)
        return next((ids for ids in self._spellings(text) if self.decode(ids) == text), None)

    def _spellings(self, text: str) -> Iterator[list[int]]:
        for as_text in (False, True):
            options = {"add_special_tokens": False, "split_special_tokens": as_text}
            yield self._tokenizer.encode(text, verbose=False, **options)
            # SentencePiece puts a space before the text, unless something else comes first.
            start = len(self._tokenizer.encode("\n", **options))
            yield self._tokenizer.encode(f"\n{text}", verbose=False, **options)[start:]

    def _after_anchor(self, tokens: list[int]) -> str:
        return self._plain(self._anchor + tokens)[self._anchor_length :]

    def _plain(self, tokens: list[int]) -> str:
        return self._tokenizer.decode(tokens, clean_up_tokenization_spaces=False)
