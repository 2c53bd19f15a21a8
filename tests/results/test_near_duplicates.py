"""MinHash against the exact Jaccard index."""

import random

import numpy as np
import pytest

from batchgen.results.near_duplicates import NearDuplicates

ENGLISH = [f"w{number}" for number in range(5000)], " "
CHINESE = [chr(0x4E00 + number) for number in range(5000)], ""


def edited_pairs(vocabulary, length, count=600):
    """Pairs of lists of words, and the exact similarity of their runs of three."""
    rng = random.Random(0)
    for _ in range(count):
        first, share = rng.choices(vocabulary, k=length), rng.random() ** 2 * 0.3
        second = [rng.choice(vocabulary) if rng.random() < share else word for word in first]
        a, b = ({tuple(words[i : i + 3]) for i in range(length - 2)} for words in (first, second))
        yield first, second, len(a & b) / len(a | b)


@pytest.mark.parametrize(
    ("language", "length", "threshold"),
    [(ENGLISH, 200, 0.8), (ENGLISH, 30, 0.7), (ENGLISH, 200, 0.5), (CHINESE, 200, 0.8)],
)
def test_texts_above_the_threshold_are_found_and_those_below_are_kept(language, length, threshold):
    vocabulary, space = language
    first, second, exact = zip(*edited_pairs(vocabulary, length), strict=True)
    index, above = NearDuplicates(threshold), np.array(exact) - threshold
    assert index.add(map(space.join, first)).all()
    found = ~index.add(map(space.join, second))
    # The lower the threshold, the wider the range in which chance decides.
    assert found[above > 0.1].mean() > 0.95 and found[above < -0.6 * (1 - threshold)].mean() < 0.05
    assert 0.3 < found[abs(above) < 0.04].mean() < 0.7


def test_the_result_does_not_depend_on_batching():
    texts = [" ".join(words) for pair in edited_pairs(ENGLISH[0], 40) for words in pair[:2]]
    index = NearDuplicates(0.8)
    batched = [new for start in range(0, 1200, 7) for new in index.add(texts[start : start + 7])]
    assert NearDuplicates(0.8).add(texts).tolist() == batched and index.add([]).tolist() == []


@pytest.mark.parametrize("threshold", [0.5, 1])
def test_short_texts_differ_unless_only_in_case_and_spacing(threshold):
    texts = ["Yes", "No", " yes\n", "?", "!", "", "A b", "a  B", "\ud800"]
    assert NearDuplicates(threshold).add(texts).tolist() == [1, 1, 0, 1, 1, 1, 1, 0, 1]
