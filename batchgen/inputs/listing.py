"""Remembers what a check of the sources found, so that later starts need not repeat its work.

A million documents would otherwise be opened by every worker at every start.
"""

import hashlib
import json
import os
import time
import uuid
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from batchgen.inputs.shards import Shard, fingerprint
from batchgen.inputs.staging import digest
from batchgen.settings import TextSettings

SECOND = 10**9


def cached_fingerprints(paths: Sequence[Path], staging: Path, edition: int) -> list[str]:
    """The files' hashes. They are read only if a size or a time has changed.

    Edition 1 hashes only samples of a large file, and so can miss an edit that keeps its size.
    """
    states = [(s.st_size, s.st_mtime_ns, s.st_ctime_ns) for s in map(os.stat, paths)]
    record = staging / f"{digest([list(map(str, paths)), states, edition])}.fingerprints"
    if known := _read(record):
        return known
    started = time.time_ns()
    found = list(map(_whole_hash if edition > 1 else fingerprint, paths))
    # Lustre keeps whole seconds, so a file that was just written could change again unseen.
    if not any(changed % SECOND == 0 and started - changed < 2 * SECOND for *_, changed in states):
        _write(record, found)
    return found


def _whole_hash(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:32]


class Listing:
    """The paths of the shards that a command's input came to, if any of them is converted."""

    def __init__(self, staging: Path, patterns: Sequence[str], text: TextSettings) -> None:
        places = [os.path.abspath(pattern) for pattern in patterns]  # noqa: PTH100
        dataset = (text.input_dataset_config, text.input_dataset_split)
        rewrites = (text.where, text.rows, text.draw, text.prompt_variants, text.split_tokens)
        key = digest([places, dataset, rewrites, text.max_examples])
        self._staging, self._path = staging, staging / f"{key}.listing"

    def read(self, shards: Sequence[Shard]) -> list[Path] | None:
        """None unless the last check found `shards`, and the converted ones are all still there."""
        record = _read(self._path)
        if not record or record["shards"] != _identity(shards):
            return None
        converted = {name for name in record["paths"] if not Path(name).is_absolute()}
        if not converted.issubset(path.name for path in self._staging.iterdir()):
            return None
        return [self._staging / name for name in record["paths"]]

    def write(self, paths: Sequence[Path], shards: Sequence[Shard]) -> None:
        names = [path.name if path.parent == self._staging else str(path) for path in paths]
        record = {"shards": _identity(shards), "paths": names}
        if any(path.parent == self._staging for path in paths) and record != _read(self._path):
            _write(self._path, record)

    def withdraw(self) -> None:
        """Make every worker check the sources for itself."""
        with suppress(OSError):
            self._path.unlink()


def _identity(shards: Sequence[Shard]) -> str:
    return digest([shard.fingerprint for shard in shards])


def _read(path: Path) -> Any:
    """None if it is missing or damaged. These files only save work, so they are not synced."""
    with suppress(OSError, ValueError):
        return json.loads(path.read_bytes())
    return None


def _write(path: Path, record: Any) -> None:
    temporary = path.with_name(f"{uuid.uuid4().hex}.tmp")
    # A finished job's folder may be read-only.
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            temporary.write_text(json.dumps(record))
            temporary.replace(path)
        finally:
            temporary.unlink(missing_ok=True)
