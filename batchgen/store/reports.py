"""The workers' reports: running totals, which each keeps in a file of its own for `status`."""

import json
import re
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from itertools import islice

from batchgen.engine.speculation.stats import DraftStats
from batchgen.store.claims import STALL_SECONDS
from batchgen.store.folder import RoundFolder, names_in, numbers_in, unless_gone
from batchgen.store.identity import random_id
from batchgen.store.journal import Owner

# A report that says `running`, but is this old, is taken to be from a worker that was killed.
GONE_SECONDS = 24 * 3600.0
MERGED_NAME = re.compile(r"ended-(\d+)-job-\w+")
MERGED_AT_ONCE = 32


@dataclass(frozen=True)
class WorkerReport:
    owner: Owner
    device: str
    updated: float  # Unix time
    running: bool
    engine_seconds: float
    tokens: int
    preemptions: int
    speculation: DraftStats = field(default_factory=DraftStats)
    merged: list[str] = field(default_factory=list)  # the files that it sums, while they exist

    @property
    def live(self) -> bool:
        recent = time.time() - self.updated < STALL_SECONDS
        return self.running and recent and not self.owner.known_dead

    @property
    def ended(self) -> bool:
        gone = time.time() - self.updated > GONE_SECONDS
        return not self.running or gone or self.owner.known_dead

    @property
    def tokens_per_second(self) -> float:
        return self.tokens / self.engine_seconds if self.engine_seconds else 0.0

    def to_json(self) -> bytes:
        record = asdict(self)
        if not self.merged:
            del record["merged"]
        return json.dumps(record).encode()

    def write(self, folder: RoundFolder, name: str) -> None:
        """Raises OSError if the round has ended, or the folder holds another job."""
        temporary = folder.scratch / f"report-{name}"
        temporary.write_bytes(self.to_json())
        try:
            temporary.replace(folder.workers / name)
        except FileNotFoundError:
            folder.restore_folders()
            temporary.replace(folder.workers / name)


def new_report_name(folder: RoundFolder, owner: Owner) -> str:
    return f"{owner.host}-{owner.pid}-{random_id()[:8]}-job-{folder.identity.job}"


def report_names(folder: RoundFolder) -> list[str]:
    """This job's reports. Those of the first release name no job, so count only in its jobs."""
    ours, unmarked = f"-job-{folder.identity.job}", folder.identity.from_first_release
    with unless_gone():
        names = (name for name in names_in(folder.workers) if not name.startswith("."))
        return sorted(n for n in names if n.endswith(ours) or (unmarked and "-job-" not in n))
    return []


def read_report(folder: RoundFolder, name: str) -> WorkerReport | None:
    # Reports are not synced, so a node's crash can leave an empty one.
    with unless_gone(), suppress(ValueError):
        record = json.loads((folder.workers / name).read_bytes())
        record["owner"] = Owner(**record["owner"])
        record["speculation"] = DraftStats(**record.get("speculation", {}))
        return WorkerReport(**record)
    return None


def read_reports(folder: RoundFolder) -> list[WorkerReport]:
    """Reports in which each worker's totals count once."""
    names = report_names(folder)
    _, merged = _newest_merged(folder, names)
    reports = (read_report(folder, name) for name in _unmerged(names, merged))
    return [report for report in (merged, *reports) if report is not None]


def prune_reports(folder: RoundFolder) -> Iterator[None]:
    """Merge the reports of workers that have ended into one file. Yields between batches."""
    candidates = iter(report_names(folder))
    while batch := list(islice(candidates, MERGED_AT_ONCE)):
        _merge(folder, batch)
        yield


def _merge(folder: RoundFolder, batch: list[str]) -> None:
    """Publish the next merged file, and only then delete the files that it sums."""
    names = report_names(folder)
    number, earlier = _newest_merged(folder, names)
    if number and earlier is None:
        return
    reports = {name: read_report(folder, name) for name in _unmerged(batch, earlier)}
    ended = {name: report for name, report in reports.items() if report and report.ended}
    summed = [*ended.values(), *filter(None, [earlier])]
    spent = [*ended, *sorted(set(names) - set(_unmerged(names, earlier)))]
    if spent in ([], [_merged_name(folder, number)]):
        return
    total = WorkerReport(
        owner=summed[0].owner,
        device=summed[0].device,
        updated=max(report.updated for report in summed),
        running=False,
        engine_seconds=sum(report.engine_seconds for report in summed),
        tokens=sum(report.tokens for report in summed),
        preemptions=sum(report.preemptions for report in summed),
        speculation=DraftStats.total(report.speculation for report in summed),
        merged=spent,
    )
    target = folder.workers / _merged_name(folder, number + 1)
    if not folder.publish(0, target, lambda file: file.write(total.to_json())):
        return
    # After a stall here, the name may have been free only because a later file had replaced it.
    if max(numbers_in(report_names(folder), MERGED_NAME), default=0) == number + 1:
        for name in spent:
            folder.delete(folder.workers / name)


def _merged_name(folder: RoundFolder, number: int) -> str:
    return f"ended-{number}-job-{folder.identity.job}"


def _newest_merged(folder: RoundFolder, names: list[str]) -> tuple[int, WorkerReport | None]:
    number = max(numbers_in(names, MERGED_NAME), default=0)
    return number, read_report(folder, _merged_name(folder, number)) if number else None


def _unmerged(names: Iterable[str], merged: WorkerReport | None) -> list[str]:
    summed = set(merged.merged if merged else ())
    return [name for name in names if name not in summed and not MERGED_NAME.fullmatch(name)]
