"""Jobs that the first release left half finished, whose rows now make other prompts.

Each has one part and journals of unfinished samples. expected.json has their flags, and what that
release wrote when it was not stopped. Never regenerate this fixture.
"""

import json
import shutil
from pathlib import Path

import pyarrow.parquet as pq
import pytest

from batchgen.store import journal
from batchgen.store.folder import OutputFolder
from batchgen.store.manifest import require_manifest
from command import FIXTURES, ids, invoke, run, run_arguments

JOBS = json.loads((FIXTURES / "edition-1/expected.json").read_text())


@pytest.fixture(autouse=True)
def copied(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FIXTURES / "edition-1", tmp_path / "jobs"))
    shutil.copytree(FIXTURES / "format-1/model", "model")
    shutil.copy("chat_template.jinja", "model")


def saved_tokens(name, chunk=1):
    folder = OutputFolder(Path(name))
    samples = journal.replay(require_manifest(folder).bind(folder), chunk, [0])
    return [sample.tokens for sample in samples.values()]


@pytest.mark.parametrize("converted", ["kept", "deleted"])
@pytest.mark.parametrize("name", ["chats", "raw", "numbers"])
def test_an_old_job_finishes_with_the_prompts_that_it_began_with(name, converted):
    job = JOBS[name]
    assert 0 < min(map(len, saved_tokens(name))) < 12
    if converted == "deleted":
        shutil.rmtree(f"{name}/.batchgen-input")
    log = invoke(*run_arguments("model", "in.jsonl", name, *job["flags"])).stderr
    table = pq.read_table(name)
    assert ids(table.to_pylist()) == job["tokens"] and "an earlier batchgen" in log
    assert all(pq.read_schema(p).names == job["columns"] for p in pq.ParquetDataset(name).files)
    invoke("verify", name)
    if converted == "kept":
        assert ids(run("model", "in.jsonl", "new", *job["flags"])) != job["tokens"]


def test_plan_and_export_show_an_old_jobs_own_prompts():
    flags = ("--model=model", "--input=in.jsonl", *JOBS["numbers"]["flags"])
    assert "Is it 18?" in invoke("plan", *flags).stdout
    assert "Is it 18.0?" in invoke("plan", *flags, "--output=numbers").stdout
    invoke("export", "numbers", "dataset", "--partial", "--keep-truncated")
    [first, _] = pq.read_table("dataset/data").to_pylist()
    assert first["messages"][0]["content"] == "Is it 18.0?"


def test_samples_whose_prompt_was_drawn_at_random_start_again():
    """The lost prompts had the same length as the new ones."""
    flags, begun = JOBS["draws"]["flags"], saved_tokens("draws")
    fresh = ids(run("model", "in.jsonl", "new", *flags))
    resumed = ids(run("model", "in.jsonl", "draws", *flags))
    finished = [tokens for tokens in begun if len(tokens) == 12]
    assert len(finished) < len(begun)
    assert resumed[2:] == finished + fresh[2 + len(finished) :]
    assert "--form text" in invoke("export", "draws", "dataset", code=2).stderr

    invoke("retry", "draws", "--truncated", "--max-tokens=16")
    longer = ids(run("model", "in.jsonl", "longer", *flags, "--max-tokens=16"))
    cut = [row for row, tokens in enumerate(resumed) if len(tokens) == 12]
    retried = ids(run("model", "in.jsonl", "draws", *flags))
    assert 0 in cut and [retried[row] for row in cut] == [longer[row] for row in cut]


def test_a_plan_with_other_settings_is_for_a_new_job():
    flags = ("--model=model", "--input=in.jsonl", *JOBS["numbers"]["flags"], "--seed=1")
    shown = invoke("plan", *flags, "--output=numbers")
    assert "Is it 18?" in shown.stdout and "--seed was 0 and is now 1" in shown.stderr
