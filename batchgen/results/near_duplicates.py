"""Finds near-duplicate texts by MinHash, keeping only a few hashes of each.

Similarity is the Jaccard index of two texts' shingles. A signature is cut into bands, and texts
that agree in a whole band count as similar.
"""

import math
import re
from collections.abc import Iterable
from itertools import islice

import numpy as np
from numpy.typing import NDArray

from batchgen.inputs.json_values import SURROGATE
from batchgen.packages import require
from batchgen.results.samples import Seen

SHINGLE_WORDS, MOST_BANDS, MOST_PERMUTATIONS, BATCH_TEXTS = 3, 16, 512, 1024
# Thai, Lao, Tibetan, Burmese, Khmer, Japanese and Chinese put no spaces between words.
UNSPACED = "\u0e00-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\uf900-\ufaff\U00020000-\U0003ffff"
# Each of their characters counts as a word, and so does each punctuation mark.
WORD = re.compile(rf"[^\W{UNSPACED}]+|\S")


class NearDuplicates:
    """A text at `threshold` from an earlier one is found half the time, a closer one more often."""

    def __init__(self, threshold: float) -> None:
        require("rensa")
        self.bands, self._width = _choose_bands(threshold)
        self._seen = [Seen() for _ in range(self.bands)]
        # Odd multipliers, which fold a band's values into one 64-bit hash.
        self._weights = np.random.PCG64(0).random_raw(self._width) | np.uint64(1)

    def add(self, texts: Iterable[str]) -> NDArray[np.bool_]:
        """Add the texts, and return for each whether it is unlike all that came before it."""
        from rensa import RMinHash

        remaining, found = iter(texts), [np.zeros(0, bool)]
        while batch := list(islice(remaining, BATCH_TEXTS)):
            signatures = RMinHash.digests_from_token_sets(
                map(_shingles, batch), self.bands * self._width, 0
            )
            values = np.array(signatures, np.uint64).reshape(len(batch), self.bands, self._width)
            hashes = (values @ self._weights).T
            found.append(np.all(list(map(Seen.add_hashes, self._seen, hashes)), axis=0))
        return np.concatenate(found)


def _shingles(text: str) -> list[str]:
    words = WORD.findall(SURROGATE.sub("\ufffd", text.casefold()))
    runs = zip(*(words[start:] for start in range(SHINGLE_WORDS)), strict=False)
    return list(map(" ".join, runs)) or [" ".join(words)]


def _choose_bands(threshold: float) -> tuple[int, int]:
    """The number of bands and their width: the widest that give even odds at the threshold."""
    for width in range(MOST_PERMUTATIONS, 0, -1):
        agrees = min(threshold, 0.999) ** width
        bands = max(1, round(math.log(0.5) / math.log1p(-agrees)))
        if bands <= MOST_BANDS and bands * width <= MOST_PERMUTATIONS:
            break
    return bands, width
