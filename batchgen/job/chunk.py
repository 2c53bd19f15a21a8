"""The state of a chunk that a worker has claimed."""

import logging
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, suppress
from typing import BinaryIO

import pyarrow as pa

from batchgen.engine.request import Request, Sample
from batchgen.engine.stops import StopRules, join_thinking
from batchgen.inputs.cells import Row
from batchgen.job.crash_recovery import Suspicion
from batchgen.prompts.chats import BadPrompt, Tools
from batchgen.prompts.requests import Prompt, RequestBuilder
from batchgen.store.columns import TextOf, answer_of, build_part, plain_columns
from batchgen.store.identity import Identity
from batchgen.store.journal import Journal
from batchgen.store.json_types import misfit
from batchgen.store.parts import Totals, write_part
from batchgen.store.rounds import EarlierSamples, Written

log = logging.getLogger(__name__)

# What a truncated sample takes from its part as it is, when `retry` continues it.
CONTINUED_COLUMNS = {
    *("draft_tokens", "cached_tokens", "first_token_seconds", "seconds"),
    *("top_token_ids", "top_logprobs", "prompt_token_ids"),
}


class Chunk:
    """Turns a chunk's rows into requests, journals their samples, and builds its part.

    `inherited` holds the samples replayed from an earlier journal. `announced(row)` wraps the
    tokenizing of a row, so that the supervisor can blame that row for a crash.

    A subclass may start the samples in its own way, in `_requests`, and journal more, in `_begun`.
    """

    def __init__(
        self,
        rows: range,
        inputs: pa.Table,
        request_builder: RequestBuilder,
        journal: Journal,
        inherited: dict[int, Sample],
        earlier: EarlierSamples,
        suspects: dict[int, Suspicion],
        announced: Callable[[int], AbstractContextManager[None]],
    ) -> None:
        self.rows = rows
        self._inputs = inputs
        self.suspects = suspects
        self._kept = {i: written for i, written in earlier.kept.items() if i not in inherited}
        self._continued = earlier.continued
        self._request_builder = request_builder
        self._recipe = request_builder.recipe
        self._journal = journal
        self.samples = [inherited.get(i) or Sample() for i in range(len(rows) * self._recipe.n)]
        self.requests = self._requests(announced)
        self._first = rows.start * self._recipe.n
        self._warned = False
        # A worker that failed in mid-step may have saved a finished sample unchecked.
        for sample in inherited.values():
            self._check_json(sample)
        self._totals = Totals.of(inherited, self._first)
        self._unsaved: dict[int, Sample] = {}  # finished since the last save
        self._in_engine: set[int] = set()

    @property
    def done(self) -> int:
        return len(self._kept) + self._totals.samples_done + len(self._unsaved)

    @property
    def complete(self) -> bool:
        return self.done == len(self.samples)

    def finish(self, request: Request) -> None:
        number = (request.row_index - self.rows.start) * self._recipe.n + request.sample_index
        self._in_engine.remove(number)
        self.finish_sample(number)

    def finish_sample(self, number: int) -> None:
        """Count a sample that now has its finish reason, and save it next time."""
        self._unsaved[number] = self.samples[number]
        self._check_json(self.samples[number])

    def _check_json(self, sample: Sample) -> None:
        """JSON that its column can't hold is an error, before any journal's totals count it."""
        if not (self._recipe.parse_json and sample.finish_reason == "stop"):
            return
        recipe, decode = self._recipe, self._request_builder.detokenizer.decode
        answer = answer_of(sample, recipe, StopRules(recipe.end_tokens, (), decode).text)
        kind = plain_columns(recipe)["completion"]
        if (difference := misfit(answer, kind)) is None:
            return
        if why := misfit(answer, kind, other_keys=True):
            sample.finish_reason = "error"
            sample.error = f"the JSON is only in {recipe.text_column}, since {why}"
        elif not self._warned:
            self._warned = True
            log.warning(
                "In a sample's JSON, %s. Such keys are only in %s. To rule them out, put "
                '"additionalProperties": false in the schema',
                difference,
                recipe.text_column,
            )

    def write(self, file: BinaryIO, text_of: TextOf, identity: Identity) -> None:
        table, recipe = self.to_part(text_of), self._recipe
        write_part(file, table, recipe.n, identity, self._journal.chunk, recipe.column)

    def to_part(self, text_of: TextOf) -> pa.Table:
        # If `retry` fails to continue a truncated sample, the part keeps its earlier text.
        failed = {
            i: written
            for i, written in self._continued.items()
            if self.samples[i].error and not self.samples[i].tokens
        }
        kept = self._kept | failed
        recipe, tools = self._recipe, self._tools()
        return build_part(self._inputs, self.rows, self.samples, recipe, text_of, kept, tools)

    def _tools(self) -> Iterator[Tools | None]:
        """Each sample's tools. A row with no tokens is not read again: it may crash its reader."""
        n, builder = self._recipe.n, self._request_builder
        for offset, cells in enumerate(builder.rows(self._inputs)):
            samples, tools = self.samples[offset * n : (offset + 1) * n], None
            if made := [index for index, sample in enumerate(samples) if sample.tokens]:
                with suppress(BadPrompt):
                    tools = builder.tools(self.rows[offset], cells, made[0])
            yield from [tools] * n

    def save(self, release: bool = False) -> bool:
        """Append the changed samples to the journal. False if the chunk is no longer ours."""
        changed = self._begun() | self._unsaved
        self._totals, self._unsaved = self._totals + Totals.of(self._unsaved, self._first), {}
        return self._journal.append(changed, self._totals, release)

    def _begun(self) -> dict[int, Sample]:
        """What a save holds besides the finished samples. No totals count these."""
        return {i: self.samples[i] for i in self._in_engine if self.samples[i].tokens}

    def unfinished_rows(self) -> Iterator[tuple[int, Row, dict[int, Sample]]]:
        """Yield each row that has unfinished samples, with its cells and those, by number."""
        n = self._recipe.n
        for offset, cells in enumerate(self._request_builder.rows(self._inputs)):
            numbers = (i for i in range(offset * n, (offset + 1) * n) if i not in self._kept)
            unfinished = {i: self.samples[i] for i in numbers if not self.samples[i].finish_reason}
            if unfinished:
                yield self.rows[offset], cells, unfinished

    def _requests(
        self, announced: Callable[[int], AbstractContextManager[None]]
    ) -> Iterator[Request | None]:
        """Yield a request for each unfinished sample, tokenizing lazily, and None for a bad row."""
        for row, cells, unfinished in self.unfinished_rows():
            alone = ({number: sample} for number, sample in unfinished.items())
            for sharing in alone if self._request_builder.per_sample else [unfinished]:
                with announced(row):
                    prompt = self._prompt(row, cells, sharing)
                if prompt is None:
                    self._unsaved |= sharing
                    yield None
                else:
                    yield from self._requests_from(row, prompt, sharing)

    def _requests_from(
        self, row: int, prompt: Prompt, samples: dict[int, Sample]
    ) -> Iterator[Request]:
        for number, sample in samples.items():
            self._in_engine.add(number)
            request = self._request_builder.request(row, number % self._recipe.n, prompt, sample)
            if number in self._continued and not sample.tokens:
                self._continue(self._continued[number], request, prompt)
            if sample.finish_reason:
                self.finish(request)
            else:
                yield request

    def _continue(self, written: Written, request: Request, prompt: Prompt) -> None:
        """Restore a truncated sample, from its token ids or else from its text.

        It starts afresh if its prompt has changed, or if no tokens spell its text.
        """
        sample, builder, recipe = request.sample, self._request_builder, self._recipe
        plain = {name: written[recipe.column(name)] for name in plain_columns(recipe)}
        if recipe.token_ids:
            tokens = plain["completion_token_ids"]
        else:
            thinking, answer = plain.get("reasoning"), written[recipe.text_column]
            text = join_thinking(thinking, answer, recipe.reasoning_tags, sample.begins_thinking)
            tokens = builder.detokenizer.encode(text)
        if tokens is None or not builder.can_continue(plain["prompt_tokens"], prompt):
            return
        sample.tokens, sample.logprobs = tokens, plain.get("completion_logprobs", [])
        sample.prompt_logprobs = plain.get("prompt_logprobs", [])[1:]
        sample.decode_steps = max(len(tokens) - plain["accepted_tokens"], 0)
        for name in plain.keys() & CONTINUED_COLUMNS:
            setattr(sample, name, plain[name])
        if len(tokens) >= request.max_tokens:
            sample.finish_reason = "length"

    def _prompt(self, row: int, cells: Row, samples: dict[int, Sample]) -> Prompt | None:
        """Tokenize these samples' prompt. If it can't be generated, fail them and return None."""
        try:
            if row in self.suspects and (message := self.suspects[row].error_message):
                raise BadPrompt(message)
            return self._request_builder.prompt(row, cells, min(samples) % self._recipe.n)
        except BadPrompt as error:
            for sample in samples.values():
                sample.prompt_tokens = error.tokens
                sample.fail(str(error))
            return None
