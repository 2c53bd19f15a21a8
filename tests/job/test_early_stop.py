import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from batchgen.job.early_stop import MostlyFailing
from command import invoke, refused, run_arguments, status
from fake_job import FakeJob

FLAGS = ("--max-tokens=1", "--no-chat-template", "--ignore-eos", "--rows-per-part=300")


def write(path, prompts):
    pq.write_table(pa.table({"prompt": prompts}), path)
    return path


def test_mostly_errors_stop_the_job_until_the_threshold_is_raised(tiny, tmp_path):
    source = write(tmp_path / "in.parquet", ["a", None, " ", None] * 1500)
    out = tmp_path / "out"
    for _ in range(2):
        message = refused(tiny, source, out, *FLAGS, code=1)
        assert "of the first 1,000 samples are errors, such as: the prompt is null" in message
        assert not status(out)["complete"]
    invoke(*run_arguments(tiny, source, out, *FLAGS, "--max-error-share=0.8"))
    assert status(out)["error_share"] == 0.75


def test_truncated_samples_stop_the_job_only_on_request(tiny, tmp_path):
    source = write(tmp_path / "in.parquet", ["a"] * 4000)
    message = refused(tiny, source, tmp_path / "a", *FLAGS, "--max-truncated-share=0.3", code=1)
    assert "cut at the length limit" in message and not status(tmp_path / "a")["complete"]
    invoke(*run_arguments(tiny, source, tmp_path / "a", *FLAGS))
    assert status(tmp_path / "a")["truncated_share"] == 1


@pytest.mark.parametrize("rows_per_part", [70, 3000])
def test_exactly_the_first_thousand_samples_count(tmp_path, rows_per_part):
    options = {"rows_per_part": rows_per_part, "max_tokens": 1}
    half = FakeJob(tmp_path / "half", prompts=["a"] * 500 + [None] * 2500, **options)
    half.work()
    assert half.manifest.is_complete(half.folder)
    more = FakeJob(tmp_path / "more", prompts=["a"] * 499 + [None] * 501 + ["a"] * 2000, **options)
    with pytest.raises(MostlyFailing, match="501 of the first"):
        more.work()


def test_a_worker_elsewhere_in_the_input_stops_too(tmp_path, monkeypatch):
    job = FakeJob(tmp_path, prompts=[None] * 1000 + ["a"] * 3000, rows_per_part=500)
    with pytest.raises(MostlyFailing):
        job.work()
    monkeypatch.setattr("batchgen.job.worker.SAVE_SECONDS", 0)
    with pytest.raises(MostlyFailing):
        job.work(index=1, workers=2)
    assert job.folder.parts() == {0, 1}
