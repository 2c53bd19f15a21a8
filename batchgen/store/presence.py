"""Shows `status` that a command is running, while it loads its model and no worker reports yet."""

import json
import os
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict
from pathlib import Path

from batchgen.errors import Failure
from batchgen.store.claims import STALL_SECONDS
from batchgen.store.folder import OutputFolder
from batchgen.store.identity import random_id
from batchgen.store.journal import Owner
from batchgen.store.manifest import Manifest
from batchgen.store.reports import prune_reports

MARKS = ".batchgen-running"
BEAT_SECONDS = 30.0


def is_running(folder: OutputFolder) -> bool:
    return any(map(_is_live, _marks(folder)))


@contextmanager
def marked_running(folder: OutputFolder, earlier: Manifest | None) -> Iterator[None]:
    """Keep a mark in the output folder, and meanwhile prune the reports of the `earlier` runs.

    Neither is needed for the job, so their errors are ignored. The mark is no job, and any folder
    that was made for it alone is removed with it.
    """
    with ExitStack() as stack:
        with suppress(OSError):
            descriptor, done = _create_mark(folder, stack), threading.Event()
            pruning = prune_reports(earlier.bind(folder)) if earlier else iter(())
            thread = threading.Thread(target=_beat, args=(descriptor, pruning, done), daemon=True)
            thread.start()
            stack.callback(thread.join, 2)
            stack.callback(done.set)
        yield


def _create_mark(folder: OutputFolder, stack: ExitStack) -> int:
    for mark in _marks(folder):
        if not _is_live(mark):
            mark.unlink(missing_ok=True)
    marks = folder.root / MARKS
    for path in reversed([marks, *(parent for parent in marks.parents if not parent.exists())]):
        stack.callback(_remove, path)
    marks.mkdir(parents=True, exist_ok=True)
    mark = marks / random_id()
    stack.callback(_remove, mark)
    file = stack.enter_context(mark.open("xb", buffering=0))
    file.write(json.dumps(asdict(Owner.this_process())).encode())
    os.fsync(file.fileno())
    return file.fileno()


def _beat(descriptor: int, pruning: Iterator[None], done: threading.Event) -> None:
    while True:
        with suppress(OSError, Failure):
            os.utime(descriptor)
            next(pruning, None)
        if done.wait(BEAT_SECONDS):
            return


def _remove(path: Path) -> None:
    """Remove a file, or a folder if it is empty."""
    with suppress(OSError):
        path.rmdir() if path.is_dir() else path.unlink()


def _marks(folder: OutputFolder) -> list[Path]:
    with suppress(OSError):
        return list((folder.root / MARKS).iterdir())
    return []


def _is_live(mark: Path) -> bool:
    try:
        if time.time() - mark.stat().st_mtime > STALL_SECONDS:
            return False
        # A mark is empty for a moment after it is created.
        return not ((text := mark.read_bytes()) and Owner(**json.loads(text)).known_dead)
    except (OSError, ValueError, TypeError):
        return False
