"""What a rollout's function sees of the model: `LLM.generate`, and its replies."""

import json
import math
import operator
import random
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, NotRequired, TypedDict, Unpack, overload

# The most replies that one sample may ask for. It ends a function that calls the model for ever.
MOST_CALLS = 4096


class CallError(Exception):
    """The model can't answer this call, as when its prompt leaves no room in the context."""


class Function(TypedDict):
    name: str
    arguments: dict[str, Any]


class ToolCall(TypedDict):
    id: NotRequired[str]
    type: str
    function: Function


class Message(TypedDict):
    """A chat's turn, in the form that transformers and TRL take."""

    role: str
    content: str
    reasoning_content: NotRequired[str]
    tool_calls: NotRequired[list[ToolCall]]
    name: NotRequired[str]
    tool_call_id: NotRequired[str]


@dataclass(frozen=True, kw_only=True)
class Reply:
    """One completion. It holds nothing that a speed setting or a restart could change."""

    text: str  # without the thinking and the tool calls
    finish_reason: str  # stop, length or loop
    reasoning: str | None = None
    tool_calls: list[ToolCall] = field(default_factory=list)
    prompt_tokens: int = 0
    completion_tokens: int = 0

    def json(self) -> Any:
        """The text, parsed. It may be cut short unless the finish reason is `stop`."""
        return json.loads(self.text)

    @property
    def message(self) -> Message:
        """The assistant's turn, to append to a chat."""
        turn = Message(role="assistant", content=self.text)
        if self.reasoning is not None:
            turn["reasoning_content"] = self.reasoning
        if self.tool_calls:
            turn["tool_calls"] = self.tool_calls
        return turn


class Options(TypedDict, total=False):
    """A call's own settings. One that is left out, or None, has the job's value."""

    max_tokens: int | None
    temperature: float | None
    top_p: float | None
    top_k: int | None
    min_p: float | None
    stop: str | Sequence[str] | None
    json_schema: Mapping[str, Any] | str | None
    regex: str | None
    choice: Sequence[str] | None
    tools: Sequence[Mapping[str, Any]] | None


class Call(NamedTuple):
    """A call that has been checked. It holds only JSON's types."""

    prompt: str | list[dict[str, Any]]
    options: dict[str, Any]
    n: int


Prompt = str | Sequence[Mapping[str, Any]]
WHOLE_NUMBERS = {"max_tokens": (1, 2**31 - 1), "top_k": (-1, 2**31 - 1), "n": (1, MOST_CALLS)}
REAL_NUMBERS = {"temperature": (0, 1e30), "top_p": (math.ulp(0), 1), "min_p": (0, 1)}


class LLM:
    """The job's model, for one sample. Draw from `random`, which gives the same after a restart."""

    def __init__(self, ask: Callable[[Call], Awaitable[list[Reply]]], seed: str) -> None:
        self._ask, self.random = ask, random.Random(seed)

    @overload
    async def generate(
        self, prompt: Prompt, *, n: None = None, **options: Unpack[Options]
    ) -> Reply: ...

    @overload
    async def generate(
        self, prompt: Prompt, *, n: int, **options: Unpack[Options]
    ) -> list[Reply]: ...

    async def generate(
        self, prompt: Prompt, *, n: int | None = None, **options: Unpack[Options]
    ) -> Reply | list[Reply]:
        """Complete a user's text or a chat. With `n`, return a list of that many replies.

        Equal calls get different replies, so asking again is a way to sample again.
        """
        if not isinstance(prompt, str | list | tuple):
            raise TypeError(f"the prompt must be text or a list of messages, not {prompt!r:.80}")
        if unknown := options.keys() - Options.__annotations__:
            known = ", ".join(["n", *Options.__annotations__])
            raise TypeError(f"generate() has no option {min(unknown)!r}. It has {known}")
        given = {k: _checked(k, value) for k, value in options.items() if value is not None}
        exclusive = [key for key in ("json_schema", "regex", "choice", "stop") if given.get(key)]
        if len(exclusive) > 1:
            raise ValueError(f"{' and '.join(exclusive)} can't be used together")
        replies = await self._ask(Call(_plain(prompt), given, 1 if n is None else _checked("n", n)))
        return replies[0] if n is None else replies


def _plain(value: Any) -> Any:
    return json.loads(json.dumps(value))


def _checked(name: str, value: Any) -> Any:
    if limits := WHOLE_NUMBERS.get(name) or REAL_NUMBERS.get(name):
        number = operator.index(value) if name in WHOLE_NUMBERS else float(value)
        if not limits[0] <= number <= limits[1]:
            raise ValueError(f"{name} can't be {value!r}")
        return number
    if name == "json_schema":
        schema = json.loads(value) if isinstance(value, str) else value
        if not isinstance(schema, Mapping):
            raise TypeError("json_schema must be a JSON object, as a dict or as text")
        return json.dumps(dict(schema))
    if name == "tools":
        if not isinstance(value, list | tuple) or not all(isinstance(t, dict) for t in value):
            raise TypeError("tools must be a list of JSON schemas")
        return _plain(value)
    one = name == "regex" or (name == "stop" and isinstance(value, str))
    texts = [value] if one else [] if isinstance(value, str) else list(value)
    if not (texts or name == "stop") or not all(isinstance(text, str) and text for text in texts):
        kind = "text that is not empty" if one else "a list of texts, none of them empty"
        raise ValueError(f"{name} must be {kind}")
    return _plain(value if name == "regex" else sorted(set(texts)) if name == "stop" else texts)
