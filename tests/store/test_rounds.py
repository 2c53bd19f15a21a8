"""`retry`, and jobs that grow."""

import shutil
from itertools import count

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from batchgen.store import rounds
from batchgen.store.manifest import require_manifest
from command import PROMPTS, ids, invoke, refused, run, status
from fake_job import FakeJob, after
from stalls import stalled_at


def texts(rows):
    return [(row["row_index"], row["sample_index"], row["completion"]) for row in rows]


def test_truncated_samples_continue_as_if_the_limit_had_been_higher(tiny, prompts, tmp_path):
    flags, out = ("--n=8", "--rows-per-part=2", "--logprobs", "--stop=a"), tmp_path / "out"
    whole = run(tiny, prompts, tmp_path / "whole", *flags, "--max-tokens=60")
    short = run(tiny, prompts, out, *flags)
    cut = sum(row["finish_reason"] == "length" for row in short)
    assert 0 < cut < len(short)
    assert (
        "above the job's limit of 24"
        in invoke("retry", out, "--truncated", "--max-tokens=24", code=2).stderr
    )
    assert f"reopened: {cut}." in invoke("retry", out, "--truncated", "--max-tokens=60").stdout
    assert pq.read_table(out).to_pylist() == short
    assert (status(out)["complete"], status(out)["samples_done"]) == (False, len(short) - cut)
    assert "reopened" in invoke("verify", out, code=1).stdout
    assert "unfinished" in invoke("retry", out, code=2).stderr

    rows = run(tiny, prompts, out, *flags)
    assert ids(rows) == ids(whole) and texts(rows) == texts(whole)
    for row, before, expected in zip(rows, short, whole, strict=True):
        assert row == before or before["finish_reason"] == "length"
        assert row["completion_logprobs"] == pytest.approx(
            expected["completion_logprobs"], abs=1e-4
        )
    assert run(tiny, prompts, out, *flags, "--max-tokens=60") == rows
    assert status(out)["completion_tokens"] == sum(map(len, ids(whole)))
    invoke("verify", out)


def test_without_token_ids_a_sample_continues_from_its_text(tiny, prompts, tmp_path):
    def completions(output, *flags):
        invoke(
            "run",
            "--model",
            tiny,
            "--input",
            prompts,
            "--output",
            output,
            "--dtype=float32",
            "--regex=[a-z ]{30}",
            *flags,
        )
        return pq.read_table(output)["completion"].to_pylist()

    assert {len(text) for text in completions(tmp_path / "a", "--max-tokens=9")} == {9}
    invoke("retry", tmp_path / "a", "--truncated", "--max-tokens=40")
    assert completions(tmp_path / "a", "--max-tokens=9") == completions(tmp_path / "b")


def failing_job(root):
    job = FakeJob(root)
    job.work(model=lambda key, tokens: -1 if tokens[7:9] == list(b"17") else 3)
    assert status(job.folder.root)["errors"] == 1
    return job


def test_only_the_errors_are_regenerated(tmp_path):
    job = failing_job(tmp_path)
    before, untouched = job.samples(), job.folder.part(0).stat()
    assert "reopened: 1." in invoke("retry", job.folder.root).stdout
    job.work(model=lambda key, tokens: 4)
    before[17] |= job.samples()[17]
    assert job.samples() == before and before[17]["completion_token_ids"] == [4] * 30
    assert job.folder.part(0).stat().st_ino == untouched.st_ino
    assert status(job.folder.root)["errors"] == 0
    assert "nothing was reopened" in invoke("retry", job.folder.root).stdout

    job.folder.part(1).unlink()
    job.work()
    invoke("verify", job.folder.root)


@pytest.mark.parametrize("stall_in", ["a step", "the part's write"])
def test_a_worker_that_wakes_in_a_later_round_changes_nothing(tmp_path, monkeypatch, stall_in):
    job, written = failing_job(tmp_path), []
    rounds.retry(job.folder, True, None)

    def stall(*arguments):
        if not written:
            written.append(None)
            job.work(model=lambda key, tokens: 5)
            rounds.retry(job.folder, False, 40)
            job.work(model=lambda key, tokens: 6)
            written[:] = job.samples()

    if stall_in == "a step":
        job.work(lambda runner: after(5)(runner) and stall(), model=lambda key, tokens: 4)
    else:
        monkeypatch.setattr(
            "batchgen.store.folder.sync", lambda file: file.tell() > 2000 and stall()
        )
        job.work(model=lambda key, tokens: 4)
    assert job.samples() == written and written[17]["completion_token_ids"] == [5] * 30 + [6] * 10


@pytest.mark.slow
def test_a_round_may_end_just_before_any_file_operation_of_a_worker(tmp_path):
    job = FakeJob(tmp_path, rows=2, rows_per_part=2, max_tokens=2)
    job.work(model=lambda key, tokens: -1)
    rounds.retry(job.folder, True, None)
    start, written = shutil.copytree(job.output.root, tmp_path / "start"), []

    def next_round():
        job.work(model=lambda key, tokens: 5)
        rounds.retry(job.folder, False, 3)
        job.work(model=lambda key, tokens: 6)
        written[:] = job.samples()

    for operation in count():
        shutil.rmtree(job.output.root)
        shutil.copytree(start, job.output.root)
        with stalled_at(operation, next_round) as happened:
            job.work(model=lambda key, tokens: 4)
        if not happened:
            break
        assert job.samples() == written and written[0]["completion_token_ids"][2] == 6
    assert operation > 30


def test_a_reopened_job_survives_a_copy_that_drops_empty_folders(tmp_path):
    job = failing_job(tmp_path)
    rounds.retry(job.folder, True, None)
    shutil.rmtree(require_manifest(job.folder).bind(job.folder).work)
    job.work()
    assert status(job.folder.root)["complete"] and status(job.folder.root)["errors"] == 0


def test_a_finished_job_grows_by_more_examples(tiny, prompts, tmp_path):
    flags, out = ("--n=2", "--rows-per-part=2"), tmp_path / "out"
    first = run(tiny, prompts, out, *flags, "--max-examples=3")
    assert "--max-examples was 3 and is now 2" in refused(
        tiny, prompts, out, *flags, "--max-examples=2"
    )
    assert run(tiny, prompts, out, *flags, "--max-examples=4")[:6] == first
    rows = run(tiny, prompts, out, *flags)
    assert rows[:6] == first and texts(rows) == texts(
        run(tiny, prompts, tmp_path / "whole", *flags)
    )
    assert status(out)["samples_done"] == 12
    invoke("verify", out)


def test_a_finished_job_grows_by_shards_at_the_end_only(tiny, prompts, tmp_path):
    source, out = tmp_path / "in", tmp_path / "out"
    source.mkdir()

    def shard(name, **columns):
        pq.write_table(pa.table(columns), source / f"{name}.parquet")

    shard("b", prompt=PROMPTS[:3])
    run(tiny, source, out, "--rows-per-part=2")
    shard("a", prompt=PROMPTS[3:])
    assert "input has changed" in refused(tiny, source, out)
    (source / "a.parquet").unlink()
    shard("c", prompt=PROMPTS[3:], extra=[1, 2, 3])
    assert "other columns: extra" in refused(tiny, source, out)
    shard("c", prompt=PROMPTS[3:])
    (out / "part-000000.parquet").rename(tmp_path / "aside")
    assert "only a finished job can grow" in refused(tiny, source, out)
    (tmp_path / "aside").rename(out / "part-000000.parquet")
    assert texts(run(tiny, source, out)) == texts(run(tiny, prompts, tmp_path / "whole"))
