"""The worker's loop: claim chunks, feed the engine, journal, and write parts."""

import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

from batchgen.engine.loop import Engine
from batchgen.engine.request import Request
from batchgen.job.chunk import Chunk
from batchgen.job.claims import Claims
from batchgen.job.folder import OutputFolder
from batchgen.job.manifest import Manifest
from batchgen.job.owner import Owner
from batchgen.job.parts import build_part, write_part
from batchgen.job.progress import Progress
from batchgen.job.prompts import Prompter
from batchgen.job.reader import RowReader

SAVE_SECONDS = 3.0
POLL_SECONDS = (0.1, 5.0)  # the first and the longest wait between looks for work
FEED_SECONDS = 1.0


class Worker:
    def __init__(
        self,
        folder: OutputFolder,
        manifest: Manifest,
        paths: Sequence[Path],
        prompter: Prompter,
        engine: Engine,
    ) -> None:
        owner = Owner.this_process()
        self._folder = folder
        self._manifest = manifest
        self._prompter = prompter
        self._engine = engine
        self._reader = RowReader(paths, manifest.shards, manifest.schema)
        self._claims = Claims(folder, manifest.chunks, owner)
        self._progress = Progress(folder, manifest.samples, engine, owner)
        self._chunks: dict[int, Chunk] = {}
        self._feeding: Chunk | None = None
        self._next_save = time.monotonic() + SAVE_SECONDS
        self._next_poll, self._poll_wait = 0.0, POLL_SECONDS[0]

    def run(self, should_stop: Callable[[], bool]) -> None:
        """Work until the output is complete, or until told to stop."""
        self._claims.refresh()
        self._progress.inherit(self._samples_done())
        try:
            while not (self._claims.complete or should_stop()):
                self._feed()
                self._record(self._engine.step())
                self._write_parts()
                if time.monotonic() >= self._next_save:
                    self._save()
                self._progress.update(self._samples_done)
                if self._engine.idle and self._feeding is None and not self._claims.complete:
                    time.sleep(POLL_SECONDS[0])
        except Exception:
            # The first error is the one to report, and a full disk would fail these writes too.
            with suppress(Exception):
                self._close()
            raise
        self._close()

    def _close(self) -> None:
        try:
            self._save(release=True)
            self._claims.refresh()
        finally:
            self._progress.close()

    def _feed(self) -> None:
        """Top up the engine's queue. A long run of failing rows must not hold up the loop."""
        deadline = time.monotonic() + FEED_SECONDS
        while self._engine.hungry and time.monotonic() < deadline:
            self._feeding = self._feeding or self._claim()
            if self._feeding is None:
                return
            try:
                request = next(self._feeding.requests)
            except StopIteration:
                self._feeding = None
                self._write_parts()
                continue
            if request is not None:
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
        chunk = Chunk(rows, self._reader.read(rows), self._prompter, journal, inherited)
        self._chunks[journal.chunk] = chunk
        self._progress.inherit(chunk.done)
        return chunk

    def _record(self, finished: list[Request]) -> None:
        for request in finished:
            self._chunks[request.row_index // self._manifest.rows_per_part].finish(request)

    def _write_parts(self) -> None:
        for number, chunk in [item for item in self._chunks.items() if item[1].complete]:
            recipe, text_of = self._manifest.recipe, self._engine.stops.text
            table = build_part(chunk.inputs, chunk.rows, chunk.samples, recipe, text_of)
            write = partial(write_part, table=table, totals=chunk.totals)
            self._folder.publish(number, self._folder.part(number), write)
            self._claims.finished.add(number)
            self._forget(number)

    def _save(self, release: bool = False) -> None:
        self._record(self._engine.sync())
        for number, chunk in list(self._chunks.items()):
            if not chunk.save(release):
                self._engine.drop(chunk.rows)
                self._forget(number)
        self._next_save = time.monotonic() + SAVE_SECONDS

    def _forget(self, number: int) -> None:
        if self._chunks.pop(number) is self._feeding:
            self._feeding = None

    def _samples_done(self) -> int:
        manifest, finished = self._manifest, self._claims.finished
        rows = sum(len(manifest.chunk_rows(chunk)) for chunk in finished)
        in_hand = sum(c.done for number, c in self._chunks.items() if number not in finished)
        return rows * manifest.recipe.n + in_hand
