"""The paths in an output folder, and changes there that are atomic and stay within one job.

A worker may stall at any point, and wake when the path leads to another job or round. So each file
is created in a `scratch` folder that only this round has, and is deleted through it. A folder is
created or removed through a descriptor of the state folder. See docs/format.md.
"""

import errno
import json
import os
import re
import shutil
import uuid
from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path, PurePath
from typing import BinaryIO

from batchgen.store.identity import Identity, replaced
from batchgen.store.parts import PART_NAME, part_name, read_footer

STATE = ".batchgen"
STAGING = ".batchgen-input"
LEARNED = "learned"  # starts the names of runtime/learned.py's files
MOST_CHUNKS = 10**6  # Parts are read in the order of their names, which have six digits.
JOURNAL_NAME = re.compile(r"(\d{6})\.(\d+)")
DONE_NAME = re.compile(r"(\d{6})\.done")


@dataclass(frozen=True)
class OutputFolder:
    """An output folder. `Manifest.bind` gives it a `RoundFolder`'s view of one job's files."""

    root: Path

    @cached_property
    def state(self) -> Path:
        return self.root / STATE

    @property
    def staging(self) -> Path:
        return self.root / STAGING

    @property
    def manifest(self) -> Path:
        return self.state / "manifest.json"

    @property
    def workers(self) -> Path:
        return self.state / "workers"

    def part(self, chunk: int) -> Path:
        return self.root / part_name(chunk)

    def parts(self) -> set[int]:
        """The chunks that have a part, of any round."""
        return set(numbers_in(names_in(self.root), PART_NAME))


@dataclass(frozen=True)
class RoundFolder(OutputFolder):
    """A job's output folder, as one round sees it."""

    identity: Identity
    # A reopened chunk's part is from an earlier round until it is replaced.
    reopened: frozenset[int] = frozenset()

    @property
    def round(self) -> int:
        return self.identity.round

    @cached_property
    def round_folder(self) -> Path:
        return self.state / f"round-{self.round}{round_suffix(self.identity)}"

    @property
    def manifest(self) -> Path:
        return (self.round_folder if self.round else self.state) / "manifest.json"

    @cached_property
    def work(self) -> Path:
        round_id = self.identity.rounds[-1]
        return self.round_folder / (f"work-{round_id}" if round_id else "work")

    @cached_property
    def scratch(self) -> Path:
        """A folder whose path names this job, and which goes when the round ends."""
        return self.work if self.identity.rounds[-1] else self.work / f"job-{self.identity.job}"

    def journal(self, chunk: int, attempt: int) -> Path:
        return self.work / f"{chunk:06d}.{attempt}"

    def done_mark(self, chunk: int) -> Path:
        return self.round_folder / f"{chunk:06d}.done"

    def finished(self) -> set[int]:
        """The chunks that need no more work. A reopened one counts once it has a `.done` file."""
        if not self.reopened:
            return self.parts()
        marked = set(numbers_in(names_in(self.round_folder), DONE_NAME))
        return self.parts() - (self.reopened - marked)

    def looks_finished(self, chunk: int) -> bool:
        """Whether `finished` would list this chunk."""
        marked = chunk not in self.reopened or self.done_mark(chunk).exists()
        return marked and self.part(chunk).exists()

    def is_finished(self, chunk: int) -> bool:
        """Whether a chunk has its final part. Adds the `.done` file if a reopened one lacks it."""
        if not self.part(chunk).exists():
            return False
        if chunk not in self.reopened:
            return True
        if self.is_outdated(chunk):
            return False
        if not self.done_mark(chunk).exists():
            sync_folder(self.root)
            temporary = self._temporary(chunk)
            with unless_gone():
                # The folder may be swapped for a copy with the old part. Such a copy lacks this
                # file, unless the swap came first, which the second look shows.
                temporary.open("xb").close()
                if self.is_outdated(chunk):
                    temporary.unlink()
                    return False
                temporary.replace(self.done_mark(chunk))
        return True

    def is_outdated(self, chunk: int) -> bool:
        """Whether a chunk is reopened, and its part has yet to be replaced."""
        if chunk not in self.reopened:
            return False
        return read_footer(self.part(chunk), self.identity).round < self.round

    def list_work(self) -> list[str]:
        """The names in the work folder. None once the round has ended, even in mid-listing."""
        with unless_gone():
            return list(names_in(self.work))
        return []

    def attempts(self) -> dict[int, list[int]]:
        return attempts_in(self.list_work())

    def publish(self, chunk: int, target: Path, write: Callable[[BinaryIO], object]) -> bool:
        """Create `target` atomically. The first writer wins, and True means that we did."""
        temporary = self._temporary(chunk)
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

    def delete(self, path: Path) -> None:
        """Delete a file of this job, unless it is gone or the round has ended."""
        with unless_gone():
            if path.parent != self.scratch:
                path = path.rename(self._temporary(0))
            path.unlink()

    def clear_work(self, finished: Container[int]) -> None:
        """Delete the journals and other files of finished chunks, once the job is complete."""
        folders = {self.work, self.scratch}
        with unless_gone():
            paths = [folder / name for folder in folders for name in names_in(folder)]
            self.clear([p for p in paths if p.name[:6].isdigit() and int(p.name[:6]) in finished])
            self.clear([path for path in paths if path.name.startswith(LEARNED)])

    def clear(self, paths: list[Path]) -> None:
        """Delete work files of chunks that have their part."""
        if paths:
            # The parts' names must outlast a power cut before their journals go.
            sync_folder(self.root)
        for path in paths:
            self.delete(path)

    def restore_folders(self) -> None:
        """Create the workers' folder and `scratch` if need be, but never the work folder."""
        if missing := [path for path in (self.workers, self.scratch) if not path.exists()]:
            with self.own_state() as state:
                for path in set(missing) - {self.work}:
                    with suppress(FileExistsError), unless_gone():
                        os.mkdir(path.relative_to(self.state), dir_fd=state)

    @contextmanager
    def own_state(self) -> Iterator[int]:
        """A descriptor of this job's state folder. Unlike a path, it can't lead to another's."""
        with opened_folder(self.state) as state:
            found, name = None, self.manifest.relative_to(self.state)
            with unless_gone(), open(name, "rb", opener=partial(os.open, dir_fd=state)) as file:
                found = Identity.of(json.load(file))
            if found != self.identity:
                raise replaced(self.root)
            yield state

    def _temporary(self, chunk: int) -> Path:
        return self.scratch / f"{chunk:06d}.{uuid.uuid4().hex}.tmp"


def round_suffix(identity: Identity) -> str:
    """It keeps a round that a stalled process of the first release creates from being read."""
    return "" if identity.from_first_release else f"-{identity.job}"


def names_in(folder: Path) -> Iterator[str]:
    """List a folder lazily, so that a large one can be read a piece at a time."""
    with os.scandir(folder) as entries:
        for entry in entries:
            yield entry.name


def numbers_in(names: Iterable[str], pattern: re.Pattern[str]) -> list[int]:
    return [int(match[1]) for match in map(pattern.fullmatch, names) if match]


def attempts_in(names: Iterable[str]) -> dict[int, list[int]]:
    """For each chunk with a journal, its attempts, newest first."""
    attempts = defaultdict(list)
    for match in filter(None, map(JOURNAL_NAME.fullmatch, names)):
        attempts[int(match[1])].append(int(match[2]))
    return {chunk: sorted(numbers, reverse=True) for chunk, numbers in attempts.items()}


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


@contextmanager
def opened_folder(folder: PurePath, parent: int | None = None) -> Iterator[int]:
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY, dir_fd=parent)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def sync_folder(folder: PurePath, parent: int | None = None) -> None:
    with opened_folder(folder, parent) as descriptor:
        os.fsync(descriptor)


def publish_folder(parent: int, name: str, manifest: bytes, subfolders: Iterable[PurePath]) -> bool:
    """Atomically create a folder with its manifest. False if another process did so first."""
    temporary = PurePath(f"{name}-{uuid.uuid4().hex}.tmp")
    try:
        for folder in (PurePath(), *subfolders):
            os.mkdir(temporary / folder, dir_fd=parent)
        opener = partial(os.open, mode=0o666, dir_fd=parent)
        with open(temporary / "manifest.json", "xb", opener=opener) as file:
            file.write(manifest)
            sync(file)
        sync_folder(temporary, parent)
        os.rename(temporary, name, src_dir_fd=parent, dst_dir_fd=parent)
    except OSError:
        if not os.access(name, os.F_OK, dir_fd=parent):
            raise
        return False
    finally:
        shutil.rmtree(temporary, ignore_errors=True, dir_fd=parent)
    os.fsync(parent)
    return True


def printable(text: str) -> str:
    """Escape the bytes of a file name that are not UTF-8, which a strict stream can't print."""
    return text.encode(errors="surrogateescape").decode(errors="backslashreplace")
