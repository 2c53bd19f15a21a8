"""Turns a JSON schema, a regex or a list of choices into llguidance's matchers."""

import json
from itertools import groupby
from typing import Any

from llguidance import LLMatcher, LLTokenizer, grammar_from
from llguidance.hf import from_tokenizer

from batchgen.config import Recipe
from batchgen.engine.reasoning import opens_thinking
from batchgen.errors import Refusal
from batchgen.model.checkpoint import Checkpoint

# Given free whitespace, a model can write it for ever. A schema's `x-guidance` overrides these.
JSON_STYLE: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


class Grammar:
    """With reasoning tags, the thinking is free and the rules hold for what follows it."""

    def __init__(self, recipe: Recipe, checkpoint: Checkpoint) -> None:
        self._tags, self._decode = recipe.reasoning_tags, checkpoint.tokenizer.decode
        flag, answer = _answer(recipe)
        try:
            tokenizer = from_tokenizer(checkpoint.tokenizer, eos_token=list(recipe.end_tokens))
        except ValueError as error:
            raise Refusal(f"{flag} can't work with this model's tokenizer: {error}") from error
        self.end_tokens = recipe.end_tokens
        self.words = -(-tokenizer.vocab_size // 32)
        self._starts = {}
        for thinking in (False, True) if self._tags else (False,):
            frame = {"name": "frame", "lark_grammar": self._frame(tokenizer, thinking)}
            source = json.dumps({"grammars": [frame, answer] if self._tags else [answer]})
            matcher = self._starts[thinking] = LLMatcher(tokenizer, source, log_level=0)
            matcher.compute_bitmask()
            if matcher.is_error():
                raise Refusal(f"{flag} can't be used: {matcher.get_error()}")

    def start(self, prompt: list[int]) -> LLMatcher:
        return self._starts[opens_thinking(prompt, self._tags, self._decode)].deep_copy()

    def _frame(self, tokenizer: LLTokenizer, thinking: bool) -> str:
        if not self._tags:
            return ""

        def spelled(tag: str) -> str:
            tokens, words = tokenizer.tokenize_str(tag, parse_special=True), []
            if not any(map(tokenizer.is_special_token, tokens)):
                return json.dumps(tag)
            for special, run in groupby(tokens, tokenizer.is_special_token):
                ids = list(run)
                words += (
                    [f"<[{i}]>" for i in ids]
                    if special
                    else [json.dumps(tokenizer.decode_str(ids))]
                )
            return " ".join(words)

        start, end = map(spelled, self._tags)
        # A lazy rule ends at its first match, which a special token does by itself.
        thought = f"thought{'' if end.startswith('<[') else '[lazy]'}: /(?s:.*)/ {end}"
        before = "thought GAP?" if thinking else f"({start} thought GAP?)?"
        return f"start: {before} @answer\n{thought}\nGAP: /\\n\\n?/"


def _answer(recipe: Recipe) -> tuple[str, dict[str, Any]]:
    """The flag that gave the rules, and their grammar."""
    flag = "--json-schema" if recipe.json_schema else "--regex" if recipe.regex else "--choice"
    try:
        if recipe.json_schema is not None:
            source = LLMatcher.grammar_from_json_schema(recipe.json_schema, defaults=JSON_STYLE)
        elif recipe.regex is not None:
            source = grammar_from("regex", recipe.regex)
        else:
            choices = (json.dumps(choice, ensure_ascii=False) for choice in recipe.choice)
            return flag, {"name": "answer", "lark_grammar": f"start: {' | '.join(choices)}"}
    except ValueError as error:
        raise Refusal(f"{flag} can't be used: {error}") from error
    return flag, json.loads(source)["grammars"][0] | {"name": "answer"}
