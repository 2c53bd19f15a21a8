import json

import datasets
import duckdb
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from batchgen.store.json_types import JSON, arrow_type, build_array, misfit, to_cell

INTEGER, NUMBER, STRING, NULL = ({"type": t} for t in ("integer", "number", "string", "null"))


def record(**properties):
    return {"type": "object", "properties": properties}


@pytest.mark.parametrize(
    ("schema", "expected"),
    [
        ({"type": ["string", "null"]}, pa.string()),
        ({"anyOf": [INTEGER, NULL, NUMBER]}, pa.float64()),
        ({"oneOf": [INTEGER, STRING]}, JSON),
        ({"type": "string", "anyOf": [{"pattern": "a"}, {"pattern": "b"}]}, pa.string()),
        ({"enum": [1, 2, None]}, pa.int64()),
        ({"enum": [1, True]}, JSON),
        ({"const": False}, pa.bool_()),
        ({"allOf": [{"$ref": "#/$defs/a~1b"}], "$defs": {"a/b": STRING}}, pa.string()),
        ({"$ref": "#/anyOf/0", "anyOf": [INTEGER]}, pa.int64()),
        ({"$ref": "#/nowhere"}, JSON),
        ({"type": "array"}, pa.list_(JSON)),
        (
            {"type": "array", "prefixItems": [INTEGER, NUMBER], "items": False},
            pa.list_(pa.float64()),
        ),
        ({"type": "array", "prefixItems": [INTEGER]}, pa.list_(JSON)),
        ({"anyOf": [record(a=STRING), NULL]}, pa.struct({"a": pa.string()})),
        ({"type": "object", "anyOf": [record(a=STRING)] * 2}, pa.struct({"a": pa.string()})),
        ({"anyOf": [record(a=STRING), record(b=STRING)]}, JSON),
        (record(a=STRING) | {"allOf": [record(b=STRING)]}, JSON),
        (record(a=STRING) | {"additionalProperties": STRING}, JSON),
        (record(a=STRING) | {"required": ["b"]}, JSON),
        (record(a=STRING, A=STRING), JSON),
        (record(a=NULL, b=True, c=record()), pa.struct(dict.fromkeys("abc", JSON))),
        (record(next={"$ref": "#"}), pa.struct({"next": JSON})),
        ({}, JSON),
    ],
)
def test_a_schema_gives_the_narrowest_type_that_holds_all_its_values(schema, expected):
    assert arrow_type(json.dumps(schema)) == expected


def test_references_that_double_at_each_level_give_a_type_of_bounded_size():
    names = {str(i): dict.fromkeys("abcdefgh", {"$ref": f"#/$defs/{i + 1}"}) for i in range(40)}  # noqa: RUF024
    kind = arrow_type({"$ref": "#/$defs/0", "$defs": {k: record(**v) for k, v in names.items()}})
    assert 1000 < str(kind).count(":") < 50_000


KIND = arrow_type(record(i=INTEGER, f=NUMBER, s=STRING, turns={"items": record(free={})}))


@pytest.mark.parametrize(
    ("text", "why"),
    [
        (f'{{"i": {2**63}}}', "$.i is an integer of over 64 bits"),
        (f'{{"turns": [{{"free": [{2**64}]}}]}}', "$.turns[0].free[0] is an integer"),
        (f'{{"f": {2**53 + 1}}}', "$.f is 9007199254740993, which the type double can't hold"),
        ('{"f": 1e999}', "$.f is not a finite"),
        ('{"i": 1.5}', "$.i is 1.5"),
        ('{"i": true}', "$.i is true"),
        ('{"s": "\\ud800"}', "$.s has half of a surrogate pair"),
        ('{"\\ud800": 1}', "a key of $ has half"),
        ('{"other": 1}', "$ has the key 'other'"),
        ('{"i": 1, "i": 2}', "the same key twice"),
        ('{"i": 1', "can't be read as JSON"),
        pytest.param("[" * 300 + "]" * 300, "over 200 levels", id="deep"),
        pytest.param("[" * 10**5, "over 200 levels", id="deeper"),
    ],
)
def test_a_value_that_would_change_is_a_misfit(text, why):
    assert why in misfit(text, KIND)


def test_every_reader_gets_the_values_back(tmp_path):
    value = {
        "i": 2**63 - 1,
        "f": 3,
        "s": "é\0",
        "turns": [{"free": {"a": [1, "2"]}}, {"free": "x"}],
    }
    for number, cell in enumerate([to_cell(json.dumps(value), KIND), None]):
        pq.write_table(pa.table({"v": build_array([cell], KIND)}), tmp_path / f"{number}.parquet")
    assert pd.read_parquet(tmp_path)["v"][0]["turns"][1] == {"free": '"x"'}
    query = duckdb.read_parquet(str(tmp_path / "*.parquet")).select("to_json(v)")
    assert [text and json.loads(text) for (text,) in query.fetchall()] == [value, None]
    files = [str(path) for path in sorted(tmp_path.iterdir())]
    loaded = datasets.Dataset.from_parquet(files, cache_dir=str(tmp_path / "cache"))
    assert list(loaded["v"]) == [value, None]
