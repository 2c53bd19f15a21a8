"""The running requests' state on the device, one fixed row for each slot."""

import numpy as np
import torch
from torch import Tensor

from batchgen.device.buffers import Buffers
from batchgen.device.transfer import upload
from batchgen.engine.capacity import Capacity
from batchgen.engine.plan import Admissions
from batchgen_kernels.acceptance import Sequences
from batchgen_kernels.verification import SamplingTable


class Slots:
    def __init__(self, capacity: Capacity, buffers: Buffers) -> None:
        def zeros(*shape: int, dtype: torch.dtype = torch.int32) -> Tensor:
            return buffers.zeros(capacity.slots, *shape, dtype=dtype)

        self.device = buffers.device
        # The extra columns let drafts be written after any length without a bounds check.
        self.tokens = buffers.zeros(capacity.slots, capacity.width + capacity.drafts, watch=False)
        self.length = zeros()
        self.computed = zeros()
        self.limit = zeros()
        self.prompt_length = zeros()
        places = (capacity.slots, capacity.slot_pages)
        self.page_table = buffers.zeros(capacity.groups.size, *places, watch=False)
        # Each draft's chance of being accepted along with those before it; 0 for no draft.
        self.confidence = zeros(capacity.drafts, dtype=torch.float32)
        self.source = zeros()
        # This step's first fed position, fed tokens, logit rows and new tokens.
        self.first, self.fed, self.rows, self.counts = zeros(), zeros(), zeros(), zeros()
        self.decoding = zeros(dtype=torch.bool)  # got a token in this step, and wants more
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
        cells = upload(shifts + np.arange(len(shifts)), self.device)
        self.tokens.view(-1).index_copy_(0, cells, upload(admissions.tokens, self.device))
        return slots

    def add_pages(
        self,
        new_pages: Tensor,  # [changes, 2 + groups] int64, as in a plan
    ) -> None:
        cells = new_pages[:, 0] * self.page_table.shape[2] + new_pages[:, 1]
        self.page_table.flatten(1).index_copy_(1, cells, new_pages[:, 2:].T.int())
