"""Chooses the prompt column, and turns its cells into tokens."""

from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from typing import Any, Protocol

import jinja2
import numpy as np
import pyarrow as pa

from batchgen.config import Recipe
from batchgen.engine.request import Request, Sample, Tokens, noise_key
from batchgen.errors import Refusal
from batchgen.job.chats import BadPrompt, Chat, read_prompt

PROMPT_COLUMNS = ("messages", "conversations", "prompt", "instruction", "question", "text")
DATE_LETTERS = "aAbBcdDeFHIjmMpRSTuUwWxXyYzZ"
TEXT_TYPES = {
    *(pa.string(), pa.large_string(), pa.string_view()),
    *(pa.binary(), pa.large_binary(), pa.binary_view()),
}


class Tokenizer(Protocol):
    def encode(self, text: str, **options: Any) -> list[int]: ...

    def apply_chat_template(self, conversation: Chat, **options: Any) -> str: ...


def choose_column(schema: pa.Schema, wanted: str | None) -> str:
    if wanted in schema.names:
        return str(wanted)
    for candidate in PROMPT_COLUMNS if wanted is None else [wanted.lower()]:
        names = [name for name in schema.names if name.lower() == candidate]
        if len(names) > 1:
            raise Refusal(f"The input has {' and '.join(names)}. Choose one with --prompt-column.")
        if names:
            return names[0]
    missing = f"no column {wanted!r}" if wanted else f"none of {', '.join(PROMPT_COLUMNS)}"
    raise Refusal(
        f"The input has {missing}. Its columns are {', '.join(schema.names)}; "
        "name one with --prompt-column."
    )


def check_column(column: pa.Field, has_template: bool) -> None:
    kind = column.type.value_type if pa.types.is_dictionary(column.type) else column.type
    kind = getattr(kind, "storage_type", kind)
    if kind in TEXT_TYPES:
        return
    if not pa.types.is_struct(getattr(kind, "value_type", kind)):
        raise Refusal(
            f"Column {column.name!r} holds {kind}, which is neither text nor a chat. "
            "Name another with --prompt-column."
        )
    if not has_template:
        raise Refusal(
            f"Column {column.name!r} holds chats, which need a chat template. Use a model that has "
            "one, without --no-chat-template, or name a text column with --prompt-column."
        )


@dataclass(frozen=True)
class Prompter:
    tokenizer: Tokenizer
    recipe: Recipe
    date: datetime  # what the chat template is told, so that a later run builds the same prompt
    vocab: int

    def encode(self, cell: pa.Scalar) -> Tokens:
        """Raises BadPrompt for a cell that can't be a prompt."""
        try:
            prompt = read_prompt(cell.as_py())
            if self.recipe.chat_template is not None:
                chat = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
                text = self._render(chat)
            elif isinstance(prompt, str):
                text = prompt
            else:
                raise BadPrompt("the prompt is a chat, and there is no chat template")
            text.encode()  # JSON can hold half of a surrogate pair, which no tokenizer takes.
        except UnicodeError as error:
            raise BadPrompt(f"the prompt is not valid UTF-8: {error}") from error

        # A template writes its own start token.
        special = self.recipe.chat_template is None
        ids = self.tokenizer.encode(text, add_special_tokens=special, verbose=False)
        tokens = np.array(ids, np.int32)
        if not len(tokens):
            raise BadPrompt("the prompt has no tokens")
        if tokens.max() >= self.vocab:
            raise BadPrompt(f"the prompt has token {tokens.max()}, which the model lacks")
        return tokens

    def check_length(self, prompt: Tokens) -> None:
        if len(prompt) >= self.recipe.max_model_len:
            raise BadPrompt(
                f"the prompt has {len(prompt)} tokens, which leaves no room in a context of "
                f"{self.recipe.max_model_len} (--max-model-len)"
            )

    def request(self, row: int, sample_index: int, prompt: Tokens, sample: Sample) -> Request:
        recipe = self.recipe
        max_tokens = min(recipe.max_tokens, recipe.max_model_len - len(prompt))
        key = noise_key(recipe.seed, row, sample_index, prompt)
        return Request(row, sample_index, prompt, max_tokens, recipe.sampling, key, sample)

    @cached_property
    def _template(self) -> str | None:
        """The chat template, with transformers' `strftime_now` shadowed by the job's date.

        It takes a macro, since transformers turns a function passed to a template into text.
        """
        template = self.recipe.chat_template
        if template is None or "strftime_now" not in template:
            return template
        codes = [f"%{flag}{letter}" for flag in ("", "-") for letter in DATE_LETTERS]
        filters = "".join(f"|replace({code!r}, {self.date.strftime(code)!r})" for code in codes)
        return (
            "{% macro strftime_now(format) %}{{ format" + filters + " }}{% endmacro +%}" + template
        )

    def _render(self, chat: Chat) -> str:
        try:
            return self.tokenizer.apply_chat_template(
                chat,
                chat_template=self._template,
                add_generation_prompt=True,
                tokenize=False,
            )
        except (jinja2.TemplateError, TypeError, ValueError) as error:
            raise BadPrompt(f"the chat template rejects this chat: {error}") from error
