"""DuckDB expressions: their values, what is refused, and what they can't reach."""

import datetime
import os
import subprocess
import sys

import duckdb
import pyarrow as pa
import pytest

from batchgen.errors import Refusal
from batchgen.inputs import sql
from batchgen.inputs.sql import Condition, Expression

TABLE = pa.table(
    {
        "score": [5, 2, None],
        "verdict": [{"score": 4, "why": {"text": "Ok"}}, {"score": 1, "why": None}, None],
        "text": ["12", "x'); DROP TABLE cells; --", None],
        "Text": ["A", "b", "C"],
        "a.b": [1, 2, 3],
        'my "own" name': [True, False, None],
        "tags": [["a", "b"], [], None],
        "free": pa.array(['{"k": {"n": 3}}', '{"k": {"n": 1}}', None], pa.json_()),
        "mixed": [18.0, 2.5, None],
        "mixed__batchgen_json": ["18", None, None],
        "twins": [{"a": 1, "A": 2, "b": 3}] * 3,
        "latin": pa.array([b"caf\xe9", b"", None]).view(pa.string()),
        "kind": pa.array(["p", "q", "p"]).dictionary_encode(),
        "view": pa.array(["v", "w", None], pa.string_view()),
        "wide": pa.array([1, 2, 3], pa.decimal256(60, 0)),
    }
)


@pytest.mark.parametrize(
    ("text", "columns", "expected"),
    [
        ("score >= 4 -- good ones", ["score"], [1, 0, 0]),
        ("VERDICT.Score < score", ["verdict", "score"], [1, 1, 0]),
        ("verdict.why.text = 'Ok'", ["verdict"], [1, 0, 0]),
        ("text LIKE '%DROP%'", ["text"], [0, 1, 0]),
        ("Text.lower() = 'c'", ["Text"], [0, 0, 1]),
        ('"a.b" = 2 OR "my ""own"" name"', ["a.b", 'my "own" name'], [1, 1, 0]),
        ("len(list_filter(tags, lambda score: score.upper() = 'B')) = 1", ["tags"], [1, 0, 0]),
        ("[t FOR t IN tags IF t != 'a'] = ['b']", ["tags"], [1, 0, 0]),
        ("(free->'k'->>'n')::INT > 2 OR free.k.n::INT = 7", ["free"], [1, 0, 0]),
        ("mixed = 18", ["mixed"], [1, 0, 0]),
        ("latin = 'caf\ufffd' OR latin = ''", ["latin"], [1, 1, 0]),
        ("kind = 'p' AND view = 'v'", ["kind", "view"], [1, 0, 0]),
        ("TRY_CAST(text AS INT) = 12", ["text"], [1, 0, 0]),
        ("array_to_string(tags, '') = 'ab' AND list_max(tags) = 'b'", ["tags"], [1, 0, 0]),
        ("year(DATE '2020-12-31' + score::INT) - len(range(1)) = 2020", ["score"], [1, 1, 0]),
        ("true", [], [1, 1, 1]),
    ],
)
def test_a_condition_holds_for_the_same_rows_however_they_are_batched(text, columns, expected):
    condition = Condition(text, TABLE.schema, "--where")
    assert condition.columns == columns
    assert condition.mask(TABLE).tolist() == expected
    assert [condition.mask(TABLE.slice(row, 1))[0] for row in range(3)] == expected
    assert condition.mask(TABLE.slice(0, 0)).tolist() == []


def test_values_keep_the_order_of_many_rows():
    table = pa.concat_tables(pa.table({"n": range(i, i + 5000)}) for i in range(0, 300_000, 5000))
    values = Expression("n * 2", table.schema, "--best-by").evaluate(table)
    assert values.to_pylist() == list(range(0, 600_000, 2))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("scroe > 1", "The nearest is score;"),
        ("verdict.why.txet = ''", "no such field. The nearest is text"),
        ("verdict['scroe'] = 1", "score"),
        ("fre->'k' IS NULL", "The nearest is free"),
        ("a.b = 1", 'double quotes around the column "a.b"'),
        ('kind = "p"', "single quotes"),
        ("mixed__batchgen_json IS NULL", "no such column"),
        ("TEXT = ''", "can't tell text from Text"),
        ("text = Text", "can't tell text from Text"),
        ("twins.A = 2", "ignores letter case"),
        ("wide > 1", "can't be used"),
        ("score", "not true or false"),
        ("score = 'high'", "high"),
        ("score >", "at its end"),
        (" ", "not one SQL expression"),
        ("true, false", "not one SQL expression"),
        ("true score", "not one SQL expression"),
        ("DISTINCT score > 1", "not one SQL expression"),
        ("true) OR (true", "not one SQL expression"),
        ("true FROM cells; SELECT true", "not one SQL expression"),
        ("true FROM cells UNION ALL SELECT true", "not one SQL expression"),
        ("true\0 AND false", "not one SQL expression"),
        ("score > avg(score)", "aggregate"),
        ("geomean(score) > 1", "aggregate"),
        ("unnest(tags) = 'a'", "UNNEST"),
        ("row_number() OVER () < 2", "window"),
        ("score = (SELECT max(score) FROM cells)", "subquery"),
        ("COLUMNS('s.*') > 1", "Name each column"),
        ("#1 > 1", "position"),
        ("score > $1", "parameter"),
        ("random() < 0.1", "hash(row_index) % 10 = 0"),
        ("now() > DATE '2020-01-01'", "from run to run"),
        ("current_date > DATE '2020-01-01'", "from run to run"),
        ("age(TIMESTAMP '2020-01-01') > INTERVAL 1 DAY", "from run to run"),
        ("current_setting('threads') = 1", "from run to run"),
        ("get_block_size('memory') = 1", "from run to run"),
    ],
)
def test_bad_sql_is_refused_with_no_data(text, message):
    with pytest.raises(Refusal, match=r"^--where") as refusal:
        Condition(text, TABLE.schema, "--where")
    assert message in str(refusal.value)


def test_a_cell_that_fails_is_named_with_the_remedy():
    with pytest.raises(Refusal, match=r"DROP TABLE.*TRY_CAST"):
        Condition("text::INT > 3", TABLE.schema, "--where").mask(TABLE)


def test_neither_an_expression_nor_its_connection_reaches_a_file(tmp_path):
    (source := tmp_path / "in.csv").write_text("a\n1\n")
    write = f"COPY (SELECT 1) TO '{tmp_path}/out.csv'"
    for text in (
        f"(SELECT a FROM '{source}') = 1",
        f"read_text('{source}') IS NULL",
        f"true FROM '{source}',",
        f"true; {write}; SELECT true",
    ):
        with pytest.raises(Refusal):
            Condition(text, TABLE.schema, "--where")
    for statement in (f"FROM '{source}'", write, "SET TimeZone = 'Asia/Tokyo'"):
        with pytest.raises(duckdb.Error, match=r"disabled|locked"):
            sql._connect().execute(statement)
    assert list(tmp_path.iterdir()) == [source]


def test_the_time_zone_is_utc_wherever_it_runs():
    script = (
        "import pyarrow as pa; from batchgen.inputs.sql import Expression;"
        "table = pa.table({'at': pa.array([0], pa.timestamp('s', 'UTC'))});"
        "print(Expression('\"at\"::DATE', table.schema, '').evaluate(table)[0])"
    )
    environment = os.environ | {"TZ": "America/Los_Angeles"}
    shown = subprocess.check_output([sys.executable, "-c", script], env=environment, text=True)
    assert shown.strip() == str(datetime.date(1970, 1, 1))
