"""A JSON row's values never depend on other rows, from the file to a part."""

import json
import random
import re
from datetime import datetime

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from batchgen.engine.request import Sample
from batchgen.errors import Refusal
from batchgen.inputs import staging
from batchgen.inputs.cells import BadCell, CellReader, Struct
from batchgen.inputs.columns import check_column, require_columns
from batchgen.inputs.json_columns import json_column
from batchgen.inputs.json_values import COMPANION
from batchgen.inputs.shards import RowReader
from batchgen.runtime.job_input import open_input
from batchgen.settings import EDITION, Recipe, TextSettings
from batchgen.store.columns import build_part, kept_names
from batchgen.store.folder import STAGING
from command import ids, invoke, run

SCALARS = {
    "text": ["", "a", "18", "[1]", "null", "Grüße 😀", "2024-01-05", "\\u0041"],
    "number": [0, 18, -3, 18.0, 2.5, -0.0, 1e-7, 2**53 + 1, 2**63 - 1, float("nan")],
    "whole": [1, 2, 2**53 + 1],
    "odd": [True, False, 1, 2**70, -(2**64), float("inf"), "half \ud83d", "\\\udc00", {}, []],
}
KEYS = ["role", "content", "a", "b.c", "", "é", "\ud83d"]


def random_shape(rng, depth=0):
    """Make a source of values that are mostly alike, as a real column's are."""
    kind, noise = rng.choice([*SCALARS, *["list", "object"] * (3 - depth)]), rng.choice([0, 0, 0.1])
    keys = rng.sample(KEYS, rng.randint(1, 3)) if kind in ("list", "object") else []
    inner = {key: random_shape(rng, depth + 1) for key in keys}

    def draw():
        if rng.random() < noise:
            return random_shape(rng, 2)() if rng.random() < 0.3 else None
        if kind == "list":
            return [inner[keys[0]]() for _ in range(rng.randrange(3))]
        if kind == "object":
            own = rng.sample(keys, rng.randint(0, len(keys))) if rng.random() < 3 * noise else keys
            return {key: inner[key]() for key in own}
        return rng.choice(SCALARS[kind])

    return draw


def write(path, rows):
    path.parent.mkdir(exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def read_table(source, tmp_path):
    found = open_input([str(source)], TextSettings(), None, tmp_path / STAGING)
    return RowReader(*found).read(range(sum(shard.rows for shard in found.shards)))


def values(table, *names, edition=EDITION, **renamed):
    reader = CellReader({name: name for name in names} | renamed, edition)
    return list(map(reader.values, reader.rows(table.select(reader.columns(table.column_names)))))


def exactly(value):
    """Text that tells 1 from 1.0 and True, a dict from a Struct, and one key order from another."""
    if isinstance(value, dict):
        return (
            f"{type(value).__name__}({', '.join(f'{k!a}: {exactly(v)}' for k, v in value.items())})"
        )
    return f"[{', '.join(map(exactly, value))}]" if isinstance(value, list) else ascii(value)


def write_part(table, path, **settings):
    recipe = Recipe(max_model_len=9, edition=EDITION, **settings)
    samples = [Sample() for _ in range(len(table))]
    path.parent.mkdir(exist_ok=True)
    pq.write_table(build_part(table, range(len(table)), samples, recipe, lambda *_: "", {}), path)
    return kept_names(table.schema, recipe)


@pytest.mark.parametrize("seed", range(25))
def test_each_row_reads_as_its_own_line_from_the_input_and_from_a_part(seed, tmp_path, monkeypatch):
    rng, names, lines = random.Random(seed), ("prompt", "error", "x y"), []
    monkeypatch.setattr(staging, "SHARD_ROWS", rng.choice([2, 4, 100]))
    shapes = {name: random_shape(rng) for name in names}
    for file in range(3):
        shapes[rng.choice(names)] = random_shape(rng)
        rows = [{n: shapes[n]() for n in names if not i or rng.random() < 0.9} for i in range(6)]
        lines += write(tmp_path / f"in/{file}.jsonl", rows).read_text().splitlines()
    parsed = (json.loads(line, parse_constant=lambda _: None) for line in lines)
    expected = [exactly({name: row.get(name) for name in names}) for row in parsed]

    table = read_table(tmp_path / "in", tmp_path)
    assert list(map(exactly, values(table, *names))) == expected
    kept = write_part(table, tmp_path / "a/part-000000.parquet")
    renamed = {name: kept[name] for name in names}
    assert renamed["error"] == "input_error"
    assert list(map(exactly, values(pq.read_table(tmp_path / "a"), **renamed))) == expected

    # Three jobs, whose columns got other types, are the input of a fourth.
    for file in range(3):
        alone = read_table(tmp_path / f"in/{file}.jsonl", tmp_path)
        write_part(alone, tmp_path / f"b/part-00000{file}.parquet")
    assert list(map(exactly, values(read_table(tmp_path / "b", tmp_path), **renamed))) == expected


def test_a_column_has_the_type_that_arrow_gives_it():
    rng, typed = random.Random(0), 0
    for _ in range(1500):
        draw = random_shape(rng)
        text = re.sub(r"NaN|Infinity", "null", json.dumps([draw() for _ in range(5)]))
        try:
            expected = pa.array(cells := json.loads(text))
        except UnicodeError:
            continue
        except (pa.ArrowException, OverflowError):
            expected = None
        if expected is None or "struct<>" in str(expected.type):
            assert json_column(cells)[0].type == pa.string(), cells
        else:
            assert json_column(cells)[0].equals(expected), cells
            typed += 1
    assert typed > 500


def test_only_a_cell_that_arrow_would_change_has_a_companion(tmp_path):
    chat = [{"role": "user", "content": "Why?"}]
    rows = [{"messages": chat, "id": n, "score": s} for n, s in [(1, 18), (None, 2.5), (3, None)]]
    table = read_table(write(tmp_path / "a.jsonl", rows), tmp_path)
    assert table.column_names == ["messages", "id", "score", f"score{COMPANION}"]
    assert table["score"].type == pa.float64() and table["messages"].to_pylist() == [chat] * 3
    assert table[f"score{COMPANION}"].to_pylist() == ["18", None, None]
    assert list(write_part(table, tmp_path / "a", keep_columns=("id",))) == ["id"]
    kept = write_part(table, tmp_path / "b", keep_columns=("score",))
    assert list(kept) == ["score", f"score{COMPANION}"]


def test_an_edited_cell_wins_over_its_companion(tmp_path):
    rows = [{"n": 18, "m": {"a": 1}}, {"n": 19, "m": {"a": 2}}, {"n": 2.5, "m": {"b": "x"}}]
    edited = read_table(write(tmp_path / "a.jsonl", rows), tmp_path).to_pylist()
    edited[0]["n"], edited[1]["m"]["b"], edited[2]["m"] = 7.5, "new", None
    expected = [
        {"n": 7.5, "m": {"a": 1}},
        {"n": 19, "m": {"a": 2, "b": "new"}},
        {"n": 2.5, "m": None},
    ]
    pq.write_table(pa.Table.from_pylist(edited), tmp_path / "b.parquet")
    for source in (tmp_path / "b.parquet", write(tmp_path / "b.jsonl", edited)):
        assert exactly(values(read_table(source, tmp_path), "n", "m")) == exactly(expected)


def test_parquet_shards_keep_their_numbers_and_pad_their_structs(tmp_path):
    for name, row in (("a", {"n": 2**53 + 1, "m": {"a": 1}}), ("b", {"n": 2.5, "m": {"b": 2}})):
        pq.write_table(pa.Table.from_pylist([row]), tmp_path / f"{name}.parquet")
    first, second = values(read_table(tmp_path / "*.parquet", tmp_path), "n", "m")
    assert exactly(first) == exactly({"n": 2**53 + 1, "m": Struct(a=1, b=None)})
    assert exactly(second) == exactly({"n": 2.5, "m": Struct(a=None, b=2)})


def test_a_number_that_is_not_finite_is_null(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"a": "x", "b": [1e999, -Infinity]}\n{"a": NaN, "b": [2]}')
    expected = [{"a": "x", "b": [None, None]}, {"a": None, "b": [2]}]
    assert exactly(values(read_table(tmp_path / "a.jsonl", tmp_path), *"ab")) == exactly(expected)
    nan = float("nan")
    table = pa.table({"a": pa.array([nan], pa.float32()), "b": [[{"c": [nan, -float("inf")]}]]})
    assert values(table, *"ab") == [{"a": None, "b": [{"c": [None, None]}]}]


@pytest.mark.parametrize(
    "cell",
    [lambda n: {f"doc{n}": "x"}, lambda n: [{"a": {"b": [{f"doc{n}": n}]}}]],
    ids=["top", "deep"],
)
@pytest.mark.parametrize("shard_rows", [50, 10**5])
def test_keys_that_differ_by_row_take_linear_space(cell, shard_rows, tmp_path, monkeypatch):
    monkeypatch.setattr(staging, "SHARD_ROWS", shard_rows)
    rows = [{"scores": cell(number)} for number in range(400)]
    table = read_table(write(tmp_path / "a.jsonl", rows), tmp_path)
    assert table.nbytes < 3 * (tmp_path / "a.jsonl").stat().st_size
    assert values(table, "scores") == rows


@pytest.mark.parametrize("depth", [32, 33, 200, 201, 600])
def test_deep_json_is_read_or_fails_its_own_row(depth, tmp_path):
    (tmp_path / "a.jsonl").write_text(f'{{"a": {(text := "[" * depth + "1" + "]" * depth)}}}')
    table = read_table(tmp_path / "a.jsonl", tmp_path)
    assert pa.ipc.read_schema(table.schema.serialize()) == table.schema
    if depth <= 200:
        assert values(table, "a") == [{"a": json.loads(text)}]
    else:
        with pytest.raises(BadCell, match="over 200 levels"):
            values(table, "a")


def test_a_repeated_key_keeps_its_last_value_with_a_warning(tmp_path, caplog):
    (tmp_path / "a.jsonl").write_text('{"a": {"b": 0}}\n' + '{"a": {"b": 1, "b": 2}}\n' * 2)
    assert [row["a"]["b"] for row in values(read_table(tmp_path / "a.jsonl", tmp_path), "a")] == [
        0,
        2,
        2,
    ]
    assert caplog.text.count("repeats") == caplog.text.count("line 2 repeats the key 'b'") == 1


def test_the_json_feature_of_datasets_is_decoded_at_any_depth(tmp_path):
    rows = [
        {
            "messages": [{"role": "user", "content": "a"}, {"role": "tool", "n": None}],
            "m": {"j": 18},
        },
        {"messages": [{"content": "b", "role": "user"}], "m": {"j": {"k": [2.5, True]}}},
    ]
    features = {"messages": datasets.List(datasets.Json()), "m": {"j": datasets.Json()}}
    dataset = datasets.Dataset.from_list(rows, datasets.Features(features))
    dataset.to_parquet(tmp_path / "a.parquet")
    dataset.save_to_disk(tmp_path / "saved")
    for name in ("a.parquet", "saved"):
        table = read_table(tmp_path / name, tmp_path)
        check_column(table.schema.field("messages"), has_template=True)
        write_part(table, tmp_path / "part")
        for stored in (table, pq.read_table(tmp_path / "part")):
            assert exactly(values(stored, "messages", "m")) == exactly(rows)


def test_a_map_is_a_dict_and_only_a_struct_with_nulls_is_in_doubt():
    turns = pa.array(
        [[[("role", "user"), ("name", None)]]], pa.list_(pa.map_(pa.string(), pa.string()))
    )
    table = pa.table({"a": turns, "b": [[{"x": {"y": None}}]], "c": [{"x": 1}]})
    check_column(table.schema.field("a"), has_template=True)
    expected = {
        "a": [{"role": "user", "name": None}],
        "b": [Struct(x=Struct(y=None))],
        "c": {"x": 1},
    }
    assert exactly(values(table, *"abc")) == exactly([expected])


LATIN_1 = pa.array([b"caf\xe9"]).view(pa.string())
FAR_OFF = pa.array([2**55], pa.timestamp("ms"))


@pytest.mark.parametrize("edition", [1, EDITION])
@pytest.mark.parametrize(
    ("column", "error"),
    [
        (LATIN_1, UnicodeError),
        (pa.ListArray.from_arrays([0, 1], LATIN_1), UnicodeError),
        (FAR_OFF, BadCell),
        (pa.StructArray.from_arrays([FAR_OFF], ["at"]), BadCell),
        (pa.array([2**31 - 1], pa.date32()), BadCell),
        (pa.array([datetime(2024, 1, 5)]).view(pa.timestamp("us", "Mars/Olympus")), BadCell),
        (pa.StructArray.from_arrays([[1], [2]], ["a", "a"]), BadCell),
    ],
    ids=range(7),
)
def test_a_cell_without_a_python_value_raises_one_of_two_errors(column, error, edition):
    with pytest.raises(error):
        values(pa.table({"a": column}), "a", edition=edition)


@pytest.mark.parametrize(("name", "nearest"), [("date", "DATE"), ("TOPICS", "topic"), ("id", "ID")])
def test_a_hint_names_the_right_column_in_any_case(name, nearest):
    schema = pa.schema(
        [(n, pa.string()) for n in ("ID", "PROMPT", "topic", "DATE", "STOPS", "rate")]
    )
    with pytest.raises(Refusal, match=f"nearest is '{nearest}'"):
        require_columns(schema, [name], "--prompt-template")


def test_prompts_hold_their_own_values_through_a_split(tiny, tmp_path):
    rows = [
        {"text": "Is it", "n": 18, "note \ud83d": "\ud83d"},
        {"text": "So good \ud83d, " * 20, "n": 1},
        {"text": "Or", "n": 2.5},
    ]
    pq.write_table(pa.table({"prompt": ["Is it 18?", None, "Or 2.5?"]}), tmp_path / "clean.parquet")
    expected = ids(run(tiny, tmp_path / "clean.parquet", tmp_path / "clean"))
    for number, flags in enumerate([(), ("--split-tokens=30",)]):
        source, template = (
            write(tmp_path / "a.jsonl", rows),
            "--prompt-template={{ text }} {{ n }}?",
        )
        samples = run(tiny, source, tmp_path / str(number), template, *flags)
        assert ids(samples) == expected and "UTF-8" in samples[1]["error"]


@pytest.mark.parametrize("flags", [(), ("--split-tokens=30",)])
def test_a_trial_grows_into_rows_that_need_a_companion(flags, tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(staging, "SHARD_ROWS", 4)
    rows = [{"text": "Is it", "n": n} for n in (0.5, 1.5, 2.5, 3.5, 18, 19)]
    source = write(tmp_path / "a.jsonl", rows)
    flags += ("--prompt-template={{ text }} {{ n }}?", "--rows-per-part=2", "--max-tokens=4")
    trial = run(tiny, source, tmp_path / "out", *flags, "--max-examples=4")
    grown = run(tiny, source, tmp_path / "out", *flags)
    assert [{name: row[name] for name in trial[0]} for row in grown[:4]] == trial
    assert ids(grown) == ids(run(tiny, source, tmp_path / "fresh", *flags))
    assert exactly(values(pq.read_table(tmp_path / "out"), "text", "n")) == exactly(rows)
    invoke("verify", tmp_path / "out")
