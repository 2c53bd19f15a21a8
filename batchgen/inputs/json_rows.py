"""Reads JSONL, or a JSON array of objects.

Arrow's own reader would turn text that looks like a date into a timestamp, and refuse a column
whose type varies.
"""

import json
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import pyarrow as pa

from batchgen.errors import Refusal
from batchgen.inputs.staging import Block, in_blocks
from batchgen.inputs.text_files import open_text, read_lines, read_text

MOST_COLUMNS = 1000


def read_json(path: Path) -> Iterator[Block]:
    with open_text(path) as file:
        # Files that were joined end to end have a byte order mark at each seam.
        lines = enumerate((line.lstrip("\ufeff") for line in read_lines(file, path)), 1)
        filled = (pair for pair in lines if pair[1].strip())
        if (first := next(filled, None)) is None:
            return
        if first[1].lstrip().startswith("["):
            rows = _parse(read_text(path), f"{path} starts as a JSON array, but")
            yield partial(_table, [(f"{path}, item {n}", row) for n, row in enumerate(rows, 1)])
        else:
            yield from in_blocks(chain([first], filled), lambda p: len(p[1]), partial(_lines, path))


def _lines(path: Path, lines: list[tuple[int, str]]) -> pa.Table:
    located = ((f"{path}, line {number}", line) for number, line in lines)
    return _table([(where, _parse(line, where)) for where, line in located])


def _parse(text: str, where: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise Refusal(
            f"{where} is not valid JSON: {error}. JSONL has one whole object on each line."
        ) from error


def _table(located: list[tuple[str, Any]]) -> pa.Table:
    for where, row in located:
        if not isinstance(row, dict):
            raise Refusal(f'{where} is not an object, such as {{"prompt": "..."}}.')
    try:
        return table_of([row for _, row in located])
    except UnicodeEncodeError as error:
        broken = error.object[error.start]
        where = next(at for at, row in located if broken in json.dumps(row, ensure_ascii=False))
        raise Refusal(f"{where} has {broken!a}, which is half of a surrogate pair.") from error


def table_of(rows: Sequence[dict[str, Any]]) -> pa.Table:
    """Build a table from dicts. In a column of mixed types, non-strings become their JSON."""
    names = dict.fromkeys(name for row in rows for name in row)
    if not 0 < len(names) <= MOST_COLUMNS:
        raise Refusal(f"The rows have {len(names):,} keys, and must have 1 to {MOST_COLUMNS:,}.")
    return pa.table({name: _column([row.get(name) for row in rows]) for name in names})


def _column(values: list[Any]) -> pa.Array:
    try:
        column = pa.array(values)
        if "struct<>" not in str(column.type):  # Parquet can't hold an empty struct
            return column
    except (pa.ArrowException, OverflowError):
        pass
    return pa.array(
        [
            v if v is None or isinstance(v, str) else json.dumps(v, ensure_ascii=False)
            for v in values
        ]
    )
