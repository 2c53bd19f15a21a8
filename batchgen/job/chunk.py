"""A chunk in a worker's hands: its rows, its samples so far, and its journal."""

from collections.abc import Iterator

import pyarrow as pa

from batchgen.engine.request import Request, Sample, Tokens, noise_key
from batchgen.job.chats import BadPrompt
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
    ) -> None:
        self.rows = rows
        self.inputs = inputs
        self._prompter = prompter
        self._recipe = prompter.recipe
        self._journal = journal
        self.samples = [inherited.get(i) or Sample() for i in range(len(rows) * self._recipe.n)]
        self.requests = self._requests()
        self._totals = Totals.of([sample for sample in self.samples if sample.finish_reason])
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
        return self._totals + Totals.of(list(self._unsaved.values()))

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

    def _requests(self) -> Iterator[Request | None]:
        """A request for each unfinished sample, tokenized on demand. A failed row gives None."""
        recipe, sampling = self._recipe, self._recipe.sampling
        for offset, cell in enumerate(self.inputs[recipe.prompt_column]):
            numbers = range(offset * recipe.n, (offset + 1) * recipe.n)
            unfinished = {i: self.samples[i] for i in numbers if not self.samples[i].finish_reason}
            if not unfinished:
                continue
            try:
                prompt = self._prompt(cell, list(unfinished.values()))
            except BadPrompt as error:
                for sample in unfinished.values():
                    sample.fail(str(error))
                self._unsaved |= unfinished
                yield None
                continue
            row = self.rows[offset]
            max_tokens = min(recipe.max_tokens, recipe.max_model_len - len(prompt))
            for number, sample in unfinished.items():
                self._in_engine.add(number)
                key = noise_key(recipe.seed, row, number % recipe.n, prompt)
                yield Request(row, number % recipe.n, prompt, max_tokens, sampling, key, sample)

    def _prompt(self, cell: pa.Scalar, samples: list[Sample]) -> Tokens:
        prompt = self._prompter.encode(cell)
        for sample in samples:
            sample.prompt_tokens = len(prompt)
        if len(prompt) >= self._recipe.max_model_len:
            raise BadPrompt(
                f"the prompt has {len(prompt)} tokens, which leaves no room in a context of "
                f"{self._recipe.max_model_len} (--max-model-len)"
            )
        return prompt
