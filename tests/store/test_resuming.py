"""Kills, signals, full disks and changed settings, through the real command."""

import errno
import json
import os
import random
import shutil
import signal
import subprocess

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from batchgen.store.folder import OutputFolder
from batchgen.store.journal import replay
from batchgen.store.manifest import read_manifest
from command import (
    PROMPTS,
    SUPPORT,
    ids,
    invoke,
    refused,
    run,
    run_arguments,
    spawn,
    status,
    wait_for,
)
from engines import greedy
from families import save_family
from random_models import byte_tokenizer, random_model, save_model

LONG = ("--n=40", "--max-tokens=150", "--ignore-eos", "--temperature=0.8", "--rows-per-part=4")


@pytest.fixture(scope="module")
def undisturbed(tiny, prompts, tmp_path_factory):
    return ids(run(tiny, prompts, tmp_path_factory.mktemp("whole"), *LONG, "--speculate=off"))


def saved_samples(output):
    manifest = read_manifest(folder := OutputFolder(output))
    return list(replay(manifest.bind(folder), 0, [0]).values()) if manifest else []


def spawn_held(*arguments, **options):
    path = os.pathsep.join(filter(None, [str(SUPPORT / "held"), os.environ.get("PYTHONPATH")]))
    return spawn(*arguments, env=os.environ | {"PYTHONPATH": path}, **options)


def kill_after_a_save(model, source, output, *flags):
    with spawn_held(*run_arguments(model, source, output, *flags)) as process:
        try:
            wait_for(lambda: any(not s.finish_reason for s in saved_samples(output)), process)
        finally:
            process.kill()
    wait_for(lambda: status(output)["live_workers"] == 0)


@pytest.mark.slow
def test_a_killed_run_resumes_to_the_same_tokens(tiny, prompts, undisturbed, tmp_path):
    kill_after_a_save(tiny, prompts, tmp_path, *LONG, "--max-num-seqs=2")
    saved = saved_samples(tmp_path)
    assert any(sample.finish_reason is None for sample in saved)
    assert not status(tmp_path)["complete"]

    log = invoke(*run_arguments(tiny, prompts, tmp_path, *LONG, "--draft-model", tiny)).stderr
    assert ids(pq.read_table(tmp_path).to_pylist()) == undisturbed
    assert f"This run: {240 * 150 - sum(len(s.tokens) for s in saved):,} tokens" in log


@pytest.mark.slow
def test_three_workers_killed_at_random_give_the_same_tokens(tiny, prompts, undisturbed, tmp_path):
    arguments = run_arguments(
        tiny, prompts, tmp_path, *LONG, "--rows-per-part=1", "--max-num-seqs=8"
    )
    rng, environment = random.Random(0), os.environ | {"OMP_NUM_THREADS": "1"}
    workers = [spawn(*arguments, env=environment) for _ in range(3)]
    try:
        for done in sorted(rng.sample(range(1, 120), 4)):
            wait_for(lambda: OutputFolder(tmp_path).state.exists())
            wait_for(lambda done=done: status(tmp_path)["samples_done"] >= done)
            victim = workers.pop(rng.randrange(3))
            victim.kill()
            assert victim.wait() == -signal.SIGKILL
            workers.append(spawn(*arguments, env=environment))
        assert [worker.wait() for worker in workers] == [0, 0, 0]
    finally:
        for worker in workers:
            worker.kill()
    assert ids(pq.read_table(tmp_path).to_pylist()) == undisturbed
    invoke("verify", tmp_path)


@pytest.mark.slow
def test_a_signal_saves_and_exits_75(tiny, prompts, undisturbed, tmp_path):
    arguments = run_arguments(tiny, prompts, tmp_path, *LONG, "--max-num-seqs=2")
    with spawn_held(*arguments, stdout=subprocess.PIPE) as process:
        wait_for(lambda: list(tmp_path.glob(".batchgen/workers/[!.]*")), process)
        process.send_signal(signal.SIGTERM)
        process.send_signal(signal.SIGTERM)
        assert b"Stopped with" in process.communicate()[0]
    assert process.returncode == 75
    assert saved_samples(tmp_path)
    assert ids(run(tiny, prompts, tmp_path, *LONG)) == undisturbed


@pytest.mark.parametrize("writes", range(1, 8))
def test_a_full_disk_exits_1_and_the_job_resumes_whole(
    tiny, prompts, tmp_path, monkeypatch, writes
):
    flags, left = ("--rows-per-part=3", "--max-num-seqs=2"), iter(range(writes))

    def half_a_write(file):
        file.flush()
        if next(left, None) is None:
            file.truncate(file.tell() - 20)
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        patch.setattr("batchgen.job.worker.SAVE_SECONDS", 1000 if writes < 4 else 0)
        patch.setattr("batchgen.store.folder.sync", half_a_write)
        patch.setattr("batchgen.store.journal.sync", half_a_write)
        assert "No space left on device" in refused(tiny, prompts, tmp_path / "a", *flags, code=1)
    resumed = run(tiny, prompts, tmp_path / "a", *flags)
    assert ids(resumed) == ids(run(tiny, prompts, tmp_path / "b", *flags))


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--temperature=0.5", "--temperature was 1.0 and is now 0.5"),
        ("--max-tokens=9", "--max-tokens was 24 and is now 9"),
        ("--stop=x", '--stop was not set and is now ["x"]'),
        ("--max-model-len=200", "--max-model-len was 256 and is now 200"),
        ("--no-chat-template", "the chat template was in use and is now off"),
    ],
)
def test_other_text_settings_are_refused_with_the_difference(
    tiny, prompts, tmp_path, flag, message
):
    run(tiny, prompts, tmp_path)
    assert message in refused(tiny, prompts, tmp_path, flag)


def test_other_weights_or_another_input_are_refused(tiny, prompts, tmp_path):
    run(tiny, prompts, tmp_path / "out")
    other = save_model(tmp_path / "model", random_model(seed=1))
    assert "other weights" in refused(other, prompts, tmp_path / "out")
    edited = tmp_path / "prompts.parquet"
    changed = [prompt.replace("rivers", "livers") for prompt in PROMPTS]
    pq.write_table(pa.table({"id": range(6), "prompt": changed}), edited)
    assert "other content" in refused(tiny, edited, tmp_path / "out")
    run(tiny, prompts, tmp_path / "two", "--input", edited)
    assert "had 2 files and now has 1" in refused(tiny, prompts, tmp_path / "two")


def test_moving_the_input_the_model_and_the_output_is_no_change(tiny, prompts, tmp_path):
    first = run(tiny, prompts, tmp_path / "out", "--rows-per-part=2")
    (tmp_path / "out/part-000001.parquet").unlink()
    model = shutil.copytree(tiny, tmp_path / "model", copy_function=shutil.copy)
    source = shutil.copy(prompts, tmp_path / "renamed.parquet")
    moved = (tmp_path / "out").rename(tmp_path / "moved")
    assert ids(run(model, source, moved, "--max-num-seqs=1", "--speculate=off")) == ids(first)


def test_a_complete_job_loads_no_weights_again(tiny, prompts, tmp_path):
    run(tiny, prompts, tmp_path)
    again = invoke(*run_arguments(tiny, prompts, tmp_path))
    assert "Loading" not in again.stderr and "Complete" in again.stdout


def test_a_later_format_is_refused(tiny, prompts, tmp_path):
    run(tiny, prompts, tmp_path)
    path = OutputFolder(tmp_path).manifest
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format": 99}))
    assert "later batchgen" in refused(tiny, prompts, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    ["gemma4 with experts", "qwen3_5_moe", "glm4_moe"]
    + [pytest.param(n, marks=pytest.mark.exhaustive) for n in ("gemma4", "qwen3_5", "qwen3_next")],
)
def test_each_family_resumes_after_a_kill_to_transformers_tokens(name, prompts, tmp_path):
    (folder, module), output = save_family(tmp_path / "model", name), tmp_path / "out"
    flags = (
        "--n=40",
        "--max-tokens=60",
        "--temperature=0",
        "--rows-per-part=6",
        "--no-chat-template",
    )
    kill_after_a_save(folder, prompts, output, *flags, "--max-num-seqs=3")
    assert any(sample.finish_reason is None and sample.tokens for sample in saved_samples(output))
    expected = [greedy(module, byte_tokenizer().encode(prompt), 60) for prompt in PROMPTS]
    found = ids(run(folder, prompts, output, *flags))
    assert found == [tokens for tokens in expected for _ in range(40)]
