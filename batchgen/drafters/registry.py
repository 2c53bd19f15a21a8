"""Opens `--draft-model`, a small model or an EAGLE-3 head, and checks it for the target."""

import json
import logging

from batchgen.drafters.eagle3_checkpoint import HeadCheckpoint, describes_head
from batchgen.errors import Refusal
from batchgen.model.checkpoint import SMALL_FILES, Checkpoint, fetch, opening
from batchgen.settings import SpeedSettings

log = logging.getLogger(__name__)

FLAG = "--draft-model"
DraftCheckpoint = Checkpoint | HeadCheckpoint


def open_drafter(
    speed: SpeedSettings, target: Checkpoint, weights: bool = True
) -> DraftCheckpoint | None:
    """Without `weights` nothing large is downloaded, and an EAGLE-3 head gives None."""
    name = speed.draft_model
    if name is None:
        return None
    if speed.speculate in ("off", "ngram") or speed.num_speculative_tokens == 0:
        log.info("--draft-model is not used with these settings")
        return None
    with opening(name, FLAG):
        config = json.loads((fetch(name, None, FLAG, SMALL_FILES) / "config.json").read_bytes())
    kind = "eagle3" if describes_head(config) else "draft"
    if speed.speculate not in ("auto", kind):
        what = "an EAGLE-3 head" if kind == "eagle3" else "a whole model, not an EAGLE-3 head"
        raise Refusal(f"{FLAG} {name} is {what}. Use --speculate {kind} or auto.")
    if kind == "eagle3":
        return HeadCheckpoint(name, config, target) if weights else None
    draft = Checkpoint(name, flag=FLAG, dummy=target.dummy, weights=weights)
    if not target.dummy:
        _check_tokenizer(draft, target)
    return draft


def _check_tokenizer(draft: Checkpoint, target: Checkpoint) -> None:
    ours, theirs = target.tokenizer.get_vocab(), draft.tokenizer.get_vocab()
    # Models of one family often differ in their added tokens, which only costs a few drafts.
    added = target.tokenizer.get_added_vocab().keys() | draft.tokenizer.get_added_vocab().keys()
    if differing := {token for token, _ in ours.items() ^ theirs.items()} - added:
        raise Refusal(
            f"{FLAG} {draft.name} has another tokenizer than {target.name}: {len(differing):,} "
            "tokens differ. Choose a smaller model of the same family, or --speculate ngram."
        )
