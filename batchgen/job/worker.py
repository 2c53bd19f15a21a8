"""The worker's loop: claim chunks, feed the engine, journal, and write parts."""

import logging
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from itertools import count
from pathlib import Path
from typing import NamedTuple

from batchgen.engine.engine import Engine
from batchgen.engine.request import Request
from batchgen.errors import Failure
from batchgen.inputs.shards import RowReader
from batchgen.job.chunk import Chunk
from batchgen.job.crash_recovery import InFlight, InFlightRows, find_canary, read_suspects
from batchgen.job.early_stop import EarlyWatch
from batchgen.job.progress import Progress
from batchgen.prompts.requests import RequestBuilder
from batchgen.settings import Safeguards
from batchgen.store.claims import Claims
from batchgen.store.folder import OutputFolder
from batchgen.store.identity import Identity
from batchgen.store.journal import Owner
from batchgen.store.manifest import Manifest, require_same_job
from batchgen.store.rounds import read_earlier
from batchgen.store.watch import TooLarge

log = logging.getLogger(__name__)

SAVE_SECONDS = 3.0
# Many workers could overload a shared file system. So among more than FEW_WORKERS, one with more
# than SAVED_CHUNKS in hand saves less often in proportion, up to ten times.
FEW_WORKERS, SAVED_CHUNKS, MOST_SAVE_DELAY = 8, 6, 10
EARLY_CHUNKS_PER_SAVE = 2
IDLE_SECONDS = 0.1
FEED_SECONDS = 1.0  # the limit on tokenizing between steps while the engine is short of requests
# The limit otherwise. It is brief because the GPU has only one step queued meanwhile.
TOP_UP_SECONDS = 0.005
CANARY_STEPS = 16


class Membership(NamedTuple):
    """Which job a worker has joined, and whether it has seen that job complete."""

    identity: Identity
    complete: bool = False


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
    report: Callable[[Membership], None] = lambda membership: None


class Worker:
    """Runs one engine over the chunks that it can claim, until every chunk has a part."""

    chunk_class: type[Chunk] = Chunk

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
        self._context = context
        self._reader = RowReader(paths, manifest.shards, manifest.schema)
        place, show = context.index / context.workers, context.index == 0
        self._claims = Claims(
            folder, manifest, owner, place, engine.capacity.width, show, time.monotonic
        )
        self._progress = Progress(folder, manifest.samples, engine, owner, context.device, show)
        self._in_flight = InFlightRows()
        self._chunks: dict[int, Chunk] = {}
        self._feeding: Chunk | None = None
        self._next_request: Request | None = None  # from `_feeding`, held back by a batch limit
        self._early = EarlyWatch(folder, manifest, safeguards)
        self._too_large: dict[int, TooLarge] = {}  # for the chunks in hand
        self._has_counted = False
        self._next_save = time.monotonic() + SAVE_SECONDS

    @property
    def complete(self) -> bool:
        return self._claims.complete

    def run(self) -> None:
        """Work until the output is complete, its round has ended, or until told to stop."""
        self._context.report(Membership(self._folder.identity))
        try:
            self._folder.restore_folders()
            self._work_and_close()
        except (Failure, OSError):
            latest = require_same_job(self._folder, self._folder.identity)
            if latest.round == self._folder.round and self._folder.work.exists():
                raise
            # `retry` or growth has ended this round.
            return
        if self._claims.complete:
            self._context.report(Membership(self._folder.identity, complete=True))
        elif self._claims.over:
            raise self._cache_too_small()

    def _work_and_close(self) -> None:
        try:
            self._work()
        except (Failure, OSError):
            # Any other error may have left the engine's state half changed, so it is not saved.
            # A full disk would fail this save too, which must not hide the first error.
            with suppress(OSError, Failure):
                self._close()
            raise
        self._close()

    def _work(self) -> None:
        if self._context.crashed_rows is not None:
            self._run_canary(self._context.crashed_rows)
        while not (self._claims.over or self._context.should_stop()):
            self._claims.tend()
            self._feed()
            self._record(self._step())
            self._write_parts()
            self._set_aside()
            if time.monotonic() >= self._next_save:
                self._save()
                self._early.check(self._claims.attempts, EARLY_CHUNKS_PER_SAVE)
            self._count_inherited()
            self._progress.update(self._samples_done if self._has_counted else None)
            if self._engine.idle:
                self._rest()

    def _rest(self) -> None:
        if self._feeding is None and self._claims.waiting:
            time.sleep(IDLE_SECONDS)

    def _cache_too_small(self) -> Failure:
        marks = self._claims.too_large
        first, most = marks[min(marks)], max(mark.most_tokens for mark in marks.values())
        return Failure(
            f"Row {first.row} needs room for {first.tokens} tokens, and the KV cache holds "
            f"{self._engine.capacity.pool_tokens}. The rows that fit are saved, and the largest "
            f"row needs {most}. Raise --kv-cache-memory-bytes or --gpu-memory-utilization, "
            "and run the same command again."
        )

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
        if (request := self._canary(crashed_alone)) is None:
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

    def _canary(self, avoid: frozenset[int]) -> Request | None:
        rows, width = self._manifest.rows, self._engine.capacity.width
        return find_canary(self._reader, self._request_builder, rows, avoid, width, self._announced)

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
                if (tokens := len(request.prompt) + request.max_tokens) > engine.capacity.width:
                    self._pass_over(row, tokens)
                    self._next_request = None
                    continue
                if not self._in_flight.try_add(row, chunk.suspects.get(row)):
                    return
                self._next_request = None
                self._engine.add(request)

    def _pass_over(self, row: int, tokens: int) -> None:
        """Cutting such a row short, or failing it, would let a speed setting change the text."""
        if not (self._too_large or self._claims.too_large):
            log.warning("Row %d is too large for the KV cache, so it is left to a later run", row)
        number = self._manifest.chunk_of(row)
        first = self._too_large.get(number, TooLarge(tokens, row, tokens))
        self._too_large[number] = first._replace(most_tokens=max(first.most_tokens, tokens))

    def _claim(self) -> Chunk | None:
        if (claimed := self._claims.claim()) is None:
            return None
        self._count_inherited()
        journal, inherited = claimed
        rows = self._manifest.chunk_rows(journal.chunk)
        suspects = read_suspects(self._claims.work_files(journal.chunk))
        inputs = self._reader.read(rows)
        earlier = read_earlier(self._folder, self._manifest, journal.chunk)
        chunk = self.chunk_class(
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
            self._chunks[self._manifest.chunk_of(request.row_index)].finish(request)

    def _write_parts(self) -> None:
        for number, chunk in [item for item in self._chunks.items() if item[1].complete]:
            folder = self._folder
            write = partial(chunk.write, text_of=self._engine.stops.text, identity=folder.identity)
            folder.publish(number, folder.part(number), write)
            self._claims.finish(number)
            self._forget(number)
            if number in self._manifest.early_chunks:
                self._early.read_first(number)
                self._early.check(self._claims.attempts, 1)

    def _set_aside(self) -> None:
        """Let go of each chunk that has only rows left that are too large for the KV cache."""
        for number, mark in list(self._too_large.items()):
            chunk = self._chunks[number]
            if chunk is not self._feeding and not self._is_working_on(chunk.rows):
                # The mark says that the chunk's other rows are saved.
                if chunk.save(release=True):
                    self._claims.set_aside(number, mark)
                self._forget(number)

    def _is_working_on(self, rows: range) -> bool:
        return self._in_flight.any_of(rows)

    def _save(self, release: bool = False) -> None:
        self._record(self._engine.sync())
        for number, chunk in list(self._chunks.items()):
            if not chunk.save(release):
                self._drop(chunk.rows)
                self._forget(number)
        most = MOST_SAVE_DELAY if self._context.workers > FEW_WORKERS else 1
        delay = min(max(len(self._chunks) / SAVED_CHUNKS, 1), most)
        self._next_save = time.monotonic() + SAVE_SECONDS * delay

    def _close(self) -> None:
        try:
            self._save(release=True)
            if self._claims.complete:
                self._folder.clear_work(range(self._manifest.chunks))
        finally:
            self._progress.close()

    def _drop(self, rows: range) -> None:
        self._engine.drop(rows)
        self._in_flight.drop(rows)

    def _forget(self, number: int) -> None:
        self._claims.drop(number)
        self._too_large.pop(number, None)
        if self._chunks.pop(number) is self._feeding:
            self._feeding = self._next_request = None

    def _count_inherited(self) -> None:
        if self._claims.listed and not self._has_counted:
            self._has_counted = True
            self._progress.inherit(self._claims.finished_rows * self._manifest.recipe.n)

    def _samples_done(self) -> int:
        finished = self._claims.finished
        in_progress = sum(c.done for number, c in self._chunks.items() if not finished[number])
        return self._claims.finished_rows * self._manifest.recipe.n + in_progress
