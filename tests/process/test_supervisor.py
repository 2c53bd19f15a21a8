"""The parent process: crashes, hangs, signals and several GPUs."""

import os
import shutil
import signal
import subprocess
import sys

import psutil
import pyarrow.parquet as pq
import pytest

from batchgen.store.journal import replay
from command import SUPPORT, invoke, status, wait_for
from fake_job import FakeJob

pytestmark = pytest.mark.slow


@pytest.fixture
def start():
    started = []

    def start(job, *flags, **environment):
        command = [sys.executable, SUPPORT / "fake_command.py", "run", *flags]
        command += ["--input", job.paths[0], "--output", job.folder.root]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        env = os.environ | environment
        started.append(subprocess.Popen(command, env=env, start_new_session=True, **pipes))
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.communicate()


def finish(process, code=0):
    log = process.communicate(timeout=300)[0]
    assert process.returncode == code, log
    return log


def errors(job):
    column = pq.read_table(job.folder.root)["error"].to_pylist()
    return {row: error for row, error in enumerate(column) if error}


def live_workers(job, count=1):
    return status(job.folder.root)["live_workers"] == count and job.folder.attempts()


@pytest.mark.parametrize(
    ("prompt", "row", "cause"),
    [
        ("fault", 0, "Bus error"),
        ("raise", 11, "illegal memory access"),
        ("hang", 19, "over 1 s"),
        ("untokenizable", 2, "in the tokenizer"),
    ],
)
def test_a_row_that_brings_down_every_engine_becomes_an_error(start, tmp_path, prompt, row, cause):
    prompts = [prompt if number == row else f"row {number}" for number in range(20)]
    job = FakeJob(tmp_path, prompts=prompts, rows_per_part=7, max_tokens=6)
    finish(start(job, "--step-timeout=1"))
    assert list(errors(job)) == [row]
    assert "2 times on its own" in errors(job)[row] and cause in errors(job)[row]
    assert not list(job.folder.work.iterdir())


def test_several_workers_get_past_several_such_rows(start, tmp_path):
    prompts = ["fault" if number in (3, 4, 17) else f"row {number}" for number in range(24)]
    job = FakeJob(tmp_path, prompts=prompts, rows_per_part=6, max_tokens=4, n=2)
    for process in [start(job), start(job)]:
        finish(process)
    assert list(errors(job)) == [6, 7, 8, 9, 34, 35]


def test_such_a_row_fails_even_when_no_other_row_is_left(start, tmp_path):
    job = FakeJob(tmp_path, prompts=["fine", "fault"], rows_per_part=1)
    job.work()
    job.folder.part(1).unlink()
    finish(start(job))
    assert list(errors(job)) == [1]


def test_a_row_that_never_ends_tokenizing_is_watched_in_the_canary_too(start, tmp_path):
    job = FakeJob(tmp_path, prompts=["endless"] * 30)
    assert "5 times in a row" in finish(start(job, "--step-timeout=0.3"), code=1)


def test_a_suspended_run_stops_if_another_job_has_taken_its_folder(start, tmp_path):
    job = FakeJob(tmp_path / "a", max_tokens=200)
    process = start(job, FAKE_DELAY="0.01")
    wait_for(lambda: live_workers(job), process)
    os.killpg(process.pid, signal.SIGSTOP)
    shutil.rmtree(job.output.root)
    other = FakeJob(tmp_path / "a", max_tokens=3)
    other.work()
    before = other.samples()
    os.killpg(process.pid, signal.SIGCONT)
    log = finish(process, code=1)
    assert "no longer holds the job" in log and "Complete" not in log and "Traceback" not in log
    assert other.samples() == before


def test_an_engine_that_completes_nothing_gives_up_and_blames_no_row(start, tmp_path):
    job = FakeJob(tmp_path)
    log = finish(start(job, FAKE_BROKEN="always"), code=1)
    assert log.count("Error: ") == 1 and "5 times in a row" in log
    assert not list(job.folder.work.glob("*.crash"))
    finish(start(job))
    assert errors(job) == {}


def test_an_engine_that_fails_on_every_long_sample_fails_no_row(start, tmp_path):
    job = FakeJob(tmp_path, max_tokens=40)
    assert "5 times in a row" in finish(start(job, FAKE_BROKEN="when long"), code=1)
    finish(start(job))
    assert errors(job) == {}


def test_an_engine_stuck_in_loading_does_not_outlive_the_job(start, tmp_path):
    job = FakeJob(tmp_path)
    stuck = start(job, FAKE_BROKEN="stuck")
    finish(start(job, FAKE_DELAY="0.002"))
    assert "Complete" in finish(stuck)


def test_a_crash_while_loading_is_not_retried(start, tmp_path):
    log = finish(start(FakeJob(tmp_path), FAKE_BROKEN="loading"), code=1)
    assert "crashed while starting: MemoryError: no room" in log and "Restarting" not in log


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGUSR1])
@pytest.mark.parametrize("send", [os.kill, os.killpg], ids=["parent", "group"])
def test_a_signal_saves_half_finished_samples_and_exits_75(start, tmp_path, number, send):
    job = FakeJob(tmp_path, max_tokens=200)
    process = start(job, FAKE_DELAY="0.02")
    wait_for(lambda: live_workers(job), process)
    send(process.pid, number)
    send(process.pid, number)
    assert "Traceback" not in finish(process, code=75)
    saved = replay(job.folder, 0, [0]).values()
    assert any(sample.tokens and not sample.finish_reason for sample in saved)


def test_a_signal_ends_a_run_whose_step_hangs(start, tmp_path):
    job = FakeJob(tmp_path, prompts=["hang"])
    process = start(job)
    wait_for(job.folder.attempts, process)
    process.terminate()
    finish(process, code=75)
    assert not list(job.folder.work.glob("*.crash"))


def test_being_killed_never_counts_against_a_row(start, tmp_path):
    job = FakeJob(tmp_path, rows=400, max_tokens=3)
    for round_number in range(3):
        process = start(job, FAKE_DELAY="0.01")
        wait_for(lambda done=2 * round_number: len(job.folder.parts()) > done and live_workers(job))
        (engine,) = psutil.Process(process.pid).children()
        if round_number:
            engine.kill()
        process.kill()
        finish(process, code=-signal.SIGKILL)
    assert not list(job.folder.work.glob("*.crash"))
    finish(start(job))
    assert errors(job) == {}


def test_one_run_uses_every_gpu_and_status_lists_the_workers(start, tmp_path):
    job, gate = FakeJob(tmp_path, rows=200), tmp_path / "gate"
    process = start(job, FAKE_GPUS="4", FAKE_DELAY="0.05", FAKE_GATE=str(gate))
    wait_for(lambda: live_workers(job, 4) and status(job.folder.root)["seconds_left"], process)
    state, text = status(job.folder.root), invoke("status", job.folder.root).stdout
    assert sorted(worker["device"] for worker in state["workers"]) == [
        f"cuda:{i}" for i in range(4)
    ]
    assert "Live workers: 4" in text and " left" in text and "cuda:3" in text
    gate.touch()
    assert "Complete: 200 of 200" in finish(process)
    invoke("verify", job.folder.root)
