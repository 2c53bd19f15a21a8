"""`submit --dry-run` prints the script, exits with 0, and warns of what would go wrong."""

import os
import shlex
import tempfile
from pathlib import Path

import pytest

from batchgen import packages
from batchgen.cluster import commands
from command import invoke, run


@pytest.fixture
def submit(tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(commands, "has_slurm", lambda: False)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    Path("in.jsonl").write_text('{"question": "Why?"}\n')
    Path("image.sif").touch()
    usual = ("--site=frontier", "--nodes=2", "--time=2:00:00", "--output=out", "--model", tiny)

    def submit(*flags, code=0):
        return invoke("submit", *usual, "--account=abc", "--input=in.jsonl", *flags, code=code)

    return submit


def warnings(submit, *flags):
    before = sorted(Path().rglob("*"))
    result = submit("--dry-run", *flags)
    assert result.stdout.startswith("#!/bin/bash\n") and sorted(Path().rglob("*")) == before
    return [line.partition("Warning: ")[2] for line in result.stderr.splitlines() if "Warn" in line]


def test_a_sound_job_gets_no_warning_and_the_script_that_submit_writes(submit):
    flags = ("--container=image.sif", "--stop=\x1b[31mred\x1b[0m", "--setup", os.fsdecode(b"\xe9"))
    Path(flags[-1]).touch()
    assert not warnings(submit, *flags)
    printed = submit("--dry-run", *flags).stdout_bytes
    assert b"\x1b[31mred\x1b[0m" in printed and b"/\xe9" in printed
    assert printed == Path(shlex.split(submit(*flags).stdout)[-1]).read_bytes()


def test_submit_and_its_dry_run_warn_of_a_row_too_large_for_the_kv_cache(submit):
    flags = ("--kv-cache-memory-bytes=32K", "--max-tokens=120")
    [warning] = warnings(submit, *flags)
    assert "1 would not fit" in warning and warning in submit(*flags).stderr


@pytest.mark.parametrize(
    "flags",
    [
        "--input=missing.jsonl",
        "--prompt-column=qestion",
        "--seed-column=seed",
        "--keep-columns=id",
        "--output=.",
        "--max-model-len=999",
        "--regex=(a",
        "-tp 8",
    ],
)
def test_a_dry_run_warns_in_the_words_of_submit_s_refusal(submit, flags):
    found = warnings(submit, *flags.split())
    assert any(f"Error: {warning}" in submit(*flags.split(), code=2).stderr for warning in found)


def test_independent_faults_are_all_named_though_the_model_is_not_cached(submit):
    flags = ("--model=org/absent", "--container=x.sif", "--time=121", "--prompt-column=qestion")
    found = warnings(submit, *flags, "--bind=nowhere:/data", "--output=in.jsonl/out")
    causes = ("limit of 2:00:00", "x.sif", "nowhere", "be written", "'qestion'", "org/absent")
    assert all(cause in warning for cause, warning in zip(causes, found, strict=True))


def test_settings_that_differ_from_a_begun_job_s_are_warned_of(submit, tiny):
    run(tiny, "in.jsonl", "out")
    assert "was begun with other settings" in warnings(submit)[0]


def test_a_host_without_a_recent_torch_still_prints_the_script(submit, monkeypatch):
    monkeypatch.setitem(packages.FLOORS, "torch", "99")
    assert "batchgen needs 99 or later" in warnings(submit)[0]
    assert "batchgen needs 99 or later" in submit(code=2).stderr


@pytest.mark.parametrize(
    ("flags", "limit"),
    [  # From the sites' guides.
        ("--nodes=91 --time=121", "2:00:00"),
        ("--nodes=92 --time=6:00:00", None),
        ("--nodes=183 --time=6:01:00", "6:00:00"),
        ("--nodes=184 --time=12:00:00", None),
        ("--partition=extended --nodes=64 --time=1-0", None),
        ("--partition=extended --nodes=65", "64 nodes"),
        ("--site=lumi --time=2-1", "48:00:00"),
        ("--site=lumi --partition=small-g --time=3-0", None),
        ("--site=lumi --partition=unlisted --time=9-0", None),
    ],
)
def test_a_job_above_the_site_s_limits_is_warned_of(submit, flags, limit):
    found = warnings(submit, *flags.split())
    assert [f"limit of {limit}" in warning for warning in found] == [True] * bool(limit)


def test_the_environment_gives_only_what_submit_was_not_given(submit, monkeypatch):
    monkeypatch.setenv("SBATCH_ACCOUNT", "other")
    monkeypatch.setenv("SBATCH_PARTITION", "extended")
    monkeypatch.setenv("SBATCH_QOS", "high")
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    start = "env --unset=SBATCH_ACCOUNT --unset=SBATCH_PARTITION --unset=SLURM_JOB_ID sbatch "
    assert start in warnings(submit)[0]
    command = submit().stdout
    assert command.startswith(start) and "--account=abc --partition=extended" in command
    flags = ("--site=lumi", "--nodes=1", "--time=9", "--model=m", "--input=x", "--dry-run")
    assert "#SBATCH --account=other\n" in invoke("submit", *flags).stdout
