"""The output's columns, and the Parquet part of one chunk."""

import json
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from batchgen.config import Recipe
from batchgen.engine.request import Sample
from batchgen.errors import Failure
from batchgen.job.totals import Totals

FOOTER_KEY = b"batchgen"
SAMPLE_COLUMNS = {
    "row_index": pa.int64(),
    "sample_index": pa.int32(),
    "completion": pa.string(),
    "finish_reason": pa.string(),
    "error": pa.string(),
    "prompt_tokens": pa.int32(),
    "completion_tokens": pa.int32(),
    "cached_tokens": pa.int32(),
    "draft_tokens": pa.int32(),
    "accepted_tokens": pa.int32(),
    "decode_steps": pa.int32(),
    "first_token_seconds": pa.float32(),
    "seconds": pa.float32(),
    "completion_token_ids": pa.list_(pa.int32()),
}


def build_part(
    inputs: pa.Table,
    rows: range,
    samples: list[Sample],
    recipe: Recipe,
    text_of: Callable[[list[int]], str],
) -> pa.Table:
    """`samples` are in order of row, then of sample."""
    computed: dict[str, Any] = {
        "row_index": np.repeat(rows, recipe.n),
        "sample_index": np.tile(np.arange(recipe.n), len(rows)),
        "completion": [None if s.error else text_of(s.tokens) for s in samples],
        "completion_tokens": [len(sample.tokens) for sample in samples],
        "completion_token_ids": [sample.tokens for sample in samples],
    }
    names = part_columns(inputs.schema, recipe)
    columns = _repeat_rows(inputs, recipe.n).columns
    for name in names[len(columns) :]:
        values = computed[name] if name in computed else [getattr(s, name) for s in samples]
        columns.append(pa.array(values, SAMPLE_COLUMNS[name]))
    return pa.Table.from_arrays(columns, names)


def part_columns(input_schema: pa.Schema, recipe: Recipe) -> list[str]:
    ours = [name for name in SAMPLE_COLUMNS if name != "completion_token_ids" or recipe.token_ids]
    return _kept_names(input_schema.names) + ours


def _repeat_rows(table: pa.Table, times: int) -> pa.Table:
    if times == 1:
        return table
    # `take` has no kernel for string_view and its kin, and slices work for every type.
    rows = (table.slice(row, 1) for row in range(len(table)))
    return pa.concat_tables(row for row in rows for _ in range(times)).combine_chunks()


def _kept_names(names: list[str]) -> list[str]:
    """Prefix `input_` to a name that the output takes, until it is free."""
    taken, kept = {*SAMPLE_COLUMNS, *names}, []
    for name in names:
        if name in SAMPLE_COLUMNS:
            while name in taken:
                name = f"input_{name}"
            taken.add(name)
        kept.append(name)
    return kept


def write_part(file: BinaryIO, table: pa.Table, totals: Totals) -> None:
    with pq.ParquetWriter(
        file, table.schema, compression="zstd", write_page_checksum=True
    ) as writer:
        writer.write_table(table)
        footer = {"round": 0, "totals": asdict(totals)}
        writer.add_key_value_metadata({FOOTER_KEY: json.dumps(footer)})


def read_totals(path: Path) -> Totals:
    try:
        return Totals(**json.loads(pq.read_metadata(path).metadata[FOOTER_KEY])["totals"])
    except (OSError, pa.ArrowException, ValueError, KeyError, TypeError) as error:
        raise Failure(
            f"{path} is damaged, or batchgen did not write it ({error}). "
            "Delete it and run the job again to regenerate it."
        ) from error
