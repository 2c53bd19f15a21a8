"""Resolves the patterns of `--input` to Parquet files, converting other formats."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import groupby
from pathlib import Path

from batchgen.errors import Refusal
from batchgen.inputs.delimited import read_delimited
from batchgen.inputs.files import Found, find_files
from batchgen.inputs.hf_datasets import hub_sources, is_hub_name, saved_source
from batchgen.inputs.json_rows import read_json
from batchgen.inputs.shards import Partition, fingerprint
from batchgen.inputs.staging import Block, Source, stage
from batchgen.inputs.text_files import read_documents
from batchgen.settings import TextSettings

DOCUMENTS_PER_SOURCE = 1000
READERS: dict[str, Callable[[Path], Iterator[Block]]] = {
    "JSONL": read_json,
    "JSON": read_json,
    "CSV": partial(read_delimited, usual=","),
    "TSV": partial(read_delimited, usual="\t"),
}


def find_shards(
    patterns: Sequence[str], text: TextSettings, staging: Path, output: Path | None
) -> list[tuple[Path, Partition]]:
    """Return the input's shards: each file once, in sorted order, and then Hub datasets."""
    names = dict.fromkeys(filter(is_hub_name, patterns))
    files = {f.path: f for p in patterns if p not in names for f in find_files(p, output)}
    sources = list(_file_sources([files[path] for path in sorted(files)], text))
    sources += [source for name in names for source in hub_sources(name, text, staging)]
    if not (shards := stage(sources, staging, text.max_examples)):
        raise Refusal(f"The input has no rows: {patterns[0]}")
    return shards


def _file_sources(
    files: list[Found], text: TextSettings
) -> Iterator[Source | tuple[Path, Partition]]:
    for (kind, root), group in groupby(files, lambda file: (file.kind, file.root)):
        if kind == "documents":
            paths = [file.path for file in group]
            for start in range(0, len(paths), DOCUMENTS_PER_SOURCE):
                some = paths[start : start + DOCUMENTS_PER_SOURCE]
                identify = partial(_identify, kind, some, root)
                yield Source("documents", identify, partial(read_documents, some, root))
            continue
        for file in group:
            if kind == "Parquet":
                yield file.path, file.partition
            elif kind == "saved":
                yield saved_source(file.path, text.input_dataset_split)
            else:
                identify = partial(_identify, kind, [file.path])
                blocks = partial(READERS[kind], file.path)
                yield Source(file.path.name, identify, blocks, file.partition)


def _identify(kind: str, paths: list[Path], root: Path | None = None) -> list[object]:
    """List what decides a source's rows. That includes a document's path, which is a column."""
    try:
        return [kind, *((root and str(p.relative_to(root)), fingerprint(p)) for p in paths)]
    except (FileNotFoundError, PermissionError) as error:
        raise Refusal(f"Can't read the input: {error}") from error
