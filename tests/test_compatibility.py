"""What the first release promised. The fixtures came from its code, and are never regenerated."""

import importlib
import inspect
import json
import os
import shutil
import subprocess
import sys
from dataclasses import fields

import click
import pyarrow.parquet as pq
import pytest

import batchgen
from batchgen import errors
from batchgen.cli import main
from batchgen.settings import Recipe
from batchgen.settings.files import read_job_file
from command import FIXTURES, ids, invoke, run, status

RELEASED = json.loads((FIXTURES / "release-0.1/interface.json").read_text())
COMMANDS = RELEASED["commands"]
# Slurm's commands, for a job with id 7 that has one task. Each logs its call.
SLURM = {
    "srun": 'while [[ $1 == --* ]]; do shift; done; exec "$@"',
    "sbatch": "echo 8",
    "squeue": ":",
    "scancel": ":",
}


@pytest.mark.parametrize("name", COMMANDS)
def test_a_command_takes_all_that_it_took_with_the_same_defaults(name):
    params = main.commands[name].params
    assert sum(isinstance(p, click.Argument) for p in params) == COMMANDS[name]["arguments"]
    options = {flag: p for p in params if isinstance(p, click.Option) for flag in p.opts}
    for flag, then in COMMANDS[name]["flags"].items():
        then = COMMANDS["run"]["flags"][flag] if then == "as in run" else then
        now = options.pop(flag).to_info_dict()
        assert (None if now["default"] == () else now["default"]) == then.get("default"), flag
        assert (now["multiple"], now["is_flag"]) == ("multiple" in then, "switch" in then), flag
        assert "required" in then or not now["required"], flag
        assert set(now["type"].get("choices", ())) >= set(then.get("choices", ())), flag
        # A sample of no tokens only scores its prompt, which the first release could not do.
        ends = [0, then["range"][1]] if flag == "--max-tokens" and name != "retry" else None
        assert [now["type"].get(end) for end in ("min", "max")] == (
            ends or then.get("range", [None] * 2)
        )
    assert not any(option.required for option in options.values())


def test_every_job_file_key_and_python_keyword_is_still_known(tmp_path):
    def keys(command):
        return {flag[2:] for flag in COMMANDS[command]["flags"] if flag.startswith("--")}

    in_files = set().union(*(keys(name) for name in COMMANDS if "job" in keys(name))) - {"job"}
    (tmp_path / "job.yaml").write_text("".join(f"{key}: x\n" for key in in_files))
    assert len(read_job_file(tmp_path / "job.yaml")) == len(in_files) > 70
    keywords = {key.replace("-", "_") for key in keys("run")}
    for function, first in ((batchgen.run, "input"), (batchgen.generate, "prompts")):
        parameters = list(inspect.signature(function).parameters)
        assert parameters[:2] == [first, "output"] and set(parameters) >= keywords - {"input"}


def test_the_exported_names_and_the_exit_codes_stay():
    api = importlib.import_module("batchgen.api")
    assert set(batchgen.__all__) >= set(RELEASED["exports"])
    for name in RELEASED["exports"]:
        assert getattr(batchgen, name) is getattr(errors if name[0].isupper() else api, name)
    for name, code in RELEASED["exit_codes"].items():
        assert getattr(errors, name).exit_code == code
        assert issubclass(getattr(errors, name), batchgen.Failure)


def test_the_columns_and_the_keys_of_status_and_bench_stay(tiny, prompts, tmp_path):
    run(tiny, prompts, tmp_path, "--logprobs", "--reasoning", "--truncate-documents")
    schema = pq.read_schema(tmp_path / "part-000000.parquet")
    types = {field.name: str(field.type).replace("element", "item") for field in schema}
    assert types.items() >= RELEASED["columns"].items()
    assert status(tmp_path).keys() >= set(RELEASED["status_keys"])
    flags = ("--model", tiny, "--input-len=8", "--max-tokens=4", "--max-examples=2")
    assert json.loads(invoke("bench", "--json", *flags).stdout).keys() >= {*RELEASED["bench_keys"]}
    assert {field.name for field in fields(Recipe)} >= set(RELEASED["recipe_keys"])


@pytest.mark.slow
def test_a_chain_that_the_first_release_queued_finishes_its_half_done_job(tmp_path):
    job, tools = shutil.copytree(FIXTURES / "format-1", tmp_path / "job"), tmp_path / "tools"
    # Their owner is on another node, so a worker would watch them for two minutes first.
    for journal in (job / "out/.batchgen/round-0/work").iterdir():
        journal.unlink()
    tools.mkdir()
    for name, body in SLURM.items():
        (tools / name).write_text(f'#!/bin/bash\necho {name} "$1" >>{tmp_path}/calls\n{body}\n')
        (tools / name).chmod(0o755)
    script = (FIXTURES / "release-0.1/chain.sh").read_text()
    script = script.replace("@PYTHON@", sys.executable).replace("@FOLDER@", str(job))
    environment = os.environ | {"PATH": f"{tools}:{os.environ['PATH']}", "SLURM_JOB_ID": "7"}
    done = subprocess.run(["bash", "-c", script], env=environment, capture_output=True, text=True)

    assert done.returncode == 0 and "the output is complete" in done.stdout, done
    assert (tmp_path / "calls").read_text().endswith("scancel 8\n")
    expected = json.loads((job / "expected.json").read_text())
    assert ids(pq.read_table(job / "out").to_pylist()) == expected
