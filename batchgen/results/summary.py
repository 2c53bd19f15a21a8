"""Gathers what the report shows, in one pass and in bounded memory."""

import heapq
import re
from collections import Counter, defaultdict
from typing import Any

import numpy as np
import pyarrow as pa

from batchgen.results.seen import Seen
from batchgen.store.rounds import Written

COLUMNS = (
    *("row_index", "sample_index", "completion", "finish_reason", "error", "seconds"),
    *("prompt_tokens", "completion_tokens", "draft_tokens", "accepted_tokens"),
)
SHOWN = {"stop": 20, "length": 5, "loop": 5, "error": 5}
ERROR_KINDS = 100
LOOP_TAIL, LOOP_REPEATS, LOOP_WINDOW = 60, 4, 4096


def ends_in_loop(text: str) -> bool:
    return len(text) > LOOP_TAIL and text[-LOOP_WINDOW:].count(text[-LOOP_TAIL:]) >= LOOP_REPEATS


class Summary:
    def __init__(self) -> None:
        self.reasons: Counter[str] = Counter()
        self.errors: Counter[str] = Counter()
        self.duplicates = self.loops = 0
        # For each quantity, how often each rounded value occurs.
        self.values: dict[str, Counter[float]] = defaultdict(Counter)
        self._chosen: dict[str, list[tuple[float, Written]]] = defaultdict(list)
        self._seen, self._random = Seen(), np.random.default_rng(0)

    def chosen(self, reason: str) -> list[Written]:
        """A uniform random choice of the samples that ended so."""
        return sorted((s for _, s in self._chosen[reason]), key=lambda s: s["row_index"])

    def add(self, part: pa.Table) -> None:
        reasons = part["finish_reason"].to_numpy()
        self.reasons.update(reasons)
        for error in part["error"].drop_null().to_pylist():
            kind = re.sub(r"\b\d+ tokens", "too many tokens", error)[:300]
            self.errors[
                kind if kind in self.errors or len(self.errors) < ERROR_KINDS else "others"
            ] += 1

        texts = part["completion"].to_pylist()
        self.duplicates += int((~self._seen.add(t for t in texts if t is not None)).sum())
        looping = [
            r == "loop" or (r == "length" and ends_in_loop(t))
            for r, t in zip(reasons, texts, strict=True)
        ]
        self.loops += sum(looping)
        self._count(part.filter(reasons != "error"))
        self._choose(part, np.where(looping, "loop", reasons))

    def _count(self, part: pa.Table) -> None:
        prompt, tokens, drafts, accepted, seconds = (
            part[name].to_numpy().astype(float)
            for name in (
                "prompt_tokens",
                "completion_tokens",
                "draft_tokens",
                "accepted_tokens",
                "seconds",
            )
        )
        speeds = tokens[seconds > 0] / seconds[seconds > 0]
        quantities = {
            "prompt": prompt,
            "completion": tokens,
            "speed": 1.02 ** np.round(np.log(speeds[speeds > 0]) / np.log(1.02)),
            "acceptance": np.round(100 * accepted[drafts > 0] / drafts[drafts > 0]),
        }
        for name, values in quantities.items():
            distinct, counts = np.unique(values, return_counts=True)
            self.values[name].update(dict(zip(distinct.tolist(), counts.tolist(), strict=True)))

    def _choose(self, part: pa.Table, kinds: Any) -> None:
        lots = self._random.random(len(part))
        for kind, most in SHOWN.items():
            chosen = self._chosen[kind]
            places = np.flatnonzero(
                (kinds == kind) & (lots < (chosen[-1][0] if len(chosen) == most else 1))
            )
            best = places[np.argsort(lots[places])[:most]]
            chosen += [(lots[place], part.slice(place, 1).to_pylist()[0]) for place in best]
            self._chosen[kind] = heapq.nsmallest(most, chosen, key=lambda pair: pair[0])
