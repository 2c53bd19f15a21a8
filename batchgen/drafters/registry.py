"""Which drafters a job uses: those without weights, the model's own, and `--draft-model`."""

import logging
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from batchgen.device.sparse import sparse_layers
from batchgen.distributed.sharding import why_not_sharded
from batchgen.drafters.assistant import describes_assistant, open_assistant
from batchgen.drafters.base import FLAG, DraftCheckpoint, DrafterSpec
from batchgen.drafters.dflash import open_block_head
from batchgen.drafters.dflash_checkpoint import block_kind
from batchgen.drafters.draft_model import open_draft_model
from batchgen.drafters.eagle3 import open_head
from batchgen.drafters.eagle3_checkpoint import describes_head
from batchgen.drafters.grammar import GrammarDrafter
from batchgen.drafters.mtp import find_mtp_head
from batchgen.drafters.ngram import NgramDrafter, table_entries
from batchgen.engine.capacity import Capacity
from batchgen.engine.speculation.sparsity import LEAST_CONTEXT, PERCENTS
from batchgen.errors import Refusal
from batchgen.model.cache import KVCache
from batchgen.model.checkpoint import Checkpoint
from batchgen.model.repository import Repository, read_object
from batchgen.settings import SpeedSettings
from batchgen_kernels.sparse_kv import count_kept

log = logging.getLogger(__name__)

# The most pages that a sparse pass reads of a request. Each takes 4 bytes for every slot, layer and
# KV head.
MOST_KEPT_PAGES = 256


class Format(NamedTuple):
    description: str
    matches: Callable[[dict[str, Any]], bool]  # is given config.json
    # It is given the name, config.json, the target, and whether to download weights.
    open: Callable[[str, dict[str, Any], Checkpoint, bool], DraftCheckpoint]


# By their value of --speculate. The first that matches is used.
FORMATS = {
    "assistant": Format("a Gemma 4 assistant", describes_assistant, open_assistant),
    "dflash": Format("a DFlash head", lambda c: block_kind(c) == "dflash", open_block_head),
    "dspark": Format("a DSpark head", lambda c: block_kind(c) == "dspark", open_block_head),
    "eagle3": Format("an EAGLE-3 head", describes_head, open_head),
    "draft": Format("a whole model, not a head", lambda config: True, open_draft_model),
}


def weightless_drafters(speed: SpeedSettings, has_grammar: bool) -> list[DrafterSpec]:
    specs = [DrafterSpec(lambda ctx, target: GrammarDrafter(ctx))] if has_grammar else []
    if speed.speculate in ("auto", "ngram"):
        specs.append(DrafterSpec(lambda ctx, target: NgramDrafter(ctx, speed.ngram_table_bytes)))
    return specs


def count_kept_pages(speed: SpeedSettings, cache: KVCache, batch: Capacity) -> int:
    """`Capacity.kept_pages`. With fixed drafts nothing can pause, so `auto` leaves it out."""
    may_pay = speed.speculate == "auto" and batch.context > LEAST_CONTEXT and not batch.fixed_drafts
    if not batch.drafts or not (may_pay or speed.speculate == "self"):
        return 0
    if sparse_layers(cache, batch.context):
        return count_kept(batch.slot_pages, max(PERCENTS), MOST_KEPT_PAGES)
    if may_pay:
        return 0
    raise Refusal(
        "--speculate self needs a model with no recurrent layers, and with some layers that read "
        "the whole context. Use --speculate auto."
    )


def weightless_bytes(speed: SpeedSettings, device: torch.device) -> dict[str, int]:
    """The memory that those drafters take, by the flag that sizes it."""
    if speed.speculate not in ("auto", "ngram") or speed.num_speculative_tokens == 0:
        return {}
    entries = table_entries(speed.ngram_table_bytes, device)
    return {"--ngram-table-bytes": entries * torch.int64.itemsize}


def open_drafters(
    speed: SpeedSettings, target: Checkpoint, weights: bool = True
) -> list[DraftCheckpoint]:
    """Without `weights` nothing large is downloaded, and the results can't be loaded."""
    found = [*_open_own_head(speed, target, weights), *_open_named(speed, target, weights)]
    for drafter in found:
        size = speed.tensor_parallel_size
        if drafter.head and (
            reason := why_not_sharded(drafter.head.skeleton(torch.float32).config, size)
        ):
            raise Refusal(f"-tp {size} does not suit {FLAG} {drafter.name}: {reason}.")
    return found


def _open_own_head(
    speed: SpeedSettings, target: Checkpoint, weights: bool
) -> list[DraftCheckpoint]:
    if speed.speculate not in ("auto", "mtp") or speed.num_speculative_tokens == 0:
        return []
    if (head := find_mtp_head(target, weights)) is None and speed.speculate == "mtp":
        raise Refusal(f"{target.name} has no MTP head that batchgen can run. Use --speculate auto.")
    return [head] if head else []


def _open_named(speed: SpeedSettings, target: Checkpoint, weights: bool) -> list[DraftCheckpoint]:
    name = speed.draft_model
    if name is None:
        return []
    if speed.speculate in ("off", "ngram", "self", "mtp") or speed.num_speculative_tokens == 0:
        log.info("--draft-model is not used with these settings")
        return []
    # An adapter has no config.json, and is a whole model with its base.
    config = read_object(Repository(name, None, FLAG).folder / "config.json")
    kind, found = next(item for item in FORMATS.items() if item[1].matches(config))
    if speed.speculate not in ("auto", kind):
        raise Refusal(f"{FLAG} {name} is {found.description}. Use --speculate {kind} or auto.")
    return [found.open(name, config, target, weights)]
