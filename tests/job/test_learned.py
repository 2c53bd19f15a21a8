"""What one run of a job learns about drafts and their costs reaches the next."""

from dataclasses import replace

import numpy as np
import pytest

from batchgen.job.worker import Worker
from batchgen.runtime.builder import build_engine
from batchgen.runtime.learned import Learned
from batchgen.settings import SpeedSettings
from batchgen.store.folder import RoundFolder
from batchgen.store.identity import Identity
from checkpoints import BACKEND
from command import ids, invoke, run, run_arguments
from engines import complete, paged, random_prompts, tokens_of, with_draft_models
from random_models import random_model

SPEED = SpeedSettings(max_num_seqs=4, ngram_table_bytes=2**14)
PROMPTS = random_prompts(5, 30, 1100)


@pytest.fixture
def folder(tmp_path):
    folder = RoundFolder(tmp_path, Identity.new())
    folder.scratch.mkdir(parents=True)
    return folder


def started(folder, speed=SPEED):
    """An engine with n-grams, a draft model and self-drafting."""
    module = random_model(max_position_embeddings=2048, num_hidden_layers=1)
    engine = build_engine(with_draft_models(paged(module), paged(module)), speed, 1200)
    learned = Learned(folder, engine, BACKEND, speed)
    learned.recall()
    return engine, learned


def is_cold(engine):
    return not any(buffer.any() for name, buffer in engine.runner.learned().items() if "tr" in name)


def test_the_next_engine_has_the_prices_the_tallies_and_the_table(folder):
    first, learned = started(folder)
    assert is_cold(first)
    expected = tokens_of(complete(first, PROMPTS, 30, temperature=0))
    learned.save()
    second, _ = started(folder, replace(SPEED, device="cpu"))

    assert not is_cold(second)
    for name, buffer in first.runner.learned().items():
        assert buffer.equal(second.runner.learned()[name]), name
    before, after = first.budget.learned(), second.budget.learned()
    assert before.keys() == {"costs", "depth of 1", "sparsity of 2"}
    for name, values in before.items():
        np.testing.assert_array_equal(after[name], values)
    assert tokens_of(complete(second, PROMPTS, 30, temperature=0)) == expected


def test_other_settings_and_a_damaged_file_start_cold(folder):
    engine, learned = started(folder)
    complete(engine, PROMPTS[:2], 30)
    learned.save()
    assert is_cold(started(folder, replace(SPEED, max_num_seqs=3))[0])

    (path,) = folder.scratch.iterdir()
    saved, (engine, learned) = path.read_bytes(), started(folder)
    table = engine.runner.learned()["table of 0 ngram"]
    right, random = table.clone(), np.random.default_rng(0)
    for place in random.integers(len(saved), size=150):
        flipped = saved[:place] + bytes([saved[place] ^ 1 << place % 8]) + saved[place + 1 :]
        for damaged in (saved[:place], flipped):
            table.zero_()
            path.write_bytes(damaged)
            learned.recall()
            assert not table.any() or table.equal(right)


def test_a_round_that_has_ended_is_not_written_to(folder):
    _, learned = started(folder)
    folder.scratch.rmdir()
    learned.save()
    assert not folder.scratch.exists()


def test_a_stopped_job_keeps_it_until_it_is_complete(tiny, prompts, tmp_path, monkeypatch):
    output, step = tmp_path / "out", Worker._step

    def stopping(worker):
        if worker._engine.counts.tokens > 20:
            worker._context = replace(worker._context, should_stop=lambda: True)
        return step(worker)

    with monkeypatch.context() as patch:
        patch.setattr(Worker, "_step", stopping)
        invoke(*run_arguments(tiny, prompts, output), code=75)
    assert [path.name for path in output.rglob("learned*")] == ["learned.npz"]
    assert "the last run learned" in invoke(*run_arguments(tiny, prompts, output)).stderr
    assert not list(output.rglob("learned*"))
    assert ids(run(tiny, prompts, output)) == ids(run(tiny, prompts, tmp_path / "undisturbed"))
