"""Structured output: compiles JSON schemas, regexes and choices."""

import json
import logging
from functools import cached_property, lru_cache
from itertools import groupby
from typing import TYPE_CHECKING, Any

from batchgen.device.schema_recursion import endless_reference
from batchgen.engine.plan import Constraint
from batchgen.errors import Refusal
from batchgen.model.checkpoint import Checkpoint
from batchgen.packages import require
from batchgen.settings import Recipe

# llguidance is imported where it is used, so that jobs without a grammar run without it.
if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

log = logging.getLogger(__name__)

# Given free whitespace, a model can write it for ever. A schema's `x-guidance` overrides these.
JSON_STYLE: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
# llguidance's defaults guard a server's latency, and stop at 500 optional keys or 2,000 choices.
LIMITS: Any = {
    "max_items_in_row": 50_000,
    "step_max_items": 250_000,
    "initial_lexer_fuel": 10_000_000,
    "step_lexer_fuel": 1_000_000,
    "verbose_errors": False,
}
CACHED_GRAMMARS = 256
# What messages call each field of a Constraint: the job's, and a request's own.
FLAGS, KINDS = ("--json-schema", "--regex", "--choice"), ("the schema", "the regex", "the choices")


class Grammar:
    """Compiles a job's grammar, and its requests' own. They hold only after any thinking.

    A job without a grammar of its own may never need llguidance, so nothing is built until then.
    """

    def __init__(self, recipe: Recipe, checkpoint: Checkpoint) -> None:
        self._recipe, self._checkpoint, self._tags = recipe, checkpoint, recipe.reasoning_tags
        self.end_tokens = recipe.end_tokens
        # A mask has a bit for each token. The tokenizer may have more of those than the model.
        self.model_words = self.words = -(-checkpoint.vocab // 32)
        self.default = Constraint(recipe.json_schema, recipe.regex, recipe.choice)
        self._compiled = lru_cache(CACHED_GRAMMARS)(self._matcher_or_cause)
        self._warned: set[str] = set()
        if recipe.json_schema_column is not None:
            self._check_job("--json-schema-column")
        if recipe.constrained:
            for thinking in (False, True) if self._tags else (False,):
                self.start(thinking)

    def start(self, thinking: bool, constraint: Constraint | None = None) -> "LLMatcher":
        """A new matcher, by default of the job's grammar. Raises Refusal if that can't be used."""
        if isinstance(found := self._compiled(constraint or self.default, thinking), str):
            raise Refusal(found)
        return found.deep_copy()

    def _matcher_or_cause(self, constraint: Constraint, thinking: bool) -> "LLMatcher | str":
        """A failure is cached too, since many rows may have the same grammar."""
        kind = next(i for i, value in enumerate(constraint) if value not in (None, ()))
        name = (FLAGS if constraint == self.default else KINDS)[kind]
        try:
            return self._matcher(name, constraint, thinking)
        except Refusal as error:
            return str(error)
        except (ValueError, RecursionError) as error:
            return f"{name} can't be used: {error}"

    def _matcher(self, name: str, constraint: Constraint, thinking: bool) -> "LLMatcher":
        self._check_job(name)
        tokenizer, answer = self._tokenizer, _answer(constraint)
        frame = {"name": "frame", "lark_grammar": self._frame(tokenizer, thinking)}
        matcher = _compile(name, tokenizer, [frame, answer] if self._tags else [answer])
        for warning in set(matcher.get_grammar_warnings()) - self._warned:
            self._warned.add(warning)
            log.warning("%s is not fully enforced: %s", name, warning)
        # The first release began jobs without this check, and they must finish.
        if self._recipe.edition > 1:
            alone = _compile(name, tokenizer, [answer]) if self._tags else matcher.deep_copy()
            _check_answerable(name, constraint, self._recipe.max_model_len, alone)
        return matcher

    def _check_job(self, name: str) -> None:
        """Refuse a job in which no grammar could work."""
        recipe, ends = self._recipe, set(self.end_tokens)
        if recipe.ignore_eos or recipe.min_tokens:
            raise Refusal(f"{name} can't be used together with --ignore-eos or --min-tokens.")
        if ends and ends <= set(recipe.suppress_tokens):
            raise Refusal(
                f"The suppress_tokens of {self._checkpoint.name} hold all its end tokens, so a "
                f"sample under {name} could never end."
            )
        try:
            self.words = -(-self._tokenizer.vocab_size // 32)
        except ValueError as error:
            raise Refusal(f"{name} can't work with this model's tokenizer: {error}") from error

    @cached_property
    def _tokenizer(self) -> "LLTokenizer":
        require("llguidance")
        from llguidance.hf import from_tokenizer

        return from_tokenizer(self._checkpoint.tokenizer, eos_token=list(self.end_tokens))

    def _frame(self, tokenizer: "LLTokenizer", thinking: bool) -> str:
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


def _answer(constraint: Constraint) -> dict[str, Any]:
    from llguidance import LLMatcher, grammar_from

    if constraint.json_schema is not None:
        source = LLMatcher.grammar_from_json_schema(constraint.json_schema, defaults=JSON_STYLE)
    elif constraint.regex is not None:
        source = grammar_from("regex", constraint.regex)
    else:
        choices = (json.dumps(choice, ensure_ascii=False) for choice in constraint.choice)
        return {"name": "answer", "lark_grammar": f"start: {' | '.join(choices)}"}
    return json.loads(source)["grammars"][0] | {"name": "answer"}


def _compile(flag: str, tokenizer: "LLTokenizer", grammars: list[dict[str, Any]]) -> "LLMatcher":
    from llguidance import LLMatcher, LLParserLimits

    source = json.dumps({"grammars": grammars})
    matcher = LLMatcher(tokenizer, source, log_level=0, limits=LLParserLimits(**LIMITS))
    matcher.compute_bitmask()
    if matcher.is_error():
        raise Refusal(f"{flag} can't be used: {cause_of_failure(matcher)}")
    return matcher


def _check_answerable(
    flag: str, constraint: Constraint, context: int, matcher: "LLMatcher"
) -> None:
    """Refuse a grammar that no sample could finish. `matcher` is at the start of the answer."""
    if (schema := constraint.json_schema) and (name := endless_reference(json.loads(schema))):
        raise Refusal(
            f"{flag} can't be used: through the $ref {name!r} the schema requires itself, so no "
            "JSON can match it. Make that part optional, or allow null or an empty array there."
        )
    # Every sample begins with the forced tokens, so a failure within them would fail all.
    if len(forced := matcher.compute_ff_tokens()) > context:
        raise Refusal(
            f"{flag} can't be used: every answer would begin with the same {len(forced):,} "
            f"tokens or more, and the context holds {context:,}."
        )
    matcher.consume_tokens(forced)
    matcher.compute_bitmask()
    if matcher.is_error():
        raise Refusal(f"{flag} can't be used: {cause_of_failure(matcher)}")


def cause_of_failure(matcher: "LLMatcher") -> str:
    message = matcher.get_error().replace("<non-verbose/>", "").strip()
    return message.replace("NoExtensionBias", "no token can continue the text (NoExtensionBias)")
