"""Begins a job, or resumes it: running the same command again continues from the files.

This module checks the command against the stored manifest (manifest.py). Chunks that have a part
(folder.py) are then skipped. A worker claims each other chunk (claims.py) and replays its journal
(journal.py), so its samples continue from their last saved token. If a finished job is given more
rows or a higher `--n`, it starts a new round (rounds.py).
"""

import errno
import json
import math
import os
from dataclasses import asdict, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from batchgen.errors import Refusal
from batchgen.inputs.columns import PLACEHOLDER, own_fields
from batchgen.inputs.shards import changed_input
from batchgen.settings import Recipe
from batchgen.settings.declaration import flag_of
from batchgen.store import rounds
from batchgen.store.folder import MOST_CHUNKS, STATE, OutputFolder, opened_folder, publish_folder
from batchgen.store.identity import Identity
from batchgen.store.manifest import Manifest, require_manifest, unless_reopened

NO_LINKS = (errno.EPERM, errno.EXDEV, errno.EMLINK, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP)
# What messages call the recipe's values that no flag is named after.
WITHOUT_FLAGS = {
    "edition": "the edition of batchgen's rules",
    "chat_tools_column": "the column of the chats' tools",
    "end_tokens": "the list of end tokens",
    "suppress_tokens": "the model's suppress_tokens",
    "begin_suppress_tokens": "the model's begin_suppress_tokens",
    "reasoning_tags": "--reasoning",
    "tool_calls": "the column of tool calls",
    "derived_columns": "what the templates and paths read besides columns",
}


def check_new_output(folder: OutputFolder) -> None:
    """Refuse an output that can't hold a job, or a new one with files that would read as parts."""
    if folder.root.exists() and not folder.state.exists():
        if not folder.root.is_dir():
            raise Refusal(f"--output {folder.root} is a file. Name a folder.")
        visible = sorted(p.name for p in folder.root.iterdir() if not p.name.startswith((".", "_")))
        # Another worker may have begun the job, and written a part, since the first look.
        if visible and not folder.state.exists():
            raise Refusal(
                f"--output {folder.root} holds other files, such as {visible[0]}. "
                "Name a new or empty folder."
            )
    _try_hard_link(folder.root)


def _try_hard_link(root: Path) -> None:
    """Link a file from one folder into another, as each part will be, and leave nothing behind."""
    place = next(path for path in (root, *root.absolute().parents) if path.is_dir())
    try:
        trial = TemporaryDirectory(".tmp", f"{STATE}-", place, ignore_cleanup_errors=True)
    except OSError:
        # A job can be planned, and a complete one checked, without the right to write here.
        return
    with trial as name:
        source = Path(name, "work", "part")
        source.parent.mkdir()
        source.touch(exist_ok=False)
        try:
            os.link(source, Path(name, "part"))
        except OSError as error:
            if error.errno not in NO_LINKS:
                raise
            raise Refusal(
                f"--output {root} is on a file system that makes no hard links between folders "
                f"({error.strerror}). batchgen needs them to write each part exactly once. Choose "
                "an --output on another, such as Lustre, GPFS, NFS or BeeGFS 7.4."
            ) from error


def join_job(folder: OutputFolder, wanted: Manifest) -> Manifest:
    """Begin or grow the job if need be, and return the manifest that all its workers share."""
    if not folder.state.exists():
        _begin_job(folder, replace(wanted, identity=Identity.new()))
    while True:
        stored = require_manifest(folder)
        with unless_reopened(folder, stored):
            if check_same_job(folder, stored, wanted):
                rounds.grow(folder, stored, wanted)
            elif not (stored.bind(folder).work.exists() or stored.is_complete(folder)):
                rounds.carry_over(folder, stored)
            else:
                return stored


def _begin_job(folder: OutputFolder, manifest: Manifest) -> None:
    new = manifest.bind(folder)
    subfolders = [path.relative_to(new.state) for path in (new.round_folder, new.work, new.workers)]
    folder.root.mkdir(parents=True, exist_ok=True)
    with opened_folder(folder.root) as root:
        publish_folder(root, STATE, manifest.to_json(), subfolders)


def check_same_job(folder: OutputFolder, stored: Manifest, wanted: Manifest) -> bool:
    """Refuse any difference from the stored job but added rows or samples. True if it grows."""
    differences = []
    if stored.model.weights != wanted.model.weights:
        differences.append(
            f"--model was {stored.model}; {wanted.model} has other weights or config"
        )
    if stored.model.tokenizer != wanted.model.tokenizer:
        differences.append(
            f"the tokenizer of {wanted.model} is not the one that the job began with"
        )
    differences += recipe_differences(stored.recipe, wanted.recipe)
    if differences:
        raise Refusal(
            f"{folder.root} was begun with other settings:\n"
            + "".join(f"  {difference}\n" for difference in differences)
            + "Use the earlier settings to resume, or choose a new --output."
        )
    if len(wanted.shards) < len(stored.shards):
        raise changed_input("another worker began it with other files")
    for before, after in zip(stored.shards, wanted.shards, strict=False):
        if not before.matches(after):
            raise changed_input(f"{after.name} has other content than {before.name} had")
    more_rows = _more_rows(stored.recipe, wanted.recipe) or len(wanted.shards) > len(stored.shards)
    if not more_rows and wanted.recipe.n == stored.recipe.n:
        return False
    _check_growth(folder, stored, wanted)
    return True


def recipe_differences(stored: Recipe, wanted: Recipe) -> list[str]:
    """Each setting that keeps a job from resuming or growing, in words."""
    then, now = asdict(stored), asdict(wanted)
    # `retry --truncated` may have raised the limit. Accept the original or the raised one.
    now["raised_max_tokens"] = then["raised_max_tokens"]
    if now["max_tokens"] == then["raised_max_tokens"]:
        now["max_tokens"] = then["max_tokens"]
    if _more_rows(stored, wanted):
        now["max_examples"] = then["max_examples"]
    now["n"] = min(now["n"], then["n"])
    return [_describe(k, then[k], now[k]) for k in then if then[k] != now[k]]


def _more_rows(stored: Recipe, wanted: Recipe) -> bool:
    return (wanted.max_examples or math.inf) > (stored.max_examples or math.inf)


def _check_growth(folder: OutputFolder, stored: Manifest, wanted: Manifest) -> None:
    if not stored.is_complete(folder):
        was, it_is = stored.recipe.max_examples, wanted.recipe.max_examples
        if stored.recipe.n != wanted.recipe.n:
            how = _describe("n", stored.recipe.n, wanted.recipe.n)
        elif PLACEHOLDER in stored.schema.names:
            how = f"it had {stored.rows:,} rows, and --rows now gives {wanted.rows:,}"
        elif was != it_is:
            how = _describe("max_examples", was, it_is)
        else:
            how = f"it had {len(stored.shards)} files and now has {len(wanted.shards)}"
        raise Refusal(
            f"{folder.root} is unfinished, and only a finished job can grow: {how}. "
            "Finish it with the earlier input and settings first."
        )
    if own_fields(wanted.schema) != own_fields(stored.schema):
        odd = [f"{f.name} ({f.type})" for f in own_fields(wanted.schema) if f not in stored.schema]
        raise changed_input(f"the new rows have other columns: {', '.join(odd)}")
    if stored.chunks == MOST_CHUNKS and wanted.rows > stored.rows:
        raise Refusal(f"{folder.root} has the most parts that a job can. Choose a new --output.")


def _describe(setting: str, then: Any, now: Any) -> str:
    if setting == "chat_template":
        if then and now:
            return "the model's chat template has changed, or --chat-template has"
        was, it_is = ("in use", "off") if then else ("off", "in use")
        return f"the chat template was {was} and is now {it_is} (see --no-chat-template)"

    if setting == "rollout_source":
        return "the --rollout file has changed; pass --rollout-changed if that is meant"

    if setting == "result_schema":
        return "the return type of the --rollout function, which gives the columns, has changed"

    if setting == "tool_use_template":
        return "the model's tool_use template has changed, or is no longer in use"

    def show(value: Any) -> str:
        return "not set" if value is None or value == () else json.dumps(value, ensure_ascii=False)

    name = WITHOUT_FLAGS.get(setting) or flag_of(setting)
    hint = ", but a job can only gain samples" if setting == "n" and now < then else ""
    return f"{name} was {show(then)} and is now {show(now)}{hint}"
