"""Reads JSONL, a JSON array of objects, or Python's dicts.

Arrow's own reader would turn text that looks like a date into a timestamp, and refuse a column
whose type varies.
"""

import json
import logging
import sys
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import pyarrow as pa

from batchgen.errors import Refusal
from batchgen.inputs.json_columns import json_column
from batchgen.inputs.json_values import (
    COMPANION,
    FINITE,
    MOST_DEPTH,
    depth_of,
    own_value,
    without_companions,
)
from batchgen.inputs.staging import Block, in_blocks
from batchgen.inputs.text_files import open_text, read_lines, read_text

log = logging.getLogger(__name__)

MOST_COLUMNS = 1000
TOO_DEEP = f"is nested too deeply. A prompt can use {MOST_DEPTH} levels."

# Builds a column from its values, and its companion if it needs one.
Build = Callable[[list[Any]], tuple[pa.Array, pa.Array | None]]


def read_json(path: Path, edition: int) -> Iterator[Block]:
    with open_text(path) as file:
        # Files that were joined end to end have a byte order mark at each seam.
        lines = enumerate((line.lstrip("\ufeff") for line in read_lines(file, path)), 1)
        filled = (pair for pair in lines if pair[1].strip())
        if (first := next(filled, None)) is None:
            return
        parser = _Parser(path, edition)
        if first[1].lstrip().startswith("["):
            yield parser.array
        else:
            yield from in_blocks(chain([first], filled), lambda pair: len(pair[1]), parser.lines)


class _Parser:
    """Turns a file's text into tables. Its messages name the line."""

    def __init__(self, path: Path, edition: int) -> None:
        self._path, self._warned = path, False
        self._line: int | None = None  # of JSONL, while it is being parsed
        self._build = _first_edition_column if edition == 1 else json_column
        numbers = {} if edition == 1 else FINITE
        self._decode = json.JSONDecoder(object_pairs_hook=self._object, **numbers).decode

    def array(self) -> pa.Table:
        rows = self._parse(read_text(self._path))
        return self._table(rows, "item", range(1, len(rows) + 1))

    def lines(self, lines: list[tuple[int, str]]) -> pa.Table:
        rows = []
        for self._line, text in lines:
            rows.append(self._parse(text))
        return self._table(rows, "line", [number for number, _ in lines])

    @property
    def _where(self) -> str:
        return f"{self._path}, line {self._line}" if self._line else str(self._path)

    def _parse(self, text: str) -> Any:
        try:
            return self._decode(text)
        except json.JSONDecodeError as error:
            start = self._where if self._line else f"{self._path} starts as a JSON array, but"
            cause = f"{error.msg}: column {error.pos + 1}" if self._line else error
            raise Refusal(
                f"{start} is not valid JSON: {cause}. JSONL has one whole object on each line."
            ) from error
        except ValueError as error:
            most = sys.get_int_max_str_digits()
            raise Refusal(f"{self._where} has an integer of over {most:,} digits.") from error
        except RecursionError as error:
            raise Refusal(f"{self._where} {TOO_DEEP}") from error

    def _object(self, pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(result := dict(pairs)) < len(pairs) and not self._warned:
            self._warned, key = True, Counter(key for key, _ in pairs).most_common(1)[0][0]
            log.warning("%s repeats the key %r. Only its last value is read", self._where, key)
        return result

    def _table(self, rows: list[Any], unit: str, numbers: Sequence[int]) -> pa.Table:
        def refusal(score: Callable[[Any], int], fault: str) -> Refusal:
            worst = max(range(len(rows)), key=lambda index: score(rows[index]))
            return Refusal(f"{self._path}, {unit} {numbers[worst]} {fault}")

        if set(map(type, rows)) - {dict}:
            fault = 'is not an object, such as {"prompt": "..."}.'
            raise refusal(lambda row: not isinstance(row, dict), fault)
        try:
            return _table_of(rows, self._build, f"The rows of {self._path}")
        except RecursionError as error:
            raise refusal(depth_of, TOO_DEEP) from error
        except UnicodeEncodeError as error:  # only in the first edition
            broken = error.object[error.start]
            fault = f"has {broken!a}, which is half of a surrogate pair."
            raise refusal(
                lambda row: broken in json.dumps(row, ensure_ascii=False), fault
            ) from error


def python_table(rows: Sequence[dict[str, Any]], edition: int) -> pa.Table:
    """Build a table from dicts. Values that JSON lacks, such as dates, are left to Arrow."""
    if odd := [key for row in rows for key in row if not isinstance(key, str)]:
        raise Refusal(f"A row has the key {odd[0]!r}, and a column's name must be a string.")
    try:
        return _table_of(
            rows, _first_edition_column if edition == 1 else _python_column, "The rows"
        )
    except RecursionError as error:
        raise Refusal(f"A row {TOO_DEEP}") from error
    except (TypeError, ValueError, OverflowError, pa.ArrowException) as error:
        raise Refusal(f"The rows hold a value that Parquet can't: {error}") from error


def _python_column(values: list[Any]) -> tuple[pa.Array, pa.Array | None]:
    def from_numpy(value: Any) -> Any:
        if getattr(getattr(value, "dtype", None), "kind", "?") not in "biufUO":
            raise TypeError(f"JSON has no {type(value).__name__}")
        return value.tolist()

    try:
        text = json.dumps(values, default=from_numpy)
    except TypeError:
        return pa.array(values, from_pandas=True), None
    return json_column(json.loads(text, **FINITE))


def _table_of(rows: Sequence[dict[str, Any]], build: Build, what: str) -> pa.Table:
    keys = dict.fromkeys(chain.from_iterable(rows))
    if not 0 < len(names := without_companions(keys)) <= MOST_COLUMNS:
        raise Refusal(f"{what} have {len(names):,} keys, and must have 1 to {MOST_COLUMNS:,}.")
    columns, companions = {}, {}
    for key in names:
        values = [row.get(key) for row in rows]
        if key + COMPANION in keys:  # A job's output was saved as JSON.
            values = list(map(partial(_restored, key), rows))
        name = key.encode(errors="backslashreplace").decode()
        columns[name], companions[name + COMPANION] = build(values)
    return pa.table(columns | {name: c for name, c in companions.items() if c is not None})


def _restored(key: str, row: dict[str, Any]) -> Any:
    try:
        if (text := row.get(key + COMPANION)) is not None:
            json.loads(text)
        return own_value(row.get(key), text)
    except (TypeError, ValueError) as error:
        raise Refusal(f"The name {key + COMPANION!r} is reserved. Rename that key.") from error


def _first_edition_column(values: list[Any]) -> tuple[pa.Array, None]:
    """Arrow's own type, or else text in which all but strings become their JSON."""
    try:
        column = pa.array(values)
        if "struct<>" not in str(column.type):  # Parquet can't hold an empty struct
            return column, None
    except (pa.ArrowException, OverflowError):
        pass
    encode = partial(json.dumps, ensure_ascii=False)
    return pa.array([v if v is None or isinstance(v, str) else encode(v) for v in values]), None
