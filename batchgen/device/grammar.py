"""Structured output: compiles a JSON schema, regex or choices, and masks each step's logits."""

import json
import logging
from itertools import groupby
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from numpy.typing import NDArray

from batchgen.device.context import StepContext
from batchgen.device.schema_recursion import endless_reference
from batchgen.device.transfer import Download, upload_into
from batchgen.engine.plan import Admissions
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


class Grammar:
    """A compiled grammar. With reasoning tags, it constrains only what follows the thinking."""

    def __init__(self, recipe: Recipe, checkpoint: Checkpoint) -> None:
        require("llguidance")
        from llguidance.hf import from_tokenizer

        self._tags = recipe.reasoning_tags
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
            grammars = [frame, answer] if self._tags else [answer]
            self._starts[thinking] = _compile(flag, tokenizer, grammars)
        for warning in self._starts[False].get_grammar_warnings():
            log.warning("%s is not fully enforced: %s", flag, warning)
        # The first release began jobs without this check, and they must finish.
        if recipe.edition > 1:
            alone = _compile(flag, tokenizer, [answer]) if self._tags else self._starts[False]
            _check_answerable(flag, recipe, alone.deep_copy())

    def start(self, thinking: bool) -> "LLMatcher":
        return self._starts[thinking].deep_copy()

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


def _answer(recipe: Recipe) -> tuple[str, dict[str, Any]]:
    """The flag that was given, and its grammar."""
    from llguidance import LLMatcher, grammar_from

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


def _compile(flag: str, tokenizer: "LLTokenizer", grammars: list[dict[str, Any]]) -> "LLMatcher":
    from llguidance import LLMatcher, LLParserLimits

    source = json.dumps({"grammars": grammars})
    matcher = LLMatcher(tokenizer, source, log_level=0, limits=LLParserLimits(**LIMITS))
    matcher.compute_bitmask()
    if matcher.is_error():
        raise Refusal(f"{flag} can't be used: {_cause(matcher)}")
    return matcher


def _check_answerable(flag: str, recipe: Recipe, matcher: "LLMatcher") -> None:
    """Refuse a grammar that no sample could finish. `matcher` is at the start of the answer."""
    if recipe.json_schema and (name := endless_reference(json.loads(recipe.json_schema))):
        raise Refusal(
            f"{flag} can't be used: through the $ref {name!r} the schema requires itself, so no "
            "JSON can match it. Make that part optional, or allow null or an empty array there."
        )
    # Every sample begins with the forced tokens, so a failure within them would fail all.
    if len(forced := matcher.compute_ff_tokens()) > recipe.max_model_len:
        raise Refusal(
            f"{flag} can't be used: every answer would begin with the same {len(forced):,} "
            f"tokens or more, and the context holds {recipe.max_model_len:,}."
        )
    matcher.consume_tokens(forced)
    matcher.compute_bitmask()
    if matcher.is_error():
        raise Refusal(f"{flag} can't be used: {_cause(matcher)}")


def _cause(matcher: "LLMatcher") -> str:
    message = matcher.get_error().replace("<non-verbose/>", "").strip()
    return message.replace("NoExtensionBias", "no token can continue the text (NoExtensionBias)")


class GrammarMasks:
    """Follows each slot through the grammar on the host, and uploads its token masks.

    It reads new tokens from the device itself, since the engine may be a step behind.
    """

    def __init__(self, ctx: StepContext, grammar: Grammar) -> None:
        from llguidance import LLExecutor

        capacity = ctx.capacity
        rows = max(min(capacity.step_logits, capacity.step_tokens), 1)
        self.allowed = ctx.buffers.zeros(int(capacity.padded(rows)), grammar.words, watch=False)
        self._forced = ctx.slots.forced
        self._ctx, self._grammar = ctx, grammar
        self._executor = LLExecutor(torch.get_num_threads())
        self._matchers: dict[int, Any] = {}
        self._consumed = [0] * capacity.slots
        # Whether each slot's prompt opened the thinking, and the tokens that its matcher has read.
        self._histories: dict[int, tuple[bool, list[int]]] = {}
        # Offsets from a slot's length: back over all that a step can add, and on over its drafts.
        self._around = torch.arange(-capacity.drafts - 1, capacity.drafts, device=ctx.device)

    def admit(self, admissions: Admissions) -> None:
        sequences = np.split(admissions.tokens, admissions.length.cumsum()[:-1])
        slots, prompts = admissions.slots.tolist(), admissions.prompt_length.tolist()
        opened = admissions.thinking.tolist()
        for slot, prompt, tokens, thinking in zip(slots, prompts, sequences, opened, strict=True):
            self._histories[slot] = thinking, tokens[prompt:].tolist()
            self._rebuild(slot)
            self._consumed[slot] = len(tokens)

    def _rebuild(self, slot: int) -> None:
        thinking, generated = self._histories[slot]
        self._matchers[slot] = self._grammar.start(thinking)
        self._matchers[slot].consume_tokens(generated)

    def download_tokens(self) -> Download:
        """Start copying each slot's newest tokens and drafts, once those have been allotted."""
        state = self._ctx.slots
        indices = (state.length[:, None] + self._around).clamp(min=0)
        return Download(state.work.num_logits, state.length, state.tokens.gather(1, indices))

    def compute(self, seen: Download) -> dict[int, str]:
        """Upload a mask for each logit row. This is a step's only wait for the device.

        Where the grammar fails, the mask allows nothing. The causes are returned, by slot.
        """
        from llguidance import numpy as masks

        rows, lengths, around = seen.wait()
        allowed = np.zeros((int(rows.sum()), self._grammar.words), np.int32)
        forced, middle = np.full(self._forced.shape, -1, np.int32), self._forced.shape[1]
        plain, drafted, spans, first = [], [], [], 0
        for slot in np.flatnonzero(rows).tolist():
            matcher, tokens = self._matchers[slot], around[slot].tolist()
            length = int(lengths[slot])
            matcher.consume_tokens(new := tokens[middle - length + self._consumed[slot] : middle])
            self._histories[slot][1].extend(new)
            self._consumed[slot] = length
            if middle > 1:
                run = matcher.compute_ff_tokens()[:middle]
                forced[slot, : len(run)] = run
            proposed = tokens[middle : middle + rows[slot] - 1]
            spans.append((slot, first, proposed))
            if drafts := self._possible(matcher, proposed):
                drafted.append((matcher, first, drafts))
            else:
                plain.append((matcher, first))
            first += int(rows[slot])
        if plain:
            masks.fill_next_token_bitmask_par(self._executor, plain, allowed)
        if drafted:
            masks.fill_next_token_bitmask_par_with_draft_tokens(self._executor, drafted, allowed)
        causes = {}
        for slot, row, proposed in spans:
            if self._matchers[slot].is_error():
                cause = self._mask_until_failure(slot, proposed, allowed[row:][: rows[slot]])
                if cause is not None:
                    causes[slot] = cause
        upload_into(self.allowed[: len(allowed)], allowed)
        upload_into(self._forced, forced)
        return causes

    def _mask_until_failure(
        self, slot: int, drafts: list[int], allowed: NDArray[np.int32]
    ) -> str | None:
        """Fill a failed matcher's rows again, one by one, and return the cause if it fails again.

        A matcher never recovers, and it may have failed after a draft that the model won't sample.
        That must not end the sample, so the drafts are followed on a copy of a new one.
        """
        allowed[:] = 0  # [1 + drafts, words]
        matcher = self._matchers[slot]
        if drafts:
            self._rebuild(slot)
            matcher = self._matchers[slot].deep_copy()
        for row in range(len(allowed)):
            mask = np.frombuffer(matcher.compute_bitmask(), np.int32)
            if matcher.is_error():
                return _cause(matcher).splitlines()[0]
            allowed[row] = mask[: allowed.shape[1]]
            if not (draft := self._possible(matcher, drafts[row : row + 1])):
                break
            matcher.consume_tokens(draft)
        return None

    def _possible(self, matcher: Any, drafts: list[int]) -> list[int]:
        """The leading drafts that the grammar allows. The logit rows past them are never used."""
        ends = [index for index, token in enumerate(drafts) if token in self._grammar.end_tokens]
        drafts = drafts[: min(ends, default=len(drafts))]
        return drafts and drafts[: matcher.validate_tokens(drafts)]
