"""The rows that are in the engine, and how many more their history of crashes allows."""

import math
from collections import Counter

from batchgen.job.crashes import Suspicion
from batchgen.job.seat import Step


class Flight:
    def __init__(self) -> None:
        # A few tokens are proof enough to halve a batch, but not to fail a row.
        self.has_generated = False
        self._samples: Counter[int] = Counter()
        self._company: dict[int, int] = {}
        self._completed: set[int] = set()

    def step(self, alone: int | None = None) -> Step:
        """All the rows in flight, or one row that is being worked on outside the engine."""
        rows = list(self._samples) if alone is None else [alone]
        proven = any(row not in rows for row in self._completed)
        return Step(rows, proven or (self.has_generated and len(rows) > 1))

    def board(self, row: int, suspicion: Suspicion | None) -> bool:
        """Count one more sample of this row in, unless it has to wait for others to finish."""
        if row not in self._samples:
            own = suspicion.company if suspicion else math.inf
            if len(self._samples) >= min([own, *self._company.values()]):
                return False
            if suspicion:
                self._company[row] = suspicion.company
        self._samples[row] += 1
        return True

    def land(self, row: int) -> None:
        self._samples[row] -= 1
        if not self._samples[row]:
            self._remove(row)
            # Two are enough for one of them to be another row than a lone suspect.
            if len(self._completed) < 2:
                self._completed.add(row)

    def drop(self, rows: range) -> None:
        for row in [row for row in self._samples if row in rows]:
            self._remove(row)

    def _remove(self, row: int) -> None:
        del self._samples[row]
        self._company.pop(row, None)
