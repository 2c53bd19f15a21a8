"""Brings safetensors files to a GPU by large sequential reads, through one pinned buffer.

A memory-mapped file is read a few pages at a time, which is many times slower on Lustre and NFS.
The host holds only the buffer, however large the model is.
"""

import json
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from itertools import takewhile
from pathlib import Path
from typing import Any, NamedTuple, Self

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from batchgen.errors import Refusal

BUFFER_BYTES = 2**26
# GPU memory for holding tensors that a file stores before the one that is wanted. Files sort a
# layer's weights by name, so this is a little more than one layer of a 70B model.
READ_AHEAD_BYTES = 2**31
HEADER_LENGTH_BYTES = 8
DTYPES = {
    "BOOL": torch.bool,
    "U8": torch.uint8,
    "I8": torch.int8,
    "U16": torch.uint16,
    "I16": torch.int16,
    "U32": torch.uint32,
    "I32": torch.int32,
    "U64": torch.uint64,
    "I64": torch.int64,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E4M3FNUZ": torch.float8_e4m3fnuz,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E5M2FNUZ": torch.float8_e5m2fnuz,
    "F8_E8M0": torch.float8_e8m0fnu,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F32": torch.float32,
    "F64": torch.float64,
    "C64": torch.complex64,
}


def reads_sequentially(device: torch.device) -> bool:
    """Whether to load through the buffer. A CPU uses the mapped file itself, with no copy."""
    return device.type != "cpu"


class Entry(NamedTuple):
    """A stored tensor, and its range of bytes in the file."""

    path: Path
    start: int
    stop: int
    name: str
    dtype: str
    shape: tuple[int, ...]

    @property
    def size(self) -> int:
        return self.stop - self.start


def open_safetensors(path: Path) -> Any:
    """Open a file with safetensors, which checks the header and that no data is missing."""
    try:
        return safe_open(path, "pt")
    except (OSError, SafetensorError) as error:
        raise _unreadable(path, error) from error


def list_entries(path: Path) -> list[Entry]:
    """List a file's tensors in stored order, parsing the header for the offsets."""
    open_safetensors(path)
    with path.open("rb") as file:
        length = int.from_bytes(file.read(HEADER_LENGTH_BYTES), "little")
        header, base = json.loads(file.read(length)), HEADER_LENGTH_BYTES + length
    header.pop("__metadata__", None)
    entries = []
    for name, record in header.items():
        start, stop = (base + offset for offset in record["data_offsets"])
        entries.append(Entry(path, start, stop, name, record["dtype"], tuple(record["shape"])))
    return sorted(entries)


class SequentialReader:
    """Reads tensors onto a device. Set `temporary` if the caller copies what it keeps."""

    def __init__(self, device: torch.device, temporary: bool = False) -> None:
        on_gpu = device.type == "cuda"
        self._device = device
        self._buffer = torch.empty(BUFFER_BYTES, dtype=torch.uint8, pin_memory=on_gpu)
        # torch keeps a pool of memory for each stream. In the weights' own pool, temporaries would
        # leave holes that the KV cache can't use. Nothing runs on this stream.
        self._pool = torch.cuda.Stream(device) if on_gpu and temporary else None

    def read(self, run: Sequence[Entry]) -> Iterator[tuple[Entry, Tensor]]:
        """Yield each entry with its tensor. They must be consecutive in one file."""
        chunks, chunk = self._chunks(run), self._buffer[:0]
        for entry in run:
            if entry.dtype not in DTYPES:
                raise _unreadable(entry.path, f"{entry.name} is in {entry.dtype}")
            with self._allocating():
                tensor = torch.empty(entry.shape, dtype=DTYPES[entry.dtype], device=self._device)
            unfilled = tensor.view(-1).view(torch.uint8) if entry.size else chunk[:0]
            while len(unfilled):
                chunk = chunk if len(chunk) else next(chunks)
                count = min(len(unfilled), len(chunk))
                # The copy blocks, so the buffer is free for the next read.
                unfilled[:count].copy_(chunk[:count])
                unfilled, chunk = unfilled[count:], chunk[count:]
            yield entry, tensor

    def _allocating(self) -> AbstractContextManager[object]:
        return nullcontext() if self._pool is None else torch.cuda.stream(self._pool)

    def _chunks(self, run: Sequence[Entry]) -> Iterator[Tensor]:
        """The run's bytes, one buffer after another."""
        path, position, stop = run[0].path, run[0].start, run[-1].stop
        try:
            with path.open("rb", buffering=0) as file:
                while position < stop:
                    chunk = self._buffer[: stop - position]
                    if not (count := os.preadv(file.fileno(), [chunk.numpy().data], position)):
                        raise _unreadable(path, "it became shorter while it was read")
                    position += count
                    yield chunk[:count]
        except OSError as error:
            raise _unreadable(path, error) from error


class ReadAhead:
    """Hands out tensors in any order, and reads the files as nearly in theirs as memory allows."""

    def __init__(self, files: Sequence[Path], device: torch.device) -> None:
        self._reader = SequentialReader(device, temporary=True)
        self._entries = {path: list_entries(path) for path in files}
        self._indices = {
            (path, entry.name): index
            for path, entries in self._entries.items()
            for index, entry in enumerate(entries)
        }
        self._unread = {entry for entries in self._entries.values() for entry in entries}
        self._held: dict[Entry, Tensor] = {}
        self._held_bytes = 0

    def get(self, path: Path, name: str) -> Tensor:
        entries, index = self._entries[path], self._indices[path, name]
        wanted = entries[index]
        if wanted not in self._held:
            run = self._run_around(entries, index)
            self._unread.difference_update(run)
            self._held.update(self._reader.read(run))
            self._held_bytes += sum(entry.size for entry in run)
        tensor = self._release(wanted)
        # Evict the oldest tensors, which are the likeliest never to be used (a vision tower's).
        while self._held_bytes > READ_AHEAD_BYTES + BUFFER_BYTES:
            self._release(next(iter(self._held)))
        return tensor

    def _release(self, entry: Entry) -> Tensor:
        self._held_bytes -= entry.size
        return self._held.pop(entry)

    def _run_around(self, entries: list[Entry], index: int) -> list[Entry]:
        """Choose entries to read: unread ones before `index` if all fit, and a buffer from it."""
        room, end = READ_AHEAD_BYTES - self._held_bytes, entries[index].start + BUFFER_BYTES
        first = index
        while first and entries[first - 1] in self._unread:
            first -= 1
            if entries[index].start - entries[first].start > room:
                first = index
                break
        after = (entries[later] for later in range(index + 1, len(entries)))
        ahead = takewhile(lambda entry: entry in self._unread and entry.stop <= end, after)
        return [*entries[first : index + 1], *ahead]


def _unreadable(path: Path, reason: object) -> Refusal:
    return Refusal(f"Can't load the weights in {path}: {reason}")


class Preloaded:
    """Stands in for a safetensors slice, which the loader takes with `[...].to(device, dtype)`."""

    def __init__(self, tensor: Tensor, read_again: Callable[[torch.dtype], Tensor]) -> None:
        self._dtype, self._read_again = tensor.dtype, read_again
        self._tensor: Tensor | None = tensor

    def __getitem__(self, everything: object) -> Self:
        return self

    def to(self, device: object, dtype: torch.dtype | None) -> Tensor:
        """Return the GPU tensor and drop our reference, so that a conversion can free it."""
        tensor, self._tensor = self._tensor, None
        if tensor is None or dtype not in (None, self._dtype):
            # A weight that stays in float32 must not have been rounded.
            return self._read_again(dtype or self._dtype)
        return tensor
