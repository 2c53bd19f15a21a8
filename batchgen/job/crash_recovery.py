"""Finds the row that crashes an engine, so that it alone fails and the job goes on.

The supervisor records the rows that were in flight at a crash. Each crash halves the batch that
those rows may run in, and a row that then crashes twice on its own becomes an error.
"""

import json
import math
import random
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from batchgen.engine.request import Request, Sample
from batchgen.inputs.shards import RowReader
from batchgen.prompts.chats import BadPrompt
from batchgen.prompts.requests import RequestBuilder
from batchgen.store.folder import OutputFolder, unless_gone
from batchgen.store.identity import random_id
from batchgen.store.manifest import Manifest

LONE_CRASHES_TO_FAIL = 2
CANARY_CANDIDATES = 20


@dataclass(frozen=True)
class Suspicion:
    """What the crash records say about one row."""

    max_batch_rows: int  # the most rows that may be in flight at once, including this one
    lone_crashes: int
    cause: str

    @property
    def error_message(self) -> str | None:
        if self.lone_crashes < LONE_CRASHES_TO_FAIL:
            return None
        return f"this row crashed the engine {self.lone_crashes} times on its own: {self.cause}"


def record_crash(folder: OutputFolder, manifest: Manifest, rows: Sequence[int], cause: str) -> None:
    """Write a crash file for each chunk of `rows`. Its journal may have a new owner by now."""
    folder, by_chunk = manifest.bind(folder), defaultdict(list)
    for row in rows:
        by_chunk[manifest.chunk_of(row)].append(row)
    for chunk, ours in by_chunk.items():
        record = json.dumps({"rows": ours, "in_flight": len(rows), "cause": cause})
        name = f"{chunk:06d}.{random_id()}.crash"
        with unless_gone():
            (folder.scratch / name).write_text(record)
            (folder.scratch / name).rename(folder.work / name)


def read_suspects(work_files: Iterable[Path]) -> dict[int, Suspicion]:
    """Read a chunk's crash records, and return the suspicion of each row that they name."""
    crashes = defaultdict(list)
    for path in (path for path in work_files if path.suffix == ".crash"):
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


class InFlight(NamedTuple):
    """The rows that a worker is about to work on, sent to the supervisor in case it crashes."""

    rows: list[int]
    proven: bool  # the engine has been seen to work, so a crash can be blamed on these rows


class InFlightRows:
    """Tracks the rows that have samples in the engine, and enforces the suspects' batch limits."""

    def __init__(self) -> None:
        # Set after a canary request. That is proof enough to halve a batch, but not to fail a row.
        self.has_generated = False
        self._samples: Counter[int] = Counter()
        self._batch_limits: dict[int, int] = {}
        self._completed: set[int] = set()

    def snapshot(self, alone: int | None = None) -> InFlight:
        """Return all the rows in flight, or just the row `alone` while it is being tokenized."""
        rows = list(self._samples) if alone is None else [alone]
        proven = any(row not in rows for row in self._completed)
        return InFlight(rows, proven or (self.has_generated and len(rows) > 1))

    def any_of(self, rows: range) -> bool:
        return any(row in rows for row in self._samples)

    def try_add(self, row: int, suspicion: Suspicion | None) -> bool:
        """Count one more sample of `row` as in flight. False if a batch limit makes it wait."""
        if row not in self._samples:
            own = suspicion.max_batch_rows if suspicion else math.inf
            if len(self._samples) >= min([own, *self._batch_limits.values()]):
                return False
            if suspicion:
                self._batch_limits[row] = suspicion.max_batch_rows
        self._samples[row] += 1
        return True

    def finish(self, row: int, cancelled: bool = False) -> None:
        self._samples[row] -= 1
        if not self._samples[row]:
            self._remove(row)
            # Of two completed rows, at least one differs from any lone suspect.
            if len(self._completed) < 2 and not cancelled:
                self._completed.add(row)

    def drop(self, rows: range) -> None:
        for row in [row for row in self._samples if row in rows]:
            self._remove(row)

    def _remove(self, row: int) -> None:
        del self._samples[row]
        self._batch_limits.pop(row, None)


def find_canary(
    reader: RowReader,
    request_builder: RequestBuilder,
    rows: int,
    avoid: frozenset[int],
    most_tokens: int,
    announced: Callable[[int], AbstractContextManager[None]],
) -> Request | None:
    """Build a canary request: a throwaway sample of a random row, to show that an engine works.

    `announced(row)` wraps the tokenizing, since that may be what hung or crashed the last engine.
    """
    for row in random.sample(range(rows), min(rows, CANARY_CANDIDATES)):
        if row in avoid:
            continue
        cells = next(request_builder.rows(reader.read(range(row, row + 1))))
        with announced(row):
            try:
                prompt = request_builder.prompt(row, cells)
            except BadPrompt:
                continue
        request = request_builder.request(row, 0, prompt, Sample())
        if len(request.prompt) + request.max_tokens <= most_tokens:
            return request
    return None
