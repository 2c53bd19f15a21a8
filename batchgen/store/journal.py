"""A chunk's journal: an append-only file of lines, each a CRC-32 in hex, a space and JSON.

The first line names the owner. Each save appends a line of changed samples, if there are any, and
then a short line of totals, so that other workers can read the chunk's state from the tail alone.
"""

import json
import os
import socket
import zlib
from base64 import b64decode, b64encode
from collections.abc import Iterator
from dataclasses import asdict, dataclass, fields
from functools import cache
from pathlib import Path
from typing import Any, BinaryIO, Self

import numpy as np
import psutil

from batchgen.engine.request import Sample
from batchgen.store.folder import RoundFolder, sync, unless_gone
from batchgen.store.identity import random_id
from batchgen.store.parts import Totals

TAIL_BYTES = 1024
# A sample's lists. A save holds only the new items of those with one for each token, and the
# prompt's only if they have changed.
PER_TOKEN = ("tokens", "logprobs", "top_token_ids", "top_logprobs")
OF_PROMPT = ("prompt_token_ids", "prompt_logprobs")
# These have K numbers a token, which are saved several times faster as base64 than as JSON.
PACKED = {"top_token_ids": "<i4", "top_logprobs": "<f4"}
STATISTICS = [field.name for field in fields(Sample) if field.name not in PER_TOKEN + OF_PROMPT]


@cache
def _pid_space() -> str:
    """The scope in which a process id means one process: this boot and this PID namespace."""
    if not psutil.LINUX:
        return f"{socket.gethostname()} {psutil.boot_time()}"
    boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return f"{boot} {Path('/proc/self/ns/pid').readlink()}"


@dataclass(frozen=True)
class Owner:
    """Identifies a process, so that another on the same machine can tell that it has died."""

    host: str
    pid_space: str
    pid: int

    @classmethod
    def this_process(cls) -> Self:
        return cls(socket.gethostname(), _pid_space(), os.getpid())

    @property
    def known_dead(self) -> bool:
        """Whether the process has ended. False if it is on another host or PID namespace."""
        if self.pid_space != _pid_space():
            return False
        try:
            return psutil.Process(self.pid).status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True
        except psutil.AccessDenied:
            return False


class Journal:
    """Writes one attempt at a chunk. Samples are numbered within the chunk.

    A rollout's calls are saved as samples with negative numbers.
    """

    def __init__(self, folder: RoundFolder, chunk: int, attempt: int) -> None:
        self.chunk = chunk
        self._folder = folder
        self._path = folder.journal(chunk, attempt)
        self._next_attempt = folder.journal(chunk, attempt + 1)
        self._saved_tokens: dict[int, int] = {}
        self._saved_keys: dict[int, int] = {}
        self._saved_prompts: dict[int, int] = {}  # the items in its OF_PROMPT lists, if any
        self._first_line, self._size = b"", 0

    def begin(self, owner: Owner, inherited: dict[int, Sample], totals: Totals) -> bool:
        """Create the file with a copy of the inherited samples. False if another worker won."""
        self._first_line = _line({"owner": asdict(owner), "id": random_id()})
        content = self._first_line + self._record(inherited, totals, False)
        self._size = len(content)
        return self._folder.publish(self.chunk, self._path, lambda file: file.write(content))

    def append(self, changed: dict[int, Sample], totals: Totals, release: bool = False) -> bool:
        """Save the changed samples. False if another worker took over or finished the chunk."""
        if self._next_attempt.exists():
            return False
        # Mode "a" would recreate a deleted journal without its first lines.
        with unless_gone(), self._path.open("r+b") as file:
            # If the folder was swapped for a copy, this may be another worker's journal, or ours
            # without its last saves. Tokens appended to either would be spliced.
            first_line = file.read(len(self._first_line))
            if first_line != self._first_line or file.seek(0, os.SEEK_END) != self._size:
                return False
            self._size += file.write(self._record(changed, totals, release))
            sync(file)
            return True
        return False

    def _record(self, changed: dict[int, Sample], totals: Totals, release: bool) -> bytes:
        entries = [self._entry(number, sample) for number, sample in changed.items()]
        tokens = sum(self._saved_tokens.values())
        totals_line = _line({"totals": totals.to_record(), "tokens": tokens, "released": release})
        return _line({"samples": entries}) + totals_line if entries else totals_line

    def _entry(self, number: int, sample: Sample) -> dict[str, Any]:
        # A sample with a new key has started again, from another prompt.
        goes_on = self._saved_keys.get(number) == sample.key
        kept = min(self._saved_tokens[number], len(sample.tokens)) if goes_on else 0
        entry: dict[str, Any] = {"number": number, "kept": kept, "tokens": []}
        for name in PER_TOKEN:
            if new := getattr(sample, name)[kept:]:
                packed = name in PACKED
                entry[name] = (
                    b64encode(np.array(new, PACKED[name]).data).decode() if packed else new
                )
        entry |= {name: value for name in STATISTICS if (value := getattr(sample, name))}
        size = len(sample.prompt_token_ids) + len(sample.prompt_logprobs)
        if size != self._saved_prompts.get(number, 0) or (size and not goes_on):
            entry |= {name: getattr(sample, name) for name in OF_PROMPT}
            self._saved_prompts[number] = size
        self._saved_tokens[number], self._saved_keys[number] = len(sample.tokens), sample.key
        return entry


@dataclass(frozen=True)
class JournalSummary:
    """What a journal's first and last lines say. A damaged line leaves its fields empty."""

    size: int
    owner: Owner | None
    totals: Totals | None
    tokens: int  # of all its samples, finished or not
    released: bool


def peek(path: Path) -> JournalSummary | None:
    """Summarize a journal without reading all of it. None if the journal is gone."""
    # Opening the file makes NFS fetch its size afresh, which a stat alone does not.
    with unless_gone(), path.open("rb") as file:
        return _summarize(file)
    return None


def _summarize(file: BinaryIO) -> JournalSummary:
    head = _parse(file.readline(TAIL_BYTES)) or {}
    size = file.seek(0, os.SEEK_END)
    file.seek(max(size - TAIL_BYTES, 0))
    lines = file.read().splitlines(keepends=True)
    totals_line = (_parse(lines[-1]) if lines else None) or {}
    return JournalSummary(
        size=size,
        owner=Owner(**head["owner"]) if "owner" in head else None,
        totals=Totals(**totals_line["totals"]) if "totals" in totals_line else None,
        tokens=totals_line.get("tokens", 0),
        released=totals_line.get("released", False),
    )


def replay(folder: RoundFolder, chunk: int, attempts: list[int]) -> dict[int, Sample]:
    """Rebuild the samples from the newest attempt whose opening copy of them is intact.

    Attempts are never merged: two can diverge, and a splice would be text that no model wrote.
    """
    for attempt in attempts:
        samples: dict[int, Sample] = {}
        whole = False
        for record in _records(folder.journal(chunk, attempt)):
            whole |= "totals" in record
            for entry in record.get("samples", ()):
                number, kept = entry.pop("number"), entry.pop("kept")
                before = samples.get(number) or Sample()
                lists = {name: getattr(before, name) for name in PER_TOKEN + OF_PROMPT}
                for name in entry.keys() & PACKED:
                    numbers = np.frombuffer(b64decode(entry[name]), PACKED[name])
                    entry[name] = numbers.reshape(len(entry["tokens"]), -1).tolist()
                for name in PER_TOKEN:
                    lists[name][kept:] = entry.pop(name, [])
                samples[number] = Sample(**lists | entry)
        if whole:
            return samples
    return {}


def _records(path: Path) -> Iterator[dict[str, Any]]:
    """Yield the records before the first damaged line, since later ones depend on that line."""
    with unless_gone(), path.open("rb") as file:
        for line in file:
            if (record := _parse(line)) is None:
                return
            yield record


def _line(record: dict[str, Any]) -> bytes:
    payload = json.dumps(record, separators=(",", ":")).encode()
    return b"%08x %s\n" % (zlib.crc32(payload), payload)


def _parse(line: bytes) -> dict[str, Any] | None:
    payload = line[9:-1]
    if payload and line == b"%08x %s\n" % (zlib.crc32(payload), payload):
        return json.loads(payload)
    return None
