"""Count the file operations of many workers that share one output folder, on a simulated clock.

python benchmarks/file_operations.py --workers 1000 --parts 100000
python benchmarks/file_operations.py --workers 1000 --parts 100000 --left 100 --seconds 75

Each worker is the real `run` without a model, in a thread, and the files are real. The first
command resumes a job near its end, and one worker dies on the way. The second starts a new job.
"""

import gc
import heapq
import json
import logging
import math
import random
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import click
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from batchgen.cluster.gpus import Task
from batchgen.engine.capacity import Capacity
from batchgen.engine.engine import Engine
from batchgen.engine.request import Sample
from batchgen.engine.stops import StopRules
from batchgen.errors import Stopped
from batchgen.inputs.shards import check_unchanged, pin_content, scan
from batchgen.job.early_stop import FEW_EARLY_CHUNKS, check_early_samples
from batchgen.job.worker import Membership, Worker, WorkerContext
from batchgen.process.signals import StopSignal
from batchgen.prompts.requests import RequestBuilder
from batchgen.runtime.run import complete_job
from batchgen.settings import Job, Recipe
from batchgen.store.columns import build_part
from batchgen.store.folder import OutputFolder
from batchgen.store.journal import Owner
from batchgen.store.manifest import Manifest, ModelIdentity, require_manifest
from batchgen.store.parts import write_part
from batchgen.store.resume import check_new_output, join_job
from file_calls import reporting_calls
from instant_runner import VOCAB, InstantRunner

# A worker holds two chunks of one sample, and each takes 40 to 60 s.
CAPACITY = Capacity(slots=2, step_tokens=64, pages=64, page_size=16, context=128, drafts=0)
STEP_SECONDS, STEPS = 1.5, 24
LOAD_SECONDS, DEATH_SECONDS = 10.0, 40.0
WINDOW_SECONDS = 10


class Killed(BaseException):
    pass


class LetterTokenizer:
    def encode(self, text: str, **options: Any) -> list[int]:
        return list(text.encode())


@dataclass
class Simulated:
    """One worker's thread, and the times of its file operations."""

    index: int
    turn: threading.Semaphore = field(default_factory=partial(threading.Semaphore, 0))
    times: list[float] = field(default_factory=list)
    ended: float = 0.0


class Cluster:
    """Runs one worker's thread at a time: the one that is next to wake."""

    def __init__(self, job: Job, manifest: Manifest, workers: int, seconds: float) -> None:
        self.now, self.calls = 0.0, Counter[str]()
        self.workers = [Simulated(index) for index in range(workers)]
        self.current = self.workers[0]
        self._job, self._manifest, self._seconds = job, manifest, seconds
        self._random = random.Random(0)
        self._waking = sorted((self._random.random(), index) for index in range(workers))
        self._errors: list[BaseException] = []
        self._done = threading.Semaphore(0)

    def run(self) -> None:
        threads = [threading.Thread(target=self._live, args=[w], daemon=True) for w in self.workers]
        with (
            mock.patch.multiple(time, monotonic=lambda: self.now, sleep=self._sleep),
            mock.patch.object(Owner, "this_process", lambda: Owner("", "", self.current.index)),
            # The first task also sums up the job once, as `status` does, which is not counted.
            mock.patch.object(Task, "from_environment", lambda environment: Task(1, 2)),
            mock.patch("batchgen.runtime.run.Supervisor", lambda *_: mock.Mock(run=self._work)),
            # A real step is far shorter, so this limit on each would not lower the rate.
            mock.patch("batchgen.store.claims.STEP_OPERATIONS", math.inf),
            reporting_calls(self._count),
        ):
            for thread in threads:
                thread.start()
            self._wake_next()
            self._done.acquire()
        if self._errors:
            raise self._errors[0]

    def _count(self, call: str) -> None:
        self.current.times.append(self.now)
        self.calls[call] += 1

    def _sleep(self, seconds: float) -> None:
        worker = self.current
        heapq.heappush(self._waking, (self.now + max(seconds, STEP_SECONDS), worker.index))
        self._wake_next()
        worker.turn.acquire()

    def _wake_next(self) -> None:
        if self._errors or not self._waking:
            self._done.release()
            return
        self.now, index = heapq.heappop(self._waking)
        self.current = self.workers[index]
        self.current.turn.release()

    def _live(self, worker: Simulated) -> None:
        worker.turn.acquire()
        try:
            with suppress(Killed, Stopped):
                complete_job(self._job, StopSignal(), print)
        except BaseException as error:
            self._errors.append(error)
        worker.ended = self.now
        self._wake_next()

    def _work(self) -> list[Membership]:
        """What a worker process does with the input and the output, in the order of `run_job`."""
        job, index = self._job, self.current.index
        folder, paths = OutputFolder(job.output), [Path(job.inputs[0])]
        check_new_output(folder)
        stored = require_manifest(folder)
        check_unchanged(paths, stored.shards)
        check_early_samples(folder, stored, job.safeguards, FEW_EARLY_CHUNKS)
        join_job(folder, self._manifest).is_complete(folder)
        self._sleep(LOAD_SECONDS)
        manifest = join_job(folder, self._manifest)
        engine = Engine(InstantRunner(CAPACITY, steps_ahead=0), CAPACITY, StopRules((), (), str))

        def should_stop() -> bool:
            if not engine.idle:
                self._sleep(STEP_SECONDS * self._random.uniform(1, 1.1 + index % 3 / 4))
            if index == 1 and self.now > DEATH_SECONDS:
                raise Killed
            return self.now > self._seconds

        memberships: list[Membership] = []
        context = WorkerContext(
            index, len(self.workers), should_stop=should_stop, report=memberships.append
        )
        tokenizer: Any = LetterTokenizer()
        builder = RequestBuilder(tokenizer, manifest.recipe, manifest.created, VOCAB)
        Worker(folder, manifest, paths, builder, engine, job.safeguards, context).run()
        return memberships


def begin(root: Path, parts: int, is_done: Callable[[int], bool]) -> tuple[Job, Manifest]:
    """A job of one row a part. Workers read only the early parts, so the others are empty."""
    job = Job(inputs=(str(root / "in.parquet"),), output=root / "out")
    table, paths = pa.table({"prompt": ["x"] * parts}), [Path(job.inputs[0])]
    pq.write_table(table, paths[0], row_group_size=1000)
    shards, schema = scan(paths)
    recipe = Recipe(prompt_column="prompt", max_tokens=STEPS, max_model_len=CAPACITY.context)
    model, shards = ModelIdentity("none", None, "", ""), pin_content(paths, shards, parts)
    folder = OutputFolder(job.output)
    manifest = join_job(folder, Manifest(datetime.now(), model, recipe, shards, schema, 1))
    early, text = manifest.early_chunks, mock.Mock(return_value="")
    for chunk in filter(is_done, range(parts)):
        with folder.part(chunk).open("wb") as file:
            if chunk in early:
                rows, samples = manifest.chunk_rows(chunk), [Sample([1], "stop")]
                part = build_part(table[:1], rows, samples, recipe, text, {})
                write_part(file, part, 1, manifest.identity, chunk)
    return job, manifest


def busiest(times: list[float], seconds: float) -> int:
    """The most operations in any span of this length."""
    return int((np.searchsorted(times, np.add(times, seconds)) - np.arange(len(times))).max())


def simulate(
    root: Path, workers: int, parts: int, left: int, seconds: float = math.inf
) -> dict[str, Any]:
    """Each worker has `left` chunks of its share of the job still to do."""
    share = parts // workers
    job, manifest = begin(root, parts, lambda chunk: chunk % share < share - left)
    cluster = Cluster(job, manifest, workers, seconds)
    cluster.run()
    everyone = cluster.workers
    return {
        "complete": manifest.is_complete(OutputFolder(job.output)),
        "simulated_seconds": round(cluster.now),
        "mean_per_second": round(float(np.mean([len(w.times) / w.ended for w in everyone])), 1),
        "most_per_second": max(busiest(w.times, WINDOW_SECONDS) for w in everyone) / WINDOW_SECONDS,
        "most_at_once": max(busiest(worker.times, 1e-6) for worker in everyone),
        "calls": dict(cluster.calls),
    }


@click.command(help=__doc__)
@click.option("--workers", default=1000, show_default=True)
@click.option("--parts", default=100_000, show_default=True)
@click.option("--left", default=3, show_default=True, help="Unfinished chunks for each worker.")
@click.option("--seconds", default=math.inf, help="Stop the job after this simulated time.")
def main(workers: int, parts: int, left: int, seconds: float) -> None:
    logging.disable()
    gc.disable()
    with tempfile.TemporaryDirectory() as name:
        click.echo(json.dumps(simulate(Path(name), workers, parts, left, seconds)))


if __name__ == "__main__":
    main()
