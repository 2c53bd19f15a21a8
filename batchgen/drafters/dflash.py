"""Drafts with a DFlash or DSpark head, which runs once for a whole block of drafts.

The target's hidden states become the keys and values of the head's layers. The last known token and
some mask tokens then pass through those together. DSpark also biases each draft by the one before.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from batchgen.device.context import StepContext
from batchgen.device.forward import Logits, lay_out
from batchgen.drafters.base import DraftCheckpoint, DrafterSpec
from batchgen.drafters.chained import SHIFT, HeadDrafter
from batchgen.drafters.dflash_checkpoint import BlockCheckpoint
from batchgen.drafters.head import Head, HeadSource, fill_head
from batchgen.drafters.head_files import HeldTensors, rising_ids
from batchgen.engine.plan import Passes
from batchgen.model.attention import Batch
from batchgen.model.cache import KVCache, caches_by_config
from batchgen.model.checkpoint import Checkpoint
from batchgen.model.footprint import count_weights
from batchgen.model.fused.attention import Attention
from batchgen.model.fused.decoder import LayerStack
from batchgen.model.linear import merged
from batchgen.model.loader.tensors import Tensors
from batchgen.model.paged import PagedModel
from batchgen.model.support import freeze_rotary
from batchgen.settings import Precision

# Copies of the target's weights, and the inverse of d2t.
UNUSED = ("embed_tokens.", "lm_head.", "verifier_", "t2d", "d2t")


class BlockHead(Head):
    def __init__(
        self, checkpoint: BlockCheckpoint, module: Any, tensors: Tensors, target: PagedModel
    ) -> None:
        config, kernels = module.config, target.kernels
        self.name, self.aux_layers = checkpoint.kind, checkpoint.aux_layers
        self.checkpoint, self.ranks, self.width = checkpoint, target.ranks, config.hidden_size
        counted = count_weights(module)
        self.weights = counted.body + (counted.head or target.weights.head)
        caches = caches_by_config(config, self.ranks.size, kernels, target.dtype, target.device)
        for cache, window, mask in zip(caches, checkpoint.windows, checkpoint.masks, strict=True):
            cache.shape = cache.shape._replace(window=window, mask=mask)
        self.cache = KVCache(caches)
        self.shapes = self.cache.shapes

        self._target, self._eps, self._embedding = (
            target,
            config.rms_norm_eps,
            module.model.embed_tokens,
        )
        self._stack = LayerStack(module.model, self.cache, self.ranks, stores_alone=True)
        weights = module.state_dict()
        self._hidden_norm = weights["hidden_norm.weight"]
        self._token_features = weights.get("markov_head.markov_w1.weight")
        self._matmuls = {
            name.rpartition(".")[2]: merged(weights, kernels, name)
            for key in weights
            if (name := key.removesuffix(".weight")).endswith(("fc", "lm_head", "w2", "proj"))
        }
        self._columns: Tensor | slice = slice(target.vocab)
        if checkpoint.draft_vocab != config.vocab_size and isinstance(tensors, HeldTensors):
            offsets = tensors.read("d2t", checkpoint.draft_vocab)
            ids, order = rising_ids(checkpoint, offsets, config.vocab_size, target.vocab)
            self.ids, order = ids.to(target.device, torch.int32), order[: len(ids)]
            in_order = torch.equal(order, torch.arange(len(ids)))
            self._columns = slice(len(ids)) if in_order else order.to(target.device)

    def mix(self, aux_states: Sequence[Tensor]) -> Tensor:
        joined = self._matmuls["fc"](torch.cat(list(aux_states), 1))
        return self._target.kernels.add_norm(None, joined, self._hidden_norm, self._eps)[0]

    def store(self, batch: Batch, hidden: Tensor) -> None:
        for layer, cos_sin in self._stack.with_rotations(batch):
            assert isinstance(layer.mixer, Attention)
            layer.mixer.store(hidden, cos_sin, batch)

    def block(self, batch: Batch) -> Tensor:
        if self._embedding is not None:
            embedded = self._embedding(batch.tokens.clamp(min=0))
        else:
            embedded = self._target.embed(batch.tokens)
            scale = getattr(self._target.embedding, "embed_scale", None)
            if scale is not None and not self.checkpoint.scaled_embedding:
                embedded = embedded / scale.to(embedded.dtype)
        return self._stack.finish(self._stack.run(embedded, batch)[0])[0]

    def logits(self, hidden: Tensor) -> Tensor:
        if "lm_head" in self._matmuls:
            logits = self.ranks.gather(self._matmuls["lm_head"](hidden))
        else:
            logits = self._target.decoder.logits(hidden)
        cap = self.checkpoint.cap
        return self._target.kernels.soft_cap(logits, cap) if cap else logits

    def condition(
        self,
        logits: Tensor,  # [rows, at least the head's vocabulary]
        hidden: Tensor,  # [rows, width]
        previous: Tensor,  # [rows] int32: the token before each draft
        state: Tensor,  # [rows, rank]: a recurrent Markov head's, which is updated in place
    ) -> tuple[Tensor, Tensor | None]:
        """On rank 0: the logits of `ids` given the previous tokens, and each draft's chance."""
        matmuls, seen = self._matmuls, [hidden]
        if self._token_features is not None:
            features = self._token_features[previous]
            seen += [features] * self.checkpoint.confidence_sees_token
            if "gate_proj" in matmuls:
                features = (
                    features * matmuls["gate_proj"](torch.cat([hidden, features], 1)).sigmoid()
                )
            elif "joint_proj" in matmuls:
                joint = matmuls["joint_proj"](torch.cat([state, features, hidden], 1))
                gate, candidate, output = joint.chunk(3, 1)
                state.lerp_(candidate.tanh(), 1 - gate.sigmoid())
                features = output.tanh()
            logits = matmuls["markov_w2"](features).add_(logits[:, : self.checkpoint.draft_vocab])
        chance = None
        if self.checkpoint.has_confidence:
            chance = matmuls["proj"](torch.cat(seen, 1))[:, 0].float().sigmoid().nan_to_num()
        return logits[:, self._columns], chance


@dataclass
class BlockSource(HeadSource):
    checkpoint: BlockCheckpoint

    def skeleton(self, dtype: torch.dtype) -> PreTrainedModel:
        return self.checkpoint.skeleton(dtype)

    def load(self, target: PagedModel, precision: Precision) -> BlockHead:
        tensors = self.checkpoint.open(module := self.skeleton(target.dtype), target)
        fill_head(module, tensors, target)
        unread = tensors.unread if isinstance(tensors, HeldTensors) else ()
        if strange := sorted(name for name in unread if not name.startswith(UNUSED)):
            raise self.checkpoint.unusable(
                f"it has {strange[0]}, which by its config it should not"
            )
        freeze_rotary(module)
        return BlockHead(self.checkpoint, module, tensors, target)


class BlockDrafter(HeadDrafter):
    """A block is only as long as the drafts that the budget wants, so its cost follows theirs."""

    shift = 0

    def __init__(self, ctx: StepContext, head: BlockHead, target: PagedModel) -> None:
        super().__init__(ctx, head, target)
        checkpoint, slots = head.checkpoint, ctx.capacity.slots
        self._block_head, self._skipped = head, int(not checkpoint.from_anchor)
        self.max_depth = checkpoint.block_size - self._skipped
        # Each slot's block is left in `_mixed`, from this index on.
        self._block_start = ctx.buffers.zeros(slots)
        self._state = ctx.buffers.zeros(slots, checkpoint.markov_rank, dtype=target.dtype)

    def run_passes(self, passes: Passes, slots: int) -> list[tuple[int, int]]:
        ctx, block = self._ctx, passes.depth + self._skipped
        slots = min(slots, ctx.capacity.step_tokens // block)
        ctx.upload_passes(passes._replace(slots=slots, tokens=block))
        ctx.run(self._choose_slots)
        sizes: list[tuple[int, int]] = []
        while len(sizes) < passes.depth and (rows := self._chain.count_rows(slots)):
            if not sizes:
                tokens = ctx.size(slots * block, ctx.capacity.step_tokens)
                self._phases.run(self._read_block, "block", tokens)
            self._phases.run(self._draw, "logits", rows)
            sizes.append((rows, rows))
        return sizes

    def _choose_slots(self) -> None:
        self._begin_chains()
        self._state.zero_()

    def _read_block(self, size: int) -> None:
        ctx, state = self._ctx, self._ctx.slots
        first = state.length - 1
        # A slot has no pages past its limit.
        fed = self._chain.state.going * torch.minimum(ctx.plan.pass_tokens, state.limit - first)
        batch = self._phases.batch(first, fed, size)
        starts, tokens = batch.query_start[:-1], len(batch.tokens)
        masked = starts.new_ones(tokens + 1, dtype=torch.bool).index_fill_(0, starts.long(), False)
        batch.tokens.masked_fill_(masked[:tokens], self._block_head.checkpoint.mask_token)
        self._mixed[:tokens] = self._phases.block(batch)
        torch.add(starts, self._skipped, out=self._block_start)

    def _draw(self, size: int) -> None:
        ctx, chain = self._ctx, self._chain.state
        start, size = lay_out(ctx, chain.going, size)
        rows = ctx.kernels.logit_rows(
            start, start, chain.first, ctx.slots.prompt_length, size, SHIFT
        )
        indices = (self._block_start + chain.depth).clamp(max=len(self._mixed) - 1)
        hidden, state = self._mixed[indices[rows.slots]], self._state[rows.slots]
        logits, previous = self._phases.logits(hidden), self._chain.latest_tokens(rows)
        logits, chance = self._block_head.condition(logits, hidden, previous, state)
        if self._block_head.checkpoint.markov_type == "rnn":
            torch.index_select(state, 0, start[:-1].clamp(max=size - 1), out=self._state)
        self._chain.extend(Logits(logits, start, rows), self._head.ids, chance)


def block_spec(head: Head) -> DrafterSpec:
    assert isinstance(head, BlockHead)
    return DrafterSpec(
        lambda ctx, target: BlockDrafter(ctx, head, target),
        [head.cache],
        shapes=head.shapes,
        draft_margin=int(not head.checkpoint.from_anchor),
    )


def open_block_head(
    name: str, config: dict[str, Any], target: Checkpoint, weights: bool
) -> DraftCheckpoint:
    source = BlockSource(checkpoint := BlockCheckpoint(name, config, target))
    if weights and not target.dummy:
        checkpoint.fetch(config)
    return DraftCheckpoint(
        name,
        lambda model, loader: block_spec(loader.head(source)),
        head=source,
        aux_layers=checkpoint.aux_layers,
    )
