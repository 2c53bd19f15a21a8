"""Drafts with a small model, which catches up on a request only when it is asked to draft."""

import torch
from torch import Tensor

from batchgen.device.drafting import Drafter
from batchgen.device.forward import DRAFTER, Forward
from batchgen.device.stage import Stage
from batchgen.drafters.chain import Chain
from batchgen.engine.plan import SPARE_PAGE, Plan
from batchgen.model.paged import PagedModel
from batchgen.model.support import context_limit
from batchgen_kernels.kv_cache import PAGE_SIZE


class ModelDrafter(Drafter):
    """Its cache is its own, but uses the pages of the target's first group, and so its prefixes.

    A page that the target has filled may be empty here, so each page has a flag.
    """

    name = "draft"
    reads_lazily = True

    def __init__(self, stage: Stage, model: PagedModel, target: PagedModel) -> None:
        slots, buffers = stage.capacity.slots, stage.buffers
        self.size = model.weights.used / target.weights.used
        self._stage, self._forward = stage, Forward(stage, model, DRAFTER)
        self._table = stage.slots.page_table[0]
        self._context, _ = context_limit(model.config)
        self._chain = Chain(stage, self._context)
        self.proposal = self._chain.proposal
        self._filled = buffers.zeros(stage.capacity.pages, dtype=torch.bool)
        self._computed = buffers.zeros(slots)
        # The next pass: each slot's first position, and its number of tokens.
        self._first, self._fed = buffers.zeros(2, slots)
        # How many of the proposal's tokens are in the cache, after the known ones.
        self._guessed = buffers.zeros(slots)

    def admit(self, slots: Tensor, new_pages: Tensor) -> None:
        state, (owners, places, pages) = self._stage.slots, new_pages.T[:3]
        fresh = places * PAGE_SIZE >= state.computed[owners]
        self._filled.index_fill_(0, pages.where(fresh, SPARE_PAGE), False)
        self._guessed.index_fill_(0, slots, 0)
        self._computed.index_copy_(0, slots, self._found(slots))

    def follow(self, tokens: int) -> None:
        self._stage.run(self._keep_right_guesses)

    def run_passes(self, plan: Plan) -> tuple[tuple[int, int], ...]:
        stage, capacity, loads = self._stage, self._stage.capacity, []
        rows = stage.size(min(plan.sampling_slots, plan.passes.slots), capacity.slots)
        tokens = stage.size(stage.first_pass_tokens(plan), capacity.step_tokens)
        stage.run(self._choose_slots)
        for _ in range(plan.passes.depth if plan.sampling_slots else 0):
            if not stage.overlap:
                tokens, rows = int(self._fed.sum()), int(self._chain.going.sum())
                if not tokens:
                    break
            self._forward.lead(self._read, "body", tokens)
            self._forward.lead(self._draw, "head", rows)
            loads.append((tokens, rows))
            tokens = rows
        return tuple(loads)

    def behind(self) -> Tensor:
        length = self._stage.slots.length
        return (length - self._computed) * (length <= self._context)

    def _found(self, slots: Tensor) -> Tensor:
        """The positions in each slot's first run of filled pages."""
        state = self._stage.slots
        run = self._filled[self._table[slots]].cumprod(1, dtype=torch.int32)
        pages = torch.minimum(run.sum(1, dtype=torch.int32), state.computed[slots] // PAGE_SIZE)
        return pages * PAGE_SIZE

    def _keep_right_guesses(self) -> None:
        state, guesses = self._stage.slots, self.proposal.tokens
        steps = torch.arange(guesses.shape[1], device=state.device)
        right = state.tokens.gather(1, self._computed[:, None] + steps) == guesses
        kept = torch.minimum(right.cumprod(1).sum(1, dtype=torch.int32), self._guessed)
        self._computed.copy_(torch.minimum(self._computed + kept, state.computed))
        self._guessed.zero_()

    def _choose_slots(self) -> None:
        """Those that lag least come first, within the plan's numbers of slots and tokens."""
        stage, state = self._stage, self._stage.slots
        numbers = torch.arange(len(self._first), device=state.device)
        first = torch.maximum(self._computed, self._found(numbers))
        wanted = state.decoding & (state.length <= self._context)
        # Of the slots that need the same shared page, one fills it and the others wait a step.
        place = (first // PAGE_SIZE).clamp(max=self._table.shape[1] - 1)
        page = self._table[numbers, place].long().where(wanted, SPARE_PAGE)
        filler = numbers.new_zeros(len(self._filled))
        filler.scatter_reduce_(0, page, numbers, "amin", include_self=False)
        wanted &= filler[page] == numbers

        lag = (state.length - first) * wanted
        order = lag.where(wanted, 2**30).argsort(stable=True)
        queue = lag[order] * (numbers < stage.pass_slots)
        left = stage.pass_tokens - (queue.cumsum(0, dtype=torch.int32) - queue)
        self._fed.scatter_(0, order, torch.minimum(queue, left).clamp(min=0))
        self._first.copy_(first)
        self._computed.copy_(first + self._fed)
        self._chain.begin(wanted & (self._fed == lag))

    def _read(self, tokens: int) -> None:
        batch, _ = self._forward.body(self._first, self._fed, tokens)
        known, cells = self._chain.depth == 0, batch.cells[0]
        fills = known & (cells % PAGE_SIZE == PAGE_SIZE - 1)
        self._filled.index_fill_(0, (cells // PAGE_SIZE).where(fills, SPARE_PAGE), True)
        self._guessed += self._fed * ~known

    def _draw(self, size: int) -> None:
        chain = self._chain
        logits, rows = self._forward.head(self._fed, chain.going, size)
        self._first.copy_(self._stage.slots.length + chain.depth)
        chain.extend(logits, rows)
        self._fed.copy_(chain.going)
