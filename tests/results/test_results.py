"""`export`: its forms, files and counts."""

import json
import random

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from batchgen.results.samples import Seen
from command import invoke, run
from fake_job import FakeJob, after


@pytest.fixture
def job(tiny, tmp_path):
    def run_columns(columns, *flags):
        pq.write_table(pa.table(columns), tmp_path / "in.parquet")
        return run(tiny, tmp_path / "in.parquet", tmp_path / "out", *flags)

    return run_columns


def export(tmp_path, name, *flags):
    message = invoke("export", tmp_path / "out", tmp_path / name, *flags).stdout
    dataset = datasets.load_dataset(str(tmp_path / name), cache_dir=tmp_path / "cache")
    return dataset["train"].to_list(), message


@pytest.mark.parametrize("kind", ["parquet", "jsonl"])
def test_messages_hold_what_the_model_saw_and_wrote_less_the_flawed(job, tmp_path, kind):
    columns = {"error": ["owls", "owls", None, "tides", "bees"], "limit": [9, 9, 9, 2, 9]}
    flags = ("--prompt-template=On {{ error }}", "--system-prompt=Be ```brief", "--choice=Sí, sí")
    job(columns, *flags, "--max-tokens-column=limit", "--rows-per-part=1")
    rows, message = export(tmp_path, "a", "--format", kind, "--keep-columns=row_index")
    assert rows == [
        {
            "messages": [
                {"role": "system", "content": "Be ```brief"},
                {"role": "user", "content": f"On {topic}"},
                {"role": "assistant", "content": "Sí, sí"},
            ],
            "row_index": index,
        }
        for index, topic in ((0, "owls"), (4, "bees"))
    ]
    assert "errors 1, truncated 1, duplicates 1" in message
    card = (tmp_path / "a/README.md").read_text()
    settings = json.loads(card.split("\n```json\n")[1].split("\n```\n")[0])
    assert settings["system_prompt"] == "Be ```brief" and settings["temperature"] == 1
    assert settings["model"].startswith("tiny") and str(tmp_path.parent) not in card
    assert len(export(tmp_path, "b", "--keep-truncated", "--keep-duplicates")[0]) == 4


def test_messages_hold_a_threshold_document_as_it_was_cut(job, tmp_path):
    [row] = job({"text": ["long " * 99]}, "--truncate-documents", "--choice=ok")
    [record], _ = export(tmp_path, "a")
    assert record["messages"][0]["content"] == row["text"][: -row["cut_characters"]]


def test_a_continued_turn_is_exported_as_one(job, tmp_path):
    chat = [{"role": "user", "content": "Why?"}, {"role": "assistant", "content": "Be"}]
    job({"messages": [chat]}, "--continue-final-message", "--choice=cause")
    assert export(tmp_path, "a")[0] == [{"messages": [chat[0], chat[1] | {"content": "Because"}]}]


def test_pieces_are_rejoined_and_a_document_with_a_gap_is_left_out(job, tmp_path):
    flags = (
        "--split-tokens=6",
        "--regex=[a-z]{6}",
        "--n=2",
        "--rows-per-part=2",
        "--max-examples=5",
    )
    rows = job({"text": ["One. Two. Six.", "Ten.", "Cut. Off."]}, *flags, "--keep-columns=")
    texts = [row["completion"] for row in rows]
    records, message = export(tmp_path, "a", "--form=text")
    expected = ["\n\n".join(texts[0:6:2]), "\n\n".join(texts[1:6:2]), texts[6], texts[7]]
    assert [record["text"] for record in records] == expected and "unfinished 2" in message
    assert "did not keep" in invoke("export", tmp_path / "out", tmp_path / "b", code=2).stderr


def test_export_makes_files_of_the_wanted_size_and_overwrites_nothing(tmp_path):
    job = FakeJob(tmp_path, rows=3000, rows_per_part=500, max_tokens=3)
    job.work(after(300), model=lambda key, tokens: 70)
    assert "--partial" in invoke("export", job.folder.root, tmp_path / "a", code=2).stderr
    job.work(model=lambda key, tokens: 70)
    assert "truncated 3,000" in invoke("export", job.folder.root, tmp_path / "a", code=2).stderr
    assert sorted(path.name for path in tmp_path.iterdir()) == ["in.parquet", "out"]
    rows, _ = export(tmp_path, "a", "--keep-truncated", "--max-shard-size=10k")
    assert [row["messages"][0]["content"] for row in rows] == [f"prompt {n}" for n in range(3000)]
    assert len(list((tmp_path / "a/data").iterdir())) == 3
    assert "holds other files" in invoke("export", job.folder.root, tmp_path / "a", code=2).stderr
    assert "inside" in invoke("export", job.folder.root, job.folder.root / "a", code=2).stderr


def test_seen_agrees_with_a_set():
    rng, seen, known = random.Random(0), Seen(), set()
    for _ in range(200):
        texts = [str(rng.randrange(3000)) for _ in range(rng.randrange(40))]
        assert seen.add(texts).tolist() == [t not in known and not known.add(t) for t in texts]
