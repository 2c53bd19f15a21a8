"""Reads a sample as an example to train on: a text, a chat, or a pair of answers."""

import json
import logging
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import repeat
from typing import Any, NamedTuple

import pyarrow as pa

from batchgen.inputs.cells import Row
from batchgen.inputs.json_values import COMPANION
from batchgen.prompts.builder import Conversation
from batchgen.prompts.chats import BadPrompt, Chat, read_chat, read_prompt, read_tools, value_at
from batchgen.results.chats import Answers, with_content
from batchgen.results.formats import dump
from batchgen.results.layout import Field, Layout
from batchgen.settings import EDITION, Recipe
from batchgen.store.json_types import JSON
from batchgen.store.rounds import Written

log = logging.getLogger(__name__)


class LeftOut(Exception):
    """A sample makes no record. The message is the reason that it is counted under."""


class Source(NamedTuple):
    """A sample as it was read from its part."""

    sample: Written  # Python values, by stored name
    cells: Row  # those that made its prompt, still in Arrow
    table: pa.Table
    offset: int  # in the table
    flaw: str | None  # why it is left out, if that is known without reading it
    score: tuple[Any, ...] | None  # of --best-by


class Example(NamedTuple):
    record: dict[str, Any]  # without the carried columns
    written: list[Any]  # the values that --near-duplicates compares
    source: Source

    @property
    def text(self) -> str:
        return "\n".join(map(_as_text, self.written))


class Examples:
    """`columns` are the part's columns that it needs as values."""

    def __init__(self, layout: Layout) -> None:
        self._layout, self._fields, self._prompts = layout, layout.fields, layout.prompts
        recipe = layout.writer.recipe if layout.writer else Recipe(max_model_len=0)
        self.template_kwargs = json.loads(recipe.chat_template_kwargs or "{}")
        self._tools = self.template_kwargs.pop("tools", None)
        self._asked: tuple[Any, Conversation] | None = None
        self._answers: dict[str, Answers] = {}
        self._extras: dict[str, tuple[str | None, str | None]] = {}
        # The fields that only an answer's turn may have.
        self.answer_fields: dict[str, pa.DataType] = {}
        for role, field in self._fields.items():
            if layout.is_chat and field.stage and role in ("messages", "assistant", "rejected"):
                self._add_writer(role, field, field.stage.recipe)
        extras = (name for names in self._extras.values() for name in names if name)
        fields = [*self._fields.values(), *layout.compared]
        own = self._prompts.own_columns if self._prompts else []
        self.columns = [*(field.column for field in fields), *extras, *own]

    def _add_writer(self, role: str, field: Field, recipe: Recipe) -> None:
        self._answers[role] = answers = Answers(recipe, self._layout.settings.inline_thinking)
        thinking, calls = (self._layout.beside(field, n) for n in ("reasoning", "tool_calls"))
        self._extras[role] = thinking, calls
        self.answer_fields |= dict.fromkeys(answers.fields * bool(thinking), pa.string())
        self.answer_fields |= {"tool_calls": pa.list_(JSON)} if calls else {}
        if recipe.max_model_len and not answers.thinking_is_shown:  # 0 if the recipe is a guess
            log.warning(
                "The model's chat template reads no field for the thinking, so training with it "
                "would leave that out. --inline-thinking puts it into the answer's content"
            )

    def survey(self, sources: Iterable[Source]) -> Iterator[dict[str, Any]]:
        """Enough records to show every field that a turn has, and whether there are tools."""
        recipe, prompts = self._layout.recipe, self._prompts
        by_sample = any(r in ("messages", "tools") or self._may_be_chat(r) for r in self._fields)
        by_row = prompts and any(
            (recipe.prompt_column, recipe.tools_column, recipe.chat_tools_column)
        )
        for source in (source for source in sources if not source.flaw):
            with suppress(LeftOut, BadPrompt, UnicodeError):
                if by_sample or not prompts:
                    yield self.read(source).record
                elif self._asked is None or self._asked[0] != prompts.key(source.sample):
                    yield self._conversation(source)._asdict()
                if not (by_sample or by_row):
                    return

    def _may_be_chat(self, role: str) -> bool:
        field = self._fields[role]
        return field.type != pa.string() or field.column + COMPANION in self._layout.schema.names

    def cells(self, table: pa.Table) -> Iterator[Row]:
        return self._prompts.rows(table) if self._prompts else repeat({})

    def read(self, source: Source) -> Example:
        """Raises LeftOut."""
        if source.flaw:
            raise LeftOut(source.flaw)
        record: dict[str, Any] = {}
        written: list[Any] = []
        try:
            if self._layout.is_chat:
                record, written = self._chats(source)
            elif self._layout.form == "text":
                written = [self._text("assistant", source)]
                record = {"text": written[0]}
            if compared := self._layout.compared:
                written = [value_of(field, source) for field in compared]
        except (BadPrompt, UnicodeError) as error:
            raise LeftOut("unreadable") from error
        return Example(record, written, source)

    def _chats(self, source: Source) -> tuple[dict[str, Any], list[Any]]:
        asked = self._conversation(source)
        chat = self._answered(asked, "assistant", source)
        turns = chat[-1:] if self._prompts else [t for t in chat if t["role"] != "system"]
        written = [t[key] for t in turns for key in ("content", "tool_calls") if key in t]
        if "rejected" not in self._fields:
            return {"messages": chat, "tools": asked.tools}, written
        pair = split_pair(chat, self._answered(asked, "rejected", source))
        return pair | {"tools": asked.tools}, written

    def _conversation(self, source: Source) -> Conversation:
        """What comes before the answer, or a whole chat."""
        fields, tools = self._fields, self._tools
        if self._prompts:
            key = self._prompts.key(source.sample)
            if self._asked is None or self._asked[0] != key:
                self._asked = key, self._prompts.conversation(source.sample, source.cells)
            chat, tools = self._asked[1]
        elif "user" in fields:
            chat = self._turns("user", source)
        elif not (value := value_of(fields["messages"], source)):
            raise LeftOut("empty")
        elif isinstance(saved := read_prompt(value, EDITION), str):
            raise BadPrompt("it is not a chat")
        else:
            chat = self._with_thinking("messages", saved)
        if "system" in fields and (system := _as_text(value_of(fields["system"], source))).strip():
            chat = [{"role": "system", "content": system}, *chat[chat[0]["role"] == "system" :]]
        if "tools" in fields:
            tools = read_tools(value_of(fields["tools"], source), "tools") or tools
        return Conversation(chat, tools)

    def _answered(self, asked: Conversation, role: str, source: Source) -> Chat:
        chat, field = asked.messages, self._fields.get(role)
        if field is None:
            if not any(turn["role"] == "assistant" for turn in chat):
                raise LeftOut("unanswered")
            return chat
        continues = (
            field.stage and field.is_completion and field.stage.recipe.continue_final_message
        )
        while chat and chat[-1]["role"] == "assistant" and not continues:
            chat = chat[:-1]
        if not chat:
            raise LeftOut("empty")
        if not field.is_completion:
            turns = self._turns(role, source, "assistant")
            # Some pairs repeat their prompt at the start of each answer.
            return turns if turns[: len(chat)] == chat else [*chat, *turns]
        thinking, calls = (name and source.sample[name] for name in self._extras[role])
        if calls and not asked.tools:
            raise LeftOut("with calls but no --tools")
        text = self._text(role, source)
        return self._answers[role].chat(chat, text, thinking, bool(calls), asked.tools)

    def _turns(self, role: str, source: Source, speaker: str = "user") -> Chat:
        """A list of messages as it is, and any other value as one turn."""
        value = value_of(self._fields[role], source)
        first = value[0] if isinstance(value, list) and value else None
        if isinstance(first, dict) and ("role" in first or first.keys() >= {"from", "value"}):
            return self._with_thinking(role, read_chat(value, EDITION))
        return [{"role": speaker, "content": self._text(role, source)}]

    def _with_thinking(self, role: str, chat: Chat) -> Chat:
        answers = self._answers.get(role)
        return [answers.turn(turn) if answers else turn for turn in with_content(chat)]

    def _text(self, role: str, source: Source) -> str:
        if not (text := _as_text(value_of(self._fields[role], source))).strip():
            raise LeftOut("empty")
        return text


def split_pair(chosen: Chat, rejected: Chat) -> dict[str, Chat]:
    """TRL's pair, whose prompt is the turns that two chats share. Raises LeftOut."""
    pairs = enumerate(zip(chosen, rejected, strict=False))
    shared = next((index for index, (one, other) in pairs if one != other), None)
    if shared is None:
        raise LeftOut("equal answers")
    if not shared or not chosen[shared]["role"] == rejected[shared]["role"] == "assistant":
        raise LeftOut("different prompts")
    return {"prompt": chosen[:shared], "chosen": chosen[shared:], "rejected": rejected[shared:]}


def value_of(field: Field, source: Source) -> Any:
    value = source.sample[field.column]
    return value_at(value, list(field.keys)) if field.keys else value


def _as_text(value: Any) -> str:
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    return value if isinstance(value, str) else "" if value in (None, []) else dump(value)
