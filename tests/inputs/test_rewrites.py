"""`--where`, `--draw`, `--rows` and `--prompt-variants` rewrite the input before a job reads it."""

import hashlib
import json
import shutil
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from batchgen.errors import Refusal
from batchgen.inputs import draws, staging
from batchgen.inputs.shards import RowReader
from batchgen.inputs.sources import NoRows
from batchgen.runtime.job_input import input_schema, open_input
from batchgen.settings import TextSettings
from batchgen.store.folder import STAGING
from command import DEFAULTS, invoke, refused, run
from row_prompts import Rows

PEOPLE = ["a nurse", "a café's cook", 'a "pilot", retired', "{{ 1 }}", "a judge"]
VARIANTS = {"a": "A {{ text }}", "b": "B {{ text }}"}


@pytest.fixture(autouse=True)
def in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("in").mkdir()
    Path("people.txt").write_text("\n".join(PEOPLE) + "\n")


def save(name, numbers, kind="string"):
    texts = pa.array([f"row {number}" for number in numbers], kind)
    pq.write_table(
        pa.table({"id": pa.array(numbers, "int64"), "text": texts}), f"in/{name}.parquet"
    )


def no_model():
    raise AssertionError("a model was opened")


def opened(*patterns, **settings):
    return open_input(patterns, TextSettings(**settings), no_model, Path(STAGING))


def read(*patterns, **settings):
    found = opened(*patterns, **settings)
    return RowReader(*found).read(range(sum(shard.rows for shard in found.shards))).to_pylist()


def drawn(items, rows, name="who", seed=0):
    """By the formula in docs/format.md."""
    digests = (hashlib.blake2b(f"{seed} {r} draw {name}".encode(), digest_size=8) for r in rows)
    return [items[int.from_bytes(digest.digest(), "little") % len(items)] for digest in digests]


@pytest.mark.parametrize("kind", ["string", "string_view"])
def test_where_keeps_the_matching_rows_and_a_killed_pass_goes_on(monkeypatch, kind):
    monkeypatch.setattr(staging, "SHARD_BYTES", 1)
    for name, numbers in {"a": [1], "b": range(2, 900), "c": [], "d": [None, 900]}.items():
        save(name, numbers, kind)
    first = opened("in", where="id % 3 = 0")
    written = [path.stat().st_ino for path in first.paths[:2]]
    for path in first.paths[2:]:
        path.unlink()
    again = opened("in", where="id % 3 = 0")
    assert again == first and [path.stat().st_ino for path in again.paths[:2]] == written
    assert read("in", where="id % 3 = 0") == [
        {"id": number, "text": f"row {number}"} for number in range(3, 901, 3)
    ]


def test_where_converts_only_what_max_examples_needs():
    for number in range(20):
        Path(f"in/{number:02}.jsonl").write_text(json.dumps({"id": number, "text": "a"}))
    Path("in/99.jsonl").write_text("not JSON")
    assert [row["id"] for row in read("in", where="id % 4 = 3", max_examples=2)] == [3, 7]
    Path("in/99.jsonl").unlink()
    assert [row["id"] for row in read("in", where="id > 18", max_examples=2)] == [19]
    with pytest.raises(NoRows, match="None of the input's 20 rows"):
        opened("in", where="id > 19", max_examples=2)


def test_a_job_with_every_rewrite_grows_into_the_job_of_all_its_files(tiny):
    templates = {"a": "{{ text }} for {{ who }}", "b": "{{ sample_index }} {{ text }}"}
    flags = ["--where=id <> 1", "--draw=who=people.txt", "--max-tokens=4", "--keep-columns=id"]
    flags += [f"--prompt-variants={json.dumps(templates)}", "--n=2"]

    def samples(output):
        names = ("id", "who", "variant", "completion_token_ids")
        return [tuple(map(row.get, names)) for row in run(tiny, "in", output, *flags)]

    save("a", [0, 1, 2])
    before = samples("grown")
    save("b", [1])
    save("c", [3])
    grown = samples("grown")
    assert grown == samples("fresh") and grown[:8] == before
    expected = zip((0, 2, 3), drawn(PEOPLE, range(3)), strict=True)
    assert [row[:3] for row in grown] == [(*row, v) for row in expected for v in "aabb"]

    shutil.rmtree(Path("grown", STAGING))
    shutil.move("people.txt", "moved.txt")
    flags[1] = "--draw=who=moved.txt"
    assert samples("grown") == grown
    for change, message in {
        "--where=id <> 2": '--where was "id <> 1" and is now "id <> 2"',
        "--seed=1": "--seed was 0 and is now 1",
        f"--prompt-variants={json.dumps(VARIANTS)}": "--prompt-variants was",
    }.items():
        assert message in refused(tiny, "in", "grown", *flags, change)
    Path("moved.txt").write_text("a thief")
    assert "files of --draw" in refused(tiny, "in", "grown", *flags)


def test_a_job_without_input_grows_with_more_rows(tiny):
    def job(rows, output, code=0):
        flags = ("--rows", rows, "--prompt-template=Write.", "--max-tokens=3", "--output", output)
        result = invoke("run", "--model", tiny, *DEFAULTS, *flags, code=code)
        return result.stderr if code else pq.read_table(output).to_pydict()

    assert job(2, "grown")["row_index"] == [0, 1]
    grown, fresh = job(5, "grown"), job(5, "fresh")
    assert grown["completion_token_ids"] == fresh["completion_token_ids"]
    assert next(iter(grown)) == "row_index" and grown["row_index"] == [0, 1, 2, 3, 4]
    assert "--rows can only be raised" in job(4, "grown", code=2)


def test_more_rows_keep_the_earlier_shards_and_draws(monkeypatch):
    monkeypatch.setattr(draws, "GROUP_ROWS", 2)
    settings = {"draw": ["who=people.txt", "foe=people.txt"], "prompt_template": "{{ who }}"}
    few, many = (opened(rows=rows, seed=5, **settings).shards for rows in (300, 1000))
    assert many[: len(few)] == few and len(many) > len(few)
    rows = read(rows=1000, seed=5, **settings)[:1000]
    for name in ("who", "foe"):
        assert [row[name] for row in rows] == drawn(PEOPLE, range(1000), name, seed=5)


def test_a_row_with_its_own_seed_draws_by_that():
    save("a", [7, None, 7])
    rows = read("in", draw="who=people.txt", seed_column="id")
    assert [row["who"] for row in rows] == drawn(PEOPLE, [7, 1, 7])


@pytest.mark.parametrize("name", ["windows.txt", "list", "a.csv", "a.jsonl", "a.parquet"])
def test_lines_and_records_of_one_field_give_the_same_text(name):
    quoted = ('"' + person.replace('"', '""') + '"' for person in PEOPLE)
    saved = {
        "windows.txt": "\ufeff" + " \r\n\r\n".join(PEOPLE),
        "list": "\n".join(PEOPLE),
        "a.csv": "\n".join(["persona", *quoted]),
        "a.jsonl": "\n".join(json.dumps({"persona": person}) for person in PEOPLE),
    }
    pq.write_table(pa.table({"persona": PEOPLE}), "a.parquet")
    if name in saved:
        Path(name).write_bytes(saved[name].encode())
    save("a", range(30))
    assert [row["who"] for row in read("in", draw=f"who={name}")] == drawn(PEOPLE, range(30))


def test_a_drawn_record_keeps_its_own_json_values(tiny, tmp_path):
    records = [{"job": "cook", "age": 18}, {"job": "judge", "age": 2.5}, {"job": "spy", "age": 7}]
    Path("a.jsonl").write_text("\n".join(map(json.dumps, records)))
    settings = {"draw": "who=a.jsonl", "prompt_template": "{{ who.job }} {{ who.age }}"}
    texts = Rows(tiny, tmp_path).texts(None, rows=20, no_chat_template=True, **settings)
    expected = [f"{record['job']} {record['age']}" for record in drawn(records, range(20))]
    assert [text.removeprefix("⟦<s>⟧") for text in texts] == expected


def test_the_schema_is_known_before_there_are_rows(tiny, tmp_path):
    Path("a.jsonl").write_text('{"n": 1, "b": "x"}\n{"n": 2.5}')
    source = pa.table({"text": ["one two three"] * 2, "variant": ["x", "y"]})
    settings = {"where": "variant = 'y'", "draw": "who=a.jsonl", "split_tokens": 8}
    settings |= {"prompt_variants": VARIANTS, "output_column": "answer"}
    _, table = Rows(tiny, tmp_path).open(source, **settings)
    assert input_schema(TextSettings(**settings), source.schema) == table.schema
    assert table["text"].to_pylist() == ["one two ", "one two ", "three", "three"]
    assert table["answer_variant"].to_pylist() == list("abab")
    assert len(set(map(str, table["who"].to_pylist()))) == 1


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"where": "idd > 1"}, "The nearest is id"),
        ({"where": "id"}, "not true or false"),
        ({"where": "id > 0", "prompt_template": "{{ txt }}"}, "names 'txt'"),
        ({"draw": "people.txt"}, "must name a column and a file"),
        ({"draw": "who=nobody.txt"}, "no such file"),
        ({"draw": "who=empty.txt"}, "--draw who: empty.txt has no lines"),
        ({"draw": "who=people.yaml"}, "must be .txt with an item a line"),
        ({"draw": "id=people.txt"}, "adds the column id, which the input has"),
        ({"draw": ["a=people.txt", "a=empty.txt"]}, "'a', which is taken"),
        ({"draw": "variant=people.txt", "prompt_variants": VARIANTS}, "adds the column variant"),
        ({"rows": 3}, "--rows needs --prompt-template"),
        ({"rows": 3, "where": "true"}, "--rows and --where can't be used together"),
        ({"rows": 3, "prompt_template": "missing.jinja"}, "neither a file's name"),
        ({"rows": 3, "prompt_template": "{{ who }}"}, "--rows gives no columns"),
    ],
)
def test_a_fault_is_refused_from_the_schema_alone(settings, message):
    Path("empty.txt").write_text("\n \n")
    Path("people.yaml").write_text("- a nurse")
    source = None if "rows" in settings else pa.schema({"id": pa.int64(), "text": pa.string()})
    with pytest.raises(Refusal, match=message):
        input_schema(TextSettings(**settings), source)
