import json
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pyarrow.parquet as pq
import pytest

from batchgen.errors import Refusal
from batchgen.store import folder
from batchgen.store.resume import join_job
from command import SUPPORT, invoke
from fake_job import FakeJob


@pytest.mark.slow
def test_no_fault_loses_doubles_or_splices_a_sample():
    command = [sys.executable, SUPPORT / "chaos.py", "700"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    seen = json.loads(done.stdout)
    assert seen.pop("stall") > 50 and seen.pop("sample continued by another worker") > 50
    assert seen["faults"] >= 700 and seen["stale worker stopped"] > 5
    assert {"output deleted", "output moved", "output swapped for a copy"} <= seen.keys()
    assert "input rewritten" in seen and seen["job topped up"] > 0
    points = {"open .tmp", "sync .tmp", "os.link .parquet", "os.link journal", "os.remove .tmp"}
    assert points | {"open journal", "sync journal", "os.remove journal"} <= seen.keys()
    assert {"os.rename .parquet", "os.rename .done", "os.rename .tmp"} <= seen.keys()


@pytest.mark.parametrize("seed", [0, 1])
def test_of_two_workers_that_begin_a_job_at_once_the_first_wins(tmp_path, monkeypatch, seed):
    job = FakeJob(tmp_path, begin=False)
    rival = replace(job.manifest, rows_per_part=3, recipe=replace(job.manifest.recipe, seed=seed))

    def rival_gets_in_first(*arguments):
        monkeypatch.undo()
        join_job(job.folder, rival)

    monkeypatch.setattr(folder, "sync_folder", rival_gets_in_first)
    if seed:
        with pytest.raises(Refusal, match="--seed was 1 and is now 0"):
            join_job(job.folder, job.manifest)
    else:
        assert join_job(job.folder, job.manifest) == rival
    assert [path.name for path in job.folder.root.iterdir()] == [".batchgen"]


def test_a_stalled_worker_that_wakes_after_a_takeover_changes_nothing(tmp_path):
    job, written = FakeJob(tmp_path), []

    def stall(runner):
        if len(runner.plans) == 5 and not written:
            job.work(model=lambda key, tokens: 2)
            written.extend(job.samples())

    job.work(stall, model=lambda key, tokens: 1)
    assert job.samples() == written
    assert not list(job.folder.work.iterdir())


def test_verify_names_each_bad_part_and_its_advice_mends_them(tmp_path):
    job = FakeJob(tmp_path, rows=60, n=2)
    job.work()
    whole, part = job.samples(), job.folder.part
    assert "120 samples" in invoke("verify", job.folder.root).stdout

    part(0).unlink()
    part(1).write_bytes(part(1).read_bytes()[:-9])
    column = pq.read_metadata(part(2)).row_group(0).column(3)
    content = bytearray(part(2).read_bytes())
    content[column.dictionary_page_offset + column.total_compressed_size // 2] ^= 1
    part(2).write_bytes(content)
    shutil.copy(part(5), part(3))
    shutil.copy(part(5), part(6))

    lines = invoke("verify", job.folder.root, code=1).stdout.splitlines()
    assert [Path(line.split()[0]) for line in lines] == [part(n) for n in (0, 1, 2, 3, 6)]
    assert "(rows 0 to 9) is missing" in lines[0] and "Move it away" in lines[4]
    assert all("Delete it and run the job again" in line for line in lines[1:4])
    for number in (1, 2, 3, 6):
        part(number).unlink()
    job.work()
    invoke("verify", job.folder.root)
    assert job.samples() == whole
