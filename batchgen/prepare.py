"""Checks a job against its input, its model and its output folder, without loading weights."""

import logging
from datetime import datetime
from pathlib import Path
from typing import NamedTuple

from batchgen.config import DEFAULT_MODEL, Job
from batchgen.job import shards
from batchgen.job.early import check_early_samples
from batchgen.job.folder import OutputFolder
from batchgen.job.manifest import (
    Manifest,
    check_new_output,
    check_same_job,
    choose_rows_per_part,
    count_rows,
    read_manifest,
)
from batchgen.model.checkpoint import Checkpoint
from batchgen.model.draft_checkpoint import DraftCheckpoint, open_drafter
from batchgen.recipe import identify, resolve_recipe

log = logging.getLogger(__name__)


class Prepared(NamedTuple):
    folder: OutputFolder
    paths: list[Path]
    target: Checkpoint
    drafter: DraftCheckpoint | None
    manifest: Manifest


def prepare(job: Job, workers: int) -> Prepared:
    """Nothing is written. `workers` sizes the chunks of a job that has yet to begin."""
    folder = OutputFolder(job.output)
    paths = shards.find_files(job.inputs, job.output)
    check_new_output(folder)
    stored, revision = read_manifest(folder), job.text.revision
    if stored is None:
        found, schema = shards.scan(paths)
    else:
        shards.check_unchanged(paths, stored.shards)
        found, schema = stored.shards, stored.schema
        if revision is None and job.text.model == stored.model.name:
            revision = stored.model.commit

    default = " (the default; choose another with --model)" * (job.text.model == DEFAULT_MODEL)
    log.info("Model: %s%s", job.text.model, default)
    checkpoint = Checkpoint(job.text.model, revision, dummy=job.text.load_format == "dummy")
    recipe = resolve_recipe(job.text, checkpoint, schema)
    rows = count_rows(found, recipe)
    manifest = Manifest(
        created=datetime.now(),
        model=identify(checkpoint),
        recipe=recipe,
        shards=found,
        schema=schema,
        rows_per_part=choose_rows_per_part(rows, recipe, job.speed.rows_per_part, workers),
    )
    if stored is not None:
        check_same_job(folder, stored, manifest)
        check_early_samples(folder, stored, job.safeguards)
        if job.speed.rows_per_part not in (None, stored.rows_per_part):
            log.warning("--rows-per-part stays %d, as when the job began", stored.rows_per_part)
    log.info("Prompts: %s rows of column %r", f"{rows:,}", recipe.prompt_column)
    log.info("Sampling: %s", ", ".join(f"{k} {v}" for k, v in vars(recipe.sampling).items()))
    return Prepared(
        folder, paths, checkpoint, open_drafter(job.speed, checkpoint), stored or manifest
    )
