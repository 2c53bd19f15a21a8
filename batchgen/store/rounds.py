"""Rounds: `retry` and growth reopen chunks of a finished job, and new parts replace theirs."""

import os
import shutil
import uuid
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from itertools import compress
from pathlib import PurePath
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from batchgen.errors import Failure, Refusal
from batchgen.settings import Recipe
from batchgen.store.columns import sample_columns
from batchgen.store.folder import (
    MOST_CHUNKS,
    OutputFolder,
    RoundFolder,
    publish_folder,
    sync_folder,
    unless_gone,
)
from batchgen.store.identity import replaced
from batchgen.store.manifest import Manifest, Reopening, Segment, require_manifest
from batchgen.store.parts import (
    TOTALS_COLUMNS,
    Totals,
    positions_of,
    read_footer,
    read_part,
    sum_samples,
)

Written = dict[str, Any]  # a sample as written in a part: its values by stored name


@dataclass(frozen=True)
class EarlierSamples:
    """What a reopened chunk keeps or continues from its earlier part, by sample number."""

    kept: dict[int, Written] = field(default_factory=dict)
    continued: dict[int, Written] = field(default_factory=dict)


def find_reopened(table: pa.Table, recipe: Recipe, reopening: Reopening) -> NDArray[np.bool_]:
    """Mark the samples to redo. A truncated one is redone only if it now has room to go on."""
    reasons, lengths, prompts = (
        table[recipe.column(name)].to_numpy()
        for name in ("finish_reason", "completion_tokens", "prompt_tokens")
    )
    room = recipe.max_model_len - prompts
    longer = (reasons == "length") & (lengths < room) & (lengths < recipe.raised_max_tokens)
    return ((reasons == "error") & reopening.errors) | (longer & reopening.truncated)


def read_earlier(folder: RoundFolder, manifest: Manifest, chunk: int) -> EarlierSamples:
    """Read a reopened chunk's part. Errors to redo are left out, so they start afresh."""
    earlier, recipe = EarlierSamples(), manifest.recipe
    if chunk in manifest.reopening.kept and folder.part(chunk).exists():
        table = read_part(folder.part(chunk), sample_columns(recipe), folder.identity)
        reopened = find_reopened(table, recipe, manifest.reopening)
        # Before a top-up, the part has fewer samples for each row.
        numbers = positions_of(table, recipe.n, recipe.column) - manifest.first_sample(chunk)
        for number, redo, written in zip(
            numbers.tolist(), reopened, table.to_pylist(), strict=True
        ):
            if not redo:
                earlier.kept[number] = written
            elif written[recipe.column("finish_reason")] == "length":
                earlier.continued[number] = written
    return earlier


def _read_counts(folder: OutputFolder, manifest: Manifest, chunk: int) -> pa.Table:
    columns = map(manifest.recipe.column, TOTALS_COLUMNS)
    return read_part(folder.part(chunk), columns, manifest.identity)


def retry(folder: OutputFolder, errors: bool, max_tokens: int | None) -> int:
    """Reopen the errors, and the truncated samples if given a limit. Returns their number."""
    return reopen(folder, require_manifest(folder), errors, max_tokens)


def reopen(folder: OutputFolder, stored: Manifest, errors: bool, max_tokens: int | None) -> int:
    if not stored.is_complete(folder):
        raise Refusal(f"{folder.root} is unfinished. Run the job to its end before a retry.")
    recipe = stored.recipe
    if max_tokens is not None:
        if recipe.rollout:
            raise Refusal(
                "--truncated does not apply to a --rollout job: its function sets each call's "
                "limit, and sees when a reply was cut."
            )
        least = recipe.raised_max_tokens or (0 if recipe.max_tokens_column else recipe.max_tokens)
        if max_tokens <= least:
            raise Refusal(f"--max-tokens must be above the job's limit of {least}.")
        recipe = replace(recipe, raised_max_tokens=max_tokens)
    reopening = Reopening({}, errors, max_tokens is not None)

    def keep(chunk: int) -> tuple[Totals, int]:
        table = _read_counts(folder, stored, chunk)
        reopened = find_reopened(table, recipe, reopening)
        return sum_samples(table.filter(~reopened), recipe.n, recipe.column), int(reopened.sum())

    with _ending_round(folder, stored) as state:
        with ThreadPoolExecutor(16) as pool:
            found = list(pool.map(keep, range(stored.chunks)))
        reopening.kept.update({chunk: kept for chunk, (kept, count) in enumerate(found) if count})
        retried = replace(stored, recipe=recipe)
        if reopening.kept and not _begin_round(folder, state, retried, reopening):
            raise Failure(f"Another command has just reopened {folder.root}. Nothing was changed.")
    return sum(count for _, count in found)


def grow(folder: OutputFolder, stored: Manifest, wanted: Manifest) -> None:
    """Start a round with `wanted`'s added rows or samples. Chunks that gain any are reopened."""
    recipe = replace(stored.recipe, max_examples=wanted.recipe.max_examples, n=wanted.recipe.n)
    shards = [
        max(old, new, key=lambda shard: len(shard.checksums))
        for old, new in zip(stored.shards, wanted.shards, strict=False)
    ]
    grown = replace(
        stored,
        recipe=recipe,
        schema=wanted.schema,
        shards=shards + wanted.shards[len(shards) :],
        later_segments=grown_segments(stored, wanted),
    )
    last = stored.chunks - 1
    gains = grown.chunk_rows(last) != stored.chunk_rows(last)
    # If the new rows need a companion column, every part is written again with it.
    top_up = recipe.n > stored.recipe.n
    first = last + (not gains) if wanted.schema.equals(stored.schema) and not top_up else 0

    def keep(chunk: int) -> Totals:
        if top_up and chunk in stored.early_chunks:
            # With more samples a row, fewer of these are among the job's first.
            return sum_samples(_read_counts(folder, stored, chunk), recipe.n, recipe.column)
        return read_footer(folder.part(chunk), stored.identity).totals

    with _ending_round(folder, stored) as state:
        reopened = range(first, last + 1)
        with ThreadPoolExecutor(16) as pool:
            kept = dict(zip(reopened, pool.map(keep, reopened), strict=True))
        _begin_round(folder, state, grown, Reopening(kept, top_up=top_up))


def grown_segments(stored: Manifest, wanted: Manifest) -> tuple[Segment, ...]:
    """Give the new rows chunks of the size that suits the grown job. The old parts stay."""
    if wanted.rows == stored.rows:
        return stored.later_segments
    last, room = stored.chunks - 1, MOST_CHUNKS - stored.chunks
    size = max(wanted.rows_per_part, -(-(wanted.rows - stored.rows) // room))
    last_rows, old_size = stored.chunk_rows(last), stored.segments[-1].rows_per_part
    if size == old_size:
        return stored.later_segments
    if len(last_rows) < min(size, old_size):
        return (*stored.later_segments, Segment(last, last_rows.start, size))
    return (*stored.later_segments, Segment(last + 1, stored.rows, size))


def carry_over(folder: OutputFolder, stored: Manifest) -> None:
    """Start a round for work left in one that has ended, as after deleting a damaged part."""
    earlier = stored.bind(folder)
    with earlier.own_state() as state:
        # The folder may have been swapped for an older copy, in which the round goes on.
        if not earlier.work.exists():
            kept = {c: t for c, t in stored.reopening.kept.items() if not earlier.is_finished(c)}
            _begin_round(folder, state, stored, replace(stored.reopening, kept=kept))


def confirm_replaced(folder: RoundFolder) -> None:
    """Delete any wrong `.done` mark and fail. A copy made while the job ran may have one."""
    chunks = sorted(folder.reopened)
    with ThreadPoolExecutor(16) as pool:
        outdated = list(compress(chunks, pool.map(folder.is_outdated, chunks)))
    if outdated:
        with folder.own_state() as state:
            for chunk in outdated:
                with unless_gone():
                    os.unlink(folder.done_mark(chunk).relative_to(folder.state), dir_fd=state)
        raise Failure(
            f"{folder.part(outdated[0])} is older than the job's last `retry` or growth. "
            "Run the job again to finish it."
        )


@contextmanager
def _ending_round(folder: OutputFolder, stored: Manifest) -> Iterator[int]:
    """Remove the work folder, where every write begins, so that a stalled worker's will fail.

    Yields a descriptor of the state folder in which the round was seen to be complete.
    """
    folder = stored.bind(folder)
    work = folder.work.relative_to(folder.state)
    ended = work.with_name(f"{uuid.uuid4().hex}.tmp")
    with folder.own_state() as state:
        if not stored.is_complete(folder):
            raise Refusal(f"{folder.root} is unfinished. Run the job to its end first.")
        confirm_replaced(folder)
        sync_folder(folder.root)
        _require_in_place(folder, state)
        with unless_gone():
            os.rename(work, ended, src_dir_fd=state, dst_dir_fd=state)
        shutil.rmtree(ended, ignore_errors=True, dir_fd=state)
        yield state


def _begin_round(
    folder: OutputFolder, state: int, manifest: Manifest, reopening: Reopening
) -> bool:
    following = replace(manifest, identity=manifest.identity.next_round(), reopening=reopening)
    new = following.bind(folder)
    _require_in_place(folder, state)
    work = PurePath(new.work.name)
    return publish_folder(state, new.round_folder.name, following.to_json(), [work])


def _require_in_place(folder: OutputFolder, state: int) -> None:
    """Fail unless what was read by path came from the folder that `state` will change."""
    if not os.path.samestat(os.fstat(state), folder.state.stat()):
        raise replaced(folder.root)
