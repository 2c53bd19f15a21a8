"""Records of engine crashes, and what they say about the rows that were in flight."""

import json
import uuid
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

from batchgen.job.folder import OutputFolder, unless_gone

LONE_CRASHES_TO_FAIL = 2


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
