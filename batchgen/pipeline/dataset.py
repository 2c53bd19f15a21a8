"""Writes a pipeline's dataset, which appears whole and records what it was made from."""

import logging
import shutil
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from batchgen.errors import Failure
from batchgen.pipeline.definition import prefixed
from batchgen.pipeline.folder import DATASET, SOURCE, PipelineFolder, source_record, write_record
from batchgen.pipeline.run import PipelineAssignment
from batchgen.process.child import Link
from batchgen.results.export import export_dataset
from batchgen.results.hub import push
from batchgen.settings.declaration import changed
from batchgen.settings.export import ExportSettings
from batchgen.store.folder import OutputFolder, unless_gone
from batchgen.store.manifest import Manifest, require_manifest

log = logging.getLogger(__name__)

PREFIX = "export-"


def run_export(assignment: PipelineAssignment, link: Link) -> None:
    """In a process of its own, which a signal ends at once."""
    folder, settings = assignment.pipeline.folder, assignment.pipeline.export
    assert settings is not None
    manifest = require_manifest(last := folder.stage(assignment.pipeline.names[-1]))
    # The record names the upload only once that is done, so a failed one is tried again.
    local = replace(settings, push_to_hub=None, public=False)
    with prefixed("`export`"):
        record = folder.exported(changed(local), manifest) or _write(folder, last, manifest, local)
        if settings.push_to_hub:
            push(folder.dataset, settings.push_to_hub, settings.public)
            write_record(folder.dataset / SOURCE, record | {"settings": changed(settings)})


def _write(
    folder: PipelineFolder, last: OutputFolder, manifest: Manifest, settings: ExportSettings
) -> dict[str, Any]:
    """Of several runs at once, the first to finish wins. Returns the dataset's record."""
    log.info("Exporting to %s", folder.dataset)
    try:
        with TemporaryDirectory("", PREFIX, folder.state, ignore_cleanup_errors=True) as name:
            counts = export_dataset(last, new := Path(name, DATASET), settings)
            record = {
                "settings": changed(settings),
                "source": source_record(manifest),
                "files": {path.name: path.stat().st_size for path in (new / "data").iterdir()},
                "written": counts.written,
                "dropped": {reason: count for reason, count in counts.dropped.items() if count},
            }
            write_record(new / SOURCE, record)
            if not folder.exported(changed(settings), manifest):
                with unless_gone():
                    folder.dataset.rename(new.with_name("replaced"))
                new.rename(folder.dataset)
    except (OSError, Failure):
        if (winner := folder.exported(changed(settings), manifest)) is None:
            raise
        return winner
    # Those of killed runs, and of any run that has just lost.
    for path in folder.state.glob(f"{PREFIX}*"):
        shutil.rmtree(path, ignore_errors=True)
    return record
