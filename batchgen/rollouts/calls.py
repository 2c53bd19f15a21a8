"""Turns a rollout's call into the engine's requests, and their samples into replies."""

import hashlib
import json
from collections import Counter
from dataclasses import replace
from typing import Any, NamedTuple, cast

from batchgen.engine.plan import Constraint
from batchgen.engine.request import Request, Sample
from batchgen.engine.stops import StopRules, split_thinking
from batchgen.prompts.builder import RowSettings
from batchgen.prompts.chats import BadPrompt
from batchgen.prompts.requests import RequestBuilder
from batchgen.prompts.tool_calls import parse_tool_calls
from batchgen.rollouts.llm import Call, Reply, ToolCall


class Caller(NamedTuple):
    """The sample that makes a call."""

    row: int
    sample_index: int
    settings: RowSettings
    asked: Counter[int]  # how many replies it has asked for, by their prompt and settings


class CallBuilder:
    def __init__(self, builder: RequestBuilder, stops: StopRules) -> None:
        self._builder, self._recipe, self._stops = builder, builder.recipe, stops

    def requests(self, caller: Caller, call: Call) -> list[Request]:
        """One for each reply. Raises BadPrompt if the call can't be answered."""
        options, defaults = call.options, caller.settings
        own = {name: options[name] for name in vars(defaults.sampling) if name in options}
        sampling = replace(defaults.sampling, **own)
        settings = defaults._replace(
            max_tokens=options.get("max_tokens", defaults.max_tokens),
            sampling=replace(sampling, top_k=min(max(sampling.top_k, 0), self._builder.vocab)),
        )
        stop, constraint = self._ending(options)
        prompt = self._builder.call(call.prompt, options.get("tools"))._replace(settings=settings)
        first = self._builder.request(caller.row, caller.sample_index, prompt, Sample())
        first = replace(
            first, stop=stop, constraint=constraint, in_dialogue=True, follows=bool(caller.asked)
        )
        draws = map(float, vars(first.sampling).values())
        identity = [first.key, [first.max_tokens, *draws, stop, constraint]]
        earlier = caller.asked[name := _key(identity)]
        caller.asked[name] += call.n
        keys = (_key([*identity, count]) for count in range(earlier, earlier + call.n))
        return [replace(first, key=key, sample=_empty_copy(first.sample, key)) for key in keys]

    def reply(self, request: Request, call: Call) -> Reply:
        sample, tags = request.sample, self._recipe.reasoning_tags
        text = self._stops.of(request).text(sample.tokens, sample.begins_thinking)
        reasoning, tool_calls = None, list[dict[str, Any]]()
        if tags:
            reasoning, text = split_thinking(
                text, tags, sample.begins_thinking, sample.continues_thought
            )
        if tools := call.options.get("tools"):
            text, tool_calls = parse_tool_calls(text, tools)
        return Reply(
            text=text,
            finish_reason=str(sample.finish_reason),
            reasoning=reasoning,
            tool_calls=cast(list[ToolCall], tool_calls),
            prompt_tokens=sample.prompt_tokens,
            completion_tokens=len(sample.tokens),
        )

    def _ending(self, options: dict[str, Any]) -> tuple[tuple[str, ...] | None, Constraint | None]:
        """A call's own stop strings or grammar take the place of both of the job's."""
        grammar = (
            options.get("json_schema"),
            options.get("regex"),
            tuple(options.get("choice", ())),
        )
        stop = tuple(options["stop"]) if "stop" in options else None
        if any(grammar):
            if self._recipe.ignore_eos or self._recipe.min_tokens:
                raise BadPrompt("a call can't have a grammar under --ignore-eos or --min-tokens")
            return (), Constraint(*grammar)
        if unseen := [string for string in stop or () if self._builder.detokenizer.hides(string)]:
            raise BadPrompt(
                f"the stop string {unseen[0]!r} is a special token, which a reply's text leaves "
                "out; give it to the job's --stop, or use --keep-special-tokens"
            )
        return stop, Constraint() if stop and self._recipe.constrained else None


def _key(identity: list[Any]) -> int:
    """Stored jobs depend on it, so it never changes. See "Noise" in docs/format.md."""
    digest = hashlib.blake2b(json.dumps(identity).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little", signed=True)


def _empty_copy(sample: Sample, key: int) -> Sample:
    (copy := replace(sample, key=key)).restart()
    return copy
