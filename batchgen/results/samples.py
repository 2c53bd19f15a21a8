"""Reads a job's samples and their prompts, a part at a time, and finds exact duplicates."""

from collections.abc import Iterable, Iterator
from hashlib import blake2b

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from batchgen.prompts.builder import PromptBuilder
from batchgen.prompts.chats import Chat
from batchgen.store.columns import kept_names
from batchgen.store.folder import OutputFolder
from batchgen.store.manifest import Manifest
from batchgen.store.parts import read_part
from batchgen.store.rounds import Written


def read_parts(
    folder: OutputFolder, manifest: Manifest, columns: Iterable[str]
) -> Iterator[pa.Table]:
    names = list(dict.fromkeys(columns))
    for chunk in sorted(folder.parts().intersection(range(manifest.chunks))):
        yield read_part(folder.part(chunk), names)


class Prompts:
    """Rebuilds a sample's chat from the input columns that its part kept, as the job built it."""

    def __init__(self, manifest: Manifest) -> None:
        self._builder = PromptBuilder(manifest.recipe)
        kept = kept_names(manifest.schema, manifest.recipe)
        self._names = {name: kept[name] for name in self._builder.columns if name in kept}
        self._cut = manifest.recipe.truncate_documents
        self.missing = [name for name in self._builder.columns if name not in kept]
        self.columns = ["row_index", *self._names.values(), *["cut_characters"] * self._cut]

    def chat(self, sample: Written) -> Chat:
        cells = {name: sample[kept] for name, kept in self._names.items()}
        cut = sample["cut_characters"] if self._cut else 0
        return self._builder.conversation(sample["row_index"], cells, cut).messages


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
