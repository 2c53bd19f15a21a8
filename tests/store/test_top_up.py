"""A finished job that is run with a higher --n keeps its samples, and equals a fresh job."""

import json
from dataclasses import replace

import pyarrow.parquet as pq
import pytest

from batchgen.errors import Refusal
from batchgen.store import manifest, parts
from command import invoke, status
from fake_job import FakeJob, after, as_first_release

COUNTS = ("samples_done", "completion_tokens", "truncated", "early_truncated")


def change(job, **settings):
    job.manifest = replace(job.manifest, recipe=replace(job.manifest.recipe, **settings))


def counts(job):
    found = status(job.output.root)
    return {name: found[name] for name in COUNTS}


@pytest.mark.parametrize("first_release", [False, True])
def test_a_topped_up_job_equals_a_fresh_one(tmp_path, monkeypatch, first_release):
    for module in (parts, manifest):
        monkeypatch.setattr(module, "EARLY_SAMPLES", 25)
    job, fresh = FakeJob(tmp_path / "a", 12, 5, n=2), FakeJob(tmp_path / "b", 12, 5, n=5)
    if first_release:
        as_first_release(job)
    job.work()
    fresh.work()
    old, before = pq.read_table(job.output.root).to_pylist(), counts(job)

    change(job, n=5)
    job.work(after(0))
    early = sum(row["finish_reason"] == "length" for row in old if row["row_index"] < 5)
    assert 0 < early < before["early_truncated"]
    assert counts(job) == before | {"early_truncated": early}
    assert status(job.output.root)["samples_total"] == 60
    assert invoke("verify", job.output.root, code=1).stdout.count("is reopened") == 3
    assert json.loads(job.folder.manifest.read_text())["format"] == 2

    tokens = job.work(after(40)).counts.tokens
    assert before["samples_done"] < counts(job)["samples_done"] < 60
    tokens += job.work().counts.tokens
    assert job.samples() == fresh.samples() and counts(job) == counts(fresh)
    assert tokens == counts(fresh)["completion_tokens"] - before["completion_tokens"]
    rows = pq.read_table(job.output.root).to_pylist()
    assert [row for row in rows if row["sample_index"] < 2] == old
    invoke("verify", job.output.root)


def test_a_lower_n_and_an_unfinished_job_are_refused(tmp_path):
    job = FakeJob(tmp_path, rows=4, n=2)
    change(job, n=3)
    with pytest.raises(Refusal, match=r"is unfinished.*--n was 2 and is now 3\. Finish it"):
        job.work()
    change(job, n=2)
    job.work()
    change(job, n=1)
    with pytest.raises(Refusal, match="--n was 2 and is now 1, but a job can only gain samples"):
        job.work()
