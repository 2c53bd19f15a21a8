"""Checks a job against its input, model and output folder, and runs it in a worker process."""

import logging
import sys
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from datetime import datetime
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

import torch
from transformers.utils.logging import disable_progress_bar

from batchgen.cluster.gpus import Gpu
from batchgen.device.sampler import SamplingRules
from batchgen.distributed.sharding import check_sharded
from batchgen.drafters.base import DraftCheckpoint
from batchgen.drafters.registry import open_drafters
from batchgen.errors import Refusal
from batchgen.inputs.shards import pin_content
from batchgen.job.early_stop import FEW_EARLY_CHUNKS, check_early_samples
from batchgen.job.worker import Worker
from batchgen.model.checkpoint import Checkpoint
from batchgen.process.child import Assignment, Link
from batchgen.prompts.requests import RequestBuilder
from batchgen.rollouts.pool import Pool
from batchgen.rollouts.worker import RolloutWorker
from batchgen.runtime.fit import USUAL_PROMPT, Planner, Samples, local_gpu
from batchgen.runtime.job_input import is_listed, open_input
from batchgen.runtime.learned import Learned
from batchgen.runtime.loaded import LoadedModel
from batchgen.runtime.model_settings import can_continue_samples, identify, sampling_rules
from batchgen.runtime.recipe import resolve_recipe
from batchgen.runtime.rollout_settings import accept_change, keep_source, read_source
from batchgen.settings import DEFAULT_MODEL, EDITION, Job, Penalties, SpeedSettings, TextSettings
from batchgen.store.folder import OutputFolder
from batchgen.store.manifest import Manifest, choose_rows_per_part, count_rows, read_manifest
from batchgen.store.resume import check_new_output, check_same_job, join_job

log = logging.getLogger(__name__)


class Prepared(NamedTuple):
    folder: OutputFolder
    paths: list[Path]
    target: Checkpoint
    drafters: list[DraftCheckpoint]
    manifest: Manifest  # as this command describes the job
    rules: SamplingRules


def open_checkpoint(text: TextSettings, stored: Manifest | None) -> Checkpoint:
    """A job that has begun keeps its commits and its edition. No weights are fetched yet."""
    dummy = text.load_format == "dummy"
    if stored is None:
        return Checkpoint(text.model, text.revision, dummy=dummy, weights=False, edition=EDITION)
    began, edition = stored.model, stored.recipe.edition
    if edition < EDITION:
        log.warning(
            "This job was begun by an earlier batchgen, and keeps its rules so that no sample "
            "mixes two prompts. For corrected tools, JSON values, special tokens and weights, "
            'choose a new --output. See "Upgrading" in docs/usage.md'
        )
    revision = text.revision or (began.commit if text.model == began.name else None)
    return Checkpoint(
        text.model,
        revision,
        dummy=dummy,
        weights=False,
        edition=edition,
        base_revision=began.base_commit,
    )


def prepare(
    job: Job,
    workers: int,
    gpu: Gpu | None = None,
    staging: Path | None = None,
    check_sources: bool = True,
) -> Prepared:
    """Resolve a job and check it against any earlier run's manifest, without loading weights.

    Nothing is written but converted input. `workers` sizes the chunks of a new job. A model that
    does not fit `gpu` is refused before its weights are fetched. A dry run gives a `staging`
    folder of its own, and nothing else may then be written.
    """
    folder, text = OutputFolder(job.output), job.text
    check_new_output(folder)
    stored = read_manifest(folder)

    @cache
    def open_model() -> Checkpoint:
        default = " (the default; choose another with --model)" * (text.model == DEFAULT_MODEL)
        log.info("Model: %s%s", text.model, default)
        return open_checkpoint(text, stored)

    paths, found, schema = open_input(
        job.inputs, text, open_model, staging or folder.staging, job.output, stored, check_sources
    )
    checkpoint = open_model()
    recipe = resolve_recipe(text, checkpoint, schema)
    recipe = accept_change(recipe, folder, stored, job.safeguards.rollout_changed)
    rules, rows = sampling_rules(recipe, checkpoint), count_rows(found, recipe)
    check_sharded(checkpoint.config, job.speed.tensor_parallel_size)
    if gpu is not None:
        completion = min(recipe.max_tokens, recipe.max_model_len)
        samples = Samples(USUAL_PROMPT, completion, completion, recipe.max_model_len)
        Planner(checkpoint, job.speed, recipe, gpu, samples).check()
    checkpoint.fetch_weights()
    manifest = Manifest(
        created=datetime.now(),
        model=identify(checkpoint),
        recipe=recipe,
        shards=found if stored and stored.rows >= rows else pin_content(paths, found, rows),
        schema=schema,
        rows_per_part=choose_rows_per_part(rows, recipe, job.speed.rows_per_part, workers, stored),
    )
    if stored is not None:
        grows, size = check_same_job(folder, stored, manifest), stored.segments[-1].rows_per_part
        check_early_samples(folder, stored, job.safeguards, FEW_EARLY_CHUNKS)
        if job.speed.rows_per_part not in (None, size) and not grows:
            log.warning("--rows-per-part stays %d, as when the job began", size)
    source = f"of column {recipe.prompt_column!r}" * bool(recipe.prompt_column)
    through = f"through {recipe.rollout or 'the template'}"
    log.info("Prompts: %s rows %s", f"{rows:,}", source or through)
    penalties = vars(recipe.penalties).items() - vars(Penalties()).items()
    settings = (*vars(recipe.sampling).items(), *sorted(penalties))
    log.info("Sampling: %s", ", ".join(f"{name} {value}" for name, value in settings))
    return Prepared(
        folder, paths, checkpoint, open_drafters(job.speed, checkpoint), manifest, rules
    )


def run_job(assignment: Assignment, link: Link) -> None:
    """A worker process's work: generate until the output is complete or a signal comes."""
    with ExitStack() as stack:
        loaded: list[LoadedModel] = []

        def load(prepared: Prepared, speed: SpeedSettings) -> LoadedModel:
            if not loaded:
                files = (prepared.target, prepared.drafters, prepared.manifest)
                loaded.append(LoadedModel(stack, *files, speed, link.abandon))
            return loaded[0]

        link.serve(assignment, partial(_work, link=link, load=load), lambda: bool(loaded))


def _work(
    assignment: Assignment, link: Link, load: Callable[[Prepared, SpeedSettings], LoadedModel]
) -> None:
    job, worker = assignment.job, link.worker_context(assignment, torch.cuda.device_count())
    if worker.index or not sys.stderr.isatty():
        disable_progress_bar()
    source = read_source(job.text.rollout) if job.text.rollout else None
    listed = worker.index > 0 and is_listed(job)  # Then only worker 0 looks at the sources.
    prepared = prepare(job, worker.workers, local_gpu(worker.device), check_sources=not listed)
    folder, paths, target, _, wanted, rules = prepared
    if source is not None and source != read_source(str(job.text.rollout)):
        raise Refusal(f"{source.path} changed while it was checked. Run the job again.")
    if folder.state.exists() and (manifest := join_job(folder, wanted)).is_complete(folder):
        manifest.bind(folder).clear_work(folder.parts())
        return

    model = load(prepared, speed := replace(job.speed, device=worker.device))
    engine = model.engine(wanted, speed, rules)
    if listed and not is_listed(job):
        prepare(job, worker.workers)  # This refuses the change that worker 0 has found.
    link.stop.defer()
    # The manifest is written last, so that a model that is refused leaves no job behind.
    manifest = join_job(folder, wanted)
    request_builder = RequestBuilder(
        target.tokenizer,
        manifest.recipe,
        manifest.created,
        target.vocab,
        can_continue_samples(manifest.recipe, target),
    )
    learned = Learned(manifest.bind(folder), engine, model.backend, speed)
    learned.recall()
    arguments = (folder, manifest, paths, request_builder, engine, job.safeguards, worker)
    if source is None:
        work = Worker(*arguments)
    else:
        keep_source(folder, source)
        pool = Pool(source, job.safeguards.rollout_timeout, speed.rollout_processes)
        work = RolloutWorker(*arguments, pool=pool)
    work.run()
    if worker.index == 0 and not work.complete:
        learned.save()
