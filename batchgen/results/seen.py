"""Finds exact duplicates, in 8 bytes for each distinct text."""

from collections.abc import Iterable
from hashlib import blake2b

import numpy as np
from numpy.typing import NDArray


class Seen:
    """A set of texts' hashes, held in sorted arrays, each over twice as long as the next."""

    def __init__(self) -> None:
        self._runs: list[NDArray[np.uint64]] = []

    def add(self, texts: Iterable[str]) -> NDArray[np.bool_]:
        """Add the texts, and return for each whether it was new."""
        digests = b"".join(blake2b(text.encode(), digest_size=8).digest() for text in texts)
        hashes, indices = np.unique(np.frombuffer(digests, np.uint64), return_index=True)
        for run in self._runs:
            new = run[np.minimum(run.searchsorted(hashes), len(run) - 1)] != hashes
            hashes, indices = hashes[new], indices[new]
        first = np.zeros(len(digests) // 8, bool)
        first[indices] = True
        while self._runs and len(self._runs[-1]) <= 2 * len(hashes):
            hashes = np.concatenate([self._runs.pop(), hashes])
            hashes.sort()
        if len(hashes):
            self._runs.append(hashes)
        return first
