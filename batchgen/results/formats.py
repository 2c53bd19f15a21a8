"""Encodes an export's records as Arrow tables for Parquet, or as lines of JSON."""

import base64
import json
import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import pyarrow as pa

from batchgen.inputs.json_values import COMPANION, SURROGATE, without_surrogates
from batchgen.results.samples import column_values
from batchgen.store.json_types import JSON, build_array

# With more fields than this, each message is one JSON value rather than a struct.
MOST_MESSAGE_FIELDS = 32
TEXT, JSON_LIST = pa.string(), pa.list_(JSON)
TURN = dict.fromkeys(("role", "content"), TEXT)
# The types that `datasets` guesses rightly from any lines of JSON.
PLAIN = (
    TEXT,
    pa.list_(pa.struct(TURN)),
    pa.list_(pa.struct(TURN | {"reasoning_content": TEXT})),
)


class Batch(NamedTuple):
    records: list[dict[str, Any]]  # without the carried columns
    carried: pa.Table  # a row for each record, with the parts' own names and companions


class Encoder:
    """`schema` is the dataset's. A value that Arrow's types would change has the JSON type.

    `own` has the records' columns, and `constants` the values of those that are the same in all.
    `carried` maps the other columns from their names in `stored` to those in the dataset.
    """

    def __init__(
        self,
        own: Mapping[str, pa.DataType],
        constants: dict[str, Any],
        carried: Mapping[str, str],
        stored: pa.Schema,
    ) -> None:
        self._own, self._constants, self._carried = own, constants, carried
        self._exact = [name for name in carried if name + COMPANION in stored.names]
        types = {old: JSON if old in self._exact else stored.field(old).type for old in carried}
        self.schema = pa.schema([*own.items(), *((carried[old], types[old]) for old in carried)])

    def table(self, batch: Batch) -> pa.Table:
        records = list(map(self._completed, batch.records))
        columns = [_array([r[name] for r in records], kind) for name, kind in self._own.items()]
        for name in self._carried:
            values = column_values(batch.carried, name) if name in self._exact else None
            columns.append(batch.carried[name] if values is None else _array(values, JSON))
        return pa.Table.from_arrays(columns, schema=self.schema)

    def lines(self, batch: Batch) -> Iterator[bytes]:
        carried = {new: column_values(batch.carried, old) for old, new in self._carried.items()}
        for index, record in enumerate(map(self._completed, batch.records)):
            yield f"{dump(record | {k: v[index] for k, v in carried.items()})}\n".encode()

    def jsonl_features(self) -> list[dict[str, Any]] | None:
        """For the card. `datasets` would guess them from the first lines alone."""
        if self._own and all(k in PLAIN for n, k in self._own.items() if n not in self._constants):
            return None
        return [
            {"name": field.name, "list": "json"}
            if field.name in self._own and pa.types.is_list(field.type)
            else {"name": field.name, "dtype": _jsonl_type(field.type)}
            for field in self.schema
        ]

    def _completed(self, record: dict[str, Any]) -> dict[str, Any]:
        values = record | self._constants
        return {name: values[name] for name in self._own}


def chat_columns(
    names: Iterable[str], records: Iterable[dict[str, Any]], answer: Mapping[str, pa.DataType]
) -> dict[str, pa.DataType]:
    """The types of columns of chats, with the fields of these records' turns and of `answer`."""
    fields, has_tools = dict(TURN), False
    for record in records:
        has_tools |= bool(record["tools"])
        for turn in (turn for key, chat in record.items() if key != "tools" for turn in chat):
            for name, value in turn.items():
                if value is not None and len(fields) <= MOST_MESSAGE_FIELDS:
                    kind = _type_of(value)
                    fields[name] = kind if fields.get(name, kind) is kind else JSON
    fields |= {
        name: kind if fields.get(name, kind) == kind else JSON for name, kind in answer.items()
    }
    message = pa.struct(fields) if len(fields) <= MOST_MESSAGE_FIELDS else JSON
    return dict.fromkeys(names, pa.list_(message)) | ({"tools": JSON_LIST} if has_tools else {})


def _jsonl_type(kind: pa.DataType) -> str:
    """What a column's values are in JSONL, by `datasets`' names."""
    kind = kind.value_type if pa.types.is_dictionary(kind) else kind
    if kind == JSON or pa.types.is_nested(getattr(kind, "storage_type", kind)):
        return "json"
    if pa.types.is_floating(kind):
        return "float64"
    return str(kind) if pa.types.is_integer(kind) or pa.types.is_boolean(kind) else "string"


def _type_of(value: Any) -> pa.DataType:
    return TEXT if isinstance(value, str) else JSON_LIST if type(value) is list else JSON


def _array(values: list[Any], kind: pa.DataType) -> pa.Array:
    def stored(value: Any, kind: pa.DataType) -> Any:
        if value is None or pa.types.is_string(kind):
            return value
        if pa.types.is_struct(kind):
            return {field.name: stored(value.get(field.name), field.type) for field in kind}
        return dump(value) if kind == JSON else [stored(v, kind.value_type) for v in value]

    values = values if kind in PLAIN else [stored(value, kind) for value in values]
    try:
        return build_array(values, kind)
    except UnicodeEncodeError:
        return build_array(without_surrogates(values), kind)


def dump(value: Any) -> str:
    """Valid JSON, with bytes in base64, and dates and decimals as text."""
    try:
        text = json.dumps(value, ensure_ascii=False, allow_nan=False)
    except (TypeError, ValueError):
        text = json.dumps(_as_json(value), ensure_ascii=False)
    return text if text.isascii() else SURROGATE.sub("\ufffd", text)


def _as_json(value: Any) -> Any:
    if isinstance(value, dict):
        return {_as_json(key): _as_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_as_json, value))
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    return value if isinstance(value, str | int | None) else str(value)
