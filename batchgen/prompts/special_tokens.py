"""Keeps the special tokens that a cell spells, such as HTML's <s>, from acting as control tokens.

Each one is *marked* before the chat template runs, by a run of digits after its first character.
Digits pass unchanged through a template's `tojson`, `trim` and changes of case. Whatever special
token is still whole afterwards was written by a template or a flag, and only those become tokens.
"""

import re
import uuid
from collections.abc import Callable
from functools import cached_property
from typing import Any

from batchgen.prompts.chats import BadPrompt

# Random, so that no input holds it. No prompt depends on its value.
MARK = str(uuid.uuid4().int)[-24:]


def map_strings(value: Any, change: Callable[[str], Any]) -> Any:
    """Apply `change` to every string of a JSON value, keys included."""
    if isinstance(value, str):
        return change(value)
    if isinstance(value, dict):
        return {map_strings(k, change): map_strings(v, change) for k, v in value.items()}
    return [map_strings(item, change) for item in value] if isinstance(value, list) else value


def marked_form(word: str, mark: str = MARK) -> str:
    return word[0] + mark + word[1:]


def unmark(value: Any) -> Any:
    return map_strings(value, lambda text: text.replace(MARK, ""))


class SpecialTokens:
    """Marks a tokenizer's special tokens in text, and tokenizes text that has marks."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        added = tokenizer.added_tokens_decoder.items()
        self._tokens = {token.content: (i, token) for i, token in added if token.special}
        words = sorted(self._tokens, key=len, reverse=True)
        self.pattern = re.compile("|".join(map(re.escape, words)) or "(?!)")

    def mark(self, value: Any, mark: str = MARK) -> Any:
        def mark_text(text: str) -> str:
            return self.pattern.sub(lambda match: marked_form(match[0], mark), text)

        return map_strings(value, mark_text)

    def marked_in(self, value: Any) -> list[str]:
        """The special tokens that are marked somewhere in a JSON value."""
        texts: list[str] = []
        map_strings(value, texts.append)
        joined = "\0".join(text for text in texts if MARK in text)
        return [word for word in self._tokens if marked_form(word) in joined]

    def encode(self, text: str) -> list[int]:
        """Tokenize the marked special tokens as text, and the others as themselves."""
        if MARK not in text:
            return self._tokenizer.encode(text, add_special_tokens=False, verbose=False)

        def alias(match: re.Match[str]) -> str:
            is_marked = text.startswith(MARK, match.end())  # a token of one character
            return match[0] if is_marked else self._alias(match[0])

        backend, originals = self._aliased
        spelled = self.pattern.sub(alias, text).replace(MARK, "")
        ids = backend.encode(spelled, add_special_tokens=False).ids
        # A Unigram model can find a special token in its vocabulary, whatever it is told.
        if slipped := set(ids).intersection(originals.values()) - {self._tokenizer.unk_token_id}:
            word = backend.id_to_token(min(slipped))
            raise BadPrompt(f"a cell holds {word!r}, which this tokenizer can't read as text")
        return [originals.get(token, token) for token in ids]

    def _alias(self, word: str) -> str:
        return f"[{MARK[::-1]}:{self._tokens[word][0]}]"

    @cached_property
    def _aliased(self) -> tuple[Any, dict[int, int]]:
        """A tokenizer that reads special tokens as text, and has an ordinary alias for each.

        Tokenizing the text between control tokens piece by piece would not do: SentencePiece
        treats the start of a text differently, and a control token may absorb spaces beside it.
        """
        from tokenizers import AddedToken, Tokenizer

        if not self._tokenizer.is_fast:
            raise BadPrompt("a cell holds a special token, which this tokenizer can't read as text")
        backend: Any = Tokenizer.from_str(self._tokenizer.backend_tokenizer.to_str())
        backend.no_truncation()
        backend.no_padding()
        backend.encode_special_tokens = True
        backend.add_tokens(
            [
                AddedToken(
                    self._alias(w), lstrip=t.lstrip, rstrip=t.rstrip, normalized=t.normalized
                )
                for w, (_, t) in self._tokens.items()
            ]
        )
        return backend, {
            backend.token_to_id(self._alias(word)): i for word, (i, _) in self._tokens.items()
        }
