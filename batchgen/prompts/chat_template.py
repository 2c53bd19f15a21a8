"""Renders a conversation with the model's chat template."""

import json
import random
import re
from collections.abc import Iterator
from datetime import datetime
from functools import partial
from typing import Any

from batchgen.prompts.builder import Conversation
from batchgen.prompts.chats import BadPrompt, Message
from batchgen.prompts.special_tokens import MARK, SpecialTokens, map_strings, marked_form, unmark
from batchgen.settings import Recipe

DATE_LETTERS = "aAbBcdDeFHIjmMpRSTuUwWxXyYzZ"
USUAL_ROLES = ("system", "user", "assistant", "tool")
MOST_SHAPES = 1024
TOOLS = None  # stands in for a role, where a mark is in the tools' schemas


class ChatTemplate:
    """`date` is the template's "today", fixed so that a resumed run has the same prompts."""

    def __init__(
        self,
        tokenizer: Any,
        recipe: Recipe,
        date: datetime,
        special_tokens: SpecialTokens | None,
        draws: bool,
    ) -> None:
        self._tokenizer, self._recipe, self._special_tokens = tokenizer, recipe, special_tokens
        self._draws = draws
        # By a chat's roles and fields, so that few rows need a second rendering.
        self._left_out: dict[tuple[Any, ...], tuple[str, ...]] = {}
        self._default = _dated(str(recipe.chat_template), date)
        self._tool_use = _dated(recipe.tool_use_template or str(recipe.chat_template), date)
        self._kwargs = json.loads(recipe.chat_template_kwargs or "{}")

    def render(self, conversation: Conversation) -> str:
        """The text that transformers gives for the plain conversation, with the marks put back."""
        if self._special_tokens is None:
            return self._apply(conversation)
        plain = Conversation(unmark(conversation.messages), unmark(conversation.tools))
        text = self._apply(plain)
        if plain == conversation:
            return text
        if self._recipe.reasoning_tags:
            # In an assistant turn, the tags of --reasoning are the model's own markup.
            tags = self._special_tokens.pattern.findall(" ".join(self._recipe.reasoning_tags))
            conversation = _without_marks(conversation, {("assistant", tag) for tag in tags})
        if unmark(marked := self._apply(conversation)) == text:
            return marked
        return self._render_around(conversation, text, marked)

    def reply_so_far(self, conversation: Conversation) -> str | None:
        """The end of the prompt that follows the last finished turn. None if that isn't shown."""
        messages = list(unmark(conversation.messages))
        index = len(messages) - 1 - (messages[-1]["role"] == "assistant")
        if index < 0:
            return self._apply(Conversation(messages, conversation.tools))
        messages[index] = messages[index] | {"content": MARK}
        _, shown, reply = self._apply(Conversation(messages, conversation.tools)).rpartition(MARK)
        return reply if shown else None

    def _render_around(self, conversation: Conversation, text: str, all_marked: str) -> str:
        """Leave unmarked the special tokens that the template looks for, as in `split("</think>")`.

        Those of an assistant turn are then its markup. No other may reach the prompt.
        """
        assert self._special_tokens is not None
        parts = [(m["role"], m) for m in conversation.messages] + [(TOOLS, conversation.tools)]
        found = [(role, w) for role, part in parts for w in self._special_tokens.marked_in(part)]
        unmarked, best = set(found), text
        for role, word in dict.fromkeys(found):
            marked = self._apply(_without_marks(conversation, unmarked - {(role, word)}))
            if unmark(marked) == text:
                unmarked, best = unmarked - {(role, word)}, marked
        for role, word in unmarked:
            if role != "assistant" and best.count(word) > all_marked.count(word):
                raise BadPrompt(
                    f"a cell holds {word!r}, which the chat template can't keep as text"
                )
        return best

    def left_out(self, conversation: Conversation) -> tuple[str, ...]:
        """What the template passes over: "tools", "tool calls", or the role of a turn.

        Raises BadPrompt for an unusual role, which is probably another name for a usual one.
        """
        messages, tools = conversation
        shape = (
            bool(tools),
            *((m["role"], bool(m.get("content")), "tool_calls" in m) for m in messages),
        )
        if shape not in self._left_out:
            if len(self._left_out) == MOST_SHAPES:
                self._left_out.clear()
            self._left_out[shape] = self._probe(Conversation(unmark(messages), unmark(tools)))
        for name in self._left_out[shape]:
            if name not in (*USUAL_ROLES, "tools", "tool calls"):
                raise BadPrompt(f"the chat template leaves out turns with the role {name[:40]!a}")
        return self._left_out[shape]

    def _probe(self, conversation: Conversation) -> tuple[str, ...]:
        """Render the chat with a numbered mark in each of its parts, and see which are missing."""
        parts: list[str] = []

        def mark(part: str) -> str:
            parts.append(part)
            return f"{MARK}x{len(parts) - 1}x"

        def renamed(call: Any, part: str) -> Any:
            named = call.get("function", call)
            named = named | {"name": mark(part)} if isinstance(named, dict) else named
            return call | {"function": named} if "function" in call else named

        messages = []
        for message in map(dict, conversation.messages):
            if message.get("tool_calls"):
                message["tool_calls"] = [renamed(c, "tool calls") for c in message["tool_calls"]]
            elif message.get("content"):
                message["content"] = mark(message["role"])
            messages.append(message)
        tools = conversation.tools and [renamed(tool, "tools") for tool in conversation.tools]
        try:
            shown = set(re.findall(rf"{MARK}x(\d+)x", self._apply(Conversation(messages, tools))))
        except BadPrompt:
            return ()
        return tuple(dict.fromkeys(part for i, part in enumerate(parts) if str(i) not in shown))

    def _apply(self, conversation: Conversation) -> str:
        begun, problems = conversation.messages[-1]["role"] == "assistant", []
        kwargs = self._kwargs | ({"tools": conversation.tools} if conversation.tools else {})
        # Every rendering of one row must draw alike.
        state = random.getstate() if self._draws else None
        for messages in _forms(conversation.messages):
            try:
                return self._tokenizer.apply_chat_template(
                    messages,
                    chat_template=self._tool_use if kwargs.get("tools") else self._default,
                    add_generation_prompt=not begun,
                    continue_final_message=begun,
                    tokenize=False,
                    **kwargs,
                )
            except Exception as error:  # A template's filters can raise anything.
                problems.append(str(error) or type(error).__name__)
            finally:
                if state:
                    random.setstate(state)
        raise BadPrompt(f"the chat template rejects this chat: {unmark(problems[0])[:500]}")


def _forms(messages: list[Message]) -> Iterator[list[Message]]:
    """The chat as it is, then as templates need it that fail on that.

    Some need every turn to have content and no empty list of calls, and some a call's arguments as
    JSON text.
    """
    yield messages
    filled = [
        {"content": ""} | {k: v for k, v in message.items() if v or k != "tool_calls"}
        for message in messages
    ]
    if filled != messages:
        yield filled
    if any("tool_calls" in message for message in filled):
        yield [_with_text_arguments(message) for message in filled]


def _with_text_arguments(message: Message) -> Message:
    def as_text(call: dict[str, Any]) -> dict[str, Any]:
        arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
        return call | {"function": call["function"] | {"arguments": arguments}}

    try:
        return message | {"tool_calls": list(map(as_text, message["tool_calls"]))}
    except (KeyError, TypeError):
        return message


def _without_marks(conversation: Conversation, marks: set[tuple[str | None, str]]) -> Conversation:
    """Unmark each of these special tokens in the turns of its role."""

    def restore(role: str | None, text: str) -> str:
        for word in (word for owner, word in marks if owner == role):
            text = text.replace(marked_form(word), word)
        return text

    messages = [map_strings(m, partial(restore, m["role"])) for m in conversation.messages]
    return Conversation(messages, map_strings(conversation.tools, partial(restore, TOOLS)))


def _dated(template: str, date: datetime) -> str:
    """Shadow transformers' `strftime_now` with the job's date.

    This needs a macro, since transformers turns a function passed to a template into text.
    """
    if "strftime_now" not in template:
        return template
    codes = [f"%{flag}{letter}" for flag in ("", "-") for letter in DATE_LETTERS]
    filters = "".join(f"|replace({code!r}, {date.strftime(code)!r})" for code in codes)
    return "{% macro strftime_now(format) %}{{ format" + filters + " }}{% endmacro +%}" + template
