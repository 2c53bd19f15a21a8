"""Each worker's running totals, in a file of its own for `status` to read."""

import json
import time
from collections.abc import Collection
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path

from batchgen.engine.record import DraftRecord
from batchgen.job.claims import STALL_SECONDS
from batchgen.job.folder import OutputFolder, unless_gone
from batchgen.job.owner import Owner


@dataclass(frozen=True)
class WorkerReport:
    owner: Owner
    device: str
    updated: float  # Unix time
    running: bool
    engine_seconds: float
    tokens: int
    preemptions: int
    speculation: DraftRecord = field(default_factory=DraftRecord)

    @property
    def live(self) -> bool:
        recent = time.time() - self.updated < STALL_SECONDS
        return self.running and recent and not self.owner.known_dead

    @property
    def tokens_per_second(self) -> float:
        return self.tokens / self.engine_seconds if self.engine_seconds else 0.0

    def write(self, path: Path) -> None:
        temporary = path.with_name(f".{path.name}")
        temporary.write_text(json.dumps(asdict(self)))
        temporary.replace(path)


def read_reports(folder: OutputFolder, skip: Collection[str] = ()) -> dict[str, WorkerReport]:
    """By file name."""
    reports = {}
    for path in sorted(folder.workers.glob("[!.]*")):
        if path.name not in skip:
            # Reports are not synced, so a node's crash can leave an empty one.
            with unless_gone(), suppress(ValueError):
                record = json.loads(path.read_bytes())
                record["owner"] = Owner(**record["owner"])
                record["speculation"] = DraftRecord(**record.get("speculation", {}))
                reports[path.name] = WorkerReport(**record)
    return reports
