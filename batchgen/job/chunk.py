"""A chunk in a worker's hands: its rows, its samples so far, and its journal."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager

import pyarrow as pa

from batchgen.engine.request import Request, Sample, Tokens
from batchgen.job.chats import BadPrompt
from batchgen.job.crashes import Suspicion
from batchgen.job.journal import Journal
from batchgen.job.prompts import Prompter
from batchgen.job.totals import Totals


class Chunk:
    def __init__(
        self,
        rows: range,
        inputs: pa.Table,
        prompter: Prompter,
        journal: Journal,
        inherited: dict[int, Sample],
        suspects: dict[int, Suspicion],
        working_on: Callable[[int], AbstractContextManager[None]],
    ) -> None:
        self.rows = rows
        self.inputs = inputs
        self.suspects = suspects
        self._prompter = prompter
        self._recipe = prompter.recipe
        self._journal = journal
        self.samples = [inherited.get(i) or Sample() for i in range(len(rows) * self._recipe.n)]
        self.requests = self._requests(working_on)
        self._first = rows.start * self._recipe.n
        self._totals = Totals.of(inherited, self._first)
        self._unsaved: dict[int, Sample] = {}  # finished since the last save
        self._in_engine: set[int] = set()

    @property
    def done(self) -> int:
        return self._totals.samples_done + len(self._unsaved)

    @property
    def complete(self) -> bool:
        return self.done == len(self.samples)

    @property
    def totals(self) -> Totals:
        return self._totals + Totals.of(self._unsaved, self._first)

    def finish(self, request: Request) -> None:
        number = (request.row_index - self.rows.start) * self._recipe.n + request.sample_index
        self._in_engine.remove(number)
        self._unsaved[number] = request.sample

    def save(self, release: bool = False) -> bool:
        """Journal what has changed. False if the chunk is no longer ours."""
        begun = {i: self.samples[i] for i in self._in_engine if self.samples[i].tokens}
        changed = begun | self._unsaved
        self._totals, self._unsaved = self.totals, {}
        return self._journal.append(changed, self._totals, release)

    def _requests(
        self, working_on: Callable[[int], AbstractContextManager[None]]
    ) -> Iterator[Request | None]:
        """A request for each unfinished sample, tokenized on demand. A failed row gives None."""
        recipe = self._recipe
        for offset, cell in enumerate(self.inputs[recipe.prompt_column]):
            numbers = range(offset * recipe.n, (offset + 1) * recipe.n)
            unfinished = {i: self.samples[i] for i in numbers if not self.samples[i].finish_reason}
            if not unfinished:
                continue
            row = self.rows[offset]
            with working_on(row):
                prompt = self._prompt(row, cell, list(unfinished.values()))
            if prompt is None:
                self._unsaved |= unfinished
                yield None
                continue
            for number, sample in unfinished.items():
                self._in_engine.add(number)
                yield self._prompter.request(row, number % recipe.n, prompt, sample)

    def _prompt(self, row: int, cell: pa.Scalar, samples: list[Sample]) -> Tokens | None:
        """None if the row can't be generated, and its samples have then failed."""
        try:
            if row in self.suspects and (verdict := self.suspects[row].verdict):
                raise BadPrompt(verdict)
            prompt = self._prompter.encode(cell)
            for sample in samples:
                sample.prompt_tokens = len(prompt)
            self._prompter.check_length(prompt)
        except BadPrompt as error:
            for sample in samples:
                sample.fail(str(error))
            return None
        return prompt
