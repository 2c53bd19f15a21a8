"""The device state that the runner and the drafters share."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from batchgen.device.backend import EMULATED
from batchgen.device.graphs import Graphs, Recorder, gpu_recorder
from batchgen.device.transfer import ALIGNMENT, upload_into, upload_together
from batchgen.engine.capacity import Capacity
from batchgen.engine.plan import Admissions, Passes, Plan
from batchgen.model.cache import KVCache
from batchgen_kernels import Kernels
from batchgen_kernels.attention import PageScores
from batchgen_kernels.sampling import SamplingTable
from batchgen_kernels.step_state import Chosen, Sequences, StepPlan, Work

# An admission's 32-bit fields. They are the rows of one tensor, so that one launch writes them.
FIELDS = ("length", "computed", "limit", "prompt_length", "top_k", "temperature", "top_p", "min_p")

# The warm-up's requests fit in this many pages of each group.
WARM_UP_PAGES = 4
WARM_UP_SLOTS = 2


class Buffers:
    """The tensors that outlive a phase of a step. A graph reads and writes them in place."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        # A graph's check compares these between its replay and the eager phase.
        self.watched: list[Tensor] = []
        self._all: list[Tensor] = []

    def zeros(self, *shape: int, dtype: torch.dtype = torch.int32, watch: bool = True) -> Tensor:
        """A new buffer. Checks copy what they watch, so watch only a slice of a large one."""
        self._all.append(torch.zeros(shape, dtype=dtype, device=self.device))
        if watch:
            self.watched.append(self._all[-1])
        return self._all[-1]

    def clear(self) -> None:
        for tensor in self._all:
            tensor.zero_()


class Arrivals(NamedTuple):
    """The pages and the slots that a step has newly given out."""

    pages: Tensor  # [changes, 2 + groups] int64, as `Plan.new_pages`
    slots: Tensor | None  # [admitted] int64


class Slots:
    """The running requests' state, at a fixed index each: like vLLM's persistent batch."""

    def __init__(self, capacity: Capacity, buffers: Buffers) -> None:
        def zeros(*shape: int, dtype: torch.dtype = torch.int32) -> Tensor:
            return buffers.zeros(capacity.slots, *shape, dtype=dtype)

        self.device = buffers.device
        # The extra columns let drafts be written after any length without a bounds check.
        self.tokens = buffers.zeros(capacity.slots, capacity.width + capacity.drafts, watch=False)
        table = (capacity.slots, capacity.slot_pages)
        self.page_table = buffers.zeros(capacity.groups.size, *table, watch=False)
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
        # The tokens that a grammar forces after those that a slot knew before this step; then -1.
        self.forced = zeros(capacity.drafts + 1)

    def admit(self, plan: Plan) -> Arrivals:
        """Add a plan's pages and overwrite its admitted slots, with one copy from the host."""
        arrays: dict[str, NDArray[Any]] = {"pages": plan.new_pages.astype(np.int64)}
        if plan.admissions is not None:
            arrays |= self._describe(plan.admissions)
        sent = upload_together(arrays, self.device)
        self.add_pages(sent["pages"])
        if (slots := sent.get("slots")) is not None:
            self._fields.index_copy_(1, slots, sent["fields"])
            self.sampling.key.index_copy_(0, slots, sent["key"])
            self.tokens.view(-1).index_copy_(0, sent["indices"], sent["tokens"])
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
            "indices": shifts + np.arange(len(shifts)),
        }


def warm_up_pages(capacity: Capacity) -> int:
    return min(capacity.pages, 1 + WARM_UP_PAGES * capacity.groups.size)


class Launching(NamedTuple):
    # Whether the host plans the next step while this one runs. It then doesn't know a step's exact
    # size, so batches are padded to the plan's upper bounds.
    overlap: bool
    recorder: Recorder | None = None  # captures graphs


class StepContext:
    """What every part of a step needs: the sizes, the kernels, the slots and the graphs.

    A step is a few phases. A phase is a method whose only arguments are padded sizes, and which
    reads and writes `buffers`. So it can be captured as one graph for each size.
    """

    def __init__(
        self,
        capacity: Capacity,
        kernels: Kernels,
        device: torch.device,
        launching: Launching | None = None,
    ) -> None:
        self.capacity, self.kernels, self.device = capacity, kernels, device
        # The emulator stands in for a GPU, so it gets a GPU's padded batches.
        self.overlap, recorder = launching or Launching(
            device.type == "cuda" or kernels.name.startswith(EMULATED),
            gpu_recorder(device) if capacity.size_classes else None,
        )
        self.buffers = Buffers(device)
        self.graphs = Graphs(self.buffers.watched, recorder)
        self.slots = Slots(capacity, self.buffers)
        self.buffers.watched.append(self.slots.tokens[:, : WARM_UP_PAGES * capacity.page_size])
        self.page_scores: dict[object, PageScores] = {}  # as in a `Batch`
        self.least_size = 0  # The warm-up raises it, to pad its few tokens to each size in turn.
        self._plan = self.buffers.zeros(4 + capacity.slots)
        pass_slots, pass_tokens, drafts, max_draft_len = self._plan[:4]
        self.plan = StepPlan(self._plan[4:], drafts, max_draft_len, pass_slots, pass_tokens)

    def upload_plan(self, plan: Plan) -> None:
        numbers = [plan.drafts, plan.max_draft_len]
        upload_into(self._plan[2:], np.concatenate([numbers, plan.feed], dtype=np.int32))

    def upload_passes(self, passes: Passes) -> None:
        """Set the limits for the drafter whose passes come next."""
        upload_into(self._plan[:2], np.array([passes.slots, passes.tokens], np.int32))

    def size(self, count: int, most: int) -> int:
        """The padded size for a count of tokens or logit rows, which is first capped at `most`."""
        return int(self.capacity.padded(min(max(count, self.least_size, 1), most)))

    def run(self, phase: Callable[..., None], *sizes: int) -> None:
        """Run a phase that involves no other rank: as a graph if it has one, or else eagerly."""
        self.graphs.run(phase, *sizes)

    def token_buffers(self, widths: Sequence[int], dtype: torch.dtype) -> list[Tensor]:
        """[step tokens, width] buffers, for what one phase computes and a later one reads."""
        capacity, buffers = self.capacity, self.buffers
        made = [buffers.zeros(capacity.step_tokens, w, dtype=dtype, watch=False) for w in widths]
        buffers.watched += [buffer[: max(capacity.size_classes, default=0)] for buffer in made]
        return made

    def watch(self, cache: KVCache) -> None:
        """Have the graph checks cover a cache's state, and the pages that the warm-up uses.

        Checks copy what they watch. A recurrent state can fill half of the device, so where a rerun
        doesn't harm it, only the warm-up's slots are watched.
        """
        pages = slice(1, warm_up_pages(self.capacity))
        self.buffers.watched += [tensor[pages] for tensor in cache.pages]
        for layer in cache.layers:
            slots = slice(WARM_UP_SLOTS if layer.repeatable else None)
            self.buffers.watched += [tensor[slots] for tensor in layer.state]
