"""Rounds: `retry` and growth reopen chunks of a finished job, and new parts replace theirs."""

import shutil
import uuid
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from batchgen.errors import Failure, Refusal
from batchgen.settings import Recipe
from batchgen.store.columns import sample_columns
from batchgen.store.folder import OutputFolder, publish_folder, sync_folder, unless_gone
from batchgen.store.manifest import Manifest, Reopening, require_manifest
from batchgen.store.parts import (
    TOTALS_COLUMNS,
    Totals,
    read_part,
    read_totals,
    sum_samples,
)

Written = dict[str, Any]  # a sample as written in a part: its value in each column


@dataclass(frozen=True)
class EarlierSamples:
    """What a reopened chunk keeps or continues from its earlier part, by sample number."""

    kept: dict[int, Written] = field(default_factory=dict)
    continued: dict[int, Written] = field(default_factory=dict)


def find_reopened(table: pa.Table, recipe: Recipe, reopening: Reopening) -> NDArray[np.bool_]:
    """Mark the samples to redo. A truncated one is redone only if it now has room to go on."""
    reasons, lengths = table["finish_reason"].to_numpy(), table["completion_tokens"].to_numpy()
    room = recipe.max_model_len - table["prompt_tokens"].to_numpy()
    longer = (reasons == "length") & (lengths < room) & (lengths < recipe.raised_max_tokens)
    return ((reasons == "error") & reopening.errors) | (longer & reopening.truncated)


def read_earlier(folder: OutputFolder, manifest: Manifest, chunk: int) -> EarlierSamples:
    """Read a reopened chunk's part. Errors to redo are left out, so they start afresh."""
    earlier = EarlierSamples()
    if chunk in manifest.reopening.kept and folder.part(chunk).exists():
        table = read_part(folder.part(chunk), sample_columns(manifest.recipe))
        reopened = find_reopened(table, manifest.recipe, manifest.reopening)
        # If this worker stalled, the part may be from a later round by now, and have more rows.
        samples = len(manifest.chunk_rows(chunk)) * manifest.recipe.n
        for number, written in enumerate(table.slice(0, samples).to_pylist()):
            if not reopened[number]:
                earlier.kept[number] = written
            elif written["finish_reason"] == "length":
                earlier.continued[number] = written
    return earlier


def retry(folder: OutputFolder, errors: bool, max_tokens: int | None) -> int:
    """Reopen the errors, and the truncated samples if given a limit. Returns their number."""
    stored = require_manifest(folder)
    if not stored.is_complete(folder):
        raise Refusal(f"{folder.root} is unfinished. Run the job to its end before a retry.")
    recipe = stored.recipe
    if max_tokens is not None:
        least = recipe.raised_max_tokens or (0 if recipe.max_tokens_column else recipe.max_tokens)
        if max_tokens <= least:
            raise Refusal(f"--max-tokens must be above the job's limit of {least}.")
        recipe = replace(recipe, raised_max_tokens=max_tokens)
    reopening = Reopening({}, errors, max_tokens is not None)

    def keep(chunk: int) -> tuple[Totals, int]:
        table = read_part(folder.part(chunk), TOTALS_COLUMNS)
        reopened = find_reopened(table, recipe, reopening)
        return sum_samples(table.filter(~reopened), recipe.n), int(reopened.sum())

    _end_round(folder, stored)
    with ThreadPoolExecutor(16) as pool:
        found = list(pool.map(keep, range(stored.chunks)))
    reopening.kept.update({chunk: kept for chunk, (kept, count) in enumerate(found) if count})
    if reopening.kept and not _begin_round(folder, replace(stored, recipe=recipe), reopening):
        raise Failure(f"Another command has just reopened {folder.root}. Nothing was changed.")
    return sum(count for _, count in found)


def grow(folder: OutputFolder, stored: Manifest, wanted: Manifest) -> None:
    """Start a round with `wanted`'s added rows. The last chunk is reopened if it gains rows."""
    recipe = replace(stored.recipe, max_examples=wanted.recipe.max_examples)
    grown, last = replace(stored, recipe=recipe, shards=wanted.shards), stored.chunks - 1
    _end_round(folder, stored)
    gains = grown.chunk_rows(last) != stored.chunk_rows(last)
    # If the new rows need a companion column, every part is written again with it.
    first = last + (not gains) if wanted.schema.equals(stored.schema) else 0
    kept = {chunk: read_totals(folder.part(chunk)) for chunk in range(first, last + 1)}
    _begin_round(folder, replace(grown, schema=wanted.schema), Reopening(kept))


def carry_over(folder: OutputFolder, stored: Manifest) -> None:
    """Start a round for work left in one that has ended, as after deleting a damaged part."""
    earlier = stored.bind(folder)
    kept = {c: t for c, t in stored.reopening.kept.items() if not earlier.is_finished(c)}
    _begin_round(folder, stored, replace(stored.reopening, kept=kept))


def _end_round(folder: OutputFolder, stored: Manifest) -> None:
    """Remove the round's work/. Every write begins there, so a stalled worker's will fail."""
    work = stored.bind(folder).work
    ended = work.with_name(f"{uuid.uuid4().hex}.tmp")
    sync_folder(folder.root)
    with unless_gone():
        work.rename(ended)
    shutil.rmtree(ended, ignore_errors=True)


def _begin_round(folder: OutputFolder, manifest: Manifest, reopening: Reopening) -> bool:
    manifest = replace(manifest, round=manifest.round + 1, reopening=reopening)
    return publish_folder(manifest.bind(folder).round_folder, manifest.to_json(), ("work",))
