"""Which of its candidate configs each hot kernel is launched with."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, TypeVar

import torch

if TYPE_CHECKING:
    from batchgen_kernels.chips import Chip

Config = TypeVar("Config")


class LaunchTable:
    """A case is a kernel with the shapes that decide its best config, named for people to read.

    Without a `chip`, the kernels are launched for the device of their tensors.
    """

    def __init__(self, chip: "Chip | None" = None) -> None:
        self._chip = chip
        # By case. A config is held as its `repr`, so a stored choice that is no longer a
        # candidate just doesn't match.
        self.chosen: dict[str, str] = {}
        self.offered: dict[str, list[str]] = {}
        self.summary: dict[str, str] = {}  # of the tuning, for people to read

    def chip(self, device: torch.device) -> "Chip":
        from batchgen_kernels.chips import chip_for

        return self._chip or chip_for(device)

    def pick(self, case: str, candidates: Sequence[Config]) -> Config:
        """The chosen candidate, or else the first. A case must always have the same ones."""
        if case not in self.offered:
            self.offered[case] = list(map(repr, candidates))
        names, chosen = self.offered[case], self.chosen.get(case)
        return candidates[names.index(chosen) if chosen in names else 0]
