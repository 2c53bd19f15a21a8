"""Opens a job's input as Parquet shards, split by the model's tokenizer if that is asked for."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa

from batchgen.inputs import shards
from batchgen.inputs.sources import Splitter, find_shards
from batchgen.inputs.staging import stage
from batchgen.model.checkpoint import Checkpoint
from batchgen.prompts.documents import as_text
from batchgen.runtime.model_settings import identify_tokenizer
from batchgen.runtime.recipe import resolve_prompt
from batchgen.settings import TextSettings
from batchgen.store.manifest import Manifest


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
) -> Input:
    """The input as Parquet. What must be converted or split for that goes into `staging`."""
    files = find_shards(patterns, text, staging, output)
    if text.split_tokens:
        whole, model = _describe(files, None), open_model()
        column = resolve_prompt(text, whole.schema)["document_column"]
        splitter = Splitter(
            as_text(model.tokenizer, model.edition),
            identify_tokenizer(model),
            column,
            text.split_tokens,
            whole.schema,
        )
        sources = list(map(splitter.source, whole.paths, whole.shards))
        files = stage(sources, staging, text.max_examples)
    return _describe(files, stored)


def _describe(files: list[tuple[Path, shards.Partition]], stored: Manifest | None) -> Input:
    paths = [path for path, _ in files]
    if stored is not None:
        shards.check_unchanged(paths, stored.shards)
        if len(paths) == len(stored.shards):
            return Input(paths, stored.shards, stored.schema)
    return Input(paths, *shards.scan(paths, [partition for _, partition in files]))
