"""An edit to a source is noticed wherever it is, and nothing else is taken for one."""

import json
import os
import shutil
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from datasets import Dataset

from batchgen.inputs import sources
from batchgen.inputs.shards import RowReader, fingerprint, scan
from batchgen.settings import EDITION, TextSettings
from batchgen.store.folder import STAGING, OutputFolder
from command import invoke, refused, run, run_arguments

ROWS = [{"prompt": f"old {row:02d} " + "x" * 99_991} for row in range(30)]


@pytest.fixture(autouse=True)
def in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write_lines(name, rows):
    Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return Path(name)


def save(kind):
    """The input, and the file that holds its text."""
    if kind == "saved":
        Dataset.from_list(ROWS).save_to_disk("in")
        return "in", next(Path("in").glob("*.arrow"))
    if kind == "split":
        plain = {"compression": "none", "use_dictionary": False, "write_statistics": False}
        pq.write_table(pa.Table.from_pylist(ROWS), "in.parquet", **plain)
        return "in.parquet", Path("in.parquet")
    return "in.jsonl", write_lines("in.jsonl", ROWS)


@pytest.mark.parametrize("kind", ["JSONL", "saved", "split"])
def test_an_edit_between_a_fingerprints_samples_is_noticed(tiny, kind, monkeypatch):
    monkeypatch.setattr(sources, "split_document", lambda _, text, budget: [text[:budget]])
    (source, path), flags = (
        save(kind),
        ["--max-examples=2", *["--split-tokens=9"] * (kind == "split")],
    )
    run(tiny, source, "out", *flags)
    before, data = fingerprint(path), path.read_bytes()
    for row in range(len(ROWS)):
        path.write_bytes(data.replace(b"old %02d" % row, b"new %02d" % row))
        if fingerprint(path) == before:
            break
    assert fingerprint(path) == before and path.read_bytes() != data
    assert "has changed" in refused(tiny, source, "out", *flags)
    path.write_bytes(data)
    shutil.rmtree(Path("out", STAGING))
    assert len(run(tiny, source, "out", *flags)) == 2


def test_a_source_that_changes_while_it_is_converted_leaves_no_shard(tiny, monkeypatch):
    def edited_first(*arguments):
        write_lines("in.jsonl", [{"prompt": "other"}])
        return read(*arguments)

    read = sources.read_json
    monkeypatch.setattr(sources, "read_json", edited_first)
    source = write_lines("in.jsonl", [{"prompt": "a"}])
    assert "changed while it was read" in refused(tiny, source, "out")
    assert not list(Path("out").rglob("*.parquet"))


def test_a_converted_shard_may_be_touched_while_it_is_read():
    write_lines("in.jsonl", [{"prompt": str(row)} for row in range(8400)])
    [(path, _)] = sources.find_shards(["in.jsonl"], TextSettings(), Path(STAGING), None, EDITION)
    reader = RowReader([path], *scan([path]))
    reader.read(range(10))
    os.utime(path, (1, 1))
    assert reader.read(range(8399, 8400)).to_pylist() == [{"prompt": "8399"}]


def test_a_job_that_is_growing_into_a_companion_is_reported_and_exported(tiny, monkeypatch):
    turn = {"role": "user", "content": "a"}
    first = write_lines("0.jsonl", [{"messages": [turn]}])
    run(tiny, first, "out", "--choice=b")
    second = write_lines("1.jsonl", [{"messages": [dict(reversed(turn.items()))]}])
    monkeypatch.setattr("batchgen.job.worker.Worker._work", lambda _: None)
    invoke(*run_arguments(tiny, first, "out", "--choice=b", "--input", second), code=75)
    invoke("report", "out")
    invoke("export", "out", "dataset", "--partial")
    assert pq.read_table("dataset/data")["messages"].to_pylist()[0][0] == turn


def test_export_refuses_a_part_from_before_the_job_grew(tiny):
    source = write_lines("in.jsonl", [{"prompt": letter} for letter in "abc"])
    run(tiny, source, "out", "--choice=b", "--max-examples=1")
    part = OutputFolder(Path("out")).part(0)
    before = part.read_bytes()
    run(tiny, source, "out", "--choice=b")
    part.write_bytes(before)
    assert "older than" in invoke("export", "out", "dataset", code=1).stderr
