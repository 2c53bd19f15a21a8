"""The orders that rank 0 sends to the other ranks, down a pipe. follower.py carries them out."""

from typing import TYPE_CHECKING, Literal, NamedTuple

if TYPE_CHECKING:
    from collections.abc import Sequence

    import numpy as np
    from numpy.typing import NDArray

    from batchgen.device.context import Launching
    from batchgen.device.graphs import Mode
    from batchgen.drafters.head import HeadSource
    from batchgen.engine.capacity import Capacity
    from batchgen.model.checkpoint import Checkpoint
    from batchgen.settings import Precision
    from batchgen.tuning.startup import Tuning

# The parts of a model, those of a drafter's head, and those of the target's sparse passes.
SparsePart = Literal["choose_pages", "sparse_pass"]
Part = (
    Literal["body", "head", "logits_at"] | Literal["store", "draw", "block", "logits"] | SparsePart
)


class LoadModel(NamedTuple):
    """Load a shard of model number `model`. Loading the target, 0, drops any earlier models."""

    model: int
    checkpoint: "Checkpoint"
    vocab: int
    precision: "Precision"
    whole_embedding: bool
    finish_in_body: bool = False


class LoadHead(NamedTuple):
    """Load a shard of a drafter's head, which counts as model number `model`."""

    model: int
    source: "HeadSource"
    precision: "Precision"


class UseTuning(NamedTuple):
    tuning: "Tuning"


class Allocate(NamedTuple):
    """Replace the caches, the step's buffers and the graphs with empty ones."""

    capacity: "Capacity"
    pages: int
    launching: "Launching | None"


class MeasureMemory(NamedTuple):
    """Join the collective that finds the least free memory of any rank."""


class SwitchGraphs(NamedTuple):
    mode: "Mode"


class AddPages(NamedTuple):
    new_pages: "NDArray[np.int32]"  # as in a Plan


class CopyState(NamedTuple):
    copies: "Sequence[tuple[int, int]]"  # as in a Plan


class KeepPercent(NamedTuple):
    percent: int  # of the KV, for the sparse passes after the coming steps


class RunPhase(NamedTuple):
    """Run a part of a model at a padded size. The inputs then come by broadcast."""

    model: int
    part: Part
    size: int
    capturing: bool
    postponing: bool  # as in `Graphs`


Order = (
    LoadModel
    | LoadHead
    | UseTuning
    | Allocate
    | MeasureMemory
    | SwitchGraphs
    | AddPages
    | CopyState
    | KeepPercent
    | RunPhase
)
