"""Chains of jobs on a real Slurm cluster."""

import os
import re
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from batchgen.cluster import commands
from batchgen.cluster.script import job_name
from command import DEFAULTS, SUPPORT, ids, invoke, run, status, wait_for
from pipelines import everything, save, three_stages
from random_models import random_model, save_model
from slurm_cluster import running_cluster, why_not

pytestmark = pytest.mark.slow

# Stands in for `singularity exec`: no Slurm on the PATH, and a shell that stays in between.
CONTAINER = """#!/bin/bash
while [[ $1 != batchgen ]]; do shift; done
shift
attempt=$SLURM_JOB_ID.${{SLURM_RESTART_COUNT:-0}}
[[ $1 != run ]] || echo "$attempt $SLURMD_NODENAME:$ROCR_VISIBLE_DEVICES" >>{gpus}
PATH=/nonexistent {python} {fake} "$@"
exit
"""


@pytest.fixture(scope="module")
def started_cluster():
    if reason := why_not():
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"No Slurm cluster: {reason}")
    with running_cluster() as cluster:
        yield cluster


@pytest.fixture
def cluster(started_cluster, tmp_path, monkeypatch):
    monkeypatch.setenv("SLURM_CONF", str(started_cluster.configuration))
    monkeypatch.chdir(tmp_path)
    yield started_cluster
    started_cluster.clear()
    print(logs())


@pytest.fixture
def submit(cluster, tiny, tmp_path, monkeypatch):
    """Submits a job for fake engines in a container. It crawls until the file `gate` exists."""
    container = tmp_path / "tools/singularity"
    container.parent.mkdir()
    fake = SUPPORT / "fake_command.py"
    container.write_text(CONTAINER.format(gpus=tmp_path / "gpus", python=sys.executable, fake=fake))
    container.chmod(0o755)
    monkeypatch.setenv("PATH", f"{container.parent}:{os.environ['PATH']}")
    Path("setup.sh").write_text(f"export FAKE_DELAY=0.02 FAKE_GATE={tmp_path}/gate\n")

    def submit(*flags, prompts=None):
        prompts = prompts or [f"row {number}" for number in range(8000)]
        pq.write_table(pa.table({"prompt": prompts}), "in.parquet")
        where = (
            "--site=generic",
            "--nodes=2",
            "--time=20",
            "--container=image",
            "--setup=setup.sh",
        )
        job = ("--input=in.parquet", "--output=my out", "--model", tiny, "--max-tokens=8")
        return invoke("submit", *where, *job, *flags).stdout

    return submit


def logs():
    return "".join(f"== {p.name}\n{p.read_text()}" for p in sorted(Path().glob("batchgen-*.log")))


def working(cluster, after=0):
    """The id of a job later than `after`, once it makes progress with all four tasks."""
    job = wait_for(lambda: [job for job in cluster.jobs("RUNNING") if job > after])[0]
    wait_for(lambda: status("my out")["live_workers"] == 4)
    done = status("my out")["samples_done"]
    wait_for(lambda: status("my out")["samples_done"] > done)
    return job


def ended(cluster):
    wait_for(lambda: not cluster.jobs())
    return logs()


def test_the_real_engine_runs_on_two_nodes_and_leaves_nothing_queued(cluster, tiny, prompts):
    where = ("--site=generic", "--nodes=2", "--time=5")
    job = ("--model", tiny, "--input", prompts, "--output=out", *DEFAULTS)
    assert "Submitted batch job" in invoke("submit", *where, *job).stdout
    assert ended(cluster).count("== ") == 1
    assert ids(pq.read_table("out").to_pylist()) == ids(run(tiny, prompts, "alone"))
    assert "nothing was queued" in invoke("submit", *where, *job).stderr


def test_two_groups_of_two_finish_exactly_once_after_a_rank_is_killed(cluster, tiny):
    pq.write_table(pa.table({"prompt": [f"row {row}" for row in range(280)]}), "in.parquet")
    job = ("--model", tiny, "--input=in.parquet", "--output=out", *DEFAULTS, "--max-num-seqs=4")
    invoke("submit", "--site=generic", "--nodes=2", "--time=9", "-tp", 2, *job, "--rows-per-part=4")
    wait_for(lambda: status("out")["live_workers"] == 2 and list(Path("out").glob("*.parquet")))
    followers = [
        process
        for process in psutil.process_iter(["cmdline", "cwd"])
        if process.info["cwd"] == str(Path.cwd())
        and "process.followers" in str(process.info["cmdline"])
    ]
    assert [process.environ()["ROCR_VISIBLE_DEVICES"] for process in followers] == ["0,1"] * 2
    followers[0].kill()

    assert ended(cluster).count("the output is complete") == 1
    assert logs().count("crashed") == 1 and "on rank 1, it was killed" in logs()
    invoke("verify", "out")
    assert ids(pq.read_table("out").to_pylist()) == ids(run(tiny, "in.parquet", "alone"))


def test_a_chain_outlasts_time_limits_a_requeue_a_failed_node_and_preemption(cluster, submit):
    submit()
    first = working(cluster)
    cluster("scontrol", "update", f"JobId={first}", "EndTime=now+2seconds")
    second = working(cluster, after=first)
    cluster("scontrol", "requeue", second)
    wait_for(lambda: second in cluster.jobs("PENDING"))
    assert working(cluster, after=first) == second
    cluster("scontrol", "update", "NodeName=n2", "State=DOWN", "Reason=test")
    wait_for(lambda: second not in cluster.jobs("RUNNING"))
    cluster("scontrol", "update", "NodeName=n2", "State=RESUME")
    assert working(cluster, after=first) == second
    assert len(cluster.jobs()) == 2
    cluster("scontrol", "update", f"JobId={second}", "EndTime=now+2seconds")
    third = working(cluster, after=second)
    # What Slurm does shortly before the limit. The job then ends by itself.
    cluster("scancel", "--signal=USR1", third)
    fourth = working(cluster, after=third)
    cluster("sbatch", "--partition=urgent", "--nodes=2", "--exclusive", "--wrap=true")
    working(cluster, after=fourth)
    assert "DUE TO PREEMPTION" in logs()
    Path("gate").touch()

    assert ended(cluster).count("the output is complete") == 1
    assert logs().count("== ") == 5 and "crashed" not in logs()
    invoke("verify", "my out")
    assert status("my out")["errors"] == 0
    gpus = defaultdict(list)
    for line in Path("gpus").read_text().splitlines():
        gpus[line.split()[0]].append(line.split()[1])
    assert [sorted(seen) for seen in gpus.values()] == [["n1:0", "n1:1", "n2:0", "n2:1"]] * 7


@pytest.mark.exhaustive
def test_three_stages_of_two_models_outlast_time_limits_and_a_requeue(cluster, tiny):
    judge = save_model(Path("judge"), random_model(seed=1))
    job = three_stages(tiny, judge, [f"topic {number}" for number in range(40)])
    flag = save(job | {"max-num-seqs": 4, "rows-per-part": 4})
    invoke("run", flag, "--output=undisturbed")
    Path("setup.sh").write_text(f"export PYTHONPATH={SUPPORT}/gated:$PYTHONPATH\n")
    for stage in job["stages"]:
        Path(f"hold-{stage['name']}").touch()
    where = ("--site=generic", "--nodes=2", "--gpus-per-node=1", "--time=20", "--setup=setup.sh")
    invoke("submit", *where, flag)
    Path("job.yaml").unlink()

    def held_in(stage, done=0):
        """The running job, once both its tasks are at this stage and have saved more samples."""

        def is_held():
            found = status("out")
            at_work = (found["stage"], found["live_workers"]) == (stage, 2)
            return at_work and found["samples_done"] > done

        wait_for(is_held)
        return cluster.jobs("RUNNING")[0]

    def reach_time_limit(job, stage):
        cluster("scontrol", "update", f"JobId={job}", "EndTime=now+2seconds")
        wait_for(lambda: job not in cluster.jobs())
        assert status("out")["stage"] == stage
        Path(f"hold-{stage}").unlink()

    reach_time_limit(held_in("question"), "question")
    cluster("scontrol", "requeue", second := held_in("answer"))
    wait_for(lambda: second in cluster.jobs("PENDING"))
    assert held_in("answer", status("out")["samples_done"]) == second
    reach_time_limit(second, "answer")
    reach_time_limit(held_in("verdict"), "verdict")

    assert ended(cluster).count("the output is complete") == 1
    assert logs().count("== ") == 4 and logs().count("Exporting to") == 1
    assert "Checking the stages" not in logs() and "crashed" not in logs()
    invoke("verify", "out")
    assert everything("out") == everything("undisturbed")


@pytest.mark.parametrize("how", ["scancel", "cancel", "cancel in a container"])
def test_cancelling_ends_the_chain_and_submitting_again_resumes(cluster, submit, how):
    submit()
    job = working(cluster)
    if how == "scancel":
        cluster("scancel", job)
    elif how == "cancel":
        assert "Cancelled jobs" in invoke("cancel", "my out").stdout
    else:
        subprocess.run(["singularity", "batchgen", "cancel", "my out"], check=True)
    assert ended(cluster).count("== ") == 1
    assert 0 < status("my out")["samples_done"] < 8000

    Path("gate").touch()
    cluster("sbatch", "my out/.batchgen-slurm/chain.sh")
    assert "the output is complete" in ended(cluster)
    invoke("verify", "my out")


def test_a_waiting_job_that_was_cancelled_from_a_container_does_no_work(cluster, submit):
    cluster("scontrol", "update", "PartitionName=gpu", "State=DOWN")
    try:
        submit()
        subprocess.run(["singularity", "batchgen", "cancel", "my out"], check=True)
    finally:
        cluster("scontrol", "update", "PartitionName=gpu", "State=UP")
    assert "it was cancelled" in ended(cluster)
    assert not Path("gpus").exists()


@pytest.mark.parametrize("where", ["host", "container", "container with a clean environment"])
def test_submit_s_flags_outrank_the_environment_in_every_job(cluster, submit, monkeypatch, where):
    defaults = (
        "SBATCH_ACCOUNT=other SBATCH_PARTITION=urgent SBATCH_TIMELIMIT=7 SBATCH_JOB_NAME=mine "
        "SBATCH_OUTPUT=batchgen-mine-%j.log SRUN_CPUS_PER_TASK=99 SQUEUE_STATES=COMPLETED"
    )
    # These have to be seen by `submit`. The SLURM_ ones are as an interactive job leaves them.
    others = (
        "SBATCH_GRES=gpu:1 SBATCH_ARRAY_INX=0-1 SBATCH_WAIT=1 SLURM_JOB_ID=999 SLURM_STEP_ID=0 "
        "SLURM_NTASKS=1 SLURM_MEM_PER_CPU=99999 SLURM_GPUS=1 SLURM_CPU_BIND=mask_cpu:0x100000"
    )
    with monkeypatch.context() as patch:
        for variable in [] if "clean" in where else f"{defaults} {others}".split():
            patch.setenv(*variable.split("="))
        patch.setattr(commands, "has_slurm", lambda: where == "host")
        printed = submit("--account=given", "--partition=gpu", "--gpus-per-node=2")
        if where != "host":
            subprocess.run(["env", *defaults.split(), "sh"], input=printed, text=True, check=True)
    working(cluster)
    jobs = cluster("squeue", "--noheader", "--format=%a %P %l %b %K %j").splitlines()
    assert jobs == [f"given gpu 20:00 gres:gpu:2 N/A {job_name(Path('my out'))}"] * 2
    # What `submit` was not given still comes from the environment.
    assert "== batchgen-mine-" in logs()
    with monkeypatch.context() as patch:
        patch.setenv("SQUEUE_PARTITION", "urgent")
        patch.setenv("SCANCEL_PARTITION", "urgent")
        assert "Cancelled jobs" in invoke("cancel", "my out").stdout
    assert ended(cluster).count("== ") == 1


def test_each_task_has_its_own_gpu_though_all_run_on_cores_near_one(cluster):
    flags = ("--site=generic", "--nodes=1", "--time=5", "--gpus-per-node=2", "--model=m")
    text = invoke("submit", *flags, "--input=x", "--dry-run").stdout
    show = "batchgen=(sh -c 'echo GPU $ROCR_VISIBLE_DEVICES'); generate"
    Path("job.sh").write_text(text.partition("# ---- The chain ----")[0] + show)
    with cluster.on_one_core():
        cluster("sbatch", "job.sh")
        assert sorted(re.findall(r"GPU (\S+)", ended(cluster))) == ["0", "1"]


def test_two_jobs_without_progress_end_the_chain(cluster, submit):
    Path("setup.sh").write_text("export FAKE_BROKEN=loading\n")
    submit()
    assert "two jobs in a row made no progress" in ended(cluster)
    assert logs().count("== ") == 2


def test_mostly_failing_samples_end_the_chain(cluster, submit):
    submit(prompts=[None] * 1000 + ["fine"] * 7000)
    assert "too many of the first samples failed" in ended(cluster)
    assert logs().count("== ") == 1 and "the prompt is null" in logs()
    assert not status("my out")["complete"]


def test_a_dry_run_s_script_with_a_user_s_profile_runs_by_hand(cluster, tiny, prompts):
    Path("site.yaml").write_text("gpus-per-node: 1\nsbatch: ['--gres=gpu:{gpus}']\n")
    flags = ("--site=site.yaml", "--nodes=1", "--time=5", "--model", tiny, "--input", prompts)
    text = invoke("submit", *flags, "--output=out", *DEFAULTS, "--dry-run").stdout
    assert not Path("out").exists() and not cluster.jobs()
    Path("job.sh").write_text(text.replace("--max-tokens=24", "--max-tokens=2"))
    cluster("sbatch", "job.sh")
    assert "the output is complete" in ended(cluster)
    assert max(map(len, ids(pq.read_table("out").to_pylist()))) == 2
