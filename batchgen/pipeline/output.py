"""Holds a pipeline's folder to its rules: what may be in it, and when a stage may be reopened."""

import shlex
from collections.abc import Iterator
from pathlib import Path

from batchgen.errors import Refusal
from batchgen.pipeline.definition import Pipeline
from batchgen.pipeline.folder import DATASET, SOURCE, Outline, PipelineFolder
from batchgen.store.folder import OutputFolder, printable
from batchgen.store.verify import find_problems


def check_output(pipeline: Pipeline) -> None:
    """Refuse a folder that is something else's, or whose begun stages don't fit this pipeline."""
    folder, root, names = pipeline.folder, pipeline.output, pipeline.names
    if root.exists() and not root.is_dir():
        raise Refusal(f"--output {root} is a file. Name a folder.")
    if OutputFolder(root).state.exists():
        raise Refusal(f"--output {root} holds a job without stages. Name a new or empty folder.")
    for source in map(Path, pipeline.stages[0].job.inputs):
        if source.is_dir() and root.resolve().is_relative_to(source.resolve()):
            raise Refusal(
                f"--output {root} is inside --input {source}, so later stages would be read as "
                "input. Name a folder outside it."
            )
    if (outline := folder.read()) is None:
        # A run that was refused may have left converted input, in a folder that looks empty.
        others = (p for p in _visible(root) if not p.is_dir() or _visible(p))
        if other := next((p.name for p in others if p.name not in (*names, DATASET)), None):
            raise Refusal(
                f"--output {root} holds other files, such as {other}. Name a new or empty folder."
            )
    elif gone := folder.begun([name for name in outline.names if name not in names]):
        raise Refusal(
            f"Stage `{gone[0]}` has begun, and is no longer in the job file. Put it back, or move "
            f"{root / gone[0]} away."
        )
    is_foreign = folder.dataset.exists() and not (folder.dataset / SOURCE).exists()
    if pipeline.export is not None and is_foreign:
        raise Refusal(f"{folder.dataset} was not written by this pipeline. Move it away.")
    folder.require_current(names, folder.manifests(names))


def _visible(folder: Path) -> list[Path]:
    paths = folder.iterdir() if folder.exists() else ()
    return sorted(path for path in paths if not path.name.startswith((".", "_")))


def last_stage(output: Path, destination: Path) -> Path:
    """The job to export to `destination`: `output` itself, or a pipeline's last stage."""
    folder = PipelineFolder(output)
    if (outline := folder.read()) is None:
        return output
    for name in outline.names:
        if destination.resolve().is_relative_to((output / name).resolve()):
            raise Refusal(f"{destination} is inside the stage `{name}`. Name a folder outside it.")
    if not folder.begun([last := outline.names[-1]]):
        raise Refusal(f"The last stage of {output}, `{last}`, has not begun. Run the job file.")
    folder.require_current(outline.names, folder.manifests(outline.names))
    return output / last


def stage_to_retry(output: Path) -> Path:
    """The job that `retry` reopens. No stage may change under a later one that has begun."""
    if (outline := PipelineFolder(output).read()) is not None:
        if not (begun := PipelineFolder(output).begun(outline.names)):
            raise Refusal(f"No stage has begun in {output}.")
        return output / begun[-1]
    path = output.resolve()
    outline = (folder := PipelineFolder(path.parent)).read()
    names = outline.names if outline else []
    if path.name in names and (later := folder.begun(names[names.index(path.name) + 1 :])):
        raise Refusal(
            f"Stage `{later[0]}` has begun on the samples of `{path.name}`, which a retry would "
            f"change. {folder.how_to_redo(later)}"
        )
    return output


def find_pipeline_problems(folder: PipelineFolder, outline: Outline) -> Iterator[str]:
    """As `find_problems`, for each stage and for what ties them together."""
    manifests = folder.manifests(names := outline.names)
    for name, manifest in zip(names, manifests, strict=True):
        if manifest is None:
            yield f"Stage `{name}` has not begun. Run the job file again."
        else:
            yield from find_problems(folder.stage(name), manifest)
    if (stale := folder.first_stale(names, manifests)) is not None:
        yield printable(folder.describe_stale(names, stale))
    elif outline.export is not None and not folder.exported(outline.export, manifests[-1]):
        path = printable(shlex.quote(str(folder.dataset)))
        yield f"{path} is missing, changed or out of date. Run the job file again to write it."
