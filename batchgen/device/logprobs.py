"""Log probabilities besides those of sampled tokens: the likeliest tokens', and the prompt's."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from batchgen.device.context import StepContext
from batchgen.device.forward import Forward
from batchgen.device.transfer import upload_together
from batchgen.engine.capacity import Capacity
from batchgen.engine.plan import ScoredSpan
from batchgen_kernels.attention import PAGE_SIZE

# A prompt's logits are computed this many rows at a time, which bounds their memory.
SCORED_ROWS = 512
PAGE_SCORE_BYTES = PAGE_SIZE * torch.float32.itemsize


class TopLogprobs:
    """The likeliest tokens of each logit row, under the model's own logits."""

    def __init__(self, ctx: StepContext, count: int) -> None:
        shape, self._kernels = (ctx.capacity.most_logit_rows, count), ctx.kernels
        self._ids = ctx.buffers.zeros(*shape)
        self._logprobs = ctx.buffers.zeros(*shape, dtype=torch.float32)

    def find(self, logits: Tensor) -> None:  # [logit rows, vocab]
        values, ids = logits.topk(self._ids.shape[1])
        self._ids[: len(ids)] = ids
        # The first one's log probability gives the others' without a float32 copy of the logits.
        best = self._kernels.logprobs(logits, ids[:, 0].int())
        torch.add(values.float() - values[:, :1], best[:, None], out=self._logprobs[: len(ids)])

    def results(self, rows: int) -> dict[str, Tensor]:
        return {"top_token_ids": self._ids[:rows], "top_logprobs": self._logprobs[:rows]}


def with_prompt_scores(capacity: Capacity) -> Capacity:
    """A page's last score depends on the next token. Sliding groups don't keep a whole prefix."""
    return replace(
        capacity,
        scores_prompts=True,
        page_lookahead=max(capacity.page_lookahead, 1),
        prefix_caching=capacity.prefix_caching and capacity.groups.full > 0,
    )


class PromptScorer:
    """Gives each position of a prompt the log probability of the token after it.

    The values are kept by KV slot of the first group, so a page from the prefix cache brings them
    along.
    """

    def __init__(self, ctx: StepContext, forward: Forward, pages: int) -> None:
        self._ctx, self._forward = ctx, forward
        self._scores = ctx.buffers.zeros(pages, PAGE_SIZE, dtype=torch.float32, watch=False)

    def score(self, spans: Sequence[ScoredSpan]) -> Tensor:  # [the spans' positions] float32
        """Call it after the model's body. It has no graph: its few launches are large ones."""
        ctx, state = self._ctx, self._ctx.slots
        owners, first, first_fed, end = np.array(spans, np.int64).T
        counts = end - first
        positions = np.arange(counts.sum()) + (end - counts.cumsum()).repeat(counts)
        fed = np.flatnonzero(positions >= first_fed.repeat(counts))
        if not len(positions):
            return self._scores[0, :0]
        arrays = {"slots": owners.repeat(counts), "positions": positions, "fed": fed}
        sent = upload_together(arrays, ctx.device)
        slots, at = sent["slots"], sent["positions"]
        pages = state.page_table[0, slots, at // PAGE_SIZE].long()
        kv_slots, scores = pages * PAGE_SIZE + at % PAGE_SIZE, self._scores.view(-1)
        indices = (ctx.kernels.prefix_sums(state.work.fed)[:-1] - state.work.first)[slots] + at
        targets, most = state.tokens[slots, at + 1], min(SCORED_ROWS, ctx.capacity.step_tokens)
        for rows in sent["fed"].split(most) if len(fed) else ():
            padded = torch.cat([rows, rows[:1].expand(ctx.size(len(rows), most) - len(rows))])
            logprobs = ctx.kernels.logprobs(
                self._forward.logits_at(indices[padded]), targets[padded]
            )
            scores.index_copy_(0, kv_slots[rows], logprobs[: len(rows)])
        return scores[kv_slots]
