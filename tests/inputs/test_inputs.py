import json
import random

import datasets
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from batchgen.inputs.shards import RowReader, scan
from command import PROMPTS, ids, invoke, refused, run

MESSAGE = pa.struct({"role": pa.string(), "content": pa.string()})
CHATS = [[{"role": "user", "content": prompt}] for prompt in PROMPTS]
FORMS = {
    "messages": {"messages": CHATS},
    "chat named prompt": {"prompt": CHATS},
    "large_list": {"messages": pa.array(CHATS, pa.large_list(MESSAGE))},
    "ShareGPT": {"conversations": [[{"from": "human", "value": p}] for p in PROMPTS]},
    "JSON string": {"messages": [json.dumps(chat) for chat in CHATS]},
    "struct of lists": {"messages": [{"role": ["user"], "content": [p]} for p in PROMPTS]},
    "null fields": {"messages": [[chat[0] | {"tool_calls": None}] for chat in CHATS]},
    "text parts": {
        "messages": [[{"role": "user", "content": [{"type": "text", "text": p}]}] for p in PROMPTS]
    },
    "other case": {"text": ["unused"] * 6, "Question": PROMPTS},
    "large_string": {"prompt": pa.array(PROMPTS, pa.large_string())},
    "string_view": {"prompt": pa.array(PROMPTS, pa.string_view())},
    "dictionary": {"prompt": pa.array(PROMPTS).dictionary_encode()},
    "binary": {"prompt": [prompt.encode() for prompt in PROMPTS]},
}
SHORT = ("--max-tokens=6", "--n=2")


def write(path, columns, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table(columns), path, **options)
    return path


@pytest.fixture(scope="module")
def clean(tiny, prompts, tmp_path_factory):
    return ids(run(tiny, prompts, tmp_path_factory.mktemp("clean"), *SHORT))


@pytest.mark.parametrize("form", FORMS)
def test_each_form_of_prompt_gives_the_same_completions(tiny, clean, tmp_path, form):
    source = write(tmp_path / "in.parquet", FORMS[form])
    assert ids(run(tiny, source, tmp_path / "out", *SHORT)) == clean
    given, kept = pq.read_table(source), pq.read_table(tmp_path / "out")
    assert kept.select(given.column_names).to_pylist()[::2] == given.to_pylist()
    assert kept.schema.types[: given.num_columns] == given.schema.types


@pytest.mark.parametrize("pattern", ["data", "data/**/*"])
def test_a_folder_of_uneven_shards_reads_as_one_input(tiny, clean, tmp_path, pattern):
    data = tmp_path / "data"
    write(data / "a.parquet", {"note": pa.nulls(2), "prompt": PROMPTS[:2]})
    write(data / "b.parquet", {"prompt": pa.array([], pa.string())})
    write(data / "c/0.parquet", {"prompt": PROMPTS[2:5], "note": list("xyz")}, row_group_size=2)
    write(data / "d.parquet", {"prompt": pa.array(PROMPTS[5:], pa.large_string())})
    (data / "_SUCCESS").touch()
    (data / ".a.parquet.crc").write_text("crc")
    rows = run(tiny, tmp_path / pattern, tmp_path / "out", *SHORT, "--rows-per-part=4")
    assert ids(rows) == clean
    assert [row["note"] for row in rows[::2]] == [None, None, "x", "y", "z", None]


def test_parts_have_one_schema_that_pandas_and_datasets_read(tiny, tmp_path):
    frame = pd.DataFrame(
        {"prompt": ["a", "b", None, " "], "error": [1, 2, 3, 4]}, index=list("wxyz")
    )
    frame["input_error"] = 0
    frame.to_parquet(tmp_path / "in.parquet")
    out = tmp_path / "out"
    rows = run(tiny, tmp_path / "in.parquet", out, "--rows-per-part=2")
    assert [row["error"] for row in rows] == [
        None,
        None,
        "the prompt is null",
        "the prompt is blank",
    ]
    assert [row["input_input_error"] for row in rows] == [1, 2, 3, 4]
    first, second = (pq.read_schema(path) for path in sorted(out.glob("part-*")))
    assert first.equals(second)
    assert sorted(path.name for path in out.iterdir())[0] == ".batchgen"
    assert pd.read_parquet(out)["row_index"].tolist() == [0, 1, 2, 3]
    loaded = datasets.load_dataset("parquet", data_dir=str(out), cache_dir=str(tmp_path / "cache"))
    assert list(loaded["train"]["completion"]) == [row["completion"] for row in rows]


@pytest.mark.parametrize(
    ("cell", "error"),
    [
        (b"\xff\xfe", "not valid UTF-8"),
        (b"[]", None),
        (b'[{"role": "user", "content": "\\ud800"}]', "not valid UTF-8"),
        (b'[{"role": "user", "content": 5}]', "not text"),
        (b'[{"role": "user", "content": [{"type": "image"}]}]', "not text"),
        (b'[{"from": "human", "value": "a"}, {"from": "gpt", "value": "b"}]', "assistant turn"),
        (b"[1, 2, 3]", None),
    ],
)
def test_a_bad_cell_is_an_error_row_and_the_job_goes_on(tiny, tmp_path, cell, error):
    source = write(tmp_path / "in.parquet", {"prompt": [cell, b"fine"]})
    odd, fine = run(tiny, source, tmp_path / "out", "--max-tokens=2")
    assert fine["error"] is None
    assert error in odd["error"] if error else odd["error"] is None


def test_unusable_files_are_refused_by_name(tiny, tmp_path):
    out = tmp_path / "out"
    (tmp_path / "text.parquet").write_text("prompt\nhello\n")
    assert "text.parquet as Parquet" in refused(tiny, tmp_path / "text.parquet", out)
    empty = write(tmp_path / "empty.parquet", {"prompt": pa.array([], pa.string())})
    assert "no rows" in refused(tiny, empty, out)
    write(tmp_path / "mixed/a.parquet", {"prompt": ["a"], "id": [1]})
    write(tmp_path / "mixed/b.parquet", {"prompt": ["b"], "id": ["one"]})
    assert "b.parquet" in refused(tiny, tmp_path / "mixed", out)
    chats = write(tmp_path / "chats.parquet", {"messages": CHATS})
    assert "need a chat template" in refused(tiny, chats, out, "--no-chat-template")
    assert "holds other files" in refused(tiny, chats, tmp_path / "mixed")


@pytest.mark.parametrize(
    ("given", "name"), [("v1.2/x.parquet", "x"), ("v1.2", "v1.2"), ("v1.2/*.parquet", "v1.2")]
)
def test_the_output_is_named_after_the_input(tiny, tmp_path, monkeypatch, given, name):
    monkeypatch.chdir(tmp_path)
    write(tmp_path / "v1.2/x.parquet", {"prompt": ["a"]})
    invoke("run", "--model", tiny, "--input", given, "--max-tokens=1", "--device=cpu")
    assert pq.read_table(f"{name}-completions").num_rows == 1


def test_an_output_inside_the_input_folder_is_not_read_back(tiny, tmp_path):
    write(tmp_path / "x.parquet", {"prompt": ["a"]})
    assert run(tiny, tmp_path, tmp_path / "out") == run(tiny, tmp_path, tmp_path / "out")


def test_any_range_of_rows_reads_right(tmp_path):
    paths = [
        write(
            tmp_path / f"{a}.parquet", {"id": pa.array(range(a, b), pa.int64())}, row_group_size=700
        )
        for a, b in [(0, 1500), (1500, 1501), (1501, 4000)]
    ]
    reader, rng = RowReader(paths, *scan(paths)), random.Random(0)
    rows = range(0)
    for _ in range(100):
        start = rng.choice([rows.stop % 4000, rng.randrange(4000)])
        rows = range(start, min(start + rng.choice([1, 256, 900]), 4000))
        assert reader.read(rows)["id"].to_pylist() == list(rows)


def test_a_large_row_group_is_streamed(tmp_path):
    rng = random.Random(0)
    path = write(tmp_path / "big.parquet", {"prompt": [rng.randbytes(1000) for _ in range(80_000)]})
    reader, before, peak = RowReader([path], *scan([path])), pa.total_allocated_bytes(), 0
    for start in range(0, 80_000, 500):
        reader.read(range(start, start + 500))
        peak = max(peak, pa.total_allocated_bytes() - before)
    assert peak < 20e6 < path.stat().st_size / 3
