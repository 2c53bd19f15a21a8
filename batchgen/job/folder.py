"""The names in an output folder, and how a file appears there whole or not at all."""

import errno
import os
import re
import uuid
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

STATE = ".batchgen"
MOST_CHUNKS = 10**6  # Parts are read in the order of their names, which have six digits.


@dataclass(frozen=True)
class OutputFolder:
    root: Path
    state_name: str = STATE

    @property
    def state(self) -> Path:
        return self.root / self.state_name

    @property
    def manifest(self) -> Path:
        return self.state / "manifest.json"

    @property
    def work(self) -> Path:
        return self.state / "round-0" / "work"

    @property
    def workers(self) -> Path:
        return self.state / "workers"

    def part(self, chunk: int) -> Path:
        return self.root / f"part-{chunk:06d}.parquet"

    def journal(self, chunk: int, attempt: int) -> Path:
        return self.work / f"{chunk:06d}.{attempt}"

    def parts(self) -> set[int]:
        """The chunks that have a part."""
        matches = (re.fullmatch(r"part-(\d{6})\.parquet", p.name) for p in self.root.iterdir())
        return {int(match[1]) for match in matches if match}

    def attempts(self) -> dict[int, list[int]]:
        """For each chunk with a journal, its attempts, newest first."""
        attempts = defaultdict(list)
        for path in self.work.glob("*"):
            if match := re.fullmatch(r"(\d{6})\.(\d+)", path.name):
                attempts[int(match[1])].append(int(match[2]))
        return {chunk: sorted(numbers, reverse=True) for chunk, numbers in attempts.items()}

    def publish(self, chunk: int, target: Path, write: Callable[[BinaryIO], object]) -> bool:
        """Create `target` whole, unless another writer does so first. True if it is ours."""
        temporary = self.work / f"{chunk:06d}.{uuid.uuid4().hex}.tmp"
        written = None
        try:
            with temporary.open("xb") as file:
                written = os.fstat(file.fileno())
                write(file)
                sync(file)
            os.link(temporary, target)
            return True
        except OSError:
            # NFS can report a failure for a link that it made.
            with unless_gone():
                found = target.stat()
                return written is not None and os.path.samestat(written, found)
            # Whoever wrote the part may have cleared our temporary file away.
            if self.part(chunk).exists():
                return False
            raise
        finally:
            with unless_gone():
                temporary.unlink()

    def clear_work(self, finished: set[int]) -> None:
        """Delete the journals and temporary files of chunks that have a part."""
        stale = [
            p for p in self.work.glob("*") if p.name[:6].isdigit() and int(p.name[:6]) in finished
        ]
        if stale:
            # The parts' names must outlast a power cut before their journals go.
            sync_folder(self.root)
        for path in stale:
            with unless_gone():
                path.unlink()


@contextmanager
def unless_gone() -> Iterator[None]:
    """Pass over a file that another worker has deleted. NFS calls one that is open "stale"."""
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOENT, errno.ESTALE):
            raise


def sync(file: BinaryIO) -> None:
    file.flush()
    os.fsync(file.fileno())


def sync_folder(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
