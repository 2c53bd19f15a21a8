"""What the runner and the drafters share: the slots, the step's orders, and how phases run."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from batchgen.device.buffers import Buffers
from batchgen.device.graphs import Graphs, Recorder
from batchgen.device.slots import Slots
from batchgen.device.transfer import upload_into
from batchgen.engine.capacity import Capacity
from batchgen.engine.plan import Plan
from batchgen.model.cache import KVCache
from batchgen_kernels import Kernels
from batchgen_kernels.step_state import Orders

# The rehearsal stays within this many pages of each group, and so within their tokens.
REHEARSAL_PAGES = 4
# A draft model's first pass has room for this many accepted drafts, or one a slot if that is more.
CAUGHT_UP_DRAFTS = 64


def rehearsal_pages(capacity: Capacity) -> int:
    return min(capacity.pages, 1 + REHEARSAL_PAGES * capacity.groups.size)


class Stage:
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
        self.orders = Orders(self._orders[4:], drafts, reach, pass_slots, pass_tokens)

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
