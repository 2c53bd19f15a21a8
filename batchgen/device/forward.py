"""Builds a ragged batch on the device and runs a model on it, on one rank or on several."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from torch import Tensor

from batchgen.device.context import StepContext
from batchgen.model.attention import Batch
from batchgen.model.paged import PagedModel
from batchgen_kernels.batching import LogitRows

TARGET, DRAFTER = range(2)


class Ragged(NamedTuple):
    """Items laid end to end by slot, then padding."""

    start: Tensor  # [slots + 1] int32
    size: int


class Logits(NamedTuple):
    values: Tensor  # [rows, vocab]
    logit_start: Tensor  # [slots + 1] int32
    rows: LogitRows


def lay_out(
    stage: StepContext,
    counts: Tensor,  # [slots] int32
    bound: int,
) -> Ragged:
    """`counts[slot]` items for each slot, padded to `bound`, and never fewer than one.

    Without overlap it reads the total and pads nothing, which is free on a CPU.
    """
    start = stage.kernels.prefix_sums(counts)
    return Ragged(start, max(bound if stage.overlap else int(start[-1]), 1))


def pack(
    stage: StepContext,
    first: Tensor,  # [slots] int32: the position of each slot's first fed token
    fed: Ragged,
    shift: int = 0,
) -> Batch:
    """The model's inputs. With a `shift` of 1, each position is fed the token that follows it."""
    state = stage.slots
    packed = stage.kernels.pack(state.tokens, state.page_table, first, fed.start, fed.size, shift)
    return Batch(
        tokens=packed.tokens,
        positions=packed.positions,
        slot_mapping=packed.slot_mapping.unbind(),
        page_tables=state.page_table.unbind(),
        query_start=fed.start,
        context=packed.context,
        schedules={},
    )


class Forward:
    """`role` tells the other ranks which of their models is meant."""

    def __init__(self, stage: StepContext, model: PagedModel, role: int) -> None:
        self._stage, self._model, self._role, self._ranks = stage, model, role, model.ranks
        self._carried = stage.token_buffers(model.decoder.widths, model.dtype)
        # Where the other ranks receive rank 0's arguments.
        self._first, self._fed, self._rows = stage.buffers.zeros(3, stage.capacity.slots)
        stage.watch(model.cache)

    def lead(self, phase: Callable[[int], None], part: str, size: int) -> None:
        """Run a phase that calls the "body" or the "head" once, with the other ranks."""
        graphs = self._stage.graphs
        self._ranks.tell("run", self._role, part, size, graphs.capturing)
        graphs.run(phase, size, agree=self._ranks.agree)

    def follow(self, part: str, size: int, capturing: bool) -> None:
        graphs = self._stage.graphs
        graphs.capturing = capturing
        phase = self._follow_body if part == "body" else self._follow_head
        graphs.run(phase, size, agree=self._ranks.agree)

    def body(
        self,
        first: Tensor,  # [slots] int32: the position of each slot's first fed token
        fed: Tensor,  # [slots] int32
        size: int,
        taps: Sequence[int] = (),
    ) -> list[Tensor]:
        """Return the inputs of the layers in `taps`."""
        stage, share = self._stage, self._ranks.broadcast
        batch = pack(stage, share(first), lay_out(stage, share(fed), size))
        share(batch.tokens)
        carried, tapped = self._model.body(batch, taps)
        for buffer, tensor in zip(self._carried, carried, strict=True):
            buffer[: len(tensor)] = tensor
        return tapped

    def head(
        self,
        first: Tensor,  # [slots] int32, as the body was given it
        fed: Tensor,  # [slots] int32, likewise
        counts: Tensor,  # [slots] int32: how many of each slot's last tokens need logits
        size: int,
    ) -> Logits:
        stage, kernels = self._stage, self._stage.kernels
        logit_start, size = lay_out(stage, self._ranks.broadcast(counts), size)
        query_start, prompt_length = kernels.prefix_sums(fed), stage.slots.prompt_length
        rows = kernels.logit_rows(logit_start, query_start, first, prompt_length, size)
        carried = [buffer.index_select(0, rows.token_index) for buffer in self._carried]
        return Logits(self._model.head(carried), logit_start, rows)

    def _follow_body(self, size: int) -> None:
        self.body(self._first, self._fed, size)

    def _follow_head(self, size: int) -> None:
        self.head(self._first, self._fed, self._rows, size)
