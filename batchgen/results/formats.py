"""Encodes an export's records as Arrow tables for Parquet, or as lines of JSON."""

import base64
import json
import math
from collections.abc import Iterator
from typing import Any

import pyarrow as pa

from batchgen.inputs.cells import BadCell, CellReader
from batchgen.inputs.json_values import COMPANION, SURROGATE, without_surrogates
from batchgen.results.records import Batch, Records
from batchgen.settings import EDITION

JSON = pa.json_()
# With more fields than this, each message is one JSON value rather than a struct.
MOST_MESSAGE_FIELDS = 32


class Encoder:
    """`schema` is the dataset's. A value that Arrow's types would change has the JSON type."""

    def __init__(self, records: Records) -> None:
        self._records, stored = records, records.carried_schema
        self._own = pa.schema([("text", pa.string())])
        self._is_plain = True
        if records.selection.form == "messages":
            self._own = pa.schema(self._chat_columns())
        self._exact = [name for name in records.carried if name + COMPANION in stored.names]
        carried = [
            (new, JSON if old in self._exact else stored.field(old).type)
            for old, new in records.carried.items()
        ]
        self.schema = pa.schema([*self._own, *carried])

    def table(self, batch: Batch) -> pa.Table:
        records = list(map(self._completed, batch.records))
        columns = [_array([r[field.name] for r in records], field.type) for field in self._own]
        for name in self._records.carried:
            exact = name in self._exact
            columns.append(_array(_values(batch, name), JSON) if exact else batch.carried[name])
        return pa.Table.from_arrays(columns, schema=self.schema)

    def lines(self, batch: Batch) -> Iterator[bytes]:
        carried = {new: _values(batch, old) for old, new in self._records.carried.items()}
        for index, record in enumerate(map(self._completed, batch.records)):
            yield f"{_dump(record | {k: v[index] for k, v in carried.items()})}\n".encode()

    def jsonl_features(self) -> list[dict[str, Any]] | None:
        """For the card. `datasets` would guess them from the first lines alone."""
        if self._is_plain:
            return None
        return [
            {"name": field.name, "list": "json"}
            if field.name in ("messages", "tools")
            else {"name": field.name, "dtype": _jsonl_type(field.type)}
            for field in self.schema
        ]

    def _completed(self, record: dict[str, Any]) -> dict[str, Any]:
        values = record | {"chat_template_kwargs": self._records.template_kwargs}
        return {name: values[name] for name in self._own.names}

    def _chat_columns(self) -> dict[str, pa.DataType]:
        fields, has_tools = dict.fromkeys(("role", "content"), pa.string()), False
        for messages, tools in self._records.conversations():
            has_tools |= bool(tools)
            for name, value in (item for message in messages for item in message.items()):
                if len(fields) <= MOST_MESSAGE_FIELDS and (kind := _type_of(value)) != fields.get(
                    name
                ):
                    fields[name] = JSON if name in fields else kind
        self._is_plain = len(fields) == 2 and fields["content"] != JSON and not has_tools
        self._is_plain &= len(self._records.answers.fields) < 2
        fields = fields | {n: fields.get(n, pa.string()) for n in self._records.answers.fields}
        message = pa.struct(fields) if len(fields) <= MOST_MESSAGE_FIELDS else JSON
        columns = {"messages": pa.list_(message)}
        if has_tools:
            columns["tools"] = pa.list_(JSON)
        if self._records.template_kwargs:
            columns["chat_template_kwargs"] = JSON
        return columns


def _jsonl_type(kind: pa.DataType) -> str:
    """What a column's values are in JSONL, by `datasets`' names."""
    kind = kind.value_type if pa.types.is_dictionary(kind) else kind
    if kind == JSON or pa.types.is_nested(getattr(kind, "storage_type", kind)):
        return "json"
    if pa.types.is_floating(kind):
        return "float64"
    return str(kind) if pa.types.is_integer(kind) or pa.types.is_boolean(kind) else "string"


def _type_of(value: Any) -> pa.DataType:
    return (
        pa.string() if isinstance(value, str) else pa.list_(JSON) if type(value) is list else JSON
    )


def _array(values: list[Any], kind: pa.DataType) -> pa.Array:
    """Arrow builds a nested extension type only from its storage type."""

    def stored_type(kind: pa.DataType) -> pa.DataType:
        if pa.types.is_struct(kind):
            return pa.struct({field.name: stored_type(field.type) for field in kind})
        return pa.list_(stored_type(kind.value_type)) if pa.types.is_list(kind) else pa.string()

    def stored(value: Any, kind: pa.DataType) -> Any:
        if value is None or pa.types.is_string(kind):
            return value
        if pa.types.is_struct(kind):
            return {field.name: stored(value.get(field.name), field.type) for field in kind}
        return _dump(value) if kind == JSON else [stored(v, kind.value_type) for v in value]

    storage = stored_type(kind)
    values = values if storage == kind else [stored(value, kind) for value in values]
    try:
        return pa.array(values, storage).cast(kind)
    except UnicodeEncodeError:
        return pa.array(without_surrogates(values), storage).cast(kind)


def _values(batch: Batch, column: str) -> list[Any]:
    """A carried column's own values."""
    reader, values = CellReader({column: column}, EDITION, math.inf), []
    for row in reader.rows(batch.carried):
        try:
            values.append(reader.values(row)[column])
        except (BadCell, UnicodeError):
            values.append(_nearest_value(row[column]))
    return values


def _nearest_value(cell: pa.Scalar) -> Any:
    """For a cell with no Python value, such as Latin-1 text or a date in the year 20000."""
    if not cell.is_valid:
        return None
    if isinstance(cell, pa.StringScalar):
        return cell.as_buffer().to_pybytes().decode(errors="replace")
    if isinstance(cell, pa.StructScalar):
        return {field.name: _nearest_value(cell[i]) for i, field in enumerate(cell.type)}
    if isinstance(cell, pa.ListScalar):
        return list(map(_nearest_value, cell.values))
    if isinstance(cell, pa.DictionaryScalar | pa.ExtensionScalar):
        return _nearest_value(cell.value)
    if pa.types.is_temporal(cell.type):
        return cell.cast(pa.string()).as_py()
    return cell.as_py()


def _dump(value: Any) -> str:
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
