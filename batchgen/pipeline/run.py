"""`run` for a pipeline: the check, each stage in turn, and the export. It never imports torch."""

import logging
import os
import time
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, replace

from batchgen.cluster.gpus import Task, reconcile_visible_devices
from batchgen.errors import Failure, Refusal, Stopped
from batchgen.inputs.sources import NoRows
from batchgen.inputs.staging import digest
from batchgen.job.early_stop import FEW_EARLY_CHUNKS, check_early_samples
from batchgen.pipeline.definition import Pipeline
from batchgen.pipeline.folder import (
    CHAIN_VARIABLE,
    SOURCE,
    read_record,
    source_record,
    write_record,
)
from batchgen.pipeline.status import read_pipeline_status
from batchgen.process.child import Assignment
from batchgen.process.signals import StopSignal
from batchgen.runtime.run import complete_job, run_apart
from batchgen.settings.declaration import changed
from batchgen.store.claims import STALL_SECONDS
from batchgen.store.folder import OutputFolder, printable
from batchgen.store.manifest import Manifest
from batchgen.store.presence import is_running, marked_running
from batchgen.store.verify import confirm_complete

log = logging.getLogger(__name__)

CHECK_ENTRY = "batchgen.pipeline.check:run_check"
EXPORT_ENTRY = "batchgen.pipeline.dataset:run_export"
FIRST_POLL_SECONDS, POLL_SECONDS = 0.1, 4.0
# Together these name one `srun`.
STEP_VARIABLES = ("SLURM_JOB_ID", "SLURM_RESTART_COUNT", "SLURM_STEP_ID")


@dataclass(frozen=True, kw_only=True)
class PipelineAssignment(Assignment):
    pipeline: Pipeline
    chain: str | None


def complete_pipeline(pipeline: Pipeline, stop: StopSignal, show: Callable[[str], None]) -> None:
    """As `complete_job`. Of an `srun`'s tasks, only the first checks and exports."""
    reconcile_visible_devices(os.environ)
    task = Task.from_environment(os.environ)
    stop.defer()
    with marked_running(OutputFolder(pipeline.output), None) if task.index == 0 else nullcontext():
        _Run(pipeline, task, stop, show).complete()


class _Run:
    def __init__(
        self, pipeline: Pipeline, task: Task, stop: StopSignal, show: Callable[[str], None]
    ) -> None:
        self._pipeline, self._folder, self._names = pipeline, pipeline.folder, pipeline.names
        self._task, self._stop, self._show = task, stop, show
        self._first, self._chain = task.index == 0, os.environ.get(CHAIN_VARIABLE)
        step = digest([pipeline.digest, *map(os.environ.get, STEP_VARIABLES)])
        self._verdict = self._folder.state / f"check-{step}.json"

    def complete(self) -> None:
        outline = self._folder.read()
        # A chain is checked once: by `submit`, or else by its first job.
        if not (self._chain and outline == self._pipeline.outline(self._chain)):
            if self._first:
                self._check()
            elif not self._await_check():
                self._apart(CHECK_ENTRY)
        last, export = self._complete_stages(), self._pipeline.export
        if self._first:
            if export is not None and not self._folder.exported(changed(export), last):
                self._apart(EXPORT_ENTRY)
            status = read_pipeline_status(self._folder, self._pipeline.outline(self._chain))
            if not status.complete:
                raise Failure(f"{self._folder.root} has just changed. Run the same command again.")
            result = self._folder.dataset if export else self._folder.stage(self._names[-1]).root
            self._show(printable(f"{status}\nOutput: {result}"))

    def _check(self) -> None:
        """The other tasks wait for the verdict."""
        log.info("Checking the stages: %s", ", ".join(self._names))
        verdict: dict[str, str | int] = {"exit_code": 0}
        try:
            self._apart(CHECK_ENTRY)
        except Failure as failure:
            verdict["exit_code"] = failure.exit_code
            raise
        finally:
            if self._task.tasks > 1:
                write_record(self._verdict, verdict)

    def _await_check(self) -> bool:
        """False if the first task seems to be gone."""
        seen, pause = time.monotonic(), FIRST_POLL_SECONDS
        while (verdict := read_record(self._verdict)) is None:
            if is_running(OutputFolder(self._folder.root)):
                seen = time.monotonic()
            elif time.monotonic() - seen > STALL_SECONDS:
                return False
            time.sleep(pause := min(2 * pause, POLL_SECONDS))
            self._heed_signal()
        for kind in (Refusal, Stopped, Failure):
            if verdict["exit_code"] == kind.exit_code:
                raise kind("The first task did not get through the pipeline's check. See its log.")
        return True

    def _complete_stages(self) -> Manifest:
        """Work on the last stage that has begun, and then begin the next. Returns the last's."""
        finished = None  # the identity of the stage that this process has just seen through
        while True:
            self._heed_signal()
            manifests = self._folder.manifests(self._names)
            self._folder.require_current(self._names, manifests, list_parts=False)
            begun = list(filter(None, manifests))
            index = max(len(begun) - 1, 0)
            if begun and (begun[-1].identity == finished or self._is_done(index, begun[-1])):
                if (index := index + 1) == len(self._names):
                    return begun[-1]
                path = self._folder.root / self._names[index] / SOURCE
                if read_record(path) != (source := source_record(begun[-1])):
                    write_record(path, source)
            finished = self._complete_stage(index).identity

    def _is_done(self, index: int, manifest: Manifest) -> bool:
        """Whether it is complete. It must then pass what `complete_job` asks at the end."""
        stage, folder = self._pipeline.stages[index], self._folder.stage(self._names[index])
        if complete := manifest.is_complete(folder):
            with stage.blamed():
                if self._first:
                    confirm_complete(folder, manifest)
                    check_early_samples(folder, manifest, stage.job.safeguards)
                else:
                    check_early_samples(folder, manifest, stage.job.safeguards, FEW_EARLY_CHUNKS)
        return complete

    def _complete_stage(self, index: int) -> Manifest:
        stage = self._pipeline.stages[index]
        if self._first:
            log.info("Stage %d of %d: %s", index + 1, len(self._names), stage.name)
            # A part that is generated again starts no round, so the record could not tell.
            if (record := self._folder.dataset / SOURCE).exists():
                write_record(record, {})
        try:
            with stage.blamed():
                return complete_job(stage.job, self._stop, lambda summary: None)
        except NoRows as refusal:
            if not (index and self._first):
                raise
            status = read_pipeline_status(self._folder, self._pipeline.outline(self._chain))
            before = status.stages[index - 1]
            raise Refusal(
                f"Stage `{stage.name}` has no rows, since `{before.name}` lost all its samples: "
                f"{before.describe_lost()}. Read them with `batchgen report`. Then use `batchgen "
                f"retry`, or change `where` or `accept` in `{stage.name}`."
            ) from refusal

    def _apart(self, entry: str) -> None:
        job = replace(self._pipeline.stages[0].job, output=self._folder.state)
        run_apart(
            PipelineAssignment(entry, job, self._task, pipeline=self._pipeline, chain=self._chain),
            self._stop,
        )
        self._heed_signal()

    def _heed_signal(self) -> None:
        if self._stop.received:
            raise Stopped("Stopped with work left. Run the same command again to resume.")
