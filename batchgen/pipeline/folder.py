"""A pipeline's folder: a job for each stage, the dataset, and the records that tie them."""

import json
import shlex
import uuid
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from batchgen.errors import Refusal
from batchgen.inputs.files import PIPELINE_STATE
from batchgen.store.folder import OutputFolder, sync, unless_gone
from batchgen.store.manifest import Manifest, read_manifest

DATASET = "dataset"
# In a stage's folder or the dataset's: what it was made from.
SOURCE = ".batchgen-source"
# The finish reasons that keep a sample from the next stage, each with its field of `Totals`.
LOST = {"error": "errors", "length": "truncated", "loop": "loops", "dropped": "dropped"}
# The batch script sets this, so that `progress` never takes another pipeline for the chain's own.
CHAIN_VARIABLE = "BATCHGEN_CHAIN"


@dataclass(frozen=True)
class StageOutline:
    name: str
    model: str
    accept: list[str]
    where: str | None  # the stage's whole condition, if the user gave it one
    max_error_share: float
    max_truncated_share: float


@dataclass(frozen=True)
class Outline:
    """What commands without the job file need to know of the pipeline that was last checked."""

    stages: list[StageOutline]
    export: dict[str, Any] | None  # the settings that are not defaults
    digest: str  # of all the pipeline's settings
    chain: str | None

    @property
    def names(self) -> list[str]:
        return [stage.name for stage in self.stages]


@dataclass(frozen=True)
class PipelineFolder:
    root: Path

    @property
    def state(self) -> Path:
        return self.root / PIPELINE_STATE

    @property
    def dataset(self) -> Path:
        return self.root / DATASET

    def stage(self, name: str) -> OutputFolder:
        return OutputFolder(self.root / name)

    def read(self) -> Outline | None:
        """None unless this is a pipeline's folder."""
        if (record := read_record(path := self.state / "outline.json")) is None:
            return None
        try:
            return Outline([StageOutline(**stage) for stage in record.pop("stages")], **record)
        except (LookupError, TypeError) as error:
            raise _unreadable(path, error) from error

    def write(self, outline: Outline) -> None:
        if outline != self.read():
            write_record(self.state / "outline.json", asdict(outline))

    def manifests(self, names: Sequence[str]) -> list[Manifest | None]:
        """Read from the last, since a stage that has begun implies that those before it have."""
        return [read_manifest(self.stage(name)) for name in reversed(names)][::-1]

    def begun(self, names: Sequence[str]) -> list[str]:
        return [name for name in names if self.stage(name).state.exists()]

    def first_stale(
        self, names: Sequence[str], manifests: Sequence[Manifest | None], list_parts: bool = True
    ) -> int | None:
        """The first stage that has begun on anything but the current output of the one before.

        With `list_parts`, that output must also have lost no part, which could come out otherwise.
        """
        for index, name in enumerate(names):
            if manifests[index] is None:
                continue
            before = manifests[index - 1] if index else None
            if read_record(self.root / name / SOURCE) != (before and source_record(before)):
                return index
            if index and before is None:
                return index
            if before and list_parts and not before.is_complete(self.stage(names[index - 1])):
                return index
        return None

    def require_current(
        self, names: Sequence[str], manifests: Sequence[Manifest | None], list_parts: bool = True
    ) -> None:
        if (stale := self.first_stale(names, manifests, list_parts)) is not None:
            raise Refusal(self.describe_stale(names, stale))

    def describe_stale(self, names: Sequence[str], index: int) -> str:
        now = f"`{names[index - 1]}` has now" if index else "the pipeline's input"
        remedy = self.how_to_redo(names[index:])
        return f"Stage `{names[index]}` began on other rows than {now}. {remedy}"

    def how_to_redo(self, names: Sequence[str]) -> str:
        begun = self.begun(names)
        paths = shlex.join(str((self.root / name).absolute()) for name in begun)
        return (
            f"To generate {', '.join(f'`{name}`' for name in begun)} anew, run `rm -r {paths}` and "
            "repeat the command."
        )

    def exported(self, settings: dict[str, Any], last: Manifest | None) -> dict[str, Any] | None:
        """The dataset's record, if it is whole and was made so from the last stage as it is now."""
        record = read_record(self.dataset / SOURCE) or {}
        if not last or (record.get("settings"), record.get("source")) != (
            settings,
            source_record(last),
        ):
            return None
        with unless_gone():
            sizes = {
                name: (self.dataset / "data" / name).stat().st_size for name in record["files"]
            }
            return record if sizes == record["files"] else None
        return None


def source_record(manifest: Manifest) -> dict[str, Any]:
    """Names a job's output wherever it is moved. Each retry, growth or top-up adds a round."""
    return {"job": manifest.identity.job, "rounds": list(manifest.identity.rounds)}


def read_record(path: Path) -> dict[str, Any] | None:
    try:
        return dict(json.loads(path.read_bytes()))
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (ValueError, TypeError) as error:
        raise _unreadable(path, error) from error


def write_record(path: Path, record: dict[str, Any]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        with temporary.open("xb") as file:
            file.write(json.dumps(record, indent=1).encode())
            sync(file)
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def _unreadable(path: Path, error: Exception) -> Refusal:
    return Refusal(f"Can't read {path}: {error!r}. Delete it, and run the job file again.")
