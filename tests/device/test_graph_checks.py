"""Graphs that go wrong after their capture, on one rank and on two."""

import os
from dataclasses import replace
from itertools import count

import pytest
import torch

from batchgen.device import graphs as graphs_module
from batchgen.device.graphs import EARLY_CHECKS, Graphs
from batchgen.distributed.follower import start_ranks
from batchgen.runtime.builder import Models
from batchgen.settings import SpeedSettings
from batchgen_kernels.cpu import CPU_KERNELS
from checkpoints import load
from command import SUPPORT
from engines import (
    complete,
    engine_on,
    paged,
    random_prompts,
    real_engine,
    real_runner,
    slightly_different,
    tokens_of,
    with_draft_models,
)
from faulty_graphs import RECHECK, FaultyRecorder
from random_models import random_model, save_model

# Past the pages and the columns of tokens that the warm-up touches.
PROMPTS = random_prompts(70, 66, 3)
SPEED = {"overlap": True, "max_num_seqs": 3, "max_num_batched_tokens": 16}
DRAFTS = {"num_speculative_tokens": 2}
FIRST_LIVE_CHECK = RECHECK + EARLY_CHECKS[0]
EARLIER_SAMPLES = "earlier samples"
# Where a fault is: in a phase that only rank 0 runs, or in one that has collectives.
OWN_PHASE, RANK_0, RANK_1 = {"graph": 1}, {"collectives": True}, {"collectives": True, "rank": 1}


def texts(engine):
    return tokens_of(complete(engine, PROMPTS, 24, temperature=0.8))


def run_on(models, recorder, **speed):
    runner = real_runner(models, recorder=recorder, **SPEED | speed)
    engine = engine_on(runner)
    return texts(engine), runner.ctx.graphs, engine.counts


@pytest.fixture(scope="module")
def module():
    return random_model()


@pytest.fixture(scope="module")
def expected(module):
    return texts(real_engine(module, speculate="off"))


@pytest.fixture(scope="module")
def models(module):
    return with_draft_models(paged(module), paged(slightly_different(module)))


def test_checking_every_replay_changes_nothing(models, expected, monkeypatch, caplog):
    _, _, eager_counts = run_on(models, None, **DRAFTS)
    monkeypatch.setattr(graphs_module, "CHECK_PERIOD", 1)
    found, graphs, counts = run_on(models, FaultyRecorder(), **DRAFTS)
    assert found == expected and len(graphs) and not caplog.text
    assert counts == eager_counts and 0 < counts.accepted < counts.drafts


def test_a_graph_that_later_captures_damage_is_found_before_the_job(models, expected, caplog):
    recorder = FaultyRecorder("later captures")
    runner = real_runner(models, recorder=recorder, **SPEED, **DRAFTS)
    assert len(runner.ctx.graphs) == 0 and "after later captures" in caplog.text
    assert texts(engine_on(runner)) == expected and EARLIER_SAMPLES not in caplog.text


def test_every_graph_is_replayed_again_after_the_last_capture(models):
    events = []

    def record(function):
        events.append("capture")
        return lambda: (events.append(function), function())

    runner = real_runner(models, recorder=record, **SPEED | {"max_num_batched_tokens": 40})
    # The first of these replays belongs to the last capture.
    later = events[len(events) - events[::-1].index("capture") + 1 :]
    assert len(set(later)) == events.count("capture") == len(runner.ctx.graphs) > 3


def test_whichever_graph_goes_wrong_in_a_job_the_eager_result_is_kept(module, expected, caplog):
    models, noticed = Models(paged(module)), 0
    for graph in count():
        caplog.clear()
        recorder = FaultyRecorder(FIRST_LIVE_CHECK, graph)
        found, graphs, _ = run_on(models, recorder, **DRAFTS)
        if graph == len(recorder.tapes):
            break
        assert found == expected and len(graphs) == 0
        assert caplog.text.count("without graphs") == 1 and EARLIER_SAMPLES in caplog.text
        noticed += 1
    assert noticed >= 2 and not caplog.text


@pytest.mark.parametrize(("margin", "alarm"), [(graphs_module.NOISE_MARGIN, False), (0, True)])
def test_a_kernel_that_is_not_repeatable_raises_no_alarm(module, margin, alarm, monkeypatch):
    monkeypatch.setattr(graphs_module, "NOISE_MARGIN", margin)
    spread, generator = [0.0], torch.Generator().manual_seed(0)

    def noisy_silu_mul(gate_up):
        output = CPU_KERNELS.silu_mul(gate_up)
        return output * (1 + spread[0] * torch.randn(output.shape, generator=generator))

    models = Models(paged(module, replace(CPU_KERNELS, silu_mul=noisy_silu_mul)))
    runner = real_runner(models, recorder=lambda function: function, **SPEED)
    spread[0] = 0.05
    texts(engine_on(runner))
    assert (runner.ctx.graphs.failure is not None) == alarm


class Tally:
    """A phase that is not idempotent, and its graph."""

    def __init__(self):
        self.total, self.eager_runs, self.votes = torch.zeros(1, dtype=torch.int32), 0, 0
        self.graphs = Graphs([self.total], lambda function: lambda: self.total.add_(1))
        self.graphs.capturing = True
        self.run(1)
        self.graphs.capturing = False

    def add(self):
        self.eager_runs += 1
        self.total += 1

    def agree(self, holds):
        self.votes += 1
        return holds

    def run(self, times):
        for _ in range(times):
            self.graphs.run(self.add, agree=self.agree)


def test_checks_go_on_through_a_job_and_are_under_one_replay_in_a_thousand():
    tally = Tally()
    tally.run(1000)
    tally.eager_runs = tally.votes = 0
    tally.run(20_000)
    assert int(tally.total) == 21_001 and 3 <= tally.eager_runs < 20
    # A vote makes the host wait, so only a check may have one.
    assert tally.votes == 2 * tally.eager_runs


def test_a_check_that_lacks_memory_is_left_out(monkeypatch, caplog):
    def no_memory(tensors):
        raise torch.OutOfMemoryError("Tried to allocate 2 GiB.")

    tally = Tally()
    monkeypatch.setattr(graphs_module, "Snapshot", no_memory)
    tally.run(100)
    assert int(tally.total) == 101 and len(tally.graphs) == 1 and "left out" in caplog.text


@pytest.mark.slow
class TestTwoRanks:
    """This process is rank 0. The draft model's three heads can't be shared, so it has it alone."""

    @pytest.fixture(scope="class")
    @classmethod
    def models(cls, module, tmp_path_factory):
        speed = SpeedSettings(device="cpu", dtype="float32", tensor_parallel_size=2)
        odd = random_model(num_attention_heads=3, num_key_value_heads=1, hidden_size=48)
        target, drafter = (save_model(tmp_path_factory.mktemp("model"), m) for m in (module, odd))
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("PYTHONPATH", str(SUPPORT), prepend=os.pathsep)
            with start_ranks(speed, on_loss=print) as backend:
                yield load(target, backend, drafter)

    @staticmethod
    def replays(folder):
        files = (folder / f"rank-{rank}" for rank in range(2))
        return [file.read_text().splitlines() if file.exists() else [] for file in files]

    def test_right_graphs_pass_all_checks(self, models, expected, tmp_path):
        found, graphs, _ = run_on(models, FaultyRecorder(log=tmp_path), **DRAFTS)
        ours, theirs = self.replays(tmp_path)
        assert found == expected and graphs.failure is None
        assert ours == theirs and len(ours) > 2 * FIRST_LIVE_CHECK

    @pytest.mark.parametrize(
        ("fault", "where"),
        [
            pytest.param(RuntimeError("not permitted"), OWN_PHASE, id="own phase's capture"),
            pytest.param(RECHECK, OWN_PHASE, id="own phase's recheck"),
            pytest.param(FIRST_LIVE_CHECK, OWN_PHASE, id="own phase in the job"),
            pytest.param(torch.OutOfMemoryError("2 GiB"), RANK_0, id="rank 0's memory"),
            pytest.param(torch.OutOfMemoryError("2 GiB"), RANK_1, id="rank 1's memory"),
            pytest.param(1, RANK_1, id="rank 1's first replay"),
            pytest.param(RECHECK, RANK_1, id="rank 1's recheck"),
            pytest.param(FIRST_LIVE_CHECK, RANK_1, id="rank 1 in the job"),
        ],
    )
    def test_after_any_fault_no_rank_replays(self, models, expected, fault, where, tmp_path):
        recorder = FaultyRecorder(fault, log=tmp_path, **where)
        found, graphs, _ = run_on(models, recorder, speculate="draft", **DRAFTS)
        ours, theirs = self.replays(tmp_path)
        assert found == expected and len(graphs) == 0 and ours == theirs
        assert (EARLIER_SAMPLES in graphs.failure) == (fault == FIRST_LIVE_CHECK)
