"""What a report learns from reading samples: openings, near-duplicates and the spread of fields."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from batchgen.errors import Refusal
from batchgen.inputs.json_values import as_text
from batchgen.prompts.documents import truncate_middle
from batchgen.results.near_duplicates import UNSPACED, NearDuplicates

MOST_FIELDS, MOST_ITEMS, MOST_BARS, LABEL_CHARACTERS = 40, 32, 12, 60
OPENING_WORDS = 3
# In a script without spaces, two characters count as a word.
OPENING = re.compile(rf"(?:\s*(?:[{UNSPACED}]{{1,2}}|[^\s{UNSPACED}]+)){{1,{OPENING_WORDS}}}")
# Floats tell whole numbers apart up to here.
LARGEST_NUMBER = 2**53
SIMILARITY, SHOWN_SIMILAR, SIMILAR_CHARACTERS = 0.8, 5, 300


class Spread(NamedTuple):
    title: str
    note: str
    bars: Sequence[tuple[str, int]]
    total: int


def opening(text: str) -> str:
    found = OPENING.match(text.lstrip()[:LABEL_CHARACTERS])
    return " ".join(found[0].split()) if found else "(empty)"


def title_of(path: str) -> str:
    return truncate_middle(as_text(path) or "", 2 * LABEL_CHARACTERS)


def repeated(counts: Counter[str]) -> list[tuple[str, int]]:
    return [(label, count) for label, count in counts.most_common(MOST_BARS) if count > 1]


def is_chat(value: Any) -> bool:
    turns = value if isinstance(value, list) else []
    return bool(turns) and all(
        isinstance(turn, dict) and isinstance(turn.get("role"), str) and "content" in turn
        for turn in turns
    )


def leaves(path: str, value: Any) -> Iterator[tuple[str, Any]]:
    """Each plain value with its path. A list also gives its length, and a chat is split by role."""
    if isinstance(value, dict):
        for key, item in value.items():
            yield from leaves(f"{path}.{key}" if path else str(key), item)
    elif is_chat(value):
        yield f"{path} (turns)", len(value)
        for turn in value[:MOST_ITEMS]:
            yield from leaves(f"{path} ({turn['role']})", turn["content"])
            if calls := turn.get("tool_calls"):
                yield from leaves(f"{path} (tool calls)", calls)
    elif isinstance(value, list):
        yield f"{path} (items)", len(value)
        for item in value[:MOST_ITEMS]:
            yield from leaves(f"{path}[]", item)
    else:
        yield path, value


class Field:
    """The values at one path."""

    def __init__(self) -> None:
        self._numbers: list[float] = []
        self._labels: Counter[str] = Counter()  # of all other values
        self._openings: Counter[str] = Counter()
        self._lengths: list[int] = []

    def add(self, value: Any) -> None:
        if type(value) in (int, float) and abs(value) <= LARGEST_NUMBER:
            self._numbers.append(value)
        elif isinstance(value, str):
            text = as_text(value) or ""
            self._lengths.append(len(text))
            self._openings[opening(text)] += 1
            if len(text) <= LABEL_CHARACTERS:
                self._labels[text or "(empty)"] += 1
        else:
            self._labels[(as_text(value) or "null")[:LABEL_CHARACTERS]] += 1

    def spread(self, title: str) -> Spread:
        short = self._labels.total()
        long = sum(length > LABEL_CHARACTERS for length in self._lengths)
        total = len(self._numbers) + short + long
        if long > total / 10:
            note = f"Text, with a median of {np.median(self._lengths):,.0f} characters. "
            bars = repeated(self._openings)
            note += "Its commonest openings:" if bars else "No two open alike."
            return Spread(title, note, bars, total)
        few = len(self._labels) <= MOST_BARS
        bars = self._labels.most_common() if few else repeated(self._labels)
        bars += [("(longer texts)", long)] * bool(long)
        if not self._numbers:
            return Spread(title, f"Different values: {len(self._labels):,}", bars, total)
        low, middle, high = np.percentile(self._numbers, (0, 50, 100))
        note = (
            f"Mean {np.mean(self._numbers):,.4g}, median {middle:,.6g}, {low:,.6g} to {high:,.6g}"
        )
        return Spread(title, note, [*_number_bars(self._numbers), *bars], total)


class Reading:
    """The figures that need a sample's whole answer: a text, or a JSON value."""

    def __init__(self, name: str, are_labels: bool) -> None:
        """`name` is that of an answer that is no object. Labels repeat by design."""
        self._name, self._are_labels = name, are_labels
        self.samples = self.texts = self.similar = 0
        self.openings: Counter[str] = Counter()
        self.similar_texts: list[str] = []
        self.fields: dict[str, Field] = defaultdict(Field)
        self.has_more_fields = False
        # For each variant, the values of each field that is a number or a boolean.
        self.by_variant: dict[int, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
        self._near: NearDuplicates | None = None
        try:
            self._near, self.near_refusal = NearDuplicates(SIMILARITY), ""
        except Refusal as refusal:
            self.near_refusal = str(refusal)

    def add(self, answers: list[tuple[str | None, Any, int]]) -> None:
        """Each is a free text or None, a JSON value or None, and the number of its variant."""
        texts = []
        for text, value, variant in answers:
            path = "" if isinstance(value, dict) else self._name
            found = [] if value is None else list(leaves(path, value))
            self._add_fields(found, variant)
            if text is not None:
                self.openings[opening(text)] += 1
            elif not self._are_labels:
                joined = "\n".join(leaf for _, leaf in found if isinstance(leaf, str))
                text = joined if len(joined) > LABEL_CHARACTERS else None
            texts += [text] if text else []
        self.samples += len(answers)
        self.texts += len(texts)
        if self._near is not None:
            similar = np.flatnonzero(~self._near.add(texts))
            self.similar += len(similar)
            shown = (truncate_middle(as_text(texts[i]) or "", SIMILAR_CHARACTERS) for i in similar)
            self.similar_texts = list(dict.fromkeys([*self.similar_texts, *shown]))[:SHOWN_SIMILAR]

    def _add_fields(self, found: list[tuple[str, Any]], variant: int) -> None:
        for path, leaf in found:
            if path not in self.fields and len(self.fields) == MOST_FIELDS:
                self.has_more_fields = True
                continue
            self.fields[path].add(leaf)
            if isinstance(leaf, int | float) and abs(leaf) <= LARGEST_NUMBER:
                self.by_variant[variant][path].append(leaf)

    def spreads(self) -> list[Spread]:
        return [field.spread(title_of(path)) for path, field in self.fields.items()]


def _number_bars(numbers: list[float]) -> list[tuple[str, int]]:
    counts = Counter(numbers)
    if len(counts) <= MOST_BARS:
        return [(str(number), count) for number, count in sorted(counts.items())]
    low, high = min(counts), max(counts)
    if all(number == int(number) for number in counts):
        width = int(high - low) // MOST_BARS + 1
        heights = np.bincount((np.array(numbers, np.int64) - int(low)) // width)
        starts = range(int(low), int(high) + 1, width)
        labels = [f"{start:,} to {start + width - 1:,}" for start in starts]
    else:
        step = (high - low) / 10
        bins = np.minimum((np.array(numbers) - low) // step, 9).astype(int)
        heights = np.bincount(bins, minlength=10)
        labels = [f"{low + n * step:,.4g} to {low + (n + 1) * step:,.4g}" for n in range(10)]
    return list(zip(labels, heights.tolist(), strict=True))
