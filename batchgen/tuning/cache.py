"""Tuning results on disk, shared by all workers and jobs with the same GPU and versions."""

import hashlib
import json
import logging
import time
import uuid
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

log = logging.getLogger(__name__)

# A claim untouched for this long is stale. Its holder touches it before each candidate.
STALE_SECONDS = 120


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:20]


class TuningCache:
    """Stores each result in a small JSON file. No error in reading or writing can stop a run."""

    def __init__(self, root: Path, platform: Mapping[str, str]) -> None:
        self.folder = root / _digest(platform)
        self._has_warned = False

    def read(self, name: str) -> Any:
        """Return the stored result, or None if it is missing or damaged."""
        entry = self._load(self._path(name))
        return entry[1] if entry and entry[0] == name else None

    def __iter__(self) -> Iterator[tuple[str, Any]]:
        """Yield the name and result of every undamaged entry."""
        return iter(sorted(filter(None, map(self._load, self.folder.glob("*.json")))))

    def write(self, name: str, result: object) -> None:
        entry = {"name": name, "result": result, "checksum": _digest([name, result])}
        unfinished = self.folder / f"{uuid.uuid4().hex}.tmp"
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            unfinished.write_text(json.dumps(entry, indent=1))
            unfinished.replace(self._path(name))
        except OSError as error:
            with suppress(OSError):
                unfinished.unlink()
            if not self._has_warned:
                log.warning(
                    "Can't keep the tuning, so each worker and job repeats it: %s. "
                    "Give --tune-cache a folder that the nodes can write to.",
                    error,
                )
            self._has_warned = True

    def claim(self, work: object) -> "Claim":
        return Claim(self.folder / f"{_digest(work)}.claim")

    def _path(self, name: str) -> Path:
        return self.folder / f"{_digest(name)}.json"

    @staticmethod
    def _load(path: Path) -> tuple[str, Any] | None:
        with suppress(OSError, ValueError, KeyError, TypeError, RecursionError):
            entry = json.loads(path.read_bytes())
            if entry["checksum"] == _digest([entry["name"], entry["result"]]):
                return entry["name"], entry["result"]
        return None


class Claim:
    """Tells other workers that this one is tuning.

    It is a file rather than a lock, which cluster file systems often lack. It only saves work, so
    a race for a stale claim does no harm.
    """

    def __init__(self, path: Path) -> None:
        self._path = path

    @property
    def is_held(self) -> bool:
        try:
            return abs(time.time() - self._path.stat().st_mtime) < STALE_SECONDS
        except OSError:
            return False

    def take(self) -> bool:
        """Try to take the claim. True if this worker should tune, even if it can't write one."""
        with suppress(OSError):
            self._path.parent.mkdir(parents=True, exist_ok=True)
            try:
                self._path.touch(exist_ok=False)
            except FileExistsError:
                if self.is_held:
                    return False
                self.renew()
        return True

    def renew(self) -> None:
        with suppress(OSError):
            self._path.touch()

    def release(self) -> None:
        with suppress(OSError):
            self._path.unlink()
