"""The worker's loop: claim chunks, feed the engine, journal, and write parts."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from itertools import count
from pathlib import Path

from batchgen.engine.engine import Engine
from batchgen.engine.request import Request
from batchgen.errors import Failure
from batchgen.inputs.shards import RowReader
from batchgen.job.chunk import Chunk
from batchgen.job.crash_recovery import InFlightRows, WorkerContext, find_canary, read_suspects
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
POLL_SECONDS = (0.1, 5.0)  # the first and the longest wait between looks for work
FEED_SECONDS = 1.0
# For rows that the next step doesn't need. A GPU has one step to get on with meanwhile.
TOP_UP_SECONDS = 0.005
CANARY_STEPS = 16


class Worker:
    def __init__(
        self,
        folder: OutputFolder,
        manifest: Manifest,
        paths: Sequence[Path],
        request_builder: RequestBuilder,
        engine: Engine,
        safeguards: Safeguards,
        seat: WorkerContext,
    ) -> None:
        owner = Owner.this_process()
        self._folder = folder = manifest.bind(folder)
        self._manifest = manifest
        self._request_builder = request_builder
        self._engine = engine
        self._safeguards = safeguards
        self._seat = seat
        self._reader = RowReader(paths, manifest.shards, manifest.schema)
        self._claims = Claims(folder, manifest, owner, seat.rank * manifest.chunks // seat.workers)
        self._progress = Progress(folder, manifest.samples, engine, owner, seat)
        self._in_flight = InFlightRows()
        self._chunks: dict[int, Chunk] = {}
        self._feeding: Chunk | None = None
        self._next_request: Request | None = None  # of `_feeding`, waiting for room
        self._early_passed = False
        self._next_save = time.monotonic() + SAVE_SECONDS
        self._next_poll, self._poll_wait = 0.0, POLL_SECONDS[0]

    def run(self) -> None:
        """Work until the output is complete, or until told to stop."""
        self._claims.refresh()
        self._progress.inherit(self._samples_done())
        try:
            if self._seat.crashed_rows is not None:
                self._run_canary(self._seat.crashed_rows)
            while not (self._claims.complete or self._seat.should_stop()):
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
            # The first error is the one to report, and a full disk would fail these writes too.
            with suppress(OSError):
                self._close()
            raise
        self._close()

    @contextmanager
    def _announced(self, alone: int | None = None) -> Iterator[None]:
        """If the process crashes or hangs in here, its parent knows which rows to suspect."""
        self._seat.announce(self._in_flight.step(alone))
        yield
        self._seat.announce(None)

    def _step(self) -> list[Request]:
        with self._announced():
            return self._engine.step()

    def _run_canary(self, crashed_alone: frozenset[int]) -> None:
        """Once a row has crashed alone, only a whole sample will do: a fault may need length."""
        request = find_canary(
            self._reader, self._request_builder, self._manifest.rows, crashed_alone
        )
        if request is None:
            return
        row = request.row_index
        self._in_flight.board(row, None)
        self._engine.add(request)
        for _ in count() if crashed_alone else range(CANARY_STEPS):
            if self._step():
                self._in_flight.land(row)
            if self._engine.idle or self._seat.should_stop():
                break
        self._drop(range(row, row + 1))
        self._in_flight.has_generated = True

    def _feed(self) -> None:
        """Top up the engine's queue. A long run of failing rows must not hold up the loop."""
        engine, started = self._engine, time.monotonic()
        while engine.has_room:
            if time.monotonic() - started > (
                FEED_SECONDS if engine.underfilled else TOP_UP_SECONDS
            ):
                return
            # Rows that only wait here could be running on another worker.
            chunk = self._feeding = self._feeding or (self._claim() if engine.underfilled else None)
            if chunk is None:
                return
            try:
                request = self._next_request = self._next_request or next(chunk.requests)
            except StopIteration:
                self._feeding = None
                self._write_parts()
                continue
            if request is not None:
                if not self._in_flight.board(
                    request.row_index, chunk.suspects.get(request.row_index)
                ):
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
            self._in_flight.land(request.row_index)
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
        in_hand = sum(c.done for number, c in self._chunks.items() if number not in finished)
        return rows * manifest.recipe.n + in_hand
