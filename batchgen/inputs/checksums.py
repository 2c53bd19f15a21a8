"""Checksums of a Parquet input's blocks, and a file that returns only bytes that match them."""

import base64
import hashlib
import io
import os
from collections.abc import Callable, Iterable
from pathlib import Path

BLOCK_BYTES = 2**20
DIGITS = 8  # of base64, for each block
CACHED_BLOCKS = 8


def checksums_of(descriptor: int, size: int) -> str:
    """The checksums, joined, of the blocks that hold a file's first `size` bytes."""
    starts = range(0, min(size, os.fstat(descriptor).st_size), BLOCK_BYTES)
    return "".join(_checksum(_read(descriptor, start, start + BLOCK_BYTES)) for start in starts)


def _read(descriptor: int, start: int, stop: int) -> bytes:
    pieces = []
    while start < stop and (piece := os.pread(descriptor, stop - start, start)):
        pieces.append(piece)
        start += len(piece)
    return b"".join(pieces)


def _checksum(block: bytes) -> str:
    return base64.b64encode(hashlib.sha256(block).digest()).decode()[:DIGITS]


class CheckedFile(io.RawIOBase):
    """Reads whole blocks, and raises `changed()` for one that is not as it was.

    Where there are no checksums, it raises if the file has been written since it was opened,
    unless it is `trusted`.
    """

    def __init__(
        self, path: Path, checksums: str, changed: Callable[[], Exception], trusted: bool = False
    ) -> None:
        self._checksums, self._changed, self._trusted = checksums, changed, trusted
        self._file = io.FileIO(path)
        self.stat = os.fstat(self._file.fileno())
        self._position = 0
        self._cached: dict[int, bytes] = {}  # the most recently used last

    @property
    def checked_blocks(self) -> int:
        return len(self._checksums) // DIGITS

    def check(self, blocks: Iterable[int]) -> None:
        for number in blocks:
            self._read_block(number)

    def fileno(self) -> int:
        return self._file.fileno()

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self.stat.st_size)[whence]
        return self._position

    def read(self, size: int = -1) -> bytes:
        start, end = self._position, self.stat.st_size
        stop = end if size < 0 else min(start + size, end)
        if stop <= start:
            return b""
        self._position = stop
        if start >= self.checked_blocks * BLOCK_BYTES:
            return self._read_unchecked(start, stop)
        pieces = []
        for number in range(start // BLOCK_BYTES, -(-stop // BLOCK_BYTES)):
            first = number * BLOCK_BYTES
            pieces.append(memoryview(self._block(number))[max(start - first, 0) : stop - first])
        return b"".join(pieces)

    def close(self) -> None:
        # This also runs when an object whose file could not be opened is dropped.
        if hasattr(self, "_file"):
            self._file.close()
        super().close()

    def _block(self, number: int) -> bytes:
        self._cached[number] = block = self._cached.pop(number, None) or self._read_block(number)
        if len(self._cached) > CACHED_BLOCKS:
            del self._cached[next(iter(self._cached))]
        return block

    def _read_block(self, number: int) -> bytes:
        start = number * BLOCK_BYTES
        if number >= self.checked_blocks:
            return self._read_unchecked(start, start + BLOCK_BYTES)
        block = _read(self.fileno(), start, start + BLOCK_BYTES)
        if _checksum(block) != self._checksums[number * DIGITS : (number + 1) * DIGITS]:
            raise self._changed()
        return block

    def _read_unchecked(self, start: int, stop: int) -> bytes:
        data, now = _read(self.fileno(), start, stop), os.fstat(self.fileno())
        touched = now.st_mtime_ns != self.stat.st_mtime_ns and not self._trusted
        if touched or now.st_size != self.stat.st_size:
            raise self._changed()
        return data
