"""Which drafters a job uses: those without weights, and the one that `--draft-model` names."""

import logging
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from batchgen.drafters.base import FLAG, DraftCheckpoint, DrafterSpec
from batchgen.drafters.draft_model import open_draft_model
from batchgen.drafters.eagle3 import open_head
from batchgen.drafters.eagle3_checkpoint import describes_head
from batchgen.drafters.grammar import GrammarDrafter
from batchgen.drafters.ngram import NgramDrafter, table_entries
from batchgen.errors import Refusal
from batchgen.model.checkpoint import Checkpoint
from batchgen.model.repository import Repository, read_object
from batchgen.settings import SpeedSettings

log = logging.getLogger(__name__)


class Format(NamedTuple):
    description: str
    matches: Callable[[dict[str, Any]], bool]  # is given config.json
    # It is given the name, config.json, the target, and whether to download weights.
    open: Callable[[str, dict[str, Any], Checkpoint, bool], DraftCheckpoint]


# By their value of --speculate. The first that matches is used.
FORMATS = {
    "eagle3": Format("an EAGLE-3 head", describes_head, open_head),
    "draft": Format("a whole model, not an EAGLE-3 head", lambda config: True, open_draft_model),
}


def weightless_drafters(speed: SpeedSettings, has_grammar: bool) -> list[DrafterSpec]:
    specs = [DrafterSpec(lambda ctx, target: GrammarDrafter(ctx))] if has_grammar else []
    if speed.speculate in ("auto", "ngram"):
        specs.append(DrafterSpec(lambda ctx, target: NgramDrafter(ctx, speed.ngram_table_bytes)))
    return specs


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
    name = speed.draft_model
    if name is None:
        return []
    if speed.speculate in ("off", "ngram") or speed.num_speculative_tokens == 0:
        log.info("--draft-model is not used with these settings")
        return []
    # An adapter has no config.json, and is a whole model with its base.
    config = read_object(Repository(name, None, FLAG).folder / "config.json")
    kind, found = next(item for item in FORMATS.items() if item[1].matches(config))
    if speed.speculate not in ("auto", kind):
        raise Refusal(f"{FLAG} {name} is {found.description}. Use --speculate {kind} or auto.")
    return [found.open(name, config, target, weights)]
