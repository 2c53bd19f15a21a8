"""The running requests' state on the device, one fixed row for each slot."""

from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from batchgen.device.buffers import Buffers
from batchgen.device.transfer import ALIGNMENT, upload_together
from batchgen.engine.capacity import Capacity
from batchgen.engine.plan import Admissions, Plan
from batchgen_kernels.step_state import Chosen, Sequences, Work
from batchgen_kernels.verification import SamplingTable

# An admission's 32-bit fields. They are the rows of one tensor, so that one launch writes them.
FIELDS = ("length", "computed", "limit", "prompt_length", "top_k", "temperature", "top_p", "min_p")


class Arrivals(NamedTuple):
    """What is new in a step."""

    pages: Tensor  # [changes, 2 + groups] int64, as in a plan
    slots: Tensor | None  # [admitted] int64


class Slots:
    def __init__(self, capacity: Capacity, buffers: Buffers) -> None:
        def zeros(*shape: int, dtype: torch.dtype = torch.int32) -> Tensor:
            return buffers.zeros(capacity.slots, *shape, dtype=dtype)

        self.device = buffers.device
        # The extra columns let drafts be written after any length without a bounds check.
        self.tokens = buffers.zeros(capacity.slots, capacity.width + capacity.drafts, watch=False)
        places = (capacity.slots, capacity.slot_pages)
        self.page_table = buffers.zeros(capacity.groups.size, *places, watch=False)
        self._fields = buffers.zeros(len(FIELDS), capacity.slots + -capacity.slots % ALIGNMENT)
        fields = dict(zip(FIELDS, self._fields[:, : capacity.slots], strict=True))
        self.length, self.computed = fields["length"], fields["computed"]
        self.limit, self.prompt_length = fields["limit"], fields["prompt_length"]
        self.sequences = Sequences(self.tokens, self.length, self.computed, self.limit)
        self.sampling = SamplingTable(
            key=zeros(dtype=torch.int64),
            temperature=fields["temperature"].view(torch.float32),
            top_k=fields["top_k"],
            top_p=fields["top_p"].view(torch.float32),
            min_p=fields["min_p"].view(torch.float32),
        )
        self.chosen = Chosen(zeros(capacity.drafts, dtype=torch.float32), source=zeros())
        self.work = Work(zeros(), zeros(), zeros(), zeros(), decoding=zeros(dtype=torch.bool))
        self.first, self.fed, self.rows, self.counts, self.decoding = self.work

    def take_in(self, plan: Plan) -> Arrivals:
        """Add a plan's pages and overwrite its admitted slots, with one copy from the host."""
        arrays: dict[str, NDArray[Any]] = {"pages": plan.new_pages.astype(np.int64)}
        if plan.admissions is not None:
            arrays |= self._describe(plan.admissions)
        sent = upload_together(arrays, self.device)
        self.add_pages(sent["pages"])
        if (slots := sent.get("slots")) is not None:
            self._fields.index_copy_(1, slots, sent["fields"])
            self.sampling.key.index_copy_(0, slots, sent["key"])
            self.tokens.view(-1).index_copy_(0, sent["cells"], sent["tokens"])
            self.chosen.confidence.index_fill_(0, slots, 0.0)
        return Arrivals(sent["pages"], slots)

    def add_pages(
        self,
        new_pages: Tensor,  # [changes, 2 + groups] int64, as in a plan
    ) -> None:
        self.page_table[:, new_pages[:, 0], new_pages[:, 1]] = new_pages[:, 2:].T.int()

    def _describe(self, admissions: Admissions) -> dict[str, NDArray[Any]]:
        starts = admissions.length.cumsum() - admissions.length
        shifts = np.repeat(admissions.slots * self.tokens.shape[1] - starts, admissions.length)
        return {
            "slots": admissions.slots,
            "fields": np.stack([getattr(admissions, name).view(np.int32) for name in FIELDS]),
            "key": admissions.key,
            "tokens": admissions.tokens,
            "cells": shifts + np.arange(len(shifts)),
        }
