"""Turns rows into tokens and requests."""

import logging
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from datetime import datetime
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from batchgen.engine.request import Request, Sample, Tokens, noise_key
from batchgen.inputs.cells import BadCell, CellReader, Row
from batchgen.prompts.advice import unused_settings
from batchgen.prompts.builder import (
    Cells,
    Conversation,
    PromptBuilder,
    RowSettings,
    input_columns,
    read_settings,
)
from batchgen.prompts.chat_template import ChatTemplate
from batchgen.prompts.chats import BadPrompt, Chat, Tools
from batchgen.prompts.detokenizer import Detokenizer
from batchgen.prompts.documents import fitting_length, leading_tokens, text_tokenizer
from batchgen.prompts.special_tokens import MARK, SpecialTokens, unmark
from batchgen.settings import Recipe

log = logging.getLogger(__name__)

SPELLS_TOKEN = (
    "spells a special token, which the model reads as text. For prompts that were templated "
    "beforehand, use --prompt-column with --no-chat-template"
)


class Prompt(NamedTuple):
    tokens: Tokens
    settings: RowSettings
    cut_characters: int
    thought: str | None  # the thinking that the prompt has opened and left open, even if empty


class Encoded(NamedTuple):
    conversation: Conversation
    text: str
    tokens: Tokens
    whole: bool  # False if a prompt far past the context was not tokenized to its end


@contextmanager
def _as_bad_prompt() -> Iterator[None]:
    try:
        yield
    except BadCell as error:
        raise BadPrompt(str(error)) from error
    except UnicodeError as error:
        raise BadPrompt(f"the prompt is not valid UTF-8: {error}") from error
    except RecursionError as error:
        raise BadPrompt("the prompt's JSON is nested too deeply") from error


class RequestBuilder:
    """Renders and tokenizes a row's prompt, and builds the engine's request for each sample."""

    def __init__(
        self, tokenizer: Any, recipe: Recipe, date: datetime, vocab: int, same_weights: bool = True
    ) -> None:
        """Without `same_weights`, samples that the first release began are not continued."""
        self.recipe, self._tokenizer, self.vocab = recipe, tokenizer, vocab
        self._special_tokens = special = SpecialTokens(tokenizer) if recipe.edition > 1 else None
        self._builder = builder = PromptBuilder(recipe, special)
        self._template = ChatTemplate(tokenizer, recipe, date, special, builder.draws)
        names = [*builder.columns, *input_columns(recipe, recipe.setting_columns)]
        self._cells = CellReader({name: name for name in names}, recipe.edition)
        # The first release did not seed templates' draws, so those prompts are lost.
        self._trusts_length = same_weights and (recipe.edition > 1 or not builder.draws)
        self._warned: set[str] = set()
        self.per_sample = builder.per_sample  # whether a row's samples have prompts of their own

    @cached_property
    def detokenizer(self) -> Detokenizer:
        return Detokenizer(self._tokenizer, self.recipe)

    def rows(self, table: pa.Table) -> Iterator[Row]:
        return self._cells.rows(table)

    def prompt(self, row: int, arrow_cells: Row, sample_index: int = 0) -> Prompt:
        """Tokenize a row and read its settings. Raises BadPrompt if it can't be generated."""
        with _as_bad_prompt():
            cells = self._cells.values(arrow_cells)
            draws = self._builder.draws
            with self._builder.drawing(row, cells, "chat") if draws else nullcontext():
                return self._prompt(row, cells, sample_index)

    def tools(self, row: int, arrow_cells: Row, sample_index: int = 0) -> Tools | None:
        """The tools that a row's chat has. Raises BadPrompt as `prompt` does."""
        with _as_bad_prompt():
            cells = self._cells.values(arrow_cells)
            return unmark(self._builder.conversation(row, cells, sample_index=sample_index).tools)

    def call(self, prompt: str | Chat, tools: Tools | None = None) -> Prompt:
        """Tokenize a rollout's call, with the job's settings. Raises BadPrompt as `prompt` does."""
        settings = RowSettings(self.recipe.max_tokens, self.recipe.sampling, 0)
        no_cells = dict.fromkeys(self._cells.names)
        drawing = self._builder.drawing(0, no_cells, "chat")
        with _as_bad_prompt(), drawing if self._builder.draws else nullcontext():
            return self._checked(
                self._encode(self._builder.call(prompt, tools)), settings, "A call"
            )

    def request(self, row: int, sample_index: int, prompt: Prompt, sample: Sample) -> Request:
        """A sample that was begun from another prompt starts again, so that none is spliced."""
        recipe, tokens, settings = self.recipe, prompt.tokens, prompt.settings
        key = noise_key(recipe.seed, settings.seed, sample_index, tokens)
        same = sample.key == key if sample.key else self.can_continue(sample.prompt_tokens, prompt)
        if sample.tokens and not same:
            sample.restart()
        sample.key, sample.prompt_tokens = key, len(tokens)
        sample.cut_characters = prompt.cut_characters
        sample.begins_thinking = prompt.thought is not None
        sample.continues_thought = bool(prompt.thought and prompt.thought.strip())
        limit = max(settings.max_tokens, recipe.raised_max_tokens)
        limit = min(limit, recipe.max_model_len - len(tokens))
        return Request(
            row,
            sample_index,
            tokens,
            limit,
            settings.sampling,
            key,
            sample,
            constraint=settings.constraint,
        )

    def can_continue(self, prompt_tokens: int, prompt: Prompt) -> bool:
        """Whether a sample may go on, if nothing but the length of its prompt was recorded."""
        return self._trusts_length and prompt_tokens == len(prompt.tokens)

    def _prompt(self, row: int, cells: Cells, sample_index: int) -> Prompt:
        build = partial(self._builder.conversation, row, cells, sample_index=sample_index)
        settings = read_settings(self.recipe, row, cells)
        encoded, cut = self._encode(build()), 0
        room = self.recipe.max_model_len - max(settings.max_tokens, 1)
        if self.recipe.truncate_documents and len(encoded.tokens) > room:
            encoded, cut = self._truncate(build, self._builder.document(cells), room)
        for surprise in unused_settings(self.recipe, cells):
            self._warn_once(f"Row {row}", surprise)
        return self._checked(encoded, settings, f"Row {row}", cut)

    def _checked(self, encoded: Encoded, settings: RowSettings, who: str, cut: int = 0) -> Prompt:
        context = self.recipe.max_model_len
        tokens, whole = encoded.tokens, encoded.whole
        if not len(tokens):
            raise BadPrompt("the prompt has no tokens")
        if len(tokens) >= context:
            raise BadPrompt(
                f"the prompt has {len(tokens) if whole else f'over {context}'} tokens, which "
                f"leaves no room in a context of {context} (--max-model-len)",
                tokens=len(tokens) if whole else 0,
            )
        if tokens.max() >= self.vocab:
            raise BadPrompt(f"the prompt has token {tokens.max()}, which the model lacks")
        self._warn_of_surprises(who, encoded)
        return Prompt(tokens, settings, cut, self._open_thought(encoded))

    def _encode(self, conversation: Conversation) -> Encoded:
        context, is_raw = self.recipe.max_model_len, self.recipe.chat_template is None
        text = (
            conversation.messages[0]["content"] if is_raw else self._template.render(conversation)
        )
        text.encode()  # Raises for a lone surrogate, which JSON can hold but no tokenizer takes.
        if self._special_tokens is None:
            ids, whole = leading_tokens(self._encode_edition_1, text, context)
        else:
            ids, whole = leading_tokens(self._special_tokens.encode, text, context)
            # A chat template writes its own start token.
            ids = self._start_tokens(ids) + ids if is_raw else ids
        return Encoded(conversation, text, np.array(ids, np.int32), whole)

    def _encode_edition_1(self, text: str) -> list[int]:
        is_raw = self.recipe.chat_template is None
        return self._tokenizer.encode(text, add_special_tokens=is_raw, verbose=False)

    def _start_tokens(self, ids: list[int]) -> list[int]:
        """What the tokenizer puts before a text, unless the prompt has it. Never what follows."""
        start = self._usual_start
        if start and start[0] in ids[:4]:
            before = ids[: ids.index(start[0])]
            return start if self._tokenizer.decode(before).strip() else []
        return start

    @cached_property
    def _usual_start(self) -> list[int]:
        framed, bare = (self._tokenizer.encode("a", add_special_tokens=s) for s in (True, False))
        return framed[: framed.index(bare[0])] if bare else []

    def _truncate(
        self, build: Callable[[int], Conversation], document: str, room: int
    ) -> tuple[Encoded, int]:
        """Truncate the document to fit `room`. Also returns the number of characters removed."""
        tokenizer, budget = text_tokenizer(self._tokenizer, self.recipe.edition), room
        while budget > 0 and (kept := fitting_length(tokenizer, document, budget)):
            encoded = self._encode(build(len(document) - kept))
            if len(encoded.tokens) <= room:
                return encoded, len(document) - kept
            budget = max(budget - (len(encoded.tokens) - room), budget // 2)
        raise BadPrompt("even without its document, the prompt leaves no room for --max-tokens")

    def _open_thought(self, encoded: Encoded) -> str | None:
        """The chat template, a continued turn or a raw prompt may have begun the thinking."""
        if not self.recipe.reasoning_tags:
            return None
        start, end = self.recipe.reasoning_tags
        before, found, thought = encoded.text.rpartition(start)
        if not found or end in thought:
            return None
        if self._special_tokens is None:
            return None if thought.strip() else thought
        if self.recipe.chat_template is not None:
            # A tag in an earlier turn, as in "Think inside <think> tags", opens nothing.
            reply = self._template.reply_so_far(encoded.conversation)
            opens = not thought.strip() if reply is None else start in reply
            return unmark(thought) if opens else None
        # A raw prompt shows no turns. A tag that is only mentioned stands inside a sentence.
        after_word = re.search(r"[\w,(] ?[`'\"]?\Z", before[-3:]) and re.match(r"[^\w\n]", thought)
        in_sentence = after_word or (before.endswith(": ") and re.match(r" [a-z]|[.,]", thought))
        turn_ends = self._special_tokens.pattern.search(thought)
        return None if turn_ends or (in_sentence and thought.strip()) else unmark(thought)

    def _warn_of_surprises(self, who: str, encoded: Encoded) -> None:
        """Warn once of each way in which a row is not shown as its author may expect."""
        surprises = [SPELLS_TOKEN] * (MARK in encoded.text)
        if self._special_tokens and self.recipe.chat_template is not None:
            for part in self._template.left_out(encoded.conversation):
                what = part if part in ("tools", "tool calls") else f"a {part} turn"
                surprises.append(f"has {what}, which the model's chat template does not show")
        for surprise in surprises:
            self._warn_once(who, surprise)

    def _warn_once(self, who: str, surprise: str) -> None:
        if surprise not in self._warned:
            self._warned.add(surprise)
            log.warning("%s %s", who, surprise)
