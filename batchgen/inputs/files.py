"""Finds the files that a pattern of `--input` names, and tells their format from their names."""

import glob
import logging
import os
import re
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

from batchgen.errors import Refusal
from batchgen.inputs.shards import Partition
from batchgen.inputs.walk import expand, walk
from batchgen.store.folder import OutputFolder
from batchgen.store.manifest import read_manifest

log = logging.getLogger(__name__)

COMPRESSIONS = {".gz": "gzip", ".zst": "zstd", ".bz2": "bz2", ".lz4": "lz4"}
FILE_KINDS = {
    **dict.fromkeys((".parquet", ".parq", ".pq"), "Parquet"),
    **dict.fromkeys((".jsonl", ".ndjson"), "JSONL"),
    ".json": "JSON",
    ".csv": "CSV",
    ".tsv": "TSV",
    **dict.fromkeys((".txt", ".md", ".markdown", ".rst"), "documents"),
}
HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"
PIPELINE_STATE = ".batchgen-pipeline"  # marks the folder that holds a pipeline's stages
HIDDEN = ("_", ".")  # A search passes over names that start so (_SUCCESS), as Arrow's does.


def printable(path: str | Path) -> str:
    """A name as valid text. A byte that is not UTF-8 is spelled out, as in caf\\xe9."""
    return os.fsencode(path).decode(errors="backslashreplace")


def uncompressed(path: Path) -> Path:
    return path.with_suffix("") if path.suffix in COMPRESSIONS else path


def kind_of(path: Path) -> str | None:
    return FILE_KINDS.get(uncompressed(path).suffix.lower())


class Found(NamedTuple):
    """An input file. Its `kind` is a value of FILE_KINDS, or "saved" for a save_to_disk folder."""

    path: Path
    kind: str
    root: Path  # the folder that was named, or that a glob starts from

    @property
    def partition(self) -> Partition:
        folders = self.path.parent.relative_to(self.root).parts
        pairs = (printable(name).split("=", 1) for name in folders if "=" in name[1:])
        return {unquote(k): None if v == HIVE_NULL else unquote(v) for k, v in pairs}


def find_files(pattern: str, output: Path | None, edition: int) -> list[Found]:
    """Expand a file, folder or glob into input files, leaving out those in `output`."""
    exact = Path(pattern).exists()
    # The first edition follows every link, even in a circle.
    matches = partial(glob.glob, recursive=True) if edition == 1 else expand
    files_under = _files_by_every_path if edition == 1 else _files_under
    if not (names := [pattern] if exact else matches(pattern)):
        raise Refusal(f"--input {pattern}: no such file or folder, and it matches nothing.")
    root = _absolute(pattern)
    while not root.is_dir() or (not exact and re.search(r"[*?[]", root.name)):
        root = root.parent
    found: list[Found] = []
    for path in map(_absolute, names):
        if _is_saved_dataset(path):
            found.append(Found(path, "saved", path.parent))
        elif path.is_dir():
            if (path / PIPELINE_STATE).exists():
                raise Refusal(
                    f"--input {path} is a pipeline's folder. Name one stage's folder in it, or its "
                    "dataset."
                )
            found += _choose(path, files_under(path), root)
        elif exact or not path.name.startswith(HIDDEN):
            found.append(Found(path, kind_of(path) or "Parquet", root))
    folders = {file.path.parent for file in found}
    ours = {folder for folder in folders if output and folder.resolve() == output.resolve()}
    if folders == ours:
        raise Refusal(
            f"--input {pattern} holds no Parquet file outside the output folder, and no JSONL, "
            "CSV, TSV, .txt or .md file."
        )
    if not Path(pattern).is_file():
        for folder in map(OutputFolder, folders - ours):
            if (manifest := read_manifest(folder)) and not manifest.is_complete(folder):
                raise Refusal(f"--input {folder.root} is the output of a job that is unfinished.")
    return [file for file in found if file.path.parent not in ours]


def _absolute(name: str) -> Path:
    return Path(os.path.abspath(name))  # noqa: PTH100 (`resolve` would follow links)


def _is_saved_dataset(path: Path) -> bool:
    marks = ("state.json", "dataset_info.json")
    return (path / "dataset_dict.json").exists() or all((path / m).exists() for m in marks)


def _choose(folder: Path, paths: Iterator[Path], root: Path) -> list[Found]:
    """Choose the one kind of file to read from a folder, and return those files."""
    by_kind = defaultdict(list)
    for path in paths:
        if kind := kind_of(path):
            by_kind[kind].append(Found(path, kind, root))
    notes = (file.path.stem.upper() in ("README", "LICENSE") for file in by_kind["documents"])
    if not by_kind["documents"] or (len(by_kind) > 1 and all(notes)):
        del by_kind["documents"]
    # If the only Parquet files are a job's output in a subfolder, read the other files instead.
    jobs = {p for p in {f.path.parent for f in by_kind.get("Parquet", [])} if _is_output(p)}
    nested = jobs - {folder}
    if len(by_kind) > 1 and jobs and all(f.path.parent in nested for f in by_kind["Parquet"]):
        del by_kind["Parquet"]
    if len(by_kind) > 1:
        kinds = " and ".join(f"{kind} ({files[0].path.name})" for kind, files in by_kind.items())
        if "Parquet" not in by_kind:
            raise Refusal(f"--input {folder} holds {kinds}. Choose with a glob, as in 'DIR/*.csv'.")
        log.warning("%s holds %s. Only the Parquet files are read", folder, kinds)
        return by_kind["Parquet"]
    return next(iter(by_kind.values()), [])


def _is_output(folder: Path) -> bool:
    return OutputFolder(folder).state.exists()


def _files_under(top: Path) -> Iterator[Path]:
    return (folder / name for folder, names in walk(top, HIDDEN) for name in names)


def _files_by_every_path(folder: Path) -> Iterator[Path]:
    for path in folder.iterdir():
        if not path.name.startswith(HIDDEN):
            yield from _files_by_every_path(path) if path.is_dir() else [path]
