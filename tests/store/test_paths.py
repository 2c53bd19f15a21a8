"""Where a job may be written: hard links, `~`, and names that Arrow would take for URIs."""

import errno
import os
import shutil
from pathlib import Path

import pytest

import batchgen
from batchgen.runtime.run import build_job
from command import invoke, refused, run_arguments, status


def link_within_folders(source, target, link=os.link):
    """As BeeGFS does before 7.4."""
    if Path(source).parent != Path(target).parent:
        raise OSError(errno.EPERM, os.strerror(errno.EPERM))
    link(source, target)


@pytest.mark.parametrize("command", ["run", "submit", "plan"])
def test_a_file_system_without_hard_links_is_refused_before_the_model_is_opened(
    prompts, tmp_path, monkeypatch, command
):
    monkeypatch.setattr(os, "link", link_within_folders)
    flags = ["--site=generic", "--nodes=1", "--time=5", "--gpus-per-node=1"] * (command == "submit")
    flags += ["--model", tmp_path / "missing", "--input", prompts, "--output", tmp_path / "a/b"]
    assert "no hard links between folders" in invoke(command, *flags, code=2).stderr
    assert not list(tmp_path.iterdir())


def test_so_is_a_job_that_was_moved_to_one(tiny, prompts, tmp_path, monkeypatch):
    invoke(*run_arguments(tiny, prompts, tmp_path, "--max-tokens=1"))
    (tmp_path / "part-000000.parquet").unlink()
    monkeypatch.setattr(os, "link", link_within_folders)
    assert "no hard links" in refused(tiny, prompts, tmp_path, "--max-tokens=1")


@pytest.mark.parametrize("name", ["s3:x", os.fsdecode(b"caf\xe9")])
def test_any_local_name_will_do_for_the_input_and_the_output(
    tiny, prompts, tmp_path, monkeypatch, name
):
    monkeypatch.chdir(tmp_path)
    source, flags = shutil.copy(prompts, f"{name}.parquet"), ("--max-tokens=1", "--ignore-eos")
    invoke(*run_arguments(tiny, source, name, *flags))
    invoke("retry", name, "--truncated", "--max-tokens=2")
    assert "is reopened" in invoke("verify", name, code=1).stdout
    invoke(*run_arguments(tiny, source, name, *flags))
    invoke("verify", name)
    assert status(name)["completion_tokens"] == 12


@pytest.fixture
def home(tmp_path, monkeypatch):
    (tmp_path / "home").mkdir()
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    return tmp_path / "home"


def test_a_tilde_in_a_job_file_is_the_home_folder(tiny, prompts, home):
    shutil.copy(prompts, home / "in.parquet")
    Path("job.yaml").write_text(f"input: ~/*.parquet\noutput: ~/out\nmodel: {tiny}\nmax-tokens: 1")
    invoke("run", "--job=job.yaml", "--device=cpu", "--dtype=float32")
    assert (home / "out/part-000000.parquet").exists() and not Path("~").exists()
    assert batchgen.status("~/out")["complete"] and status("~/out")["complete"]


def test_a_job_that_was_begun_in_a_folder_named_tilde_goes_on_there(home, tmp_path, caplog):
    Path("~/out/.batchgen").mkdir(parents=True)
    assert build_job({"input": "a", "output": "~/out"}).output == tmp_path / "~/out"
    assert f"You can move it to {home / 'out'}" in caplog.text
    assert build_job({"input": "a", "output": "./~/new"}).output == Path("~/new")
