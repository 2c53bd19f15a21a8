"""Runs the target on a small part of its KV: the pages that got most attention in its last step."""

from itertools import groupby

import torch
from torch import Tensor

from batchgen.device.context import WARM_UP_SLOTS, StepContext
from batchgen.device.forward import Logits, Phases, lay_out, pack
from batchgen.distributed.orders import KeepPercent
from batchgen.model.cache import AttentionCache, KVCache
from batchgen.model.paged import PagedModel
from batchgen_kernels.attention import PageScores
from batchgen_kernels.sparse_kv import KeptPages, table_width


def sparse_layers(cache: KVCache, context: int) -> list[AttentionCache]:
    """The layers that read a whole context. None if any layer is of another kind than attention.

    A sparse pass leaves inexact KV, which the next step overwrites. It would damage a state.
    """
    layers = [layer for layer in cache.layers if isinstance(layer, AttentionCache)]
    full = [layer for layer in layers if layer.shape.reads_all(context)]
    return full if len(layers) == len(cache.layers) else []


def score_bytes(cache: KVCache, context: int) -> int:
    """What the scores add to each physical page."""
    return sum(layer.shape.heads for layer in sparse_layers(cache, context)) * 4


class SparsePhases(Phases):
    """Each rank scores and chooses pages for its own heads.

    Scores are kept by physical page, so they take a fixed share of the pool. A shared page has
    those of whichever request wrote last, which can only make a draft worse.
    """

    def __init__(self, ctx: StepContext, target: PagedModel, pages: int) -> None:
        super().__init__(ctx, target.ranks, target.index, KVCache([]))
        capacity, buffers = ctx.capacity, ctx.buffers
        self._model, self._percent, self._asked = target, buffers.zeros(1)[0], 0
        self._skipped = buffers.zeros(capacity.slots)
        self._tables: dict[object, Tensor] = {}
        self._groups: list[tuple[int, Tensor, KeptPages]] = []
        layers = sorted(sparse_layers(target.cache, capacity.context), key=_kind)
        width = table_width(capacity.kept_pages, capacity.drafts)
        for (group, heads, kv_heads), alike in groupby(layers, _kind):
            members = list(alike)
            scores = buffers.zeros(len(members), pages, heads, dtype=torch.float32, watch=False)
            tables = buffers.zeros(len(members), capacity.slots, kv_heads, width, watch=False)
            buffers.watched.append(tables[:, :WARM_UP_SLOTS])
            kept = KeptPages(tables, self._skipped, capacity.kept_pages)
            self._groups.append((group, scores, kept))
            for layer, own_scores, table in zip(members, scores, tables, strict=True):
                ctx.page_scores[layer] = PageScores(own_scores, self._percent)
                self._tables[layer] = table

    def keep(self, percent: int) -> None:
        """Set the share of the pages to keep. With 0, the target's attention writes no scores."""
        # The warm-up ends by clearing the buffers, so only a 0 can be trusted to have stayed.
        if percent or self._asked:
            self._ranks.send(KeepPercent(percent))
            self._percent.fill_(percent)
            self._asked = percent

    def choose_pages(
        self,
        first: Tensor,  # [slots] int32: the position of the first token that will be fed
        going: Tensor,  # [slots] int32: 1 for the slots that will be fed
    ) -> None:
        ctx, slots = self._ctx, (self._ranks.broadcast(first), self._ranks.broadcast(going))
        for group, scores, kept in self._groups:
            ctx.kernels.choose_pages(
                scores, ctx.slots.page_table[group], *slots, self._percent, kept
            )

    def sparse_pass(self, first: Tensor, going: Tensor, size: int) -> Logits:
        """Feed one token of each slot that is going, and return its logits."""
        ctx, broadcast = self._ctx, self._ranks.broadcast
        batch = pack(ctx, broadcast(first), lay_out(ctx, broadcast(going), size))
        broadcast(batch.tokens)
        context, start = batch.context - self._skipped, batch.query_start
        kept = {layer: (table, context) for layer, table in self._tables.items()}
        hidden, _ = self._model.body(batch._replace(kept_pages=kept))
        rows = ctx.kernels.logit_rows(start, start, first, ctx.slots.prompt_length, len(hidden[0]))
        return Logits(self._model.head(hidden), start, rows)

    def _follow_choose_pages(self, size: int) -> None:
        self.choose_pages(self._first, self._fed)

    def _follow_sparse_pass(self, size: int) -> None:
        self.sparse_pass(self._first, self._fed, size)


def _kind(layer: AttentionCache) -> tuple[int, int, int]:
    """Layers of one kind get their pages chosen in one launch."""
    return layer.group, layer.shape.heads, layer.shape.kv_heads
