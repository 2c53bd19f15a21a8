"""A pipeline under several tasks, kills and `submit`, as far as that needs no Slurm."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import pytest

from batchgen.cli import main
from batchgen.cli.options import given_pipeline
from batchgen.cluster import commands
from batchgen.errors import Failure
from batchgen.pipeline import check, dataset
from batchgen.pipeline.folder import CHAIN_VARIABLE
from command import invoke, status
from pipelines import everything, save

SUBMIT = ("submit", "--site=generic", "--nodes=1", "--time=5", "--gpus-per-node=2")
SHARES = ("--max-error-share=1", "--max-truncated-share=1")


def as_task(monkeypatch, index, step=0):
    slurm = {"JOB_ID": 1, "STEP_ID": step, "PROCID": index, "STEP_NUM_TASKS": 2}
    for name, value in slurm.items():
        monkeypatch.setenv(f"SLURM_{name}", str(value))


def forbid(monkeypatch, module, entry):
    monkeypatch.setattr(module, entry, lambda *_: pytest.fail(f"{entry} was called"))


def in_script(script, *words):
    """What these words of bash come to in a task of the batch script."""
    program = (
        f"{script.partition('# ---- The chain ----')[0]}set_up; printf '%s\\0' {' '.join(words)}"
    )
    return subprocess.check_output(["bash", "-c", program], text=True).split("\0")[:-1]


def test_only_the_first_task_checks_and_exports(job, undisturbed, monkeypatch):
    def stop(*arguments):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        as_task(patch, 0)
        patch.setattr("batchgen.pipeline.run.complete_job", stop)
        invoke("run", save(job), code=1)
    with monkeypatch.context() as patch:
        as_task(patch, 1)
        forbid(patch, check, "run_check")
        forbid(patch, dataset, "run_export")
        invoke("run", save(job))
    assert not status("out")["complete"]
    invoke("run", save(job))
    assert everything("out") == everything(undisturbed)

    job["stages"][2]["prompt-template"] = "{{ nothing }}"
    as_task(monkeypatch, 0, step=1)
    invoke("run", save(job), code=2)
    as_task(monkeypatch, 1, step=1)
    forbid(monkeypatch, check, "run_check")
    assert "See its log" in invoke("run", save(job), code=2).stderr


def test_a_chain_runs_what_was_submitted_and_is_not_checked_again(job, undisturbed, monkeypatch):
    monkeypatch.setattr(commands, "has_slurm", lambda: False)
    invoke(*SUBMIT, save(job))
    Path("job.yaml").write_text("edited")
    script = Path("out/.batchgen-slurm/chain.sh").read_text()
    chain, *flags = in_script(script, f"${CHAIN_VARIABLE}", '"${flags[@]}"')
    with monkeypatch.context() as patch:
        patch.setenv(CHAIN_VARIABLE, chain)
        forbid(patch, check, "run_check")
        invoke("run", "--output=out", *flags)
        assert invoke("progress", "out", *SHARES).stdout == "complete\n"
    assert everything("out") == everything(undisturbed)
    assert "nothing was queued" in invoke(*SUBMIT, save(job)).stderr

    # A dry run records nothing, so its chain must not take the shorter pipeline for its own.
    job["stages"].append({"name": "more", "prompt-column": "answer"})
    printed = invoke(*SUBMIT, save(job), "--dry-run")
    monkeypatch.setenv(CHAIN_VARIABLE, *in_script(printed.stdout, f"${CHAIN_VARIABLE}"))
    assert invoke("progress", "out", *SHARES).stdout != "complete\n"
    assert "Warning" not in printed.stderr and not Path("out/more").exists()


def test_submit_fetches_and_pins_the_model_of_a_later_stage(job, judge, monkeypatch):
    snapshot = Path(judge).parent / ("c" * 40)
    if not snapshot.exists():
        snapshot.symlink_to(judge)
    monkeypatch.setattr("batchgen.model.repository.snapshot_download", lambda *_, **__: snapshot)
    monkeypatch.setattr(commands, "has_slurm", lambda: False)
    job["stages"][2]["model"] = "org/judge"
    invoke(*SUBMIT, save(job))
    flags = in_script(Path("out/.batchgen-slurm/chain.sh").read_text(), '"${flags[@]}"')
    with main.commands["run"].make_context("run", flags):
        revisions = [stage.job.text.revision for stage in given_pipeline().stages]
    assert revisions == [None, None, "c" * 40]


def test_the_script_suits_every_stage(job, tmp_path_factory):
    folders = {key: tmp_path_factory.mktemp("files") for key in ("draw", "rollout", "system")}
    for folder in folders.values():
        (folder / "file").touch()
    job["stages"][1] |= {"tensor-parallel-size": 2, "system-template": f"{folders['system']}/file"}
    job["stages"][2] |= {
        "draw": f"x={folders['draw']}/file",
        "rollout": f"{folders['rollout']}/file:f",
    }
    script = invoke(*SUBMIT, save(job), "--dry-run", "--container=image").stdout
    assert set(map(str, folders.values())) <= set(in_script(script, '"${batchgen[@]}"'))
    assert "--ntasks-per-node=1" in script
    job["stages"][0]["tensor-parallel-size"] = 4
    assert "-tp 4 must divide" in invoke(*SUBMIT, save(job), code=2).stderr
    assert "no default model" in invoke(*SUBMIT, save(job | {"model": None}), code=2).stderr
    job["export"]["push-to-hub"] = "me/data"
    assert "runs offline" in invoke(*SUBMIT, save(job), code=2).stderr


def test_runs_that_export_at_once_leave_one_whole_dataset(finished, undisturbed):
    finished["export"]["keep-duplicates"] = True
    with main.commands["run"].make_context("run", [save(finished)]):
        pipeline = given_pipeline()
    assignment = dataset.PipelineAssignment("", None, None, pipeline=pipeline, chain=None)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(dataset.run_export, [assignment] * 4, [None] * 4))
    assert everything("out") == everything(undisturbed)
    assert not list(Path("out").glob("**/export-*"))


# Kills a run after each of these calls: within stages, between them, and in the export.
KILLED = """
import os, sys
from batchgen.cli import main
from batchgen.pipeline import dataset, run as pipeline
from batchgen.runtime import run
from batchgen.store.folder import RoundFolder
from command import InlineSupervisor

def dying(owner, name, after):
    def call(*arguments, real=getattr(owner, name), calls=[]):
        result = real(*arguments)
        calls.append(None)
        return os.kill(os.getpid(), 9) if len(calls) == after else result
    setattr(owner, name, call)

# Each child would import these anew.
import batchgen.pipeline.check, duckdb, llguidance.hf, pandas
from transformers import AutoTokenizer, LlamaForCausalLM
run.Supervisor = InlineSupervisor
for kill in [
    (RoundFolder, "publish", 3), (pipeline, "write_record", 1), (RoundFolder, "publish", 3),
    (pipeline, "complete_job", 1), (dataset, "export_dataset", 1), (dataset, "write_record", 1),
]:
    if not (child := os.fork()):
        dying(*kill)
        main(sys.argv[1:])
    assert os.waitpid(child, 0)[1] == 9, kill
"""


@pytest.mark.slow
def test_a_pipeline_that_is_killed_again_and_again_gives_the_same_dataset(job, undisturbed):
    arguments = ["run", save(job | {"rows-per-part": 2})]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    subprocess.run([sys.executable, "-c", KILLED, *arguments], env=environment, check=True)
    assert not Path("out/dataset").exists() and not status("out")["complete"]
    invoke(*arguments)
    invoke("verify", "out")
    assert everything("out") == everything(undisturbed)
    assert not list(Path("out").glob("**/export-*"))


def test_a_failed_upload_keeps_the_dataset_and_is_tried_again(finished, monkeypatch):
    push = mock.Mock(side_effect=[Failure("no network"), None])
    monkeypatch.setattr(dataset, "push", push)
    forbid(monkeypatch, dataset, "export_dataset")
    finished["export"]["push-to-hub"] = "me/data"
    assert "no network" in invoke("run", save(finished), code=1).stderr
    assert not status("out")["complete"]
    for _ in range(2):
        invoke("run", save(finished))
    assert push.call_args_list == [mock.call(Path("out/dataset"), "me/data", False)] * 2
