"""Reads a job's samples a few at a time, and finds exact duplicates."""

from collections.abc import Iterable, Iterator
from hashlib import blake2b

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from batchgen.store.folder import OutputFolder
from batchgen.store.manifest import Manifest
from batchgen.store.parts import iter_part


def read_samples(
    folder: OutputFolder, manifest: Manifest, columns: Iterable[str]
) -> Iterator[pa.Table]:
    """These columns of all parts so far, in order, as tables of a bounded size."""
    names = list(dict.fromkeys(columns))
    for chunk in sorted(folder.parts().intersection(range(manifest.chunks))):
        for batch in iter_part(folder.part(chunk), names, manifest.identity):
            yield pa.Table.from_batches([batch])


class Seen:
    """A set of texts' hashes, held in sorted arrays, each over twice as long as the next."""

    def __init__(self) -> None:
        self._runs: list[NDArray[np.uint64]] = []

    def add(self, texts: Iterable[str]) -> NDArray[np.bool_]:
        """Add the texts, and return for each whether it was new."""
        digests = b"".join(blake2b(text.encode(), digest_size=8).digest() for text in texts)
        return self.add_hashes(np.frombuffer(digests, np.uint64))

    def add_hashes(self, given: NDArray[np.uint64]) -> NDArray[np.bool_]:
        hashes, indices = np.unique(given, return_index=True)
        for run in self._runs:
            new = run[np.minimum(run.searchsorted(hashes), len(run) - 1)] != hashes
            hashes, indices = hashes[new], indices[new]
        first = np.zeros(len(given), bool)
        first[indices] = True
        while self._runs and len(self._runs[-1]) <= 2 * len(hashes):
            hashes = np.concatenate([self._runs.pop(), hashes])
            hashes.sort()
        if len(hashes):
            self._runs.append(hashes)
        return first
