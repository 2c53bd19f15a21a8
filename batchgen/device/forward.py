"""Builds a ragged batch on the device and runs a model on it, on one rank or on several."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from batchgen.device.context import StepContext
from batchgen.distributed.group import Ranks
from batchgen.distributed.orders import Part, RunPhase
from batchgen.model.attention import Batch
from batchgen.model.cache import KVCache
from batchgen.model.paged import PagedModel
from batchgen_kernels.batching import LogitRows


class Ragged(NamedTuple):
    """Items laid end to end by slot, then padding."""

    start: Tensor  # [slots + 1] int32
    size: int


class Logits(NamedTuple):
    values: Tensor  # [logit rows, vocab]
    logit_start: Tensor  # [slots + 1] int32
    rows: LogitRows


def lay_out(
    ctx: StepContext,
    counts: Tensor,  # [slots] int32
    bound: int,
) -> Ragged:
    """`counts[slot]` items for each slot, padded to `bound`, and never fewer than one.

    Without overlap, as on a CPU, the host can read the total, and nothing is padded.
    """
    start = ctx.kernels.prefix_sums(counts)
    return Ragged(start, max(bound if ctx.overlap else int(start[-1]), 1))


def pack(
    ctx: StepContext,
    first: Tensor,  # [slots] int32: the position of each slot's first fed token
    fed: Ragged,
    shift: int = 0,
) -> Batch:
    """The model's inputs. With a `shift` of 1, each position is fed the next token."""
    state = ctx.slots
    packed = ctx.kernels.pack(state.tokens, state.page_table, first, fed.start, fed.size, shift)
    return Batch(
        tokens=packed.tokens,
        positions=packed.positions,
        slot_mapping=packed.slot_mapping.unbind(),
        page_tables=state.page_table.unbind(),
        query_start=fed.start,
        context=packed.context,
        schedules={},
    )


class Phases:
    """The phases in which one model runs, on all of its ranks. `index` is the model's number.

    Rank 0 orders each phase and broadcasts its inputs. The other ranks keep only weights, caches
    and page tables, so they have no state that could drift from rank 0's. They join a part of the
    model in the method that is named `_follow_` and that part.
    """

    def __init__(self, ctx: StepContext, ranks: Ranks, index: int, cache: KVCache) -> None:
        self._ctx, self._ranks, self._index = ctx, ranks, index
        # Where the other ranks receive rank 0's arguments.
        self._first, self._fed, self._counts = ctx.buffers.zeros(3, ctx.capacity.slots)
        ctx.watch(cache)

    def run(self, phase: Callable[[int], None], part: Part, size: int) -> None:
        """On rank 0: run a phase that runs `part` once, and order the others to join."""
        graphs = self._ctx.graphs
        self._ranks.send(RunPhase(self._index, part, size, graphs.capturing, graphs.postponing))
        graphs.run(phase, size, agree=self._ranks.agree)

    def follow(self, order: RunPhase) -> None:
        """On the other ranks: join rank 0's phase."""
        graphs = self._ctx.graphs
        graphs.capturing, graphs.postponing = order.capturing, order.postponing
        graphs.run(getattr(self, f"_follow_{order.part}"), order.size, agree=self._ranks.agree)


class Forward(Phases):
    """One model's body and head."""

    def __init__(self, ctx: StepContext, model: PagedModel) -> None:
        super().__init__(ctx, model.ranks, model.index, model.cache)
        self._model, self._hidden = model, ctx.token_buffers(model.decoder.widths, model.dtype)

    def body(
        self,
        first: Tensor,  # [slots] int32: the position of each slot's first fed token
        fed: Tensor,  # [slots] int32
        size: int,
        aux_layers: Sequence[int] = (),
    ) -> list[Tensor]:
        """Run the layers on each slot's `fed` tokens. Return the aux hidden states."""
        ctx, broadcast = self._ctx, self._ranks.broadcast
        batch = pack(ctx, broadcast(first), lay_out(ctx, broadcast(fed), size))
        broadcast(batch.tokens)
        batch = batch._replace(page_scores=ctx.page_scores)
        hidden, aux_states = self._model.body(batch, aux_layers)
        for buffer, tensor in zip(self._hidden, hidden, strict=True):
            buffer[: len(tensor)] = tensor
        return aux_states

    def head(
        self,
        first: Tensor,  # [slots] int32, as the body was given it
        fed: Tensor,  # [slots] int32, likewise
        counts: Tensor,  # [slots] int32: how many of each slot's last tokens need logits
        size: int,
    ) -> Logits:
        ctx, kernels = self._ctx, self._ctx.kernels
        logit_start, size = lay_out(ctx, self._ranks.broadcast(counts), size)
        query_start, prompt_length = kernels.prefix_sums(fed), ctx.slots.prompt_length
        rows = kernels.logit_rows(logit_start, query_start, first, prompt_length, size)
        return Logits(self._head(rows.token_index), logit_start, rows)

    def logits_at(
        self,
        indices: Tensor,  # [rows] int64: of tokens in the body's batch
    ) -> Tensor:  # [rows, vocab]
        """On rank 0: run the head with no graph, and order the other ranks to join."""
        self._ranks.send(RunPhase(self._index, "logits_at", len(indices), False, False))
        return self._head(self._ranks.broadcast(indices))

    def _head(self, indices: Tensor) -> Tensor:
        return self._model.head([buffer.index_select(0, indices) for buffer in self._hidden])

    def _follow_logits_at(self, size: int) -> None:
        self._head(self._ranks.broadcast(self._first.new_empty(size, dtype=torch.int64)))

    def _follow_body(self, size: int) -> None:
        self.body(self._first, self._fed, size)

    def _follow_head(self, size: int) -> None:
        self.head(self._first, self._fed, self._counts, size)
