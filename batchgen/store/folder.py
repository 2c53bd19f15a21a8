"""The paths in an output folder, and atomic creation of files there. See docs/format.md."""

import errno
import os
import re
import shutil
import uuid
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from batchgen.store.parts import read_round

STATE = ".batchgen"
STAGING = ".batchgen-input"
MOST_CHUNKS = 10**6  # Parts are read in the order of their names, which have six digits.


@dataclass(frozen=True)
class OutputFolder:
    """A job's output folder, as one round sees it."""

    root: Path
    # `Manifest.bind` sets these. A reopened chunk's part is from an earlier round until replaced.
    round: int = 0
    reopened: frozenset[int] = frozenset()

    @property
    def state(self) -> Path:
        return self.root / STATE

    @property
    def staging(self) -> Path:
        return self.root / STAGING

    @property
    def round_folder(self) -> Path:
        return self.state / f"round-{self.round}"

    @property
    def manifest(self) -> Path:
        return (self.round_folder if self.round else self.state) / "manifest.json"

    @property
    def work(self) -> Path:
        return self.round_folder / "work"

    @property
    def workers(self) -> Path:
        return self.state / "workers"

    def part(self, chunk: int) -> Path:
        return self.root / f"part-{chunk:06d}.parquet"

    def journal(self, chunk: int, attempt: int) -> Path:
        return self.work / f"{chunk:06d}.{attempt}"

    def latest_round(self) -> int:
        matches = (re.fullmatch(r"round-(\d+)", path.name) for path in self.state.iterdir())
        return max((int(match[1]) for match in matches if match), default=0)

    def parts(self) -> set[int]:
        """The chunks that have a part, of any round."""
        matches = (re.fullmatch(r"part-(\d{6})\.parquet", p.name) for p in self.root.iterdir())
        return {int(match[1]) for match in matches if match}

    def finished(self) -> set[int]:
        """The chunks that need no more work. A reopened one counts once it has a `.done` file."""
        if not self.reopened:
            return self.parts()
        replaced = {int(path.stem) for path in self.round_folder.glob("*.done")}
        return self.parts() - (self.reopened - replaced)

    def is_finished(self, chunk: int) -> bool:
        """Whether a chunk has its final part. Adds the `.done` file if a reopened one lacks it."""
        if not self.part(chunk).exists():
            return False
        if chunk not in self.reopened:
            return True
        if read_round(self.part(chunk)) < self.round:
            return False
        sync_folder(self.root)
        (self.round_folder / f"{chunk:06d}.done").touch()
        return True

    def list_work(self, pattern: str = "*") -> list[Path]:
        """Files in work/. There are none once a later round has removed it, even mid-listing."""
        with unless_gone():
            return list(self.work.glob(pattern))
        return []

    def attempts(self) -> dict[int, list[int]]:
        """For each chunk with a journal, its attempts, newest first."""
        attempts = defaultdict(list)
        for path in self.list_work():
            if match := re.fullmatch(r"(\d{6})\.(\d+)", path.name):
                attempts[int(match[1])].append(int(match[2]))
        return {chunk: sorted(numbers, reverse=True) for chunk, numbers in attempts.items()}

    def publish(self, chunk: int, target: Path, write: Callable[[BinaryIO], object]) -> bool:
        """Create `target` atomically. The first writer wins, and True means that we did."""
        temporary = self.work / f"{chunk:06d}.{uuid.uuid4().hex}.tmp"
        written = None
        try:
            with temporary.open("xb") as file:
                written = os.fstat(file.fileno())
                write(file)
                sync(file)
            if chunk in self.reopened and target == self.part(chunk):
                if not self.is_finished(chunk):
                    temporary.replace(target)
                return self.is_finished(chunk) and os.path.samestat(written, target.stat())
            os.link(temporary, target)
            return True
        except OSError:
            # NFS can report a failure for a link that it made.
            if target != self.part(chunk) or self.is_finished(chunk):
                with unless_gone():
                    found = target.stat()
                    return written is not None and os.path.samestat(written, found)
            # Whoever wrote the part may have cleared our temporary file away.
            if self.is_finished(chunk):
                return False
            raise
        finally:
            with unless_gone():
                temporary.unlink()

    def clear_work(self, finished: set[int]) -> None:
        """Delete the journals and temporary files of finished chunks."""
        stale = [p for p in self.list_work("[0-9]" * 6 + "*") if int(p.name[:6]) in finished]
        if stale:
            # The parts' names must outlast a power cut before their journals go.
            sync_folder(self.root)
        for path in stale:
            with unless_gone():
                path.unlink()


@contextmanager
def unless_gone() -> Iterator[None]:
    """Suppress the error for a file that another worker deleted. On NFS it can be ESTALE."""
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


def publish_folder(target: Path, manifest: bytes, subfolders: Iterable[str]) -> bool:
    """Atomically create a folder with its manifest. False if another process did so first."""
    temporary = target.with_name(f"{target.name}-{uuid.uuid4().hex}.tmp")
    try:
        for name in subfolders:
            (temporary / name).mkdir(parents=True)
        with (temporary / "manifest.json").open("xb") as file:
            file.write(manifest)
            sync(file)
        sync_folder(temporary)
        temporary.rename(target)
    except OSError:
        if not target.exists():
            raise
        return False
    finally:
        shutil.rmtree(temporary, ignore_errors=True)
    sync_folder(target.parent)
    return True
