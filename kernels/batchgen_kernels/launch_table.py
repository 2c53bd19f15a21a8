"""Records which of its candidate configs each tuned kernel is launched with."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, TypeVar

import torch

if TYPE_CHECKING:
    from batchgen_kernels.chips import Chip

Config = TypeVar("Config")


class LaunchTable:
    """Maps each case to a config. A case is a readable name for a kernel and its shapes.

    Without a `chip`, the candidates are those for the device that the tensors are on.
    """

    def __init__(self, chip: "Chip | None" = None) -> None:
        self._chip = chip
        # Both are keyed by case. A config is stored as its `repr`, so a cached choice that is no
        # longer a candidate is ignored.
        self.chosen: dict[str, str] = {}
        self.offered: dict[str, list[str]] = {}
        self.summary: dict[str, str] = {}  # a readable account of the tuning

    def chip(self, device: torch.device) -> "Chip":
        from batchgen_kernels.chips import chip_for

        return self._chip or chip_for(device)

    def pick(self, case: str, candidates: Sequence[Config]) -> Config:
        """Return the tuned candidate, or else the first. A case's candidates must never change."""
        if case not in self.offered:
            self.offered[case] = list(map(repr, candidates))
        names, chosen = self.offered[case], self.chosen.get(case)
        return candidates[names.index(chosen) if chosen in names else 0]
