"""Finds what `submit` would refuse, without a download and without leaving a file behind."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING

from batchgen.errors import Failure, Refusal
from batchgen.inputs.files import find_files
from batchgen.inputs.hf_datasets import is_hub_name
from batchgen.inputs.shards import scan
from batchgen.inputs.sources import find_shards
from batchgen.packages import check_packages
from batchgen.pipeline.definition import Pipeline
from batchgen.settings import EDITION, Job
from batchgen.store.folder import STAGING, OutputFolder
from batchgen.store.resume import check_new_output

if TYPE_CHECKING:
    from batchgen.pipeline.check import Placement

log = logging.getLogger(__name__)

CONFIGS = ("config.json", "adapter_config.json")


def warn_of_refusals(job: Job, pipeline: Pipeline | None, place: "Placement") -> None:
    """Log each fault that can be found. Only a sound input and model get all of submit's checks.

    For a pipeline, `job` is its first stage's.
    """
    faults: list[str] = []
    with _noting(faults):
        check_packages(with_model=True)
    has_packages = not faults
    for pattern in job.inputs:
        with _noting(faults):
            _check_pattern(pattern, job.output)
    has_input = not faults
    with _noting(faults):
        _check_output(job.output)
    if not has_packages:
        return
    with _offline(), TemporaryDirectory() as temporary:
        staging = Path(temporary, STAGING)
        if has_input:
            with _noting(faults):
                _check_columns(job, staging)
        for each in pipeline.work.jobs if pipeline else [job]:
            with _noting(faults):
                _check_model(each)
        if not faults:
            with _noting(faults):
                from transformers.utils.logging import disable_progress_bar

                from batchgen.measure.survey import warn_of_small_cache
                from batchgen.pipeline.check import prepare_stages
                from batchgen.runtime.prepare import prepare

                disable_progress_bar()
                workers, gpu = place(job)
                if pipeline is None:
                    prepared = prepare(job, workers, gpu, staging)
                else:
                    prepared = prepare_stages(pipeline, place, staging)[0]
                warn_of_small_cache(job.speed, prepared, gpu)


@contextmanager
def _noting(faults: list[str]) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # The script has been printed, so nothing may fail the command.
        if (fault := str(error) if isinstance(error, Failure) else repr(error)) not in faults:
            faults.append(fault)
            log.warning("Warning: %s", fault)


@contextmanager
def _offline() -> Iterator[None]:
    from huggingface_hub import constants

    before, constants.HF_HUB_OFFLINE = constants.HF_HUB_OFFLINE, True
    try:
        yield
    finally:
        constants.HF_HUB_OFFLINE = before


def _check_pattern(pattern: str, output: Path) -> None:
    if is_hub_name(pattern):
        raise Refusal(
            f"--input {pattern} is no file or folder, so it would be read as a Hub dataset. A dry "
            "run downloads nothing, and can't check it."
        )
    find_files(pattern, output, EDITION)


def _check_output(output: Path) -> None:
    check_new_output(OutputFolder(output))
    nearest = next(path for path in (output, *output.absolute().parents) if path.exists())
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise Refusal(f"--output {output} can't be written: {nearest} is no writable folder.")


def _check_columns(job: Job, staging: Path) -> None:
    from batchgen.runtime.job_input import input_schema

    source = None
    if job.inputs:
        shards = find_shards(job.inputs, job.text, staging, job.output, EDITION)
        paths, partitions = zip(*shards, strict=True)
        _, source = scan(paths, partitions)
    input_schema(job.text, source)


def _check_model(job: Job) -> None:
    from huggingface_hub import try_to_load_from_cache

    for flag, name, revision in (
        ("--model", job.text.model, job.text.revision),
        ("--draft-model", job.speed.draft_model, None),
    ):
        if name is None or Path(name).is_dir():
            continue
        try:
            cached = [try_to_load_from_cache(name, file, revision=revision) for file in CONFIGS]
        except ValueError:  # It can't be a repository's name.
            cached = []
        folders = [Path(path).parent for path in cached if isinstance(path, str)]
        wanted = "*.json" if job.text.load_format == "dummy" else "*.safetensors"
        if not any(any(folder.glob(wanted)) for folder in folders):
            raise Refusal(
                f"{flag} {name} is no folder, and its weights are not in the Hugging Face cache. A "
                "dry run downloads nothing, and can't check it. For offline nodes, first fetch it "
                "with `hf download`."
            )
