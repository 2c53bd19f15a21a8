"""A model's body and head within a step, on one rank or on several.

Rank 0 sends the others what each pass feeds. They keep only their weights, their share of the KV
cache and the page tables, so they have no state that could drift from its own.
"""

from collections.abc import Callable, Sequence

from torch import Tensor

from batchgen.device.batch import Logits, lay_out, pack
from batchgen.device.stage import Stage
from batchgen.model.paged import PagedModel

TARGET, DRAFTER = range(2)


class Forward:
    """`role` tells the other ranks which of their models is meant."""

    def __init__(self, stage: Stage, model: PagedModel, role: int) -> None:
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
        row_start, size = lay_out(stage, self._ranks.broadcast(counts), size)
        query_start, prompt_length = kernels.prefix_sums(fed), stage.slots.prompt_length
        rows = kernels.logit_rows(row_start, query_start, first, prompt_length, size)
        carried = [buffer.index_select(0, rows.token_index) for buffer in self._carried]
        return Logits(self._model.head(carried), row_start, rows)

    def _follow_body(self, size: int) -> None:
        self.body(self._first, self._fed, size)

    def _follow_head(self, size: int) -> None:
        self.head(self._first, self._fed, self._rows, size)
