"""Turns rows into tokens and requests."""

import json
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from datetime import datetime
from functools import cached_property
from typing import Any, NamedTuple

import jinja2
import numpy as np
import pyarrow as pa

from batchgen.engine.request import Request, Sample, Tokens, noise_key
from batchgen.engine.stops import opens_thinking
from batchgen.inputs.cells import BadCell, CellReader, Row
from batchgen.prompts.builder import PromptBuilder
from batchgen.prompts.chats import BadPrompt, Chat
from batchgen.prompts.documents import Tokenizer, fitting_length, leading_tokens
from batchgen.settings import Recipe, Sampling

DATE_LETTERS = "aAbBcdDeFHIjmMpRSTuUwWxXyYzZ"


class RowSettings(NamedTuple):
    """The settings that a row's own columns can override. An empty cell keeps the job's value."""

    max_tokens: int
    sampling: Sampling
    seed: int | None


def read_settings(recipe: Recipe, cells: dict[str, Any]) -> RowSettings:
    max_tokens = _number(cells, recipe.max_tokens_column, 1, 2**31 - 1, whole=True)
    temperature = _number(cells, recipe.temperature_column, 0, math.inf, whole=False)
    seed = _number(cells, recipe.seed_column, -(2**63), 2**63 - 1, whole=True)
    sampling = recipe.sampling
    if temperature is not None:
        sampling = replace(sampling, temperature=temperature)
    return RowSettings(max_tokens or recipe.max_tokens, sampling, seed)


def _number(cells: dict[str, Any], column: str | None, low: float, high: float, whole: bool) -> Any:
    """Parse a cell's number, which may be text (CSV), or 3.0 or NaN (pandas). None if empty."""
    if column is None or (cell := cells[column]) is None or not (text := str(cell).strip()):
        return None
    try:
        number = int(text.removesuffix(".0")) if whole and text != "nan" else float(text)
    except ValueError:
        number = math.inf
    if number != number:
        return None
    if abs(number) == math.inf or not low <= number <= high:
        wanted = f"a whole number from {low} to {high}" if whole else f"a number of at least {low}"
        raise BadPrompt(f"column {column!r} holds {text[:40]!r}, which is not {wanted}")
    return number


class Prompt(NamedTuple):
    tokens: Tokens
    settings: RowSettings
    cut_characters: int


@dataclass(frozen=True)
class RequestBuilder:
    """Renders and tokenizes a row's prompt, and builds the engine's request for each sample."""

    tokenizer: Tokenizer
    recipe: Recipe
    date: datetime  # the chat template's "today", fixed so that a resumed run has the same prompts
    vocab: int

    def rows(self, table: pa.Table) -> Iterator[Row]:
        return self._cells.rows(table)

    def prompt(self, row: Row) -> Prompt:
        """Tokenize a row and read its settings. Raises BadPrompt if it can't be generated."""
        context = self.recipe.max_model_len
        try:
            cells = self._cells.values(row)
            settings = read_settings(self.recipe, cells)
            (tokens, whole), cut = self._encode(cells), 0
            if self.recipe.truncate_documents and len(tokens) > context - settings.max_tokens:
                tokens, cut = self._truncate(cells, context - settings.max_tokens)
        except BadCell as error:
            raise BadPrompt(str(error)) from error
        except UnicodeError as error:
            raise BadPrompt(f"the prompt is not valid UTF-8: {error}") from error
        if not len(tokens):
            raise BadPrompt("the prompt has no tokens")
        if len(tokens) >= context:
            raise BadPrompt(
                f"the prompt has {len(tokens) if whole else f'over {context}'} tokens, which "
                f"leaves no room in a context of {context} (--max-model-len)",
                tokens=len(tokens) if whole else 0,
            )
        if tokens.max() >= self.vocab:
            raise BadPrompt(f"the prompt has token {tokens.max()}, which the model lacks")
        return Prompt(tokens, settings, cut)

    def request(self, row: int, sample_index: int, prompt: Prompt, sample: Sample) -> Request:
        recipe, (tokens, settings, sample.cut_characters) = self.recipe, prompt
        sample.prompt_tokens = len(tokens)
        if tags := recipe.reasoning_tags:
            sample.begins_thinking = opens_thinking(tokens.tolist(), tags, self.tokenizer.decode)
        limit = max(settings.max_tokens, recipe.raised_max_tokens)
        limit = min(limit, recipe.max_model_len - len(tokens))
        # A row's own seed replaces its index, so its text doesn't depend on where the row is.
        row_key = row if settings.seed is None else settings.seed
        key = noise_key(recipe.seed, row_key, sample_index, tokens)
        return Request(row, sample_index, tokens, limit, settings.sampling, key, sample)

    def _encode(self, cells: dict[str, Any], cut: int = 0) -> tuple[Tokens, bool]:
        """Return the tokens, and False if a prompt far past the context was not read to its end."""
        prompt, templated = self._builder.prompt(cells, cut), self.recipe.chat_template is not None
        if templated:
            prompt = self._render(self._builder.chat(prompt))
        elif not isinstance(prompt, str):
            raise BadPrompt("the prompt is a chat, and there is no chat template")
        prompt.encode()  # Raises for a lone surrogate, which JSON can hold but no tokenizer takes.
        context = self.recipe.max_model_len
        # A chat template writes its own BOS token.
        ids, whole = leading_tokens(self.tokenizer, prompt, context, special=not templated)
        return np.array(ids, np.int32), whole

    def _truncate(self, cells: dict[str, Any], room: int) -> tuple[Tokens, int]:
        """Truncate the document to fit `room`. Returns the tokens and the characters removed."""
        document, budget = self._builder.document(cells), room
        while budget > 0 and (kept := fitting_length(self.tokenizer, document, budget)):
            tokens, _ = self._encode(cells, len(document) - kept)
            if len(tokens) <= room:
                return tokens, len(document) - kept
            budget = max(budget - (len(tokens) - room), budget // 2)
        raise BadPrompt("even without its document, the prompt leaves no room for --max-tokens")

    @cached_property
    def _cells(self) -> CellReader:
        names = [*self._builder.columns, *self.recipe.setting_columns]
        return CellReader({name: name for name in names}, self.recipe.edition)

    @cached_property
    def _builder(self) -> PromptBuilder:
        return PromptBuilder(self.recipe)

    @cached_property
    def _template(self) -> str | None:
        """The chat template, with transformers' `strftime_now` shadowed by the job's date.

        This needs a macro, since transformers turns a function passed to a template into text.
        """
        template = self.recipe.chat_template
        if template is None or "strftime_now" not in template:
            return template
        codes = [f"%{flag}{letter}" for flag in ("", "-") for letter in DATE_LETTERS]
        filters = "".join(f"|replace({code!r}, {self.date.strftime(code)!r})" for code in codes)
        return (
            "{% macro strftime_now(format) %}{{ format" + filters + " }}{% endmacro +%}" + template
        )

    @cached_property
    def _template_kwargs(self) -> dict[str, Any]:
        return json.loads(self.recipe.chat_template_kwargs or "{}")

    def _render(self, chat: Chat) -> str:
        begun = chat[-1]["role"] == "assistant"
        try:
            return self.tokenizer.apply_chat_template(
                chat,
                chat_template=self._template,
                add_generation_prompt=not begun,
                continue_final_message=begun,
                tokenize=False,
                **self._template_kwargs,
            )
        except (jinja2.TemplateError, TypeError, ValueError) as error:
            raise BadPrompt(f"the chat template rejects this chat: {error}") from error
