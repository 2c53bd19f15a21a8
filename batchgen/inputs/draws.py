"""`--draw NAME=FILE`: gives each row a line or a record of a file, drawn by the job's seed."""

import hashlib
import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cached_property, partial
from pathlib import Path

import numpy as np
import pyarrow as pa

from batchgen.errors import Refusal
from batchgen.inputs.cells import BadCell, CellReader
from batchgen.inputs.columns import own_fields
from batchgen.inputs.files import kind_of, uncompressed
from batchgen.inputs.json_values import COMPANION, dump
from batchgen.inputs.listing import cached_fingerprints
from batchgen.inputs.rewrites import Batch, Rewrite, take_rows
from batchgen.inputs.shards import Partition, RowReader, scan
from batchgen.inputs.sources import find_shards, identify_files
from batchgen.inputs.staging import GROUP_ROWS, Block, Source, in_blocks, stage
from batchgen.inputs.text_files import open_text, read_lines
from batchgen.prompts.builder import INDICES, input_columns, row_seed
from batchgen.prompts.chats import BadPrompt
from batchgen.prompts.template import ROW
from batchgen.settings import EDITION, Recipe, TextSettings


def named_files(values: Sequence[str]) -> dict[str, Path]:
    """By name, so that the order of the flags doesn't matter."""
    files: dict[str, Path] = {}
    for value in values:
        name, _, file = value.partition("=")
        if not (name.isidentifier() and file):
            raise Refusal(
                f"--draw {value} must name a column and a file, as in persona=people.txt."
            )
        if name in (*files, *INDICES, ROW) or name.endswith(COMPANION):
            raise Refusal(f"--draw can't use the name {name!r}, which is taken.")
        files[name] = Path(os.path.expanduser(file))  # noqa: PTH111 (no error if unknown)
    return dict(sorted(files.items()))


class Pool:
    """What one column is drawn from. It is read into memory only if a shard must be written."""

    def __init__(self, name: str, path: Path, staging: Path) -> None:
        self.name, self._staging = name, staging
        if not path.exists():
            raise Refusal(f"--draw {name}={path}: no such file or folder.")
        try:
            self._paths, partitions = map(list, zip(*_shards_of(path, staging), strict=True))
            self._shards, self._schema = scan(self._paths, partitions)
        except Refusal as refusal:
            raise Refusal(f"--draw {name}: {refusal}") from refusal
        own = own_fields(self._schema)
        self.field = pa.field(name, own[0].type if len(own) == 1 else pa.struct(own))
        self.has_companion = len(own) < len(self._schema)
        self.rows = sum(shard.rows for shard in self._shards)
        read_in_place = [path for path in self._paths if path.parent != staging]
        self.identity = [
            name,
            [(shard.fingerprint, shard.partition) for shard in self._shards],
            read_in_place and cached_fingerprints(read_in_place, staging, EDITION),
        ]

    @cached_property
    def _groups(self) -> list[pa.Table]:
        """Kept apart, since an Arrow array holds at most 2 GiB of text."""
        reader, rows = RowReader(self._paths, self._shards, self._schema), range(self.rows)
        return [reader.read(rows[i : i + GROUP_ROWS]).combine_chunks() for i in rows[::GROUP_ROWS]]

    @cached_property
    def row_bytes(self) -> int:
        return int(sum(group.nbytes for group in self._groups)) // self.rows

    def draw(self, seed: int, rows: Sequence[int]) -> dict[str, pa.ChunkedArray]:
        """The column and any companion. See "Noise" in docs/format.md."""
        keys = (f"{seed} {row} draw {self.name}".encode() for row in rows)
        bits = b"".join(hashlib.blake2b(key, digest_size=8).digest() for key in keys)
        chosen = (np.frombuffer(bits, "<u8") % np.uint64(self.rows)).astype(np.intp)
        order = np.argsort(chosen)
        groups, offsets = np.divmod(chosen[order], GROUP_ROWS)
        numbers, starts = np.unique(groups, return_index=True)
        pairs = zip(numbers, np.split(offsets, starts[1:]), strict=True)
        records = pa.concat_tables(take_rows(self._groups[number], at) for number, at in pairs)
        return self._columns(take_rows(records, np.argsort(order)))

    def _columns(self, records: pa.Table) -> dict[str, pa.ChunkedArray]:
        """A record of one field is that field's value."""
        names = [field.name for field in own_fields(self._schema)]
        if len(names) == 1:
            return dict(zip((self.name, self.name + COMPANION), records.columns, strict=False))
        columns = {self.name: records.select(names).to_struct_array()}
        if self.has_companion:
            columns[self.name + COMPANION] = pa.chunked_array([_texts(records, names)], pa.string())
        return columns


def _texts(records: pa.Table, names: list[str]) -> list[str | None]:
    """The JSON of each record in which a typed column has changed a value."""
    reader, texts = CellReader({name: name for name in names}, EDITION), []
    for row in reader.rows(records):
        text = None
        if any(cell.is_valid for name, cell in row.items() if name not in names):
            with suppress(BadCell, UnicodeError, TypeError):  # The struct must then do.
                text = dump(reader.values(row))
        texts.append(text)
    return texts


def _shards_of(path: Path, staging: Path) -> list[tuple[Path, Partition]]:
    kind = kind_of(path) if uncompressed(path).suffix else "documents"
    if path.is_dir() or kind not in ("documents", None):
        return find_shards([str(path)], TextSettings(), staging, None, EDITION)
    if kind is None:
        raise Refusal(f"{path} must be .txt with an item a line, or JSONL, CSV, TSV or Parquet.")
    identify = partial(identify_files, "lines", [path], None, staging, EDITION)
    if not (shards := stage([Source(path.name, identify, partial(_lines, path))], staging, None)):
        raise Refusal(f"{path} has no lines.")
    return shards


def _lines(path: Path) -> Iterator[Block]:
    with open_text(path) as file:
        lines = filter(None, (line.lstrip("\ufeff").strip() for line in read_lines(file, path)))
        yield from in_blocks(lines, len, lambda texts: pa.table({"line": texts}))


class Draws(Rewrite):
    name = "draws"

    def __init__(self, pools: list[Pool], text: TextSettings, schema: pa.Schema) -> None:
        """`schema` is that of the rows which get the draws."""
        self._pools, name = pools, text.seed_column
        self._recipe = Recipe(
            max_model_len=0,
            seed=text.seed,
            seed_column=name,
            derived_columns=(name,) if name and name not in schema.names else (),
        )
        read = input_columns(self._recipe, [name])
        if not {*read} <= {*schema.names}:
            raise Refusal(f"With --draw, --seed-column {name} must be a column of the input.")
        self._cells = CellReader({column: column for column in read}, EDITION)

    def identify(self, first_row: int) -> object:
        pools = [pool.identity for pool in self._pools]
        return [self._recipe.seed, self._recipe.seed_column, first_row, pools]

    def bytes_for(self, rows: int, size: int) -> int:
        return size + rows * sum(pool.row_bytes for pool in self._pools)

    def rewrite(self, batches: list[Batch]) -> pa.Table:
        table = pa.concat_tables(batch.table for batch in batches)
        rows: Sequence[int] = range(batches[0].first_row, batches[0].first_row + len(table))
        if self._recipe.seed_column is not None:
            rows = list(self._own_seeds(rows, table))
        for pool in self._pools:
            for name, column in pool.draw(self._recipe.seed, rows).items():
                table = table.append_column(name, column)
        return table

    def _own_seeds(self, rows: Sequence[int], table: pa.Table) -> Iterator[int]:
        for row, cells in zip(rows, self._cells.rows(table), strict=True):
            try:
                yield row_seed(self._recipe, row, self._cells.values(cells))
            except (BadCell, BadPrompt, UnicodeError):  # The row fails when it is run.
                yield row
