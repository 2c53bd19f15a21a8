"""The running requests' state on the device, one fixed row for each slot."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from batchgen.config import Capacity
from batchgen.device.transfer import upload
from batchgen.engine.plan import Admissions
from batchgen_kernels.acceptance import Sequences
from batchgen_kernels.verification import SamplingTable


class Slots:
    def __init__(self, capacity: Capacity, device: torch.device) -> None:
        def zeros(*shape: int, dtype: torch.dtype = torch.int32) -> Tensor:
            return torch.zeros((capacity.slots, *shape), dtype=dtype, device=device)

        self.device = device
        # The extra columns let drafts be written after any length without a bounds check.
        self.tokens = zeros(capacity.width + capacity.drafts)
        self.length = zeros()
        self.computed = zeros()
        self.limit = zeros()
        self.prompt_length = zeros()
        self.page_table = zeros(capacity.slot_pages)
        # Each draft's chance of being accepted along with those before it; 0 for no draft.
        self.confidence = zeros(capacity.drafts, dtype=torch.float32)
        self.sampling = SamplingTable(
            key=zeros(dtype=torch.int64),
            temperature=zeros(dtype=torch.float32),
            top_k=zeros(),
            top_p=zeros(dtype=torch.float32),
            min_p=zeros(dtype=torch.float32),
        )

    @property
    def sequences(self) -> Sequences:
        return Sequences(self.tokens, self.length, self.computed, self.limit)

    def admit(self, admissions: Admissions) -> Tensor:
        """Overwrite the admitted slots, and return their numbers."""
        slots = upload(admissions.slots, self.device)
        columns = self.sampling._asdict() | {
            "length": self.length,
            "computed": self.computed,
            "limit": self.limit,
            "prompt_length": self.prompt_length,
        }
        for name, column in columns.items():
            column.index_copy_(0, slots, upload(getattr(admissions, name), self.device))
        self.confidence.index_fill_(0, slots, 0.0)

        starts = admissions.length.cumsum() - admissions.length
        shifts = np.repeat(admissions.slots * self.tokens.shape[1] - starts, admissions.length)
        self._scatter(self.tokens, shifts + np.arange(len(shifts)), admissions.tokens)
        return slots

    def add_pages(self, new_pages: NDArray[np.int32]) -> None:
        slots, places, pages = new_pages.T
        cells = slots.astype(np.int64) * self.page_table.shape[1] + places
        self._scatter(self.page_table, cells, pages.copy())

    def _scatter(self, table: Tensor, cells: NDArray[np.int64], values: NDArray[np.int32]) -> None:
        table.view(-1).index_copy_(0, upload(cells, self.device), upload(values, self.device))
