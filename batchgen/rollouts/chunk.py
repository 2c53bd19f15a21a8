"""A claimed chunk of a job with a rollout. Its journal holds each reply as well as each sample."""

import pickle
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import pyarrow as pa

from batchgen.engine.request import Request, Sample
from batchgen.inputs.cells import BadCell, CellReader
from batchgen.inputs.columns import PLACEHOLDER
from batchgen.inputs.json_values import without_companions
from batchgen.job.chunk import Chunk
from batchgen.prompts.builder import RowSettings, read_settings
from batchgen.prompts.chats import BadPrompt
from batchgen.prompts.requests import RequestBuilder
from batchgen.store.columns import plain_columns
from batchgen.store.journal import Journal
from batchgen.store.json_types import misfit

MOST_COUNT = 2**31 - 1  # that a column holds
SUMMED = ("prompt_tokens", "cached_tokens", "draft_tokens", "decode_steps", "seconds")

# A sample's number in the chunk, its row's pickled cells and its row's settings.
Unstarted = tuple[int, bytes, RowSettings]


class RolloutChunk(Chunk):
    """A sample's k-th reply is the journal's entry -1 - (its number + k * samples in the chunk)."""

    def __init__(
        self,
        rows: range,
        inputs: pa.Table,
        request_builder: RequestBuilder,
        journal: Journal,
        inherited: dict[int, Sample],
        *others: Any,
    ) -> None:
        super().__init__(rows, inputs, request_builder, journal, inherited, *others)
        self.unstarted = self._unstarted()
        # By sample and then by key, for unfinished samples: each reply's entry and its tokens.
        # A sample's last entry comes last.
        self._replies: dict[int, dict[int, tuple[int, Sample]]] = defaultdict(dict)
        self._changing: dict[int, Sample] = {}  # by entry: replies that the next save must hold
        for entry, reply in sorted(inherited.items(), reverse=True):
            number = (-1 - entry) % len(self.samples)
            if entry < 0 and not self.samples[number].finish_reason:
                self._replies[number][reply.key] = entry, reply

    def recall(self, number: int, request: Request) -> None:
        """Give a request the reply that was saved for it, whole or begun, or else a new entry."""
        replies = self._replies[number]
        if request.key not in replies:
            last = next(reversed(replies.values()), None)
            entry = last[0] - len(self.samples) if last else -1 - number
            replies[request.key] = entry, request.sample
        entry, request.sample = replies[request.key]
        if not request.sample.finish_reason:
            self._changing[entry] = request.sample

    def end(
        self, number: int, result: str | None, error: str | None, replies: list[Sample]
    ) -> None:
        """Finish a sample with what its function came to. Without either, it is dropped."""
        if result and (why := misfit(result, plain_columns(self._recipe)["completion"])):
            result, error = None, f"the rollout's result can't be stored, since {why}"
        sums: dict[str, Any] = {
            name: min(sum(getattr(r, name) for r in replies), MOST_COUNT) for name in SUMMED
        }
        self.samples[number] = Sample(
            finish_reason="error" if error else "dropped" if result is None else "stop",
            error=error,
            result=result,
            calls=len(replies),
            call_tokens=sum(len(reply.tokens) for reply in replies),
            first_token_seconds=replies[0].first_token_seconds if replies else 0.0,
            **sums,
        )
        for entry, _ in self._replies.pop(number, {}).values():
            self._changing.pop(entry, None)
        self.finish_sample(number)

    def _begun(self) -> dict[int, Sample]:
        begun = {entry: r for entry, r in self._changing.items() if r.tokens or r.finish_reason}
        self._changing = {entry: r for entry, r in self._changing.items() if not r.finish_reason}
        return begun

    def _unstarted(self) -> Iterator[Unstarted | None]:
        """Yield each unfinished sample, and None for a row that can't be run."""
        names = [n for n in without_companions(self._inputs.column_names) if n != PLACEHOLDER]
        reader = CellReader({name: name for name in names}, self._recipe.edition)
        for row, _, samples in self.unfinished_rows():
            try:
                if row in self.suspects and (message := self.suspects[row].error_message):
                    raise BadPrompt(message)
                arrow_cells = next(reader.rows(self._inputs.slice(row - self.rows.start, 1)))
                cells = _plain(reader.values(arrow_cells))
                settings, pickled = read_settings(self._recipe, row, cells), _pickled(cells)
            except (BadPrompt, BadCell, UnicodeError, RecursionError) as error:
                for number in samples:
                    self.end(number, None, str(error), [])
                yield None
                continue
            yield from ((number, pickled, settings) for number in samples)


def _pickled(cells: dict[str, Any]) -> bytes:
    try:
        return pickle.dumps(cells)
    except (pickle.PicklingError, TypeError) as error:
        raise BadCell(f"a cell can't be passed to the rollout's process: {error}") from error


def _plain(value: Any) -> Any:
    """Without the `Struct` class, which would make the function's process import Arrow."""
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    return list(map(_plain, value)) if isinstance(value, list) else value
