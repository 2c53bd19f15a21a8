"""From the patterns of `--input` to Parquet files, with documents split by `--split-tokens`."""

import logging
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import groupby
from pathlib import Path

import pyarrow as pa

from batchgen.errors import Refusal
from batchgen.inputs.cells import MOST_CELL_BYTES, BadCell, CellReader, Row, cell_bytes
from batchgen.inputs.columns import PIECE_COLUMNS
from batchgen.inputs.delimited import read_delimited
from batchgen.inputs.files import Found, find_files
from batchgen.inputs.hf_datasets import hub_sources, is_hub_name, saved_source
from batchgen.inputs.json_rows import read_json
from batchgen.inputs.json_values import as_text, without_companions
from batchgen.inputs.listing import cached_fingerprints
from batchgen.inputs.shards import BATCH_ROWS, Partition, RowReader, Shard
from batchgen.inputs.staging import Block, Source, in_blocks, stage
from batchgen.inputs.text_files import UNREADABLE, read_documents
from batchgen.inputs.walk import distinct
from batchgen.prompts.documents import TextTokenizer, split_document
from batchgen.settings import TextSettings

log = logging.getLogger(__name__)

DOCUMENTS_PER_SOURCE = 1000
DELIMITERS = {"CSV": ",", "TSV": "\t"}


class NoRows(Refusal):
    """`--where` leaves nothing of the input."""


def find_shards(
    patterns: Sequence[str], text: TextSettings, staging: Path, output: Path | None, edition: int
) -> list[tuple[Path, Partition]]:
    """Return the input's shards: each file once, in sorted order, and then Hub datasets."""
    names = dict.fromkeys(filter(is_hub_name, patterns))
    files = {f.path: f for p in patterns if p not in names for f in find_files(p, output, edition)}
    paths = sorted(files) if edition == 1 else distinct(files)
    if len(paths) < len(files):
        log.warning(
            "Links reach some files twice, as in %s. Each is read once", min(files.keys() - paths)
        )
    sources = list(_file_sources([files[path] for path in paths], text, staging, edition))
    sources += [source for name in names for source in hub_sources(name, text, staging)]
    if not (shards := stage(sources, staging, text.max_examples)):
        raise Refusal(f"The input has no rows: {patterns[0]}")
    return shards


def _file_sources(
    files: list[Found], text: TextSettings, staging: Path, edition: int
) -> Iterator[Source | tuple[Path, Partition]]:
    for (kind, root), group in groupby(files, lambda file: (file.kind, file.root)):
        if kind == "documents":
            paths = [file.path for file in group]
            for start in range(0, len(paths), DOCUMENTS_PER_SOURCE):
                some = paths[start : start + DOCUMENTS_PER_SOURCE]
                identify = partial(identify_files, kind, some, root, staging, edition)
                yield Source("documents", identify, partial(read_documents, some, root))
            continue
        for file in group:
            if kind == "Parquet":
                yield file.path, file.partition
            elif kind == "saved":
                yield saved_source(file.path, text.input_dataset_split, staging, edition)
            else:
                blocks = partial(read_json, file.path, edition)
                if kind in DELIMITERS:
                    blocks = partial(read_delimited, file.path, DELIMITERS[kind], edition)
                # A job must never take over shards that were converted by another edition's rules.
                rules = kind if edition == 1 else f"{kind} {edition}"
                identify = partial(identify_files, rules, [file.path], None, staging, edition)
                yield Source(file.path.name, identify, blocks, file.partition)


def identify_files(
    rules: str, paths: list[Path], root: Path | None, staging: Path, edition: int
) -> list[object]:
    """List what decides a source's rows. That includes a document's path, which is a column."""
    try:
        names = (root and str(path.relative_to(root)) for path in paths)
        return [rules, *zip(names, cached_fingerprints(paths, staging, edition), strict=True)]
    except OSError as error:
        if error.errno not in UNREADABLE:
            raise
        raise Refusal(f"Can't read the input: {error}") from error


@dataclass(frozen=True)
class Splitter:
    """Rewrites a shard with the documents in `column` split into pieces of `budget` tokens."""

    tokenizer: TextTokenizer
    tokenizer_fingerprint: str
    column: str
    budget: int
    schema: pa.Schema
    edition: int
    staging: Path

    def source(self, path: Path, shard: Shard) -> Source:
        names = without_companions(self.schema.names)
        settings = (self.tokenizer_fingerprint, self.column, self.budget, names)

        def identify() -> list[object]:
            identity = [shard.fingerprint, shard.partition, *settings]
            if self.edition == 1:
                return identity
            # A converted shard's fingerprint already covers all of its source.
            own = [] if path.parent == self.staging else [path]
            return [*identity, self.edition, *cached_fingerprints(own, self.staging, self.edition)]

        name = f"{path.name.split('.')[0]}-pieces"
        return Source(name, identify, partial(self._blocks, path, shard))

    def _blocks(self, path: Path, shard: Shard) -> Iterator[Block]:
        reader, rows = RowReader([path], [shard], self.schema), range(shard.rows)
        tables = (reader.read(rows[i : i + BATCH_ROWS]) for i in rows[::BATCH_ROWS])
        # Splitting is slow, so the factor makes these shards smaller, and progress is saved sooner.
        return in_blocks(tables, lambda table: 16 * table.get_total_buffer_size(), self._split)

    def _split(self, tables: list[pa.Table]) -> pa.Table:
        table = pa.concat_tables(tables)
        documents = list(map(self._pieces, self._cells.rows(table)))
        index = self.schema.get_field_index(self.column)
        others = table.set_column(index, self.column, pa.nulls(len(table)))
        rows = (others.slice(row, 1) for row, pieces in enumerate(documents) for _ in pieces)
        texts = pa.array([piece for pieces in documents for piece in pieces], pa.large_string())
        table = pa.concat_tables(rows).combine_chunks().set_column(index, self.column, texts)
        numbers = [(i, len(pieces)) for pieces in documents for i in range(len(pieces))]
        for name, values in zip(PIECE_COLUMNS, zip(*numbers, strict=True), strict=True):
            table = table.append_column(name, pa.array(values, pa.int32()))
        return table

    @cached_property
    def _cells(self) -> CellReader:
        return CellReader({self.column: self.column}, self.edition, math.inf)

    def _pieces(self, row: Row) -> list[str | None]:
        """Split one document. An empty or oversized one stays a single row, which fails later."""
        try:
            value = self._cells.values(row)[self.column]
            value = value.decode() if isinstance(value, bytes) else value
        except BadCell:
            return [row[self.column].as_py()]
        except UnicodeError as error:
            raise Refusal(
                f"Column {self.column!r} holds text that is not UTF-8: {error}"
            ) from error
        text = as_text(value)
        # A value that is not plain text stays whole too, so that its companion still applies.
        if not text or text != value or cell_bytes(row[self.column]) > MOST_CELL_BYTES:
            return [text]
        pieces = split_document(self.tokenizer, text, self.budget)
        return [piece for piece in pieces if not piece.isspace()] or [text]
