"""The drafter protocol."""

from collections.abc import Sequence

from torch import Tensor

from batchgen.device.proposal import Proposal
from batchgen.device.slots import Arrivals
from batchgen.engine.plan import Plan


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
            self.proposal.kinds.index_fill_(0, arrivals.slots, 0)

    def read(self, tapped: Sequence[Tensor]) -> None:
        """Take the target's hidden states, within the phase that computes them."""

    def follow(self, tokens: int) -> None:
        """Do what every step needs once its tokens are accepted. `tokens` is the step's size."""

    def run_passes(self, plan: Plan) -> tuple[tuple[int, int], ...]:
        """Do the work that the budget can pause. Return each pass's tokens and logit rows."""
        return ()

    def report_lag(self, behind: Tensor) -> None:
        """Write each slot's known tokens that it has yet to read, if it reads lazily."""
