"""No sample is spliced from two prompts, even if an upgrade changes how a row is tokenized."""

from fake_job import ByteTokenizer, FakeJob, after


def test_a_sample_whose_prompt_has_changed_starts_again(tmp_path, monkeypatch):
    """The new prompts have the old lengths, and their samples are saved and resumed in turn."""
    options = {"rows": 4, "rows_per_part": 4, "max_tokens": 30}
    going_on = {"model": lambda key, tokens: 10 + (key + sum(tokens)) % 80}
    job, before, fresh = (FakeJob(tmp_path / name, **options) for name in ("a", "b", "c"))
    before.work(**going_on)
    job.work(after(6), **going_on)

    monkeypatch.setattr(ByteTokenizer, "encode", lambda _, text, **__: list(text.upper().encode()))
    job.work(after(12), **going_on)
    assert not job.folder.parts()
    job.work(**going_on)
    fresh.work(**going_on)
    assert job.samples() == fresh.samples() != before.samples()
