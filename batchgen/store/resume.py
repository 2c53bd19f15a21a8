"""Begins a job, or resumes it: running the same command again continues from the files.

This module checks the command against the stored manifest (manifest.py). Chunks that have a part
(folder.py) are then skipped. A worker claims each other chunk (claims.py) and replays its journal
(journal.py), so its samples continue from their last saved token. If a finished job is given more
rows, it starts a new round (rounds.py).
"""

import json
import math
from dataclasses import asdict
from typing import Any

from batchgen.errors import Refusal
from batchgen.inputs.columns import own_fields
from batchgen.inputs.shards import changed_input
from batchgen.settings.declaration import flag_of
from batchgen.store import rounds
from batchgen.store.folder import MOST_CHUNKS, OutputFolder, publish_folder
from batchgen.store.manifest import Manifest, require_manifest


def check_new_output(folder: OutputFolder) -> None:
    """Refuse a new output folder that holds other files, which would be read as parts."""
    if not folder.root.exists():
        return
    if not folder.root.is_dir():
        raise Refusal(f"--output {folder.root} is a file. Name a folder.")
    visible = sorted(p.name for p in folder.root.iterdir() if not p.name.startswith((".", "_")))
    if visible and not folder.state.exists():
        raise Refusal(
            f"--output {folder.root} holds other files, such as {visible[0]}. "
            "Name a new or empty folder."
        )


def join_job(folder: OutputFolder, wanted: Manifest) -> Manifest:
    """Begin or grow the job if need be, and return the manifest that all its workers share."""
    if not folder.state.exists():
        publish_folder(folder.state, wanted.to_json(), ("round-0/work", "workers"))
    while True:
        stored = require_manifest(folder)
        if check_same_job(folder, stored, wanted):
            rounds.grow(folder, stored, wanted)
        elif not (stored.bind(folder).work.exists() or stored.is_complete(folder)):
            rounds.carry_over(folder, stored)
        else:
            return stored


def check_same_job(folder: OutputFolder, stored: Manifest, wanted: Manifest) -> bool:
    """Refuse any difference from the stored job but added rows. True if rows were added."""
    differences = []
    if stored.model.weights != wanted.model.weights:
        differences.append(
            f"--model was {stored.model}; {wanted.model} has other weights or config"
        )
    if stored.model.tokenizer != wanted.model.tokenizer:
        differences.append(
            f"the tokenizer of {wanted.model} is not the one that the job began with"
        )
    then, now = asdict(stored.recipe), asdict(wanted.recipe)
    # `retry --truncated` may have raised the limit. Accept the original or the raised one.
    now["raised_max_tokens"] = then["raised_max_tokens"]
    if now["max_tokens"] == then["raised_max_tokens"]:
        now["max_tokens"] = then["max_tokens"]
    more_rows = (now["max_examples"] or math.inf) > (then["max_examples"] or math.inf)
    if more_rows:
        now["max_examples"] = then["max_examples"]
    differences += [_describe(k, then[k], now[k]) for k in then if then[k] != now[k]]
    if differences:
        raise Refusal(
            f"{folder.root} was begun with other settings:\n"
            + "".join(f"  {difference}\n" for difference in differences)
            + "Use the earlier settings to resume, or choose a new --output."
        )
    before, after = ([s.fingerprint for s in m.shards] for m in (stored, wanted))
    if after[: len(before)] != before:
        raise changed_input("another worker began it with other files")
    if not more_rows and after == before:
        return False
    _check_growth(folder, stored, wanted)
    return True


def _check_growth(folder: OutputFolder, stored: Manifest, wanted: Manifest) -> None:
    if not stored.is_complete(folder):
        was, it_is = stored.recipe.max_examples, wanted.recipe.max_examples
        how = f"it had {len(stored.shards)} files and now has {len(wanted.shards)}"
        raise Refusal(
            f"{folder.root} is unfinished, and only a finished job can grow: "
            f"{how if was == it_is else _describe('max_examples', was, it_is)}. "
            "Finish it with the earlier input and settings first."
        )
    if own_fields(wanted.schema) != own_fields(stored.schema):
        odd = [f"{f.name} ({f.type})" for f in own_fields(wanted.schema) if f not in stored.schema]
        raise changed_input(f"the new rows have other columns: {', '.join(odd)}")
    if wanted.rows > stored.rows_per_part * MOST_CHUNKS:
        most = stored.rows_per_part * MOST_CHUNKS
        raise Refusal(f"{folder.root} can grow to {most:,} rows at most. Choose a new --output.")


def _describe(setting: str, then: Any, now: Any) -> str:
    if setting == "chat_template":
        if then and now:
            return "the model's chat template has changed"
        was, it_is = ("in use", "off") if then else ("off", "in use")
        return f"the chat template was {was} and is now {it_is} (see --no-chat-template)"

    if setting == "reasoning_tags":
        setting = "reasoning"

    def show(value: Any) -> str:
        return "not set" if value is None or value == () else json.dumps(value, ensure_ascii=False)

    name = "the list of end tokens" if setting == "end_tokens" else flag_of(setting)
    name = f"the model's {setting}" if setting.endswith("suppress_tokens") else name
    return f"{name} was {show(then)} and is now {show(now)}"
