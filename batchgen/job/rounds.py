"""Starts a job's next round. No part is deleted: a round's parts replace the earlier ones."""

import shutil
import uuid
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from batchgen.errors import Failure, Refusal
from batchgen.job.folder import OutputFolder, publish_folder, sync_folder, unless_gone
from batchgen.job.manifest import Manifest, Reopening, require_manifest
from batchgen.job.parts import TOTALS_COLUMNS, read_part, read_totals, sum_samples
from batchgen.job.reopened import find_reopened
from batchgen.job.totals import Totals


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
    """The last part is reopened if it gains rows."""
    recipe = replace(stored.recipe, max_examples=wanted.recipe.max_examples)
    grown, last = replace(stored, recipe=recipe, shards=wanted.shards), stored.chunks - 1
    _end_round(folder, stored)
    gains = grown.chunk_rows(last) != stored.chunk_rows(last)
    _begin_round(folder, grown, Reopening({last: read_totals(folder.part(last))} if gains else {}))


def carry_over(folder: OutputFolder, stored: Manifest) -> None:
    """For work that is left in a round that has ended, as when a damaged part was deleted."""
    earlier = stored.bind(folder)
    kept = {c: t for c, t in stored.reopening.kept.items() if not earlier.is_finished(c)}
    _begin_round(folder, stored, replace(stored.reopening, kept=kept))


def _end_round(folder: OutputFolder, stored: Manifest) -> None:
    """Every write begins in work/, so without it a stalled worker can change nothing."""
    work = stored.bind(folder).work
    ended = work.with_name(f"{uuid.uuid4().hex}.tmp")
    sync_folder(folder.root)
    with unless_gone():
        work.rename(ended)
    shutil.rmtree(ended, ignore_errors=True)


def _begin_round(folder: OutputFolder, manifest: Manifest, reopening: Reopening) -> bool:
    manifest = replace(manifest, round=manifest.round + 1, reopening=reopening)
    return publish_folder(manifest.bind(folder).round_folder, manifest.to_json(), ("work",))
