"""`--split-tokens`: makes a row of each piece of a document."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import pyarrow as pa

from batchgen.errors import Refusal
from batchgen.inputs.columns import PIECE_COLUMNS
from batchgen.inputs.shards import BATCH_ROWS, RowReader, Shard
from batchgen.inputs.staging import Block, Source, in_blocks
from batchgen.prompts.documents import MOST_CELL_BYTES, Tokenizer, split_document
from batchgen.prompts.requests import cell_bytes


@dataclass(frozen=True)
class Splitter:
    """Rewrites a shard with the documents in `column` split into pieces of `budget` tokens."""

    tokenizer: Tokenizer
    tokenizer_fingerprint: str
    column: str
    budget: int
    schema: pa.Schema

    def source(self, path: Path, shard: Shard) -> Source:
        if taken := set(PIECE_COLUMNS).intersection(self.schema.names):
            raise Refusal(f"--split-tokens adds the column {min(taken)}, which the input has.")
        settings = (self.tokenizer_fingerprint, self.column, self.budget, self.schema.names)
        identity = (shard.fingerprint, shard.partition, *settings)
        name = f"{path.name.split('.')[0]}-pieces"
        return Source(name, partial(list, identity), partial(self._blocks, path, shard))

    def _blocks(self, path: Path, shard: Shard) -> Iterator[Block]:
        reader, rows = RowReader([path], [shard], self.schema), range(shard.rows)
        tables = (reader.read(rows[i : i + BATCH_ROWS]) for i in rows[::BATCH_ROWS])
        # Splitting is slow, so the factor makes these shards smaller, and progress is saved sooner.
        return in_blocks(tables, lambda table: 16 * table.get_total_buffer_size(), self._split)

    def _split(self, tables: list[pa.Table]) -> pa.Table:
        table = pa.concat_tables(tables)
        documents = [self._pieces(cell) for cell in table[self.column]]
        index = self.schema.get_field_index(self.column)
        others = table.set_column(index, self.column, pa.nulls(len(table)))
        rows = (others.slice(row, 1) for row, pieces in enumerate(documents) for _ in pieces)
        texts = pa.array([piece for pieces in documents for piece in pieces], pa.large_string())
        table = pa.concat_tables(rows).combine_chunks().set_column(index, self.column, texts)
        numbers = [(i, len(pieces)) for pieces in documents for i in range(len(pieces))]
        for name, values in zip(PIECE_COLUMNS, zip(*numbers, strict=True), strict=True):
            table = table.append_column(name, pa.array(values, pa.int32()))
        return table

    def _pieces(self, cell: pa.Scalar) -> list[str | None]:
        """Split one document. An empty or oversized one stays a single row, which fails later."""
        try:
            text = cell.as_py()
            text = text.decode() if isinstance(text, bytes) else text
        except UnicodeError as error:
            raise Refusal(
                f"Column {self.column!r} holds text that is not UTF-8: {error}"
            ) from error
        if not text or cell_bytes(cell) > MOST_CELL_BYTES:
            return [text]
        pieces = split_document(self.tokenizer, text, self.budget)
        return [piece for piece in pieces if not piece.isspace()] or [text]
