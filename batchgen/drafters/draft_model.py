"""Drafts with a small model, one token for each pass. It reads a request only when it drafts."""

from typing import Any

import torch
from torch import Tensor

from batchgen.device.context import Arrivals, StepContext
from batchgen.device.forward import Forward, Logits
from batchgen.drafters.base import FLAG, DraftCheckpoint, Drafter, DrafterSpec, Proposal
from batchgen.engine.plan import SPARE_PAGE, Passes
from batchgen.errors import Refusal
from batchgen.model.checkpoint import Checkpoint
from batchgen.model.families import layer_types
from batchgen.model.paged import PagedModel
from batchgen.model.support import context_limit
from batchgen_kernels.attention import PAGE_SIZE
from batchgen_kernels.batching import LogitRows
from batchgen_kernels.draft_model import DEPTHS, LEVELS, DraftCache
from batchgen_kernels.step_state import ChainState

PRIOR_WEIGHT = 2.0


class Chain:
    """`context` is the longest sequence that the model can read, and `shift` is as in `pack`."""

    def __init__(
        self,
        ctx: StepContext,
        context: int,
        shift: int = 0,
        prior: tuple[float, float] = (0.3, 0.95),  # hit rates, at probabilities 0 and 1
    ) -> None:
        rates = prior[0] + (prior[1] - prior[0]) * (torch.arange(LEVELS) + 0.5) / LEVELS
        self.proposal = Proposal(
            ctx, torch.cat([torch.zeros(1), rates.repeat(DEPTHS)]), PRIOR_WEIGHT
        )
        slots = ctx.capacity.slots
        self.state = ChainState(*(ctx.buffers.zeros(slots) for _ in ChainState._fields))
        self._ctx, self._context, self._shift = ctx, context, shift

    def extend(
        self,
        logits: Logits,  # a logit row for each slot that is drafting
        ids: Tensor | None = None,  # [columns] int32, rising: the tokens of a reduced vocabulary
        chance: Tensor | None = None,  # [rows] float32: the drafter's own forecast of acceptance
    ) -> None:
        """Draw a draft for each of those slots, and put it after the slot's tokens."""
        kernels, slots, rows = self._ctx.kernels, self._ctx.slots, logits.rows
        drawn, probability = kernels.sample_draft(
            logits.values, rows.slots, rows.positions, slots.sampling, ids
        )
        state = (self.state, self.proposal.proposed, slots.sequences)
        kernels.extend_chains(
            drawn,
            probability if chance is None else chance,
            logits.logit_start,
            *state,
            self._context,
            self._shift,
        )

    def count_rows(self, slots: int) -> int:
        """The size of the next pass. Without overlap, the host can see how many slots go on."""
        if not self._ctx.overlap:
            return int(self.state.going.sum())
        return self._ctx.size(slots, self._ctx.capacity.slots) if slots else 0

    def latest_tokens(self, rows: LogitRows) -> Tensor:  # [rows] int32
        """The token before each draft that is to be drawn: a known one, or the last draft."""
        positions = (self.state.first + self._shift).clamp(min=0)
        return self._ctx.slots.tokens[rows.slots, positions[rows.slots]].clamp(min=0)


class ModelDrafter(Drafter):
    """Its KV cache uses the page table of the target's first group, and so shares prefixes too."""

    name = "draft"
    catches_up = True

    def __init__(self, ctx: StepContext, model: PagedModel, target: PagedModel) -> None:
        self.relative_cost = model.weights.used / target.weights.used
        self._ctx, self._forward = ctx, Forward(ctx, model)
        self._context, _ = context_limit(model.config)
        self._chain = Chain(ctx, self._context)
        self.proposal = self._chain.proposal
        self._cache = DraftCache(
            page_table=ctx.slots.page_table[0],
            filled=ctx.buffers.zeros(ctx.capacity.pages, dtype=torch.bool),
            computed=ctx.buffers.zeros(ctx.capacity.slots),
        )

    def admit(self, arrivals: Arrivals) -> None:
        super().admit(arrivals)
        state, (owners, logical, pages) = self._ctx.slots, arrivals.pages.T[:3]
        # A page from the prefix cache keeps whatever this model has written to it.
        shared = logical * PAGE_SIZE < state.computed[owners]
        self._cache.filled.index_fill_(0, pages.masked_fill(shared, SPARE_PAGE), False)
        if arrivals.slots is not None:
            self._chain.state.depth.index_fill_(0, arrivals.slots, 0)
            self._cache.computed.index_fill_(0, arrivals.slots, 0)
            self._ctx.kernels.skip_cached(self._cache, state.sequences, arrivals.slots)

    def after_acceptance(self, tokens: int) -> None:
        self._ctx.run(self._keep_accepted)

    def run_passes(self, passes: Passes, slots: int) -> list[tuple[int, int]]:
        ctx, capacity, chain, sizes = self._ctx, self._ctx.capacity, self._chain.state, []
        rows = ctx.size(slots, capacity.slots)
        tokens = ctx.size(passes.tokens, capacity.step_tokens)
        ctx.run(self._choose_slots)
        for _ in range(passes.depth if slots else 0):
            if not ctx.overlap:
                tokens, rows = int(chain.fed.sum()), int(chain.going.sum())
                if not tokens:
                    break
            self._forward.run(self._read, "body", tokens)
            self._forward.run(self._draw, "head", rows)
            sizes.append((tokens, rows))
            tokens = rows
        return sizes

    def report_behind(self, behind: Tensor) -> None:
        length = self._ctx.slots.length
        torch.mul(length - self._cache.computed, length <= self._context, out=behind)

    def _keep_accepted(self) -> None:
        self._ctx.kernels.keep_accepted_kv(
            self._cache, self._chain.state, self.proposal.proposed, self._ctx.slots.sequences
        )

    def _choose_slots(self) -> None:
        ctx, state = self._ctx, self._ctx.slots
        ctx.kernels.begin_catch_up(
            self._cache, self._chain.state, state.sequences, state.work, ctx.plan, self._context
        )

    def _read(self, tokens: int) -> None:
        chain = self._chain.state
        self._forward.body(chain.first, chain.fed, tokens)

    def _draw(self, rows: int) -> None:
        chain = self._chain.state
        self._chain.extend(self._forward.head(chain.first, chain.fed, chain.going, rows))


def draft_model_spec(model: PagedModel) -> DrafterSpec:
    return DrafterSpec(lambda ctx, target: ModelDrafter(ctx, model, target), [model.cache], [model])


def open_draft_model(
    name: str, config: dict[str, Any], target: Checkpoint, weights: bool
) -> DraftCheckpoint:
    draft = Checkpoint(name, flag=FLAG, dummy=target.dummy, weights=weights)
    if "linear_attention" in layer_types(draft.config):
        raise Refusal(
            f"{FLAG} {name} has recurrent layers, whose state a draft model can't take back. Use "
            "the model's own MTP head, which needs no flag, or a DFlash head."
        )
    if not target.dummy:
        _check_tokenizer(draft, target)
    return DraftCheckpoint(
        name, lambda _, loader: draft_model_spec(loader.model(draft)), draft.config
    )


def _check_tokenizer(draft: Checkpoint, target: Checkpoint) -> None:
    ours, theirs = target.tokenizer.get_vocab(), draft.tokenizer.get_vocab()
    # Models of one family often differ in their added tokens, which only costs a few drafts.
    added = target.tokenizer.get_added_vocab().keys() | draft.tokenizer.get_added_vocab().keys()
    if differing := {token for token, _ in ours.items() ^ theirs.items()} - added:
        raise Refusal(
            f"{FLAG} {draft.name} has another tokenizer than {target.name}: "
            f"{len(differing):,} tokens differ. Choose a smaller model of the same family, or "
            "--speculate ngram."
        )
