"""Each form of input gives the completions of the clean Parquet file."""

import csv
import gzip
import io
import json
import random
import shutil
from types import SimpleNamespace

import datasets
import huggingface_hub
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from batchgen.errors import Refusal
from batchgen.inputs import staging, text_files
from batchgen.inputs.columns import choose_column
from batchgen.inputs.shards import RowReader
from batchgen.runtime.job_input import open_input
from batchgen.settings import TextSettings
from batchgen.store.folder import STAGING
from command import PROMPTS, ids, refused, run

TEXTS = [*PROMPTS, 'Two lines,\nwith "quotes"; and\ta tab', "007", "2024-01-05", "NA"]
ROWS = [{"id": str(number), "prompt": text} for number, text in enumerate(TEXTS)]


def delimited(delimiter=","):
    file = io.StringIO()
    writer = csv.DictWriter(file, ["id", "prompt"], delimiter=delimiter, lineterminator="\n")
    writer.writeheader()
    writer.writerows(ROWS)
    return file.getvalue()


def jsonl(rows=ROWS):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def windows(text):
    return text.replace("\n", "\r\n").encode("utf-8-sig")


def read(source, tmp_path, **settings):
    found = open_input([str(source)], TextSettings(**settings), None, tmp_path / STAGING)
    return RowReader(*found).read(range(sum(shard.rows for shard in found.shards))).to_pylist()


@pytest.fixture(scope="module")
def expected(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("clean")
    pq.write_table(pa.Table.from_pylist(ROWS), folder / "in.parquet")
    return ids(run(tiny, folder / "in.parquet", folder / "out"))


FILES = {
    "clean.csv": delimited().encode(),
    "windows.csv": windows(delimited()),
    "semicolons.csv": windows(delimited(";")),
    "hinted.csv": windows("sep=|\n" + delimited("|")),
    "padded.csv": ("\n" + delimited().replace("id,prompt", "id, prompt ,,") + ",,,\n\n").encode(),
    "old-mac.csv": delimited().replace("\n", "\r").encode(),
    "joined.csv": windows(delimited().replace("\n2,", '\n\ufeff"id",prompt\n2,')),
    "clean.tsv": delimited("\t").encode(),
    "packed.csv.gz": gzip.compress(delimited().encode()),
    "clean.jsonl": jsonl().encode(),
    "windows.jsonl": windows(jsonl(ROWS[:4]) + "\n") + windows(jsonl(ROWS[4:]).rstrip()),
    "packed.jsonl.gz": gzip.compress(jsonl().encode()),
    "packed.jsonl.zst": pa.compress(jsonl().encode(), "zstd", asbytes=True),
    "array.json": windows(json.dumps(ROWS, indent=2)),
}


@pytest.mark.parametrize("name", FILES)
def test_a_text_file_gives_the_clean_completions(name, tiny, tmp_path, expected):
    (tmp_path / name).write_bytes(FILES[name])
    rows = run(tiny, tmp_path / name, tmp_path / "out")
    assert [{"id": row["id"], "prompt": row["prompt"]} for row in rows] == ROWS
    assert ids(rows) == expected


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.csv", delimited().encode("utf-16"), "not UTF-8"),
        ("a.csv", "prompt\nWhy?\n".encode("utf-16-le"), "not UTF-8"),
        ("a.jsonl", '{"prompt": "Grüße"}'.encode("cp1252"), "not UTF-8"),
        ("a.csv", b"My prompts\nid,prompt\n1,Why?\n", "line 2: the row has 2 cells.*no title"),
        ("a.csv", b'id,prompt\n1,Why?\n2,"How\n3,Who\n', "line 3: a quoted cell is not closed"),
        ("a.csv", b"Text\nof today\nid,prompt\n1,Why?\n", "line 3: the row has 2 cells.*no title"),
        ("a.csv", b"prompt,prompt\na,b\n", "a name of its own"),
        ("a.csv", b"prompt\n", "no rows"),
        ("a.jsonl", b'{"prompt": "a"}\n{"prompt": "b', "line 2 is not valid JSON"),
        ("a.jsonl", b'{"prompt": "a"}\n"b"\n', "line 2 is not an object"),
        ("a.jsonl", b'{"a": 1}\n\n{"a": ' + b"[" * 10**5, "line 3 is nested too deeply"),
        ("a.jsonl", b'{"a": 1}\n{"a": ' + b"7" * 5000 + b"}", "line 2 has an integer of over"),
        ("a.jsonl", b'{"a": 1, "a__batchgen_json": 2}', "reserved"),
        ("a.jsonl.gz", gzip.compress(jsonl().encode(), mtime=0)[:-20], "Can't read"),
    ],
    ids=lambda value: value[:30],
)
def test_an_unclear_file_is_refused_with_its_cause(name, content, cause, tmp_path):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(Refusal, match=cause):
        read(tmp_path / name, tmp_path)


def test_a_line_past_the_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(text_files, "MOST_CHARACTERS", 30)
    (tmp_path / "a.jsonl").write_text(jsonl())
    with pytest.raises(Refusal, match="over 30 characters"):
        read(tmp_path / "a.jsonl", tmp_path)


def test_json_of_mixed_types_loses_nothing(tmp_path):
    chat = [{"role": "user", "content": "Why?"}]
    rows = [{"prompt": chat, "a": {}, "b": 2**70, "c": [1]}, {"prompt": "How?", "c": "23", "d": 1}]
    (tmp_path / "a.jsonl").write_text(jsonl(rows))
    assert [
        {k: row[k] for k in ("prompt", *"abcd")} for row in read(tmp_path / "a.jsonl", tmp_path)
    ] == [
        {"prompt": json.dumps(chat), "a": "{}", "b": str(2**70), "c": "[1]", "d": None},
        {"prompt": "How?", "a": None, "b": None, "c": "23", "d": 1},
    ]


def test_random_cells_survive_csv(tmp_path):
    rng = random.Random(0)
    rows = [{k: "x" + "".join(rng.choices('a,;"\t\n é', k=9)) for k in "ab"} for _ in range(300)]
    with (tmp_path / "a.csv").open("w", newline="", encoding="utf-8-sig") as file:
        writer = csv.DictWriter(file, "ab")
        writer.writeheader()
        writer.writerows(rows)
    assert read(tmp_path / "a.csv", tmp_path) == rows


def test_a_saved_dataset_gives_the_clean_completions(tiny, tmp_path, expected):
    whole = datasets.Dataset.from_list(ROWS)
    whole.save_to_disk(tmp_path / "one", num_shards=3)
    datasets.DatasetDict(dev=whole.select([0]), test=whole).save_to_disk(tmp_path / "two")
    assert ids(run(tiny, tmp_path / "one", tmp_path / "a")) == expected
    shutil.copytree(tmp_path / "two", tmp_path / "one::two")
    assert "Rename it" in refused(tiny, tmp_path / "one::two", tmp_path / "b")
    assert "splits dev, test" in refused(tiny, tmp_path / "two", tmp_path / "b")
    assert (
        ids(run(tiny, tmp_path / "two", tmp_path / "b", "--input-dataset-split=test")) == expected
    )


def test_a_hub_dataset_is_pinned_and_then_needs_no_network(tiny, tmp_path, monkeypatch, expected):
    asked, load = [], datasets.load_dataset
    (tmp_path / "hub").mkdir()
    for number in range(2):
        (tmp_path / f"hub/train-{number}.jsonl").write_text(jsonl(ROWS[5 * number :][:5]))

    def from_folder(name, config, revision, streaming):
        asked.append((name, config, revision))
        return load(str(tmp_path / "hub"), streaming=streaming, cache_dir=tmp_path / "cache")

    monkeypatch.setattr(datasets, "load_dataset", from_folder)
    monkeypatch.setattr(huggingface_hub, "dataset_info", lambda name: SimpleNamespace(sha="abc"))
    assert (
        ids(run(tiny, "some-org/seeds", tmp_path / "out", "--input-dataset-config=en")) == expected
    )
    assert asked == [("some-org/seeds", "en", "abc")]

    def offline(*arguments, **options):
        raise ConnectionError("no route")

    monkeypatch.setattr(datasets, "load_dataset", offline)
    monkeypatch.setattr(huggingface_hub, "dataset_info", offline)
    (tmp_path / "out/part-000000.parquet").unlink()
    assert (
        ids(run(tiny, "some-org/seeds", tmp_path / "out", "--input-dataset-config=en")) == expected
    )
    assert "a path or a Hub dataset: no route" in refused(tiny, "some-org/other", tmp_path / "b")


def test_hive_keys_become_columns(tiny, tmp_path, expected):
    for folder, rows in (("year=2023/lang=de%2Fat", ROWS[:4]), ("year=2024/lang=007", ROWS[4:])):
        (tmp_path / "in" / folder).mkdir(parents=True)
        pq.write_table(pa.Table.from_pylist(rows), tmp_path / "in" / folder / "0.parquet")
    for number, source in enumerate(("in", "in/*/*/*.parquet")):
        rows = run(tiny, tmp_path / source, tmp_path / str(number))
        assert ids(rows) == expected
        assert [(r["year"], r["lang"]) for r in rows] == [(2023, "de/at")] * 4 + [(2024, "007")] * 6


def test_a_folder_of_documents_gives_a_row_for_each(tiny, tmp_path, expected):
    (tmp_path / "in/more").mkdir(parents=True)
    names = [f"{'more/' * (n > 4)}{n}.{'txt' if n % 2 else 'md'}" for n in range(len(TEXTS))]
    for name, text in zip(names, TEXTS, strict=True):
        (tmp_path / "in" / name).write_bytes(windows(text))
    rows = run(tiny, tmp_path / "in", tmp_path / "out")
    assert [row["path"] for row in rows] == names and ids(rows) == expected
    (tmp_path / "in/index.csv").write_text("a\n1")
    assert "Choose with a glob" in refused(tiny, tmp_path / "in", tmp_path / "other")


def test_conversion_goes_on_where_it_stopped_and_no_further_than_needed(tmp_path, monkeypatch):
    monkeypatch.setattr(staging, "SHARD_ROWS", 3)
    (tmp_path / "a.jsonl").write_text(jsonl())

    def shards():
        return {path.name: path.stat().st_ino for path in (tmp_path / STAGING).glob("*.parquet")}

    assert read(tmp_path / "a.jsonl", tmp_path, max_examples=4) == ROWS[:6]
    begun = shards()
    assert read(tmp_path / "a.jsonl", tmp_path) == ROWS
    assert len(begun) == 2 and len(shards()) == 4 and begun.items() < shards().items()
    monkeypatch.setattr(staging, "write_once", None)
    assert read(tmp_path / "a.jsonl", tmp_path) == ROWS


def test_a_converted_input_may_move_but_not_change(tiny, tmp_path, expected):
    (tmp_path / "a.jsonl").write_text(jsonl())
    run(tiny, tmp_path / "a.jsonl", tmp_path / "out", "--rows-per-part=4")
    (tmp_path / "out/part-000001.parquet").unlink()
    shutil.rmtree(tmp_path / "out" / STAGING)
    moved = (tmp_path / "a.jsonl").rename(tmp_path / "b.jsonl")
    assert ids(run(tiny, moved, tmp_path / "out")) == expected
    moved.write_text(jsonl().replace("rivers", "rovers"))
    assert "input has changed" in refused(tiny, moved, tmp_path / "out")


@pytest.mark.parametrize(
    ("content", "prompt"), [('id, prompt\n1, "a, b"\n', "a, b"), ("id,prompt\n1,  a\n", "  a")]
)
def test_a_space_after_a_comma_is_text_unless_the_header_has_it_too(content, prompt, tmp_path):
    (tmp_path / "a.csv").write_text(content)
    assert read(tmp_path / "a.csv", tmp_path) == [{"id": "1", "prompt": prompt}]


def test_in_a_file_of_one_column_a_comma_is_text(tmp_path):
    (tmp_path / "a.csv").write_text('prompt\nWhy?\nYes, and,\n"Say ""hi""; go,\non"\n')
    prompts = [row["prompt"] for row in read(tmp_path / "a.csv", tmp_path)]
    assert prompts == ["Why?", "Yes, and,", 'Say "hi"; go,\non']


@pytest.mark.parametrize(
    ("name", "content"),
    [("a.tsv", "id,prompt\n1,Why?\n"), ("a.csv", "# Exported today\nprompt\nWhy?\n")],
)
def test_a_header_that_reads_as_one_odd_name_gets_a_hint(name, content, tmp_path):
    (tmp_path / name).write_text(content)
    with pytest.raises(Refusal, match=r"no title or comment.*needs tabs"):
        choose_column(pa.Table.from_pylist(read(tmp_path / name, tmp_path)).schema, None)
