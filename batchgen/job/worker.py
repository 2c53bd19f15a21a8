"""The worker's loop: claim chunks, feed the engine, journal, and write parts."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from itertools import count
from pathlib import Path

from batchgen.engine.engine import Engine
from batchgen.engine.request import Request
from batchgen.errors import Failure
from batchgen.inputs.shards import RowReader
from batchgen.job.chunk import Chunk
from batchgen.job.crash_recovery import InFlight, InFlightRows, find_canary, read_suspects
from batchgen.job.early_stop import check_early_samples
from batchgen.job.progress import Progress
from batchgen.prompts.requests import RequestBuilder
from batchgen.settings import Safeguards
from batchgen.store.claims import Claims
from batchgen.store.folder import OutputFolder
from batchgen.store.journal import Owner
from batchgen.store.manifest import Manifest
from batchgen.store.parts import write_part
from batchgen.store.rounds import read_earlier

SAVE_SECONDS = 3.0
POLL_SECONDS = (0.1, 5.0)  # the first and the longest wait between polls for a free chunk
FEED_SECONDS = 1.0  # the limit on tokenizing between steps while the engine is short of requests
# The limit otherwise. It is brief because the GPU has only one step queued meanwhile.
TOP_UP_SECONDS = 0.005
CANARY_STEPS = 16


@dataclass(frozen=True)
class WorkerContext:
    """A worker's index and device, and its callbacks to the supervisor."""

    # Workers that start together begin at different chunks by their index. More may join later.
    index: int = 0
    workers: int = 1
    device: str = "cpu"
    should_stop: Callable[[], bool] = lambda: False
    # Called before each engine step and before tokenizing a row, and with None afterwards.
    announce: Callable[[InFlight | None], None] = lambda in_flight: None
    # None until this worker is restarted after a crash. Then, the rows that crashed it alone.
    crashed_rows: frozenset[int] | None = None


class Worker:
    """Runs one engine over the chunks that it can claim, until every chunk has a part."""

    def __init__(
        self,
        folder: OutputFolder,
        manifest: Manifest,
        paths: Sequence[Path],
        request_builder: RequestBuilder,
        engine: Engine,
        safeguards: Safeguards,
        context: WorkerContext,
    ) -> None:
        owner = Owner.this_process()
        self._folder = folder = manifest.bind(folder)
        self._manifest = manifest
        self._request_builder = request_builder
        self._engine = engine
        self._safeguards = safeguards
        self._context = context
        self._reader = RowReader(paths, manifest.shards, manifest.schema)
        first_chunk, show = context.index * manifest.chunks // context.workers, context.index == 0
        self._claims = Claims(folder, manifest, owner, first_chunk)
        self._progress = Progress(folder, manifest.samples, engine, owner, context.device, show)
        self._in_flight = InFlightRows()
        self._chunks: dict[int, Chunk] = {}
        self._feeding: Chunk | None = None
        self._next_request: Request | None = None  # from `_feeding`, held back by a batch limit
        self._early_passed = False
        self._next_save = time.monotonic() + SAVE_SECONDS
        self._next_poll, self._poll_wait = 0.0, POLL_SECONDS[0]

    def run(self) -> None:
        """Work until the output is complete, or until told to stop."""
        self._claims.refresh()
        self._progress.inherit(self._samples_done())
        try:
            if self._context.crashed_rows is not None:
                self._run_canary(self._context.crashed_rows)
            while not (self._claims.complete or self._context.should_stop()):
                self._feed()
                self._record(self._step())
                self._write_parts()
                if time.monotonic() >= self._next_save:
                    self._save()
                    self._check_early_samples()
                self._progress.update(self._samples_done)
                if self._engine.idle and self._feeding is None and not self._claims.complete:
                    time.sleep(POLL_SECONDS[0])
        except (Failure, OSError):
            # Any other error may have left the engine's state half changed, so it is not saved.
            # A full disk would fail this save too, which must not hide the first error.
            with suppress(OSError):
                self._close()
            raise
        self._close()

    @contextmanager
    def _announced(self, alone: int | None = None) -> Iterator[None]:
        """Tell the supervisor which rows to suspect if this block crashes or hangs."""
        self._context.announce(self._in_flight.snapshot(alone))
        yield
        self._context.announce(None)

    def _step(self) -> list[Request]:
        with self._announced():
            return self._engine.step()

    def _run_canary(self, crashed_alone: frozenset[int]) -> None:
        """Run a canary request, to show that the restarted engine works.

        Once a row has crashed alone, the canary runs to its end, as a fault may need a long sample.
        """
        request = find_canary(
            self._reader, self._request_builder, self._manifest.rows, crashed_alone
        )
        if request is None:
            return
        row = request.row_index
        self._in_flight.try_add(row, None)
        self._engine.add(request)
        for _ in count() if crashed_alone else range(CANARY_STEPS):
            if self._step():
                self._in_flight.finish(row)
            if self._engine.idle or self._context.should_stop():
                break
        self._drop(range(row, row + 1))
        self._in_flight.has_generated = True

    def _feed(self) -> None:
        """Top up the engine's queue, with a time limit so that many bad rows can't stall steps."""
        engine, started = self._engine, time.monotonic()
        while engine.has_room:
            needed = engine.underfilled
            if time.monotonic() - started > (FEED_SECONDS if needed else TOP_UP_SECONDS):
                return
            # Claim a chunk only when it is needed, as another worker might run its rows sooner.
            chunk = self._feeding = self._feeding or (self._claim() if needed else None)
            if chunk is None:
                return
            try:
                request = self._next_request = self._next_request or next(chunk.requests)
            except StopIteration:
                self._feeding = None
                self._write_parts()
                continue
            if request is not None:
                row = request.row_index
                if not self._in_flight.try_add(row, chunk.suspects.get(row)):
                    return
                self._next_request = None
                self._engine.add(request)

    def _claim(self) -> Chunk | None:
        if time.monotonic() < self._next_poll:
            return None
        claimed = self._claims.claim(held=self._chunks)
        if claimed is None:
            self._next_poll = time.monotonic() + self._poll_wait
            self._poll_wait = min(2 * self._poll_wait, POLL_SECONDS[1])
            return None
        self._poll_wait = POLL_SECONDS[0]
        journal, inherited = claimed
        rows = self._manifest.chunk_rows(journal.chunk)
        suspects = read_suspects(self._folder, journal.chunk)
        inputs = self._reader.read(rows)
        earlier = read_earlier(self._folder, self._manifest, journal.chunk)
        chunk = Chunk(
            rows,
            inputs,
            self._request_builder,
            journal,
            inherited,
            earlier,
            suspects,
            self._announced,
        )
        self._chunks[journal.chunk] = chunk
        self._progress.inherit(chunk.done)
        return chunk

    def _record(self, finished: list[Request]) -> None:
        for request in finished:
            self._in_flight.finish(request.row_index)
            self._chunks[request.row_index // self._manifest.rows_per_part].finish(request)

    def _write_parts(self) -> None:
        for number, chunk in [item for item in self._chunks.items() if item[1].complete]:
            table, manifest = chunk.to_part(self._engine.stops.text), self._manifest
            write = partial(write_part, table=table, n=manifest.recipe.n, round=manifest.round)
            self._folder.publish(number, self._folder.part(number), write)
            self._claims.finished.add(number)
            self._forget(number)
            if number == self._manifest.early_chunks[-1]:
                self._check_early_samples()

    def _save(self, release: bool = False) -> None:
        self._record(self._engine.sync())
        for number, chunk in list(self._chunks.items()):
            if not chunk.save(release):
                self._drop(chunk.rows)
                self._forget(number)
        self._next_save = time.monotonic() + SAVE_SECONDS

    def _close(self) -> None:
        try:
            self._save(release=True)
            self._claims.refresh()
        finally:
            self._progress.close()

    def _check_early_samples(self) -> None:
        if not self._early_passed:
            self._early_passed = check_early_samples(self._folder, self._manifest, self._safeguards)

    def _drop(self, rows: range) -> None:
        self._engine.drop(rows)
        self._in_flight.drop(rows)

    def _forget(self, number: int) -> None:
        if self._chunks.pop(number) is self._feeding:
            self._feeding = self._next_request = None

    def _samples_done(self) -> int:
        manifest, finished = self._manifest, self._claims.finished
        rows = sum(len(manifest.chunk_rows(chunk)) for chunk in finished)
        in_progress = sum(c.done for number, c in self._chunks.items() if number not in finished)
        return rows * manifest.recipe.n + in_progress
