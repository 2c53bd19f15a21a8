"""The one way from a row to its text or chat, for `run`, `plan` and `export`."""

import hashlib
import json
import math
import random
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import Any, NamedTuple

from batchgen.engine.plan import Constraint
from batchgen.prompts.chats import (
    BadPrompt,
    Chat,
    Tools,
    read_chat,
    read_prompt,
    read_schema,
    read_tools,
    value_at,
)
from batchgen.prompts.message_blocks import read_turns
from batchgen.prompts.special_tokens import SpecialTokens
from batchgen.prompts.template import PromptTemplate, draws
from batchgen.settings import Recipe, Sampling

Cells = dict[str, Any]
INDICES = ("row_index", "sample_index")  # A template sees these, unless the input has its own.


class Conversation(NamedTuple):
    """What the model is shown of a row, before the chat template."""

    messages: Chat  # It ends with an assistant turn only to continue that turn.
    tools: Tools | None = None


class RowSettings(NamedTuple):
    """The settings that a row's own columns can override. An empty cell keeps the job's value."""

    max_tokens: int
    sampling: Sampling
    seed: int  # the row's own, or else its index
    constraint: Constraint | None = None


def input_columns(recipe: Recipe, names: Iterable[str | None]) -> list[str]:
    """The input's columns that hold what these names or paths stand for."""
    derived = recipe.derived_columns
    wanted = (n for n in names if n is not None and not (n in derived and n in INDICES))
    return list(dict.fromkeys(n.partition(".")[0] if n in derived else n for n in wanted))


def cell_of(recipe: Recipe, cells: Cells, name: str) -> Any:
    """A column's value, or the one at a path such as body.messages."""
    column, *keys = name.split(".") if name in recipe.derived_columns else [name]
    return value_at(cells[column], keys)


def read_settings(recipe: Recipe, row: int, cells: Cells) -> RowSettings:
    least = 0 if recipe.prompt_logprobs else 1
    limit = _number(recipe, cells, recipe.max_tokens_column, least, 2**31 - 1, whole=True)
    temperature = _number(recipe, cells, recipe.temperature_column, 0, math.inf, whole=False)
    sampling, constraint = recipe.sampling, None
    if temperature is not None:
        sampling = replace(sampling, temperature=temperature)
    if name := recipe.json_schema_column:
        schema = read_schema(cell_of(recipe, cells, name), name)
        constraint = Constraint(json_schema=schema) if schema else None
    limit = recipe.max_tokens if limit is None else limit
    return RowSettings(limit, sampling, row_seed(recipe, row, cells), constraint)


def row_seed(recipe: Recipe, row: int, cells: Cells) -> int:
    """A row's own seed replaces its index, so that its text doesn't depend on where the row is."""
    seed = _number(recipe, cells, recipe.seed_column, -(2**63), 2**63 - 1, whole=True)
    return row if seed is None else seed


def _number(
    recipe: Recipe, cells: Cells, column: str | None, low: float, high: float, whole: bool
) -> Any:
    """Parse a cell's number, which may be text (CSV), or 3.0 or NaN (pandas). None if empty."""
    cell = None if column is None else cell_of(recipe, cells, column)
    if cell is None or not (text := str(cell).strip()):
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
        self._recipe, self._special_tokens = recipe, special_tokens
        sources = list(json.loads(recipe.prompt_variants or "{}").values())
        sources = sources or list(filter(None, [recipe.prompt_template]))
        # A row's variants are adjacent rows of the job, in this order.
        self._templates = [PromptTemplate(source, special_tokens) for source in sources]
        self._system = None
        if recipe.system_template is not None:
            self._system = PromptTemplate(recipe.system_template, special_tokens)
        templates = [*self._templates, *filter(None, [self._system])]
        self._tools_column = recipe.tools_column or recipe.chat_tools_column
        self.prompt_draws = any(template.draws for template in templates)
        chat_templates = filter(None, (recipe.chat_template, recipe.tool_use_template))
        self.draws = self.prompt_draws or any(map(draws, chat_templates))
        self.builds_chats = any(template.builds_chat for template in self._templates)
        self.per_sample = "sample_index" in recipe.derived_columns
        seed_column = recipe.seed_column if self.prompt_draws else None
        names = [name for template in templates for name in template.columns]
        self.columns = input_columns(
            recipe, [recipe.prompt_column, *names, self._tools_column or None, seed_column]
        )

    def document(self, cells: Cells) -> str:
        cell = cells[str(self._recipe.document_column)]
        if isinstance(cell, bytes):
            return cell.decode()
        # Only text is cut, though a JSON column may hold other values among its texts.
        return cell if isinstance(cell, str) else ""

    def conversation(
        self, row: int, cells: Cells, cut: int = 0, sample_index: int = 0
    ) -> Conversation:
        """Build it with the last `cut` characters of the document truncated."""
        recipe = self._recipe
        cells = {"row_index": row, "sample_index": sample_index} | cells
        if cut:
            cells[str(recipe.document_column)] = self.document(cells)[:-cut]
        prompt, tools = self._prompt(row, cells), None
        chat, name = self._as_chat(prompt), self._tools_column
        if name and (recipe.tools_column or not isinstance(prompt, str)):
            tools = self._marked(read_tools(cell_of(recipe, cells, name), name))
        if self._system and chat[0]["role"] != "system":
            system = self._render(self._system, row, cells, "system")
            chat[:0] = [{"role": "system", "content": system}] if system.strip() else []
        return Conversation(chat, tools)

    def call(self, prompt: str | Chat, tools: Tools | None) -> Conversation:
        """The conversation of a rollout's call. Its text is never taken for a saved chat."""
        if not isinstance(prompt, str):
            prompt = read_chat(prompt, self._recipe.edition)
        elif not prompt.strip():
            raise BadPrompt("the prompt is blank")
        if tools and self._recipe.chat_template is None:
            raise BadPrompt("the call has tools, and there is no chat template")
        if tools and not all(isinstance(tool, dict) for tool in tools):
            raise BadPrompt("the call's tools are not a list of JSON schemas")
        return Conversation(self._as_chat(self._marked(prompt)), self._marked(tools or None))

    def _as_chat(self, prompt: str | Chat) -> Chat:
        recipe = self._recipe
        if not isinstance(prompt, str) and recipe.chat_template is None:
            raise BadPrompt("the prompt is a chat, and there is no chat template")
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
        return chat

    @contextmanager
    def drawing(self, row: int, cells: Cells, template: str) -> Iterator[None]:
        """Seed what a template draws in this block. See "Noise" in docs/format.md.

        transformers' Jinja draws from the `random` module itself, so that is what is seeded.
        """
        identity = f"{self._recipe.seed} {row_seed(self._recipe, row, cells)} {template}"
        if column := self._recipe.output_column:  # Or else a row would draw alike in each stage.
            identity += f" {column}"
        state = random.getstate()
        random.seed(int.from_bytes(hashlib.blake2b(identity.encode()).digest(), "little"))
        try:
            yield
        finally:
            random.setstate(state)

    def _prompt(self, row: int, cells: Cells) -> str | Chat:
        recipe = self._recipe
        if not self._templates:
            cell = cell_of(recipe, cells, str(recipe.prompt_column))
            return self._marked(read_prompt(cell, recipe.edition))
        template = self._templates[row % len(self._templates)]
        text = self._render(template, row, cells, "prompt")
        # If every cell is blank, the prompt is only the template's own text, and not worth running.
        used = [cells[name] for name in input_columns(recipe, template.columns)]
        defaulted = template.has_defaults and all(cell is None for cell in used)
        if not text.strip() or (used and all(map(_is_blank, used)) and not defaulted):
            raise BadPrompt("the prompt is blank")
        return read_chat(read_turns(text), recipe.edition) if template.builds_chat else text

    def _render(self, template: PromptTemplate, row: int, cells: Cells, name: str) -> str:
        with self.drawing(row, cells, name) if template.draws else nullcontext():
            return template.render(cells)

    def _marked(self, value: Any) -> Any:
        """Without a chat template, a prompt is taken to be templated already."""
        is_raw = self._recipe.chat_template is None
        return self._special_tokens.mark(value) if self._special_tokens and not is_raw else value


def _is_blank(cell: Any) -> bool:
    return cell is None or (isinstance(cell, str | bytes) and not cell.strip())
