"""Checks every stage before the first begins. It loads no weights, but it does import torch.

A later stage's input may not exist yet, but its schema is known. So the stage is resolved as any
job is, on a placeholder: one row of nulls with that schema.
"""

import logging
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq
import torch
from transformers.utils.logging import disable_progress_bar

from batchgen.cluster.gpus import Gpu, Task
from batchgen.device.backend import choose_backend
from batchgen.errors import Refusal
from batchgen.inputs.sql import Condition
from batchgen.model.checkpoint import Checkpoint
from batchgen.pipeline.definition import Pipeline, Stage, prefixed
from batchgen.pipeline.fields import check_fields
from batchgen.pipeline.output import check_output
from batchgen.pipeline.run import PipelineAssignment
from batchgen.process.child import Link
from batchgen.results.export import check_export
from batchgen.runtime.fit import local_gpu
from batchgen.runtime.job_input import Input, open_input
from batchgen.runtime.model_settings import sampling_rules
from batchgen.runtime.prepare import Prepared, open_checkpoint, prepare
from batchgen.runtime.recipe import resolve_recipe
from batchgen.runtime.rollout_settings import keep_source, read_source
from batchgen.settings import Job, Recipe
from batchgen.store.columns import kept_names, part_schema
from batchgen.store.folder import STAGING, OutputFolder
from batchgen.store.manifest import read_manifest
from batchgen.store.resume import check_same_job, join_job

log = logging.getLogger(__name__)

# For a stage's job: how many workers it will have, and their GPU if that is known.
Placement = Callable[[Job], tuple[int, Gpu | None]]


class CheckedStage(NamedTuple):
    stage: Stage
    checkpoint: Checkpoint
    schema: pa.Schema  # of its input
    recipe: Recipe
    input: Input | None  # only the first stage's rows are known
    job: Job  # the stage's own, or after the first stage the same on a placeholder


def check_stages(
    pipeline: Pipeline, scratch: Path, staging: Path | None = None
) -> list[CheckedStage]:
    """Resolve each stage and the export, or raise a Refusal that names the stage.

    No weights are fetched. Files are written only to `scratch`, and converted input to `staging`
    if that is given. Stages that have begun keep their commits, and are not compared further.
    """
    checked: list[CheckedStage] = []
    for stage in pipeline.stages:
        with _with_remedy(pipeline, stage):
            if not checked:
                checked.append(_resolve(stage, stage.job, staging or scratch / STAGING))
                continue
            schema = part_schema(checked[-1].schema, checked[-1].recipe)
            for sql in filter(None, (stage.where, stage.job.text.where)):
                Condition(sql, schema, "where")
            job = _on_placeholder(stage.job, schema, scratch / stage.name)
            with _without_logs(logging.INFO):
                checked.append(_resolve(stage, job, OutputFolder(job.output).staging))
    if pipeline.export is not None:
        with prefixed("`export`"):
            earlier = {each.stage.name: each.recipe for each in checked[:-1]}
            check_export(checked[-1].schema, checked[-1].recipe, pipeline.export, earlier)
    return checked


def _resolve(stage: Stage, job: Job, staging: Path) -> CheckedStage:
    stored, is_real = read_manifest(OutputFolder(stage.job.output)), job is stage.job
    open_model = cache(partial(open_checkpoint, job.text, stored))
    found = open_input(
        job.inputs, job.text, open_model, staging, job.output, stored if is_real else None
    )
    recipe = resolve_recipe(job.text, open_model(), found.schema)
    recipe = replace(recipe, where=stage.job.text.where)
    sampling_rules(recipe, open_model())
    check_fields(recipe, found.schema)
    for name, kept in kept_names(found.schema, recipe).items():
        if kept != name:
            log.warning("From stage `%s` on, the earlier column %s is %s", stage.name, name, kept)
    return CheckedStage(stage, open_model(), found.schema, recipe, found if is_real else None, job)


def _on_placeholder(job: Job, schema: pa.Schema, folder: Path) -> Job:
    folder.mkdir()
    with (path := folder / "row.parquet").open("wb") as file:
        pq.write_table(pa.table({field.name: pa.nulls(1, field.type) for field in schema}), file)
    text = replace(job.text, where=None)
    return replace(job, inputs=(str(path),), output=folder / "output", text=text)


def prepare_stages(pipeline: Pipeline, place: Placement, staging: Path | None) -> list[Prepared]:
    """Check all that can be checked, and only then fetch the weights.

    Nothing is written but converted input. As for `prepare`, a dry run gives its own `staging`.
    """
    check_output(pipeline)
    folder, names, prepared = pipeline.folder, pipeline.names, []
    with TemporaryDirectory() as scratch:
        checked = check_stages(pipeline, Path(scratch), staging or folder.stage(names[0]).staging)
        for index, (stage, *_, placeholder) in enumerate(checked):
            stored = read_manifest(folder.stage(stage.name))
            job = placeholder if stored is None else stage.job
            # The warnings have been given above.
            with _with_remedy(pipeline, stage), _without_logs(logging.WARNING):
                prepared.append(ready := prepare(job, *place(job), staging))
            later = names[index + 1 :]
            grows = stored is not None and check_same_job(ready.folder, stored, ready.manifest)
            if grows and folder.begun(later):
                raise Refusal(
                    f"Stage `{stage.name}` would get more samples, and `{later[0]}` has begun on "
                    f"those that it has. {folder.how_to_redo(later)} `{stage.name}` keeps its own."
                )
    return prepared


@contextmanager
def _with_remedy(pipeline: Pipeline, stage: Stage) -> Iterator[None]:
    """Where a job's refusal advises a new --output, a pipeline can keep its earlier stages."""
    try:
        with stage.blamed():
            yield
    except Refusal as refusal:
        if "new --output" not in str(refusal) or not pipeline.folder.begun([stage.name]):
            raise
        remedy = pipeline.folder.how_to_redo(pipeline.names[pipeline.stages.index(stage) :])
        raise Refusal(f"{refusal}\n{remedy}") from refusal


def accept(pipeline: Pipeline, prepared: list[Prepared], chain: str | None) -> None:
    """Let a finished stage grow if it is to, and make this the folder's pipeline."""
    for stage, ready in zip(pipeline.stages, prepared, strict=True):
        if ready.folder.root == stage.job.output and ready.folder.state.exists():
            join_job(ready.folder, ready.manifest)
            # No worker would record this for a stage that is complete.
            if stage.job.text.rollout and stage.job.safeguards.rollout_changed:
                keep_source(ready.folder, read_source(stage.job.text.rollout))
    pipeline.folder.write(pipeline.outline(chain))


def run_check(assignment: PipelineAssignment, link: Link) -> None:
    """What `run` does first, in a process of its own."""
    if not sys.stderr.isatty():
        disable_progress_bar()
    pipeline = assignment.pipeline
    prepared = prepare_stages(pipeline, partial(_on_this_node, assignment.task), None)
    accept(pipeline, prepared, assignment.chain)


def _on_this_node(task: Task, job: Job) -> tuple[int, Gpu | None]:
    speed = job.speed
    devices = task.devices(speed.device, torch.cuda.device_count(), speed.tensor_parallel_size)
    if devices != ["cpu"]:
        choose_backend(replace(speed, device=devices[0]))  # This refuses GPUs that aren't there.
    return task.tasks * len(devices), local_gpu(devices[0])


@contextmanager
def _without_logs(level: int) -> Iterator[None]:
    before = logging.root.manager.disable
    logging.disable(max(level, before))
    try:
        yield
    finally:
        logging.disable(before)
