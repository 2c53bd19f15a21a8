"""The one way from a row to its text or chat, for `run`, `plan` and `export`."""

import hashlib
import math
import random
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

from batchgen.prompts.chats import BadPrompt, Chat, Tools, read_prompt, read_tools
from batchgen.prompts.special_tokens import SpecialTokens
from batchgen.prompts.template import PromptTemplate, draws
from batchgen.settings import Recipe, Sampling

Cells = dict[str, Any]


class Conversation(NamedTuple):
    """What the model is shown of a row, before the chat template."""

    messages: Chat  # It ends with an assistant turn only to continue that turn.
    tools: Tools | None = None


class RowSettings(NamedTuple):
    """The settings that a row's own columns can override. An empty cell keeps the job's value."""

    max_tokens: int
    sampling: Sampling
    seed: int  # the row's own, or else its index


def read_settings(recipe: Recipe, row: int, cells: Cells) -> RowSettings:
    max_tokens = _number(cells, recipe.max_tokens_column, 1, 2**31 - 1, whole=True)
    temperature = _number(cells, recipe.temperature_column, 0, math.inf, whole=False)
    sampling = recipe.sampling
    if temperature is not None:
        sampling = replace(sampling, temperature=temperature)
    return RowSettings(max_tokens or recipe.max_tokens, sampling, _row_seed(recipe, row, cells))


def _row_seed(recipe: Recipe, row: int, cells: Cells) -> int:
    """A row's own seed replaces its index, so that its text doesn't depend on where the row is."""
    seed = _number(cells, recipe.seed_column, -(2**63), 2**63 - 1, whole=True)
    return row if seed is None else seed


def _number(cells: Cells, column: str | None, low: float, high: float, whole: bool) -> Any:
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
        raise BadPrompt(f"column {column!r} holds {text[:40]!a}, which is not {wanted}")
    return number


class PromptBuilder:
    """Builds a row's conversation from the cells of `columns`.

    Given `special_tokens`, it marks those that must stay text. The conversation is otherwise the
    same, so what is exported is what was tokenized.
    """

    def __init__(self, recipe: Recipe, special_tokens: SpecialTokens | None = None) -> None:
        source = recipe.prompt_template
        self._recipe, self._special_tokens = recipe, special_tokens
        self._template = None if source is None else PromptTemplate(source, special_tokens)
        self._tools_column = recipe.tools_column or recipe.chat_tools_column
        self._texts = self._template.columns if self._template else [str(recipe.prompt_column)]
        self.prompt_draws = draws(source or "")
        chat_templates = filter(None, (recipe.chat_template, recipe.tool_use_template))
        self.draws = self.prompt_draws or any(map(draws, chat_templates))
        seed_column = recipe.seed_column if self.prompt_draws else None
        names = filter(None, (self._tools_column, seed_column))
        self.columns = list(dict.fromkeys([*self._texts, *names]))

    def document(self, cells: Cells) -> str:
        cell = cells[str(self._recipe.document_column)]
        if isinstance(cell, bytes):
            return cell.decode()
        # Only text is cut, though a JSON column may hold other values among its texts.
        return cell if isinstance(cell, str) else ""

    def conversation(self, row: int, cells: Cells, cut: int = 0) -> Conversation:
        """Build it with the last `cut` characters of the document truncated."""
        recipe = self._recipe
        if cut:
            cells = cells | {str(recipe.document_column): self.document(cells)[:-cut]}
        prompt, tools = self._prompt(row, cells), None
        is_text = isinstance(prompt, str)
        if not is_text and recipe.chat_template is None:
            raise BadPrompt("the prompt is a chat, and there is no chat template")
        if self._tools_column and (recipe.tools_column or not is_text):
            tools = self._marked(read_tools(cells[self._tools_column], self._tools_column))

        chat = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else list(prompt)
        while recipe.drop_final_message and chat and chat[-1]["role"] == "assistant":
            chat.pop()
        if not chat:
            raise BadPrompt("the chat has only assistant turns")
        if chat[-1]["role"] == "assistant" and not recipe.continue_final_message:
            raise BadPrompt(
                "the chat ends with an assistant turn; use --continue-final-message to continue "
                "it, or --drop-final-message to have it written anew"
            )
        if recipe.system_prompt is not None and chat[0]["role"] != "system":
            chat.insert(0, {"role": "system", "content": recipe.system_prompt})
        return Conversation(chat, tools)

    @contextmanager
    def drawing(self, row: int, cells: Cells, template: str) -> Iterator[None]:
        """Seed what a template draws in this block. See "Noise" in docs/format.md.

        transformers' Jinja draws from the `random` module itself, so that is what is seeded.
        """
        identity = f"{self._recipe.seed} {_row_seed(self._recipe, row, cells)} {template}"
        state = random.getstate()
        random.seed(int.from_bytes(hashlib.blake2b(identity.encode()).digest(), "little"))
        try:
            yield
        finally:
            random.setstate(state)

    def _prompt(self, row: int, cells: Cells) -> str | Chat:
        if self._template is None:
            prompt = read_prompt(cells[self._texts[0]], self._recipe.edition)
            is_raw = self._recipe.chat_template is None
            return prompt if is_raw else self._marked(prompt)
        if self.prompt_draws:
            with self.drawing(row, cells, "prompt"):
                text = self._template.render(cells)
        else:
            text = self._template.render(cells)
        # If every cell is blank, the prompt is only the template's own text, and not worth running.
        used = [cells[name] for name in self._texts]
        defaulted = self._template.has_defaults and all(cell is None for cell in used)
        if not text.strip() or (all(map(_is_blank, used)) and not defaulted):
            raise BadPrompt("the prompt is blank")
        return text

    def _marked(self, value: Any) -> Any:
        return self._special_tokens.mark(value) if self._special_tokens else value


def _is_blank(cell: Any) -> bool:
    return cell is None or (isinstance(cell, str | bytes) and not cell.strip())
