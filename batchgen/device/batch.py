"""Packs a count of tokens for each slot into one ragged batch, without reading any count."""

from typing import NamedTuple

from torch import Tensor

from batchgen.device.stage import Stage
from batchgen.model.attention import Batch
from batchgen_kernels.batching import LogitRows


class Ragged(NamedTuple):
    """Items laid end to end by slot, then padding."""

    start: Tensor  # [slots + 1] int32
    size: int


class Logits(NamedTuple):
    values: Tensor  # [rows, vocab]
    row_start: Tensor  # [slots + 1] int32
    rows: LogitRows


def lay_out(
    stage: Stage,
    counts: Tensor,  # [slots] int32
    bound: int,
) -> Ragged:
    """`counts[slot]` items for each slot, padded to `bound`, and never fewer than one.

    Without overlap it reads the total and pads nothing, which is free on a CPU.
    """
    start = stage.kernels.prefix_sums(counts)
    return Ragged(start, max(bound if stage.overlap else int(start[-1]), 1))


def pack(
    stage: Stage,
    first: Tensor,  # [slots] int32: the position of each slot's first fed token
    fed: Ragged,
    peek: int = 0,
) -> Batch:
    """The model's inputs. With a `peek` of 1, each position is fed the token that follows it."""
    state = stage.slots
    packed = stage.kernels.pack(state.tokens, state.page_table, first, fed.start, fed.size, peek)
    return Batch(
        tokens=packed.tokens,
        positions=packed.positions,
        cells=packed.cells.unbind(),
        page_tables=state.page_table.unbind(),
        query_start=fed.start,
        context=packed.context,
        schedules={},
    )
