"""Wires a job's files, its model and an engine together, and runs it."""

import logging
from datetime import datetime
from pathlib import Path

from batchgen.assembly import load_engine
from batchgen.config import DEFAULT_MODEL, Job
from batchgen.errors import Failure
from batchgen.job import shards
from batchgen.job.folder import OutputFolder
from batchgen.job.manifest import (
    Manifest,
    check_new_output,
    check_same_job,
    choose_rows_per_part,
    count_rows,
    join_job,
    read_manifest,
)
from batchgen.job.prompts import Prompter
from batchgen.job.status import Status, read_status
from batchgen.job.worker import Worker
from batchgen.model.checkpoint import Checkpoint
from batchgen.recipe import identify, resolve_recipe, stop_rules
from batchgen.signals import StopSignal

log = logging.getLogger(__name__)


def run_job(job: Job, stop: StopSignal) -> Status:
    """Generate until the output is complete or a signal comes."""
    folder = OutputFolder(job.output)
    try:
        paths = shards.find_files(job.inputs, job.output)
        checkpoint, manifest = _prepare(job, folder, paths)
        if folder.state.exists() and _is_complete(folder, join_job(folder, manifest)):
            folder.clear_work(folder.parts())
        else:
            _generate(job, folder, paths, checkpoint, manifest, stop)
        return read_status(folder)
    except OSError as error:
        raise Failure(
            f"The job in {job.output} stopped on a file error: {error}. Its progress is kept; "
            "fix the cause and run the same command again."
        ) from error


def _is_complete(folder: OutputFolder, manifest: Manifest) -> bool:
    return folder.parts().issuperset(range(manifest.chunks))


def _prepare(job: Job, folder: OutputFolder, paths: list[Path]) -> tuple[Checkpoint, Manifest]:
    """Check all that can be checked without weights, and describe the job."""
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
    checkpoint = Checkpoint(job.text.model, revision)
    recipe = resolve_recipe(job.text, checkpoint, schema)
    rows = count_rows(found, recipe)
    manifest = Manifest(
        created=datetime.now(),
        model=identify(checkpoint),
        recipe=recipe,
        shards=found,
        schema=schema,
        rows_per_part=choose_rows_per_part(rows, recipe, job.speed.rows_per_part),
    )
    if stored is not None:
        check_same_job(folder, stored, manifest)
        if job.speed.rows_per_part not in (None, stored.rows_per_part):
            log.warning("--rows-per-part stays %d, as when the job began", stored.rows_per_part)
    log.info("Prompts: %s rows of column %r", f"{rows:,}", recipe.prompt_column)
    log.info("Sampling: %s", ", ".join(f"{k} {v}" for k, v in vars(recipe.sampling).items()))
    return checkpoint, stored or manifest


def _generate(
    job: Job,
    folder: OutputFolder,
    paths: list[Path],
    checkpoint: Checkpoint,
    manifest: Manifest,
    stop: StopSignal,
) -> None:
    recipe = manifest.recipe
    engine = load_engine(
        checkpoint, job.speed, recipe.max_model_len, stop_rules(recipe, checkpoint)
    )
    stop.defer()
    # Only now, so that a model that is refused leaves no job behind.
    manifest = join_job(folder, manifest)

    prompter = Prompter(checkpoint.tokenizer, recipe, manifest.created, checkpoint.vocab)
    Worker(folder, manifest, paths, prompter, engine).run(lambda: stop.received)
