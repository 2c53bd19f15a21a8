"""Rebuilds a sample's chat, with its answer in the fields that the model's own template reads."""

import json
import re
from collections.abc import Iterator
from typing import Any

import pyarrow as pa
from jinja2.ext import loopcontrols
from jinja2.sandbox import ImmutableSandboxedEnvironment

from batchgen.engine.stops import join_thinking, split_thinking
from batchgen.inputs.cells import CellReader, Row
from batchgen.prompts.builder import Conversation, PromptBuilder
from batchgen.prompts.chats import Chat, Message
from batchgen.prompts.special_tokens import MARK
from batchgen.settings import Recipe
from batchgen.store.columns import kept_names, part_columns
from batchgen.store.manifest import Manifest
from batchgen.store.rounds import Written

# Where chat templates read an assistant's thinking. The first is the usual one, and always written.
THINKING_FIELDS = ("reasoning_content", "thinking", "reasoning")


class Prompts:
    """Rebuilds conversations from the input columns that the parts kept, as the job built them."""

    def __init__(self, manifest: Manifest) -> None:
        self._recipe = recipe = manifest.recipe
        self._builder, kept = PromptBuilder(recipe), kept_names(manifest.schema, recipe)
        self._cells = CellReader(
            {name: kept[name] for name in self._builder.columns if name in kept}, recipe.edition
        )
        # Why they can't be rebuilt, if so.
        self.lost = next(
            (f"did not keep the column {n!r}" for n in self._builder.columns if n not in kept), None
        )
        if recipe.edition == 1 and self._builder.prompt_draws:
            self.lost = "was begun by an earlier batchgen, which did not seed its template's draws"
        available = part_columns(manifest.schema, recipe)
        self.cell_columns = [] if self.lost else self._cells.columns(available)
        cut = ["cut_characters"] * recipe.truncate_documents
        self.columns = [*self.cell_columns, "row_index", *cut]
        self._tools = json.loads(recipe.chat_template_kwargs or "{}").get("tools")

    def rows(self, table: pa.Table) -> Iterator[Row]:
        return self._cells.rows(table)

    def conversation(self, sample: Written, cells: Row) -> Conversation:
        """Raises as `RequestBuilder.prompt` did for a row that failed."""
        row, cut = sample["row_index"], sample.get("cut_characters", 0)
        messages, tools = self._builder.conversation(row, self._cells.values(cells), cut)
        # Many templates fail on a turn without content.
        turns = [{"role": m["role"], "content": ""} | m for m in messages]
        return Conversation(turns, tools or self._tools)


class Answers:
    """Ends a chat with a sample. `fields` are those that its thinking goes into."""

    def __init__(self, recipe: Recipe, inline_thinking: bool) -> None:
        self._tags, self._inline = recipe.reasoning_tags, inline_thinking
        self.fields: list[str] = []
        self.thinking_is_shown = True
        before, _, after = _render(recipe, {"content": f"{MARK} "}).partition(MARK)
        # If the template trims a turn, the model never saw the spaces that end a continued one.
        self._trims = bool(before) and not after.startswith(" ")
        # If the template puts a space before an answer, the model had to write that itself.
        self._adds_space = before == _render(recipe, None) + " "
        if self._tags and not inline_thinking:
            read = next(
                (field for field in THINKING_FIELDS if MARK in _render(recipe, {field: MARK})), None
            )
            self.fields = list(dict.fromkeys([THINKING_FIELDS[0], *filter(None, [read])]))
            self.thinking_is_shown = read is not None

    def chat(self, messages: Chat, sample: Written) -> Chat:
        turn: Message = {"role": "assistant", "content": ""}
        thinking, answer = sample.get("reasoning"), sample["completion"]
        if messages[-1]["role"] == "assistant":
            *messages, turn = messages
        elif self._adds_space:
            answer = answer.removeprefix(" ")
        begun = turn["content"].rstrip() if self._trims else turn["content"]
        if not self._tags:
            return [*messages, turn | {"content": begun + answer}]

        # A continued turn may hold the start of the thinking, or all of it.
        earlier, said = split_thinking(begun, self._tags, opened=False)
        if earlier is not None:
            thinking = earlier + (thinking or "")
        elif thinking is None:
            thinking = next((turn[field] for field in THINKING_FIELDS if field in turn), None)
        if self._inline:
            turn = {key: value for key, value in turn.items() if key not in THINKING_FIELDS}
            content = join_thinking(thinking, said + answer, self._tags, opened=False)
            return [*messages, turn | {"content": content}]
        # A template that reads another field may fail on a null there.
        fields = self.fields[:1] if thinking is None else self.fields
        return [*messages, turn | {"content": said + answer} | dict.fromkeys(fields, thinking)]


def _render(recipe: Recipe, answer: Message | None) -> str:
    """A question and this answer, or the prompt for one, in the chat template. Empty if it fails.

    This is plain Jinja, since transformers takes seconds to import and fills in aliases.
    """
    source = re.sub(r"\{%-?\s*(end)?generation\s*-?%\}", "", recipe.chat_template or "")
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols]
    )
    environment.filters["tojson"] = lambda value, **style: json.dumps(value)
    chat = [{"role": "user", "content": "a"}]
    chat += [{"role": "assistant", "content": "b"} | answer] if answer else []
    values: dict[str, Any] = {"bos_token": "", "eos_token": "", "strftime_now": str}
    values |= json.loads(recipe.chat_template_kwargs or "{}")
    try:
        template = environment.from_string(source)
        return template.render(values, messages=chat, add_generation_prompt=not answer)
    except Exception:  # A template's filters can raise anything.
        return ""
