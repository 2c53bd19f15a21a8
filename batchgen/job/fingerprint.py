"""Hashes that recognise a file's content wherever it is copied, without reading all of it."""

import hashlib
from collections.abc import Iterable
from pathlib import Path

BLOCK_BYTES = 16384
BLOCKS = 64


def fingerprint(path: Path, tail_bytes: int = BLOCK_BYTES) -> str:
    """Hash the size, evenly spaced blocks, and the last `tail_bytes`. Small files count whole."""
    size = path.stat().st_size
    hasher = hashlib.blake2b(str(size).encode(), digest_size=16)
    with path.open("rb") as file:
        for start in range(0, size, max(BLOCK_BYTES, -(-size // BLOCKS))):
            file.seek(start)
            hasher.update(file.read(BLOCK_BYTES))
        file.seek(max(size - tail_bytes, 0))
        hasher.update(file.read())
    return hasher.hexdigest()


def fingerprint_all(paths: Iterable[Path], tail_bytes: int = BLOCK_BYTES) -> str:
    joined = "".join(fingerprint(path, tail_bytes) for path in paths)
    return hashlib.blake2b(joined.encode(), digest_size=16).hexdigest()
