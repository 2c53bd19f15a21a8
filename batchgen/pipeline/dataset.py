"""Writes a pipeline's dataset, which appears whole and records what it was made from."""

import logging
import shutil
from pathlib import Path
from tempfile import TemporaryDirectory

from batchgen.errors import Failure
from batchgen.pipeline.definition import prefixed
from batchgen.pipeline.folder import DATASET, SOURCE, source_record, write_record
from batchgen.pipeline.run import PipelineAssignment
from batchgen.process.child import Link
from batchgen.results.export import export_dataset
from batchgen.settings.declaration import changed
from batchgen.store.folder import unless_gone
from batchgen.store.manifest import require_manifest

log = logging.getLogger(__name__)

PREFIX = "export-"


def run_export(assignment: PipelineAssignment, link: Link) -> None:
    """In a process of its own, which a signal ends at once. Of several runs the first wins."""
    pipeline, folder = assignment.pipeline, assignment.pipeline.folder
    assert pipeline.export is not None
    last, settings = folder.stage(pipeline.names[-1]), changed(pipeline.export)
    manifest = require_manifest(last)
    log.info("Exporting to %s", folder.dataset)
    try:
        with TemporaryDirectory("", PREFIX, folder.state, ignore_cleanup_errors=True) as name:
            new = Path(name, DATASET).absolute()
            with prefixed("`export`"):
                counts = export_dataset(last, new, pipeline.export)
            record = {
                "settings": settings,
                "source": source_record(manifest),
                "files": {path.name: path.stat().st_size for path in (new / "data").iterdir()},
                "written": counts.written,
                "dropped": {reason: count for reason, count in counts.dropped.items() if count},
            }
            write_record(new / SOURCE, record)
            if not folder.exported(settings, manifest):
                with unless_gone():
                    folder.dataset.rename(new.with_name("replaced"))
                new.rename(folder.dataset)
    except (OSError, Failure):
        if not folder.exported(settings, manifest):
            raise
    # Those of killed runs, and of any run that has just lost.
    for path in folder.state.glob(f"{PREFIX}*"):
        shutil.rmtree(path, ignore_errors=True)
