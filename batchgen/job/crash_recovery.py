"""Finds the row that crashes an engine, so that it alone fails and the job goes on."""

import json
import math
import random
import uuid
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

from batchgen.engine.request import Request, Sample
from batchgen.inputs.shards import RowReader
from batchgen.prompts.chats import BadPrompt
from batchgen.prompts.requests import RequestBuilder
from batchgen.store.folder import OutputFolder, unless_gone

LONE_CRASHES_TO_FAIL = 2

CANDIDATES = 20


@dataclass(frozen=True)
class Suspicion:
    company: int  # the most rows that may be in the engine while this one is
    lone_crashes: int
    cause: str

    @property
    def verdict(self) -> str | None:
        if self.lone_crashes < LONE_CRASHES_TO_FAIL:
            return None
        return f"this row crashed the engine {self.lone_crashes} times on its own: {self.cause}"


def record_crash(folder: OutputFolder, rows_per_part: int, rows: Sequence[int], cause: str) -> None:
    """One file for each chunk. They stand beside the journals, which may have changed hands."""
    by_chunk = defaultdict(list)
    for row in rows:
        by_chunk[row // rows_per_part].append(row)
    for chunk, ours in by_chunk.items():
        record = json.dumps({"rows": ours, "in_flight": len(rows), "cause": cause})
        with unless_gone():
            (folder.work / f"{chunk:06d}.{uuid.uuid4().hex}.crash").write_text(record)


def read_suspects(folder: OutputFolder, chunk: int) -> dict[int, Suspicion]:
    """Each crash halves the company that its rows may keep, until the guilty one runs alone."""
    crashes = defaultdict(list)
    for path in folder.work.glob(f"{chunk:06d}.*.crash"):
        # Losing a record only costs one more crash.
        with unless_gone(), suppress(ValueError):
            record = json.loads(path.read_bytes())
            for row in record["rows"]:
                crashes[row].append((record["in_flight"], record["cause"]))
    suspects = {}
    for row, seen in crashes.items():
        fewest, cause = min(seen)
        suspects[row] = Suspicion(max(fewest // 2, 1), sum(size == 1 for size, _ in seen), cause)
    return suspects


class Step(NamedTuple):
    """What an engine is about to work on, in case it crashes."""

    rows: list[int]
    proven: bool  # whether this engine has completed some other row


@dataclass(frozen=True)
class WorkerContext:
    # Of the workers that were started together. They only spread out; any others may join.
    rank: int = 0
    workers: int = 1
    device: str = "cpu"
    should_stop: Callable[[], bool] = lambda: False
    # Told before each engine step and each row's tokenizing, and given None after.
    announce: Callable[[Step | None], None] = lambda step: None
    # Set after a crash: the rows that have crashed alone in this seat.
    crashed_rows: frozenset[int] | None = None


class InFlightRows:
    def __init__(self) -> None:
        # A few tokens are proof enough to halve a batch, but not to fail a row.
        self.has_generated = False
        self._samples: Counter[int] = Counter()
        self._company: dict[int, int] = {}
        self._completed: set[int] = set()

    def step(self, alone: int | None = None) -> Step:
        """All the rows in flight, or one row that is being worked on outside the engine."""
        rows = list(self._samples) if alone is None else [alone]
        proven = any(row not in rows for row in self._completed)
        return Step(rows, proven or (self.has_generated and len(rows) > 1))

    def board(self, row: int, suspicion: Suspicion | None) -> bool:
        """Count one more sample of this row in, unless it has to wait for others to finish."""
        if row not in self._samples:
            own = suspicion.company if suspicion else math.inf
            if len(self._samples) >= min([own, *self._company.values()]):
                return False
            if suspicion:
                self._company[row] = suspicion.company
        self._samples[row] += 1
        return True

    def land(self, row: int) -> None:
        self._samples[row] -= 1
        if not self._samples[row]:
            self._remove(row)
            # Two are enough for one of them to be another row than a lone suspect.
            if len(self._completed) < 2:
                self._completed.add(row)

    def drop(self, rows: range) -> None:
        for row in [row for row in self._samples if row in rows]:
            self._remove(row)

    def _remove(self, row: int) -> None:
        del self._samples[row]
        self._company.pop(row, None)


def find_canary(
    reader: RowReader, request_builder: RequestBuilder, rows: int, avoid: frozenset[int]
) -> Request | None:
    """A sample of any usable row of the input, finished or not."""
    for row in random.sample(range(rows), min(rows, CANDIDATES)):
        if row in avoid:
            continue
        try:
            prompt = request_builder.prompt(
                next(request_builder.rows(reader.read(range(row, row + 1))))
            )
        except BadPrompt:
            continue
        return request_builder.request(row, 0, prompt, Sample())
    return None
