"""`submit` and task placement, as far as they can be tested without Slurm."""

import logging
import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from batchgen.cli import main
from batchgen.cli.slurm import minutes
from batchgen.cluster import commands, gpus
from batchgen.cluster.gpus import Task, reconcile_visible_devices, warn_if_shared
from batchgen.runtime.run import build_job
from command import invoke, status

BASE = ("--nodes=2", "--time=2:00:00", "--account=abc", "--model=org/model", "--input=in.parquet")


def script(*flags):
    return invoke("submit", "--dry-run", *BASE, *flags).stdout


def header(text):
    return [line.split(" ", 1)[1] for line in text.splitlines() if line.startswith("#SBATCH")]


def srun_arguments(text, folder):
    """Run the script's part above the chain, with stand-ins for srun and module."""
    tools = folder / "tools"
    tools.mkdir(exist_ok=True)
    for name, body in [("srun", "printf '%s\\0' \"$@\""), ("module", ":")]:
        (tools / name).write_text(f"#!/bin/bash\n{body}\n")
        (tools / name).chmod(0o755)
    program = text.partition("# ---- The chain ----")[0] + "generate"
    environment = os.environ | {"PATH": f"{tools}:{os.environ['PATH']}"}
    done = subprocess.run(["bash", "-c", program], env=environment, capture_output=True, check=True)
    return done.stdout.decode().split("\0")[:-1]


def parse_job(arguments):
    return build_job(main.commands["run"].make_context("run", list(arguments)).params)


def test_text_and_paths_reach_the_workers_exactly(tmp_path, monkeypatch):
    nasty = "a 'b\" $(touch hit) `touch hit` ;{{ x }}%j\\\n#SBATCH --nodes=9\nEND_OF_TASK\né"
    nasty += "\x1b[1m\r\n"
    (tmp_path / "my $work").mkdir()
    monkeypatch.chdir(tmp_path / "my $work")
    flags = [f"--stop={nasty}", "--stop=-x", f"--input={nasty}*", f"--output={tmp_path / nasty}"]
    flags += ["--temperature=0", "--token-ids", "--top-k=0", "--kv-cache-memory-bytes=4G"]
    text = script("--site=generic", *flags, "--max-truncated-share=0.25")
    arguments = srun_arguments(text, tmp_path)
    expected = parse_job([*BASE[3:], *flags, "--max-truncated-share=0.25"])
    assert parse_job(arguments[arguments.index("run") + 1 :]) == expected
    assert sorted(path.name for path in tmp_path.rglob("*")) == [
        "module",
        "my $work",
        "srun",
        "tools",
    ]
    assert "\r" not in text
    subprocess.run(["bash", "-n"], input=text, text=True, check=True)


@pytest.mark.parametrize(
    ("site", "in_header", "in_srun"),
    [
        ("generic", ["--gres=gpu:8", "--ntasks-per-node=8"], ["--ntasks=16", "--gpus-per-task=1"]),
        ("frontier", ["--partition=batch"], ["--cpus-per-task=7", "--gpu-bind=closest"]),
        ("lumi", ["--partition=standard-g", "--gpus-per-node=8", "--ntasks-per-node=8"], []),
        ("setonix", ["--account=abc-gpu", "--gres=gpu:8"], ["--ntasks=16", "--cpus-per-task=8"]),
    ],
)
def test_each_site_asks_for_a_task_a_gpu(tmp_path, site, in_header, in_srun):
    text = script(f"--site={site}")
    assert {*in_header, "--nodes=2", "--time=2:00:00", "--requeue"} <= set(header(text))
    assert {*in_srun, "--wait=0", "--kill-on-bad-exit=0"} <= set(srun_arguments(text, tmp_path))
    if site == "setonix":
        assert not [
            line for line in header(text) if line.startswith(("--mem", "--ntasks", "--cpus"))
        ]


@pytest.mark.parametrize(
    ("site", "cores"), [("generic", 32), ("frontier", 56), ("lumi", 56), ("setonix", 64)]
)
def test_with_tensor_parallelism_a_node_has_one_task_that_sees_all_its_gpus(tmp_path, site, cores):
    arguments = srun_arguments(script(f"--site={site}", "-tp", 4), tmp_path)
    assert {"--ntasks=2", f"--cpus-per-task={cores}", "--tensor-parallel-size=4"} <= set(arguments)
    wrapper = arguments.index("/bin/bash")
    task = [*arguments[wrapper : wrapper + 4], "printenv", "ROCR_VISIBLE_DEVICES"]
    slurm = {"SLURM_LOCALID": "0", "SLURM_STEP_NUM_TASKS": "2", "SLURM_STEP_NUM_NODES": "2"}
    environment = os.environ | slurm | {"ROCR_VISIBLE_DEVICES": "0,1,2,3,4,5,6,7"}
    assert subprocess.check_output(task, env=environment, text=True) == "0,1,2,3,4,5,6,7\n"


def test_groups_that_a_site_can_t_place_are_refused(tmp_path):
    (tmp_path / "site.yaml").write_text("gpus-per-node: 8")
    for site, ranks, reason in (
        ("lumi", 3, "must divide"),
        (tmp_path / "site.yaml", 2, "node-srun"),
    ):
        flags = ("--dry-run", "--site", site, "-tp", ranks)
        assert reason in invoke("submit", *BASE, *flags, code=2).stderr


def test_on_lumi_a_task_gets_its_die_and_that_die_s_cores(tmp_path):
    arguments = srun_arguments(script("--site=lumi", "--container=my image.sif"), tmp_path)
    masks = next(word for word in arguments if "mask_cpu" in word).partition(":")[2].split(",")
    first_cores = [49, 57, 17, 25, 1, 9, 33, 41]  # as in LUMI's user guide
    assert [int(mask, 16) for mask in masks] == [0x7F << core for core in first_cores]
    wrapper, command = arguments.index("/bin/bash"), arguments.index("singularity")
    assert arguments[arguments.index("run") - 2 :][:2] == ["my image.sif", "batchgen"]
    task = [*arguments[wrapper:command], "printenv", "ROCR_VISIBLE_DEVICES", "TRITON_CACHE_DIR"]
    environment = os.environ | {"SLURM_LOCALID": "5", "SLURM_STEP_NUM_TASKS": "16"}
    environment["SLURM_STEP_NUM_NODES"] = "2"
    gpu, cache = subprocess.check_output(task, env=environment, text=True).split()
    assert gpu == "5" and cache.startswith("/tmp/")


def test_frontier_loads_its_container_modules_only_for_a_container(tmp_path):
    assert "apptainer" not in script("--site=frontier")
    text = script("--site=frontier", "--container=x.sif")
    assert "module load olcf-container-tools\nmodule load apptainer-enable-gpu\n" in text
    arguments = srun_arguments(text, tmp_path)
    assert "apptainer" in arguments and "--rocm" not in arguments


def test_a_setup_file_can_name_a_python_on_the_node_s_own_disk(tmp_path):
    (tmp_path / "setup.sh").write_text("batchgen=(/mnt/bb/python -P -m batchgen)")
    text = script("--site=frontier", "--setup", tmp_path / "setup.sh")
    assert " task /mnt/bb/python -P -m batchgen run " in " ".join(srun_arguments(text, tmp_path))


def test_inside_a_container_submit_prepares_the_job_and_prints_the_host_s_command(
    tiny, prompts, tmp_path, monkeypatch
):
    monkeypatch.setattr(commands, "has_slurm", lambda: False)
    monkeypatch.setenv("SINGULARITY_CONTAINER", "/images/rocm.sif")
    flags = ("--site=lumi", *BASE[:3], "--model", tiny, "--input", prompts, "--bind=/flash")
    result = invoke("submit", *flags, "--output", tmp_path / "my out")
    program, *_, path = shlex.split(result.stdout)
    assert program == "sbatch" and "Nothing is queued yet" in result.stderr
    line = shlex.join(srun_arguments(Path(path).read_text(), tmp_path))
    assert "--bind /flash" in line and f"--bind {prompts.parent}" in line
    assert f"/images/rocm.sif {sys.executable} -P -m batchgen run" in line
    assert status(tmp_path / "my out")["samples_total"] == 6


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--site=generic --time=9", "no default model"),
        ("--site=generic --time=0 --model=m", "not a time"),
        ("--site=lumy --time=9 --model=m", "one of frontier, generic, lumi, setonix"),
        ("--site=lumi --time=9 --model=m", "needs --account"),
        ("--site=generic --time=9 --model=m --account=a;b", "can't have"),
        ("--site=typo.yaml --time=9 --model=m", "The nearest is `gpus-per-node`"),
        ("--site=generic --time=9 --model=m --gpus-per-node=1", "no such file"),
    ],
)
def test_submit_refuses_before_it_queues(tmp_path, monkeypatch, flags, message):
    monkeypatch.setattr(commands, "has_slurm", lambda: False)
    monkeypatch.chdir(tmp_path)
    Path("typo.yaml").write_text("gpu-per-node: 4")
    assert message in invoke("submit", "--nodes=1", "--input=x", *flags.split(), code=2).stderr


def test_times_are_read_as_sbatch_reads_them():
    forms = ["90", "90:01", "1:30:00", "1-2", "1-2:03", "1-2:03:04"]
    assert [minutes(form) for form in forms] == [90, 91, 90, 1560, 1563, 1564]


def test_the_gpus_of_a_partition_are_counted(monkeypatch):
    listing = "cpu* (null)\nmi250 gpu:mi250:8(S:0-1),tmp:3500G\nold gpu:2\nold gpu:a100:4\n"
    monkeypatch.setattr(commands, "_call", lambda *command: listing)
    assert commands.gpus_per_node("mi250") == 8
    for partition, message in [(None, "no GPU nodes"), ("old", "several kinds")]:
        with pytest.raises(commands.Refusal, match=message):
            commands.gpus_per_node(partition)


@pytest.mark.parametrize(
    ("under_srun", "gpus", "expected"),
    [(False, 3, ["cuda:0", "cuda:1", "cuda:2"]), (True, 8, ["cuda:5"]), (True, 1, ["cuda:0"])],
)
def test_a_lone_task_takes_all_gpus_and_one_of_many_takes_its_own(under_srun, gpus, expected):
    environment = {"SLURM_PROCID": "13", "SLURM_NTASKS": "16", "SLURM_LOCALID": "5"}
    task = Task.from_environment(environment | ({"SLURM_STEP_ID": "0"} if under_srun else {}))
    assert task.devices("auto", gpus) == expected
    assert len(Task(index=1, tasks=2, nodes=2).devices("auto", gpus)) == gpus
    assert task.devices("cuda:2", gpus) == ["cuda:2"]


@pytest.mark.parametrize(
    ("nvidia", "rocr", "cuda", "expected"),
    [
        (False, "3", "3", "0"),
        (False, "2,3", "2,3", "0,1"),
        (False, "2,3", "1", "1"),
        (False, "", "3", "3"),
        (True, "3", "3", "3"),
    ],
)
def test_a_task_finds_its_gpu_when_slurm_sets_both_variables(
    tmp_path, monkeypatch, nvidia, rocr, cuda, expected
):
    monkeypatch.setattr(gpus, "NVIDIA_DRIVER", tmp_path if nvidia else tmp_path / "absent")
    environment = {"ROCR_VISIBLE_DEVICES": rocr, "CUDA_VISIBLE_DEVICES": cuda}
    reconcile_visible_devices(environment)
    assert environment == {"ROCR_VISIBLE_DEVICES": rocr, "CUDA_VISIBLE_DEVICES": expected}


def test_only_two_workers_of_one_step_on_one_gpu_are_warned_of(caplog):
    step = {"SLURM_JOB_ID": str(os.getpid()), "SLURM_STEP_ID": "0"}
    caplog.set_level(logging.WARNING)
    with warn_if_shared("GPU-a", step), warn_if_shared("GPU-b", step):
        with warn_if_shared("GPU-a", step | {"SLURM_STEP_ID": "1"}):
            assert not caplog.text
        with warn_if_shared("GPU-a", step):
            assert "share the GPU GPU-a" in caplog.text
    caplog.clear()
    # A restarted worker, workers on the CPU, and two runs outside Slurm.
    for gpu, environment in (("GPU-a", {}), (None, step)):
        with warn_if_shared("GPU-a", step), warn_if_shared(gpu, environment):
            assert not caplog.text
