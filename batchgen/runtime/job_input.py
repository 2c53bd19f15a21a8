"""Opens a job's input as Parquet shards, split by the model's tokenizer if that is asked for."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa

from batchgen.errors import Refusal
from batchgen.inputs import shards
from batchgen.inputs.listing import Listing
from batchgen.inputs.sources import Splitter, find_shards
from batchgen.inputs.staging import stage
from batchgen.model.checkpoint import Checkpoint
from batchgen.prompts.documents import text_tokenizer
from batchgen.runtime.model_settings import identify_tokenizer
from batchgen.runtime.recipe import resolve_prompt
from batchgen.settings import EDITION, Job, TextSettings
from batchgen.store.folder import OutputFolder
from batchgen.store.manifest import Manifest, read_manifest


class Input(NamedTuple):
    paths: list[Path]
    shards: list[shards.Shard]
    schema: pa.Schema


def open_input(
    patterns: Sequence[str],
    text: TextSettings,
    open_model: Callable[[], Checkpoint],
    staging: Path,
    output: Path | None = None,
    stored: Manifest | None = None,
    check_sources: bool = True,
) -> Input:
    """The input as Parquet. What must be converted or split for that goes into `staging`.

    Without `check_sources`, a begun job takes its shards from the listing, if that still holds.
    """
    listing = Listing(staging, patterns, text)
    if not check_sources and stored and (paths := listing.read(stored.shards)):
        return Input(paths, stored.shards, stored.schema)
    edition = stored.recipe.edition if stored else EDITION
    try:
        files = find_shards(patterns, text, staging, output, edition)
        if text.split_tokens:
            whole, model = _describe(files, None, edition), open_model()
            column = resolve_prompt(text, whole.schema)["document_column"]
            tokenizer = (text_tokenizer(model.tokenizer, edition), identify_tokenizer(model))
            splitter = Splitter(
                *tokenizer, column, text.split_tokens, whole.schema, edition, staging
            )
            sources = list(map(splitter.source, whole.paths, whole.shards))
            files = stage(sources, staging, text.max_examples)
        found = _describe(files, stored, edition)
    except Refusal:
        listing.withdraw()
        raise
    listing.write(found.paths, found.shards)
    return found


def is_listed(job: Job) -> bool:
    """Whether the last check of the sources found the job's own shards, and it can't be growing.

    Then one worker's check is enough for all. The others ask again before they begin.
    """
    folder = OutputFolder(job.output)
    if (stored := read_manifest(folder)) is None:
        return False
    paths = Listing(folder.staging, job.inputs, job.text).read(stored.shards)
    return paths is not None and not stored.is_complete(folder)


def _describe(
    files: list[tuple[Path, shards.Partition]], stored: Manifest | None, edition: int
) -> Input:
    paths = [path for path, _ in files]
    if stored is not None:
        shards.check_unchanged(paths, stored.shards)
        if len(paths) == len(stored.shards):
            return Input(paths, stored.shards, stored.schema)
    return Input(paths, *shards.scan(paths, [partition for _, partition in files], edition))
