"""A drafter's drafts, with confidences that are calibrated against the tokens that came."""

from collections.abc import Sequence

import torch
from torch import Tensor

from batchgen.device.context import Arrivals, StepContext
from batchgen.engine.plan import Plan
from batchgen_kernels.acceptance import Tallies
from batchgen_kernels.step_state import Proposed, Report


class Proposal:
    """A drafter sorts its drafts into buckets, and their hits are counted. Bucket 0 is no draft.

    `prior` is each bucket's chance before any count, and is worth `weight` tries.
    """

    def __init__(self, stage: StepContext, prior: Tensor, weight: float) -> None:
        shape = (stage.capacity.slots, stage.capacity.drafts)
        self.tokens, self.buckets = stage.buffers.zeros(*shape), stage.buffers.zeros(*shape)
        self.proposed = Proposed(self.tokens, self.buckets)
        tries, hits, chance = stage.buffers.zeros(3, len(prior), dtype=torch.float32)
        prior_hits = (weight * prior * (torch.arange(len(prior)) > 0)).to(stage.device)
        self._tallies = Tallies(tries, hits, chance, prior_hits, weight)
        self._stage = stage

    def chance(self) -> Tensor:  # [buckets] float32
        """How often a draft is right when those before it are, as of the last `settle`."""
        return self._tallies.chance

    def calibrate(self, report: Report) -> None:
        """Count the drafts against a step's new tokens, and clear them."""
        self._stage.kernels.calibrate(self.proposed, self._tallies, report)

    def offer(self, drafter: int, report: Report) -> None:
        """Give the drafts to each slot for which no earlier drafter has more promising ones."""
        state = self._stage.slots
        self._stage.kernels.choose_drafts(
            drafter, self.proposed, self.chance(), state.sequences, state.work, state.chosen, report
        )


class Drafter:
    """Fills in its proposal for the next step. Like the step, it never waits on the host.

    The methods are in the order of their calls, and a drafter has only those that it needs.
    """

    name: str
    proposal: Proposal
    taps: Sequence[int] = ()  # the target's layers whose inputs it reads
    size: float | None = None  # of a model, as a share of the target
    reads_lazily: bool = False

    def take_in(self, arrivals: Arrivals) -> None:
        """Forget what it knew of slots and pages that have changed hands."""
        if arrivals.slots is not None:
            self.proposal.buckets.index_fill_(0, arrivals.slots, 0)

    def read(self, tapped: Sequence[Tensor]) -> None:
        """Take the target's hidden states, within the phase that computes them."""

    def follow(self, tokens: int) -> None:
        """Do what every step needs once its tokens are accepted. `tokens` is the step's size."""

    def run_passes(self, plan: Plan) -> tuple[tuple[int, int], ...]:
        """Do the work that the budget can pause. Return each pass's tokens and logit rows."""
        return ()

    def report_lag(self, behind: Tensor) -> None:
        """Write each slot's known tokens that it has yet to read, if it reads lazily."""
