"""What a reopened chunk takes from its earlier part."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from batchgen.config import Recipe
from batchgen.engine.reasoning import join_thinking
from batchgen.engine.request import Request
from batchgen.job.documents import Tokenizer
from batchgen.job.folder import OutputFolder
from batchgen.job.manifest import Manifest, Reopening
from batchgen.job.parts import read_part, sample_columns

Written = dict[str, Any]  # a sample's columns


@dataclass(frozen=True)
class Earlier:
    """By the samples' numbers in the chunk. An error is in neither, and starts afresh."""

    kept: dict[int, Written] = field(default_factory=dict)
    continued: dict[int, Written] = field(default_factory=dict)


def find_reopened(table: pa.Table, recipe: Recipe, reopening: Reopening) -> NDArray[np.bool_]:
    """A truncated sample is reopened only if it now has room."""
    reasons, lengths = table["finish_reason"].to_numpy(), table["completion_tokens"].to_numpy()
    room = recipe.max_model_len - table["prompt_tokens"].to_numpy()
    longer = (reasons == "length") & (lengths < room) & (lengths < recipe.raised_max_tokens)
    return ((reasons == "error") & reopening.errors) | (longer & reopening.truncated)


def read_earlier(folder: OutputFolder, manifest: Manifest, chunk: int) -> Earlier:
    earlier = Earlier()
    if chunk in manifest.reopening.kept and folder.part(chunk).exists():
        table = read_part(folder.part(chunk), sample_columns(manifest.recipe))
        reopened = find_reopened(table, manifest.recipe, manifest.reopening)
        # To a worker that stalled here, the part may be of a later round, and longer.
        samples = len(manifest.chunk_rows(chunk)) * manifest.recipe.n
        for number, written in enumerate(table.slice(0, samples).to_pylist()):
            if not reopened[number]:
                earlier.kept[number] = written
            elif written["finish_reason"] == "length":
                earlier.continued[number] = written
    return earlier


def continue_from(written: Written, request: Request, recipe: Recipe, tokenizer: Tokenizer) -> None:
    """Give the request's sample what was written: its tokens if they were kept, else its text's."""
    sample, tags = request.sample, recipe.reasoning_tags
    if recipe.token_ids:
        sample.tokens = written["completion_token_ids"]
        sample.logprobs = written.get("completion_logprobs", [])
    else:
        text = join_thinking(
            written.get("reasoning"), written["completion"], tags, sample.begins_thinking
        )
        # The cut may have fallen inside a character.
        sample.tokens = tokenizer.encode(
            text.rstrip("\ufffd"),
            add_special_tokens=False,
            split_special_tokens=not tags,
            verbose=False,
        )
    sample.decode_steps = max(len(sample.tokens) - written["accepted_tokens"], 0)
    for name in ("draft_tokens", "cached_tokens", "first_token_seconds", "seconds"):
        setattr(sample, name, written[name])
    if len(sample.tokens) >= request.max_tokens:
        sample.finish_reason = "length"
