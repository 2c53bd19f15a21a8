"""Folders that released versions wrote. Never regenerate a fixture: add one for each new format."""

import json
import shutil
from dataclasses import replace

import pyarrow.parquet as pq

from batchgen.store.manifest import Manifest
from command import FIXTURES, ids, invoke, run_arguments, status
from fake_job import FakeJob


def test_a_half_finished_job_in_format_1_resumes(tmp_path, monkeypatch):
    """It has one part, a journal of a dead node, a torn journal, and a chunk not yet begun."""
    job = shutil.copytree(FIXTURES / "format-1", tmp_path / "job")
    monkeypatch.setattr("batchgen.store.claims.STALL_SECONDS", 0)
    assert status(job / "out")["samples_done"] == 7

    flags = ("--n=2", "--temperature=0.8", "--top-p=0.9", "--seed=3", "--max-tokens=12")
    log = invoke(*run_arguments(job / "model", job / "prompts.parquet", job / "out", *flags)).stderr
    expected = json.loads((job / "expected.json").read_text())
    assert ids(pq.read_table(job / "out").to_pylist()) == expected
    # Of the 144 tokens, 86 had been saved.
    assert "This run: 58 tokens" in log
    invoke("verify", job / "out")


def test_a_half_finished_job_in_format_2_resumes(tmp_path):
    """It is being topped up, and has a new part and two old ones, each with a sample half done."""
    job, out = FIXTURES / "format-1", shutil.copytree(FIXTURES / "format-2/out", tmp_path / "out")
    assert status(out)["samples_done"] == 12

    flags = ("--output-column=answer", "--top-logprobs=2", "--prompt-logprobs", "--max-tokens=6")
    log = invoke(
        *run_arguments(job / "model", job / "prompts.parquet", out, *flags, "--n=2")
    ).stderr
    expected = json.loads((FIXTURES / "format-2/expected.json").read_text())
    table = pq.read_table(out)
    assert table.select(list(expected)).to_pydict() == expected
    assert "This run: 6 tokens" in log
    invoke("verify", out)


def test_only_a_job_with_a_later_setting_lists_it_and_is_in_format_2(tmp_path):
    manifest = FakeJob(tmp_path, begin=False).manifest
    named = replace(manifest, recipe=replace(manifest.recipe, output_column="answer"))
    plain, later = (json.loads(each.to_json()) for each in (manifest, named))
    assert (plain["format"], later["format"]) == (1, 2)
    assert later["recipe"].keys() - plain["recipe"].keys() == {"output_column"}
    assert not {"where", "rollout", "top_logprobs", "tool_calls"} & plain["recipe"].keys()
    assert plain["reopening"] == {"kept": {}, "errors": False, "truncated": False}
    assert Manifest.from_record(later) == named
