"""The state of a chunk that a worker has claimed."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager

import pyarrow as pa

from batchgen.engine.request import Request, Sample
from batchgen.engine.stops import join_thinking
from batchgen.inputs.cells import Row
from batchgen.job.crash_recovery import Suspicion
from batchgen.prompts.chats import BadPrompt
from batchgen.prompts.requests import Prompt, RequestBuilder
from batchgen.store.columns import TextOf, build_part
from batchgen.store.journal import Journal
from batchgen.store.parts import Totals
from batchgen.store.rounds import EarlierSamples, Written


class Chunk:
    """Turns a chunk's rows into requests, journals their samples, and builds its part.

    `inherited` holds the samples replayed from an earlier journal. `announced(row)` wraps the
    tokenizing of a row, so that the supervisor can blame that row for a crash.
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
        self._unsaved[number] = request.sample

    def to_part(self, text_of: TextOf) -> pa.Table:
        # If `retry` fails to continue a truncated sample, the part keeps its earlier text.
        failed = {i: written for i, written in self._continued.items() if self.samples[i].error}
        kept = self._kept | failed
        return build_part(self._inputs, self.rows, self.samples, self._recipe, text_of, kept)

    def save(self, release: bool = False) -> bool:
        """Append the changed samples to the journal. False if the chunk is no longer ours."""
        begun = {i: self.samples[i] for i in self._in_engine if self.samples[i].tokens}
        changed = begun | self._unsaved
        self._totals, self._unsaved = self._totals + Totals.of(self._unsaved, self._first), {}
        return self._journal.append(changed, self._totals, release)

    def _requests(
        self, announced: Callable[[int], AbstractContextManager[None]]
    ) -> Iterator[Request | None]:
        """Yield a request for each unfinished sample, tokenizing lazily, and None for a bad row."""
        recipe = self._recipe
        for offset, cells in enumerate(self._request_builder.rows(self._inputs)):
            of_row = range(offset * recipe.n, (offset + 1) * recipe.n)
            numbers = (i for i in of_row if i not in self._kept)
            unfinished = {i: self.samples[i] for i in numbers if not self.samples[i].finish_reason}
            if not unfinished:
                continue
            row = self.rows[offset]
            with announced(row):
                prompt = self._prompt(row, cells, list(unfinished.values()))
            if prompt is None:
                self._unsaved |= unfinished
                yield None
                continue
            for number, sample in unfinished.items():
                self._in_engine.add(number)
                request = self._request_builder.request(row, number % recipe.n, prompt, sample)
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
        sample, builder = request.sample, self._request_builder
        if self._recipe.token_ids:
            tokens = written["completion_token_ids"]
        else:
            thinking, tags = written.get("reasoning"), self._recipe.reasoning_tags
            text = join_thinking(thinking, written["completion"], tags, sample.begins_thinking)
            tokens = builder.detokenizer.encode(text)
        if tokens is None or not builder.can_continue(written["prompt_tokens"], prompt):
            return
        sample.tokens, sample.logprobs = tokens, written.get("completion_logprobs", [])
        sample.decode_steps = max(len(tokens) - written["accepted_tokens"], 0)
        for name in ("draft_tokens", "cached_tokens", "first_token_seconds", "seconds"):
            setattr(sample, name, written[name])
        if len(tokens) >= request.max_tokens:
            sample.finish_reason = "length"

    def _prompt(self, row: int, cells: Row, samples: list[Sample]) -> Prompt | None:
        """Tokenize a row. If it can't be generated, fail its samples and return None."""
        try:
            if row in self.suspects and (message := self.suspects[row].error_message):
                raise BadPrompt(message)
            return self._request_builder.prompt(row, cells)
        except BadPrompt as error:
            for sample in samples:
                sample.prompt_tokens = error.tokens
                sample.fail(str(error))
            return None
