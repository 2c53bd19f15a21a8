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
from batchgen.prompts.chats import Chat, Message, Tools
from batchgen.prompts.special_tokens import MARK
from batchgen.prompts.tool_calls import parse_tool_calls
from batchgen.settings import Recipe
from batchgen.store.columns import kept_names, part_columns
from batchgen.store.rounds import Written

# Where chat templates read an assistant's thinking. The first is the usual one, and always written.
THINKING_FIELDS = ("reasoning_content", "thinking", "reasoning")


class Prompts:
    """Rebuilds conversations from the input columns that the parts kept, as the job built them."""

    def __init__(self, input_schema: pa.Schema, recipe: Recipe) -> None:
        self._builder, kept = PromptBuilder(recipe), kept_names(input_schema, recipe)
        self._cells = CellReader(
            {name: kept[name] for name in self._builder.columns if name in kept}, recipe.edition
        )
        # Why they can't be rebuilt, if so.
        self.lost = next(
            (f"did not keep the column {n!r}" for n in self._builder.columns if n not in kept), None
        )
        if recipe.edition == 1 and self._builder.prompt_draws:
            self.lost = "was begun by an earlier batchgen, which did not seed its template's draws"
        available = part_columns(input_schema, recipe)
        self.cell_columns = [] if self.lost else self._cells.columns(available)
        own = ["row_index", "sample_index", *["cut_characters"] * recipe.truncate_documents]
        self.own_columns = list(map(recipe.column, own))
        self.columns = [*self.cell_columns, *self.own_columns]
        self._tools = json.loads(recipe.chat_template_kwargs or "{}").get("tools")

    def rows(self, table: pa.Table) -> Iterator[Row]:
        return self._cells.rows(table)

    def key(self, sample: Written) -> tuple[int, int, int]:
        """The row, the cut and the sample's index if it matters, which decide a conversation."""
        row, index, *cut = (sample[name] for name in self.own_columns)
        return row, sum(cut), index if self._builder.per_sample else 0

    def conversation(self, sample: Written, cells: Row) -> Conversation:
        """Raises as `RequestBuilder.prompt` did for a row that failed."""
        row, cut, index = self.key(sample)
        messages, tools = self._builder.conversation(row, self._cells.values(cells), cut, index)
        return Conversation(with_content(messages), tools or self._tools)


def with_content(chat: Chat) -> Chat:
    """Many templates fail on a turn without content."""
    return [{"role": turn["role"], "content": ""} | turn for turn in chat]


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

    def turn(self, turn: Message) -> Message:
        """A turn that a rollout returned, with its thinking where a sample's would be."""
        thinks = turn["role"] == "assistant" and THINKING_FIELDS[0] in turn
        return self.chat([turn], "")[0] if thinks else turn

    def chat(
        self,
        messages: Chat,
        answer: str,
        thinking: str | None = None,
        has_calls: bool = False,
        tools: Tools | None = None,
    ) -> Chat:
        turn: Message = {"role": "assistant", "content": ""}
        if messages[-1]["role"] == "assistant":
            *messages, turn = messages
        elif self._adds_space:
            answer = answer.removeprefix(" ")
        if has_calls:
            answer, calls = parse_tool_calls(answer, tools)
            turn = turn | {"tool_calls": [*turn.get("tool_calls", []), *calls]}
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
