"""Folders that released versions wrote. Never regenerate a fixture: add one for each new format."""

import json
import shutil

import pyarrow.parquet as pq

from command import FIXTURES, ids, invoke, run_arguments, status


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
