"""The device state that the runner and the drafters share."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from batchgen.device.graphs import Graphs, Recorder
from batchgen.device.transfer import ALIGNMENT, upload_into, upload_together
from batchgen.engine.capacity import Capacity
from batchgen.engine.plan import Admissions, Plan
from batchgen.model.cache import KVCache
from batchgen_kernels import Kernels
from batchgen_kernels.sampling import SamplingTable
from batchgen_kernels.step_state import Chosen, Sequences, StepPlan, Work

# An admission's 32-bit fields. They are the rows of one tensor, so that one launch writes them.
FIELDS = ("length", "computed", "limit", "prompt_length", "top_k", "temperature", "top_p", "min_p")

# The rehearsal stays within this many pages of each group, and so within their tokens.
REHEARSAL_PAGES = 4
# A draft model's first pass has room for this many accepted drafts, or one a slot if that is more.
CAUGHT_UP_DRAFTS = 64


class Buffers:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        # What a graph's replay is compared on: all that the rehearsal can change.
        self.watched: list[Tensor] = []
        self._all: list[Tensor] = []

    def zeros(self, *shape: int, dtype: torch.dtype = torch.int32, watch: bool = True) -> Tensor:
        """A large tensor should go unwatched, with the part that matters added to `watched`."""
        self._all.append(torch.zeros(shape, dtype=dtype, device=self.device))
        if watch:
            self.watched.append(self._all[-1])
        return self._all[-1]

    def clear(self) -> None:
        for tensor in self._all:
            tensor.zero_()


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


def rehearsal_pages(capacity: Capacity) -> int:
    return min(capacity.pages, 1 + REHEARSAL_PAGES * capacity.groups.size)


class StepContext:
    """With `overlap`, the host plans a step ahead, and batches are padded to the plan's bounds."""

    def __init__(
        self,
        capacity: Capacity,
        kernels: Kernels,
        device: torch.device,
        overlap: bool,
        recorder: Recorder | None = None,
    ) -> None:
        self.capacity, self.kernels, self.device = capacity, kernels, device
        self.overlap = overlap
        self.buffers = Buffers(device)
        self.graphs = Graphs(self.buffers.watched, recorder)
        self.slots = Slots(capacity, self.buffers)
        self.buffers.watched.append(self.slots.tokens[:, : REHEARSAL_PAGES * capacity.page_size])
        # The rehearsal pads its few tokens to each size in turn.
        self.least_size = 0
        self._orders = self.buffers.zeros(4 + capacity.slots)
        drafts, reach, pass_slots, pass_tokens = self._orders[:4]
        self.orders = StepPlan(self._orders[4:], drafts, reach, pass_slots, pass_tokens)

    def post(self, plan: Plan) -> None:
        numbers = [plan.drafts, plan.reach, plan.passes.slots, self.first_pass_tokens(plan)]
        upload_into(self._orders, np.concatenate([numbers, plan.feed], dtype=np.int32))

    def first_pass_tokens(self, plan: Plan) -> int:
        """The most that a draft model reads in this step. What is left joins its backlog."""
        own = plan.tokens - max(plan.drafts - max(plan.sampling_slots, CAUGHT_UP_DRAFTS), 0)
        # A prompt that ends gives a token too. At most one prompt is left from an earlier step.
        own += len(plan.admissions.slots) + 1 if plan.admissions else int(plan.feed.max() > 1)
        if plan.passes.slots < plan.sampling_slots:
            own = min(own, plan.passes.slots * (plan.reach + 1))
        return min(plan.passes.backlog + own, self.capacity.step_tokens)

    def size(self, count: int, most: int) -> int:
        """What a count of tokens or rows, which is never above `most`, is padded to."""
        return int(self.capacity.padded(min(max(count, self.least_size, 1), most)))

    def run(self, phase: Callable[..., None], *sizes: int) -> None:
        self.graphs.run(phase, *sizes)

    def token_buffers(self, widths: Sequence[int], dtype: torch.dtype) -> list[Tensor]:
        """For what one phase computes for each fed token, and a later one reads."""
        capacity, buffers = self.capacity, self.buffers
        made = [buffers.zeros(capacity.step_tokens, w, dtype=dtype, watch=False) for w in widths]
        buffers.watched += [buffer[: max(capacity.size_classes, default=0)] for buffer in made]
        return made

    def watch(self, cache: KVCache) -> None:
        pages = slice(1, rehearsal_pages(self.capacity))
        self.buffers.watched += [tensor[pages] for tensor in cache.tensors]
