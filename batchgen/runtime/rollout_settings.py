"""Resolves `--rollout`: reads the function's file, checks it, and pins it."""

import hashlib
import logging
import tokenize
from dataclasses import replace
from pathlib import Path

import pyarrow as pa

from batchgen.errors import Refusal
from batchgen.inputs.staging import write_once
from batchgen.packages import require
from batchgen.rollouts.pool import read_result_schema
from batchgen.rollouts.wire import Source
from batchgen.settings import Recipe, TextSettings
from batchgen.settings.declaration import flag_of
from batchgen.store.folder import OutputFolder
from batchgen.store.manifest import Manifest

log = logging.getLogger(__name__)

# The function builds its own prompts and its own columns, so these would do nothing.
NOT_FOR_ROLLOUTS = (
    *("prompt_column", "prompt_template", "prompt_variants", "system_template", "tools_column"),
    *("truncate_documents", "json_schema_column", "parse_json"),
    *("token_ids", "logprobs", "top_logprobs", "prompt_logprobs"),
)
MOST_SOURCE_BYTES = 2**24


def read_source(rollout: str) -> Source:
    name, _, function = rollout.rpartition(":")
    if not name or not function.isidentifier():
        raise Refusal(f"--rollout {rollout} must name a file and a function, as in solve.py:solve.")
    try:
        if (path := Path(name).absolute()).stat().st_size > MOST_SOURCE_BYTES:
            raise Refusal(f"--rollout {name} is over {MOST_SOURCE_BYTES >> 20} MiB, the limit.")
        with tokenize.open(path) as file:
            return Source(str(path), file.read(), function)
    except (OSError, SyntaxError, UnicodeError) as error:
        raise Refusal(f"Can't read --rollout {name}: {error}") from error


def source_hash(source: Source) -> str:
    return hashlib.blake2b(source.text.rstrip("\n").encode(), digest_size=16).hexdigest()


def with_rollout(recipe: Recipe, text: TextSettings, schema: pa.Schema) -> Recipe:
    if text.rollout is None:
        return recipe
    if unused := next((name for name in NOT_FOR_ROLLOUTS if getattr(text, name)), None):
        raise Refusal(
            f"{flag_of(unused)} can't be used with --rollout, whose function decides that."
        )
    require("msgspec")
    source = read_source(text.rollout)
    return replace(
        recipe,
        rollout=source.function,
        rollout_source=source_hash(source),
        result_schema=read_result_schema(source),
    )


def accept_change(
    recipe: Recipe, folder: OutputFolder, stored: Manifest | None, meant: bool
) -> Recipe:
    """Let an edited file pass for the job's own, if that is meant or an earlier run said so."""
    if stored is None or not (recipe.rollout and stored.recipe.rollout):
        return recipe
    if meant or _kept_copy(folder, str(recipe.rollout_source)).exists():
        return replace(recipe, rollout_source=stored.recipe.rollout_source)
    return recipe


def keep_source(folder: OutputFolder, source: Source) -> None:
    """Keep each version that the job has run, which also marks it as accepted."""
    if not (path := _kept_copy(folder, source_hash(source))).exists():
        write_once(path, lambda file: file.write(source.text.encode()))


def _kept_copy(folder: OutputFolder, digest: str) -> Path:
    return folder.state / f"rollout-{digest}.py"
