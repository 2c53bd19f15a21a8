"""The drafter interface. The rest of batchgen knows a drafter only by what is in this file."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple, Protocol

import torch
from torch import Tensor
from transformers import PreTrainedConfig

from batchgen.device.context import Arrivals, StepContext
from batchgen.engine.plan import Passes
from batchgen.model.attention import LayerShape
from batchgen.model.cache import KVCache
from batchgen.model.checkpoint import Checkpoint
from batchgen.model.paged import PagedModel
from batchgen_kernels.acceptance import Tallies
from batchgen_kernels.step_state import Proposed, Report

if TYPE_CHECKING:
    from batchgen.drafters.head import Head, HeadSource

FLAG = "--draft-model"


class Proposal:
    """A drafter's drafts for the next step, and how often its earlier drafts were right.

    The drafter writes `tokens`, and sorts each draft into one of its own `buckets`, such as the
    length of an n-gram match. Bucket 0 means no draft. A draft's confidence comes from the hit rate
    of its bucket. `prior` is each bucket's rate before any counts, and is worth `weight` tries.
    """

    def __init__(self, ctx: StepContext, prior: Tensor, weight: float) -> None:
        shape = (ctx.capacity.slots, ctx.capacity.drafts)
        self.tokens, self.buckets = ctx.buffers.zeros(*shape), ctx.buffers.zeros(*shape)
        self.proposed = Proposed(self.tokens, self.buckets)
        tries, hits, chance = ctx.buffers.zeros(3, len(prior), dtype=torch.float32)
        prior_hits = (weight * prior * (torch.arange(len(prior)) > 0)).to(ctx.device)
        self._tallies = Tallies(tries, hits, chance, prior_hits, weight)
        self._ctx = ctx

    def chance(self) -> Tensor:  # [buckets] float32
        """How often a draft of each bucket is right when those before it are."""
        return self._tallies.chance

    def tallies(self) -> dict[str, Tensor]:
        return {name: getattr(self._tallies, name) for name in ("tries", "hits", "chance")}

    def calibrate(self, report: Report) -> None:
        """Count the drafts' hits against a step's new tokens, and clear the drafts."""
        self._ctx.kernels.calibrate(self.proposed, self._tallies, report)

    def offer(self, drafter: int, report: Report) -> None:
        """Give the drafts to each slot for which no earlier drafter has more promising ones."""
        state = self._ctx.slots
        self._ctx.kernels.choose_drafts(
            drafter, self.proposed, self.chance(), state.sequences, state.work, state.chosen, report
        )


class Drafter:
    """Fills in its proposal at the end of each step. On a GPU it reads no tensor on the host.

    The methods are in the order in which a step calls them. Override only those that you need.
    """

    name: str  # in the statistics
    proposal: Proposal
    # The target's layers whose inputs it reads as aux hidden states.
    aux_layers: Sequence[int] = ()
    # For a drafter with `run_passes`: a first guess at a pass's cost, as a share of the target's.
    relative_cost: float | None = None
    # Whether it must read, in its next passes, the prompts and tokens that came while it paused.
    catches_up: bool = False
    # The most drafts that its passes can give a slot, if there is a limit.
    max_depth: int | None = None
    # Whether its passes are the target's own, on a share of the KV. It needs no `relative_cost`.
    sparse: bool = False

    def admit(self, arrivals: Arrivals) -> None:
        """Reset its state for new slots and pages. A running request's new page counts too."""
        if arrivals.slots is not None:
            self.proposal.buckets.index_fill_(0, arrivals.slots, 0)

    def before_step(self, passes: Passes | None) -> None:
        """Get ready for the passes that will follow this step, if it has any."""

    def read_aux_states(self, states: Sequence[Tensor]) -> None:  # each [tokens, width]
        """Copy what it needs. This runs inside the target's graph, whose tensors don't last."""

    def after_acceptance(self, tokens: int) -> None:
        """Do the work that is never paused. `tokens` is the step's padded size."""

    def run_passes(self, passes: Passes, slots: int) -> Sequence[tuple[int, int]]:
        """Draft for up to `slots` slots. Return the tokens and logit rows of each pass."""
        return ()

    def report_behind(self, behind: Tensor) -> None:  # [slots] int32
        """If it catches up: write how many of each slot's tokens it has yet to read."""

    def learned(self) -> dict[str, Tensor]:
        """The buffers that are saved when a run ends, and filled again when the next one starts."""
        return self.proposal.tallies()


class DrafterSpec(NamedTuple):
    """A drafter whose weights are loaded. It is built once the engine's sizes are known."""

    build: Callable[[StepContext, PagedModel], Drafter]  # is given the target
    # They use the target's page tables, so they share its prefixes. The engine allocates them.
    caches: Sequence[KVCache] = ()
    decoders: Sequence[PagedModel] = ()  # whose kernels are tuned and checked
    shapes: Sequence[LayerShape] = ()  # of any other attention that it runs, likewise
    # As in Capacity.
    page_lookahead: int = 0
    draft_margin: int = 0


class Loader(Protocol):
    """Loads a drafter's weights on the target's devices."""

    def model(self, checkpoint: Checkpoint) -> PagedModel: ...

    def head(self, source: "HeadSource") -> "Head": ...


class DraftCheckpoint(NamedTuple):
    """A drafter's files, once they have been checked against the target's."""

    name: str
    load: Callable[[PagedModel, Loader], DrafterSpec]  # is given the target
    # For the memory plan: the model or the head that it loads.
    decoder_config: PreTrainedConfig | None = None
    head: "HeadSource | None" = None
    aux_layers: Sequence[int] = ()
    reads_embedding: bool = False  # rank 0 then needs the target's whole embedding table
