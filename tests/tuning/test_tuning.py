"""Self-tuning, with clocks that the tests control."""

import json
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import count
from pathlib import Path

import pytest
import torch

from batchgen.engine.capacity import Capacity
from batchgen.tuning import startup, tunable_op
from batchgen.tuning.cache import TuningCache
from batchgen.tuning.search import Clock, Trial, Tuner
from batchgen_kernels import REFERENCE
from batchgen_kernels.checks import Checks
from batchgen_kernels.launch_table import LaunchTable
from command import ids, invoke, run, wait_for
from engines import paged
from families import save_family
from random_models import random_model, save_model

PLATFORM = {"gpu": "MI300X", "triton": "3.6"}
SPEEDS = {"default": 3.0, "broken": 0.5, "wrong": 1.0, "best": 2.0, "slow": 9.0}
COMPILE_SECONDS = 10


class Worker:
    """Each of its kernels takes COMPILE_SECONDS to compile a candidate."""

    def __init__(self, folder, kernels=("attention",), platform=PLATFORM):
        self.table, self.cache = LaunchTable(), TuningCache(folder, platform)
        self.kernels, self.time, self.compiled, self.timed = kernels, 0.0, set(), []

    def launch(self, kernel):
        config = self.table.pick(f"{kernel}, 128 wide", list(SPEEDS))
        if (kernel, config) not in self.compiled:
            self.compiled.add((kernel, config))
            self.time += COMPILE_SECONDS
        if config == "broken":
            raise RuntimeError("out of resource: shared memory\nmore detail")
        return config

    def check(self, kernel):
        assert self.launch(kernel) != "wrong", "it differs from its reference"

    def measure(self, launch):
        self.timed.append(launch())
        return SPEEDS[self.timed[-1]]

    def sleep(self, seconds):
        self.time += seconds

    def tune(self, seconds=1000, again=False):
        trials = [
            Trial(k, k, lambda k=k: lambda: self.launch(k), lambda k=k: self.check(k))
            for k in self.kernels
        ]
        clock = Clock(self.measure, lambda: self.time, self.sleep)
        self.outcomes = Tuner(self.table, self.cache, clock, seconds).tune(trials, again)
        return [self.table.pick(f"{kernel}, 128 wide", list(SPEEDS)) for kernel in self.kernels]


def test_the_fastest_candidate_that_compiles_and_is_right_is_chosen(tmp_path):
    worker = Worker(tmp_path)
    assert worker.tune() == ["best"] and worker.timed == ["default", "best", "slow"]
    summary = str(worker.outcomes["attention"])
    assert "1.50 times the default's" in summary and "out of resource" in summary
    assert "'wrong': AssertionError" in summary


@pytest.mark.parametrize("seconds", [15, 35, 45, 75, 95])
def test_tuning_keeps_to_its_time_and_uses_most_of_it(tmp_path, seconds):
    worker = Worker(tmp_path, ("attention", "matmul", "sampler"))
    chosen = worker.tune(seconds)
    assert seconds - COMPILE_SECONDS <= worker.time <= seconds
    # "best" is each kernel's fourth of five compilations.
    assert chosen == ["best" if seconds > done else "default" for done in (40, 90, 140)]


def test_a_later_job_repeats_nothing_and_one_with_more_time_goes_on(tmp_path):
    first, later, patient, thorough = (Worker(tmp_path, ("attention", "matmul")) for _ in range(4))
    assert first.tune(55) == later.tune(55) == ["best", "default"] and later.time == 0
    assert patient.tune(500) == ["best", "best"]
    assert {kernel for kernel, _ in patient.compiled} == {"matmul"}
    assert thorough.tune(again=True) == ["best", "best"] and len(thorough.timed) == 6


def test_another_gpu_or_version_is_tuned_for_itself(tmp_path):
    Worker(tmp_path).tune()
    other = Worker(tmp_path, platform=PLATFORM | {"triton": "3.9"})
    assert other.tune() == ["best"] and other.timed


def test_four_workers_that_start_together_tune_once(tmp_path):
    start, waiting = threading.Barrier(4), set()

    class Together(Worker):
        def measure(self, launch):
            wait_for(lambda: len(waiting) == 3, seconds=20)
            return super().measure(launch)

        def sleep(self, seconds):
            waiting.add(self)
            threading.Event().wait(0.005)

        def tune(self):
            start.wait()
            return super().tune()

    workers = [Together(tmp_path) for _ in range(4)]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(Together.tune, workers)) == [["best"]] * 4
    assert sorted(len(worker.compiled) for worker in workers) == [0, 0, 0, 5]


def test_a_dead_worker_s_claim_costs_at_most_the_allowance_and_is_then_taken_over(tmp_path):
    worker, later = Worker(tmp_path), Worker(tmp_path)
    worker.cache.claim(["attention"]).take()
    assert worker.tune(60) == ["default"] and worker.time == 60 and not worker.timed
    os.utime(next(tmp_path.rglob("*.claim")), (0, 0))
    assert later.tune(60) == ["best"] and not list(tmp_path.rglob("*.claim"))


@pytest.mark.parametrize("is_fault", [True, False])
def test_a_candidate_that_ended_its_process_is_dropped_unless_a_signal_did(tmp_path, is_fault):
    class Dying(Worker):
        def check(self, kernel):
            if self.launch(kernel) == "best":
                if is_fault:
                    self.cache.write = lambda *_: None
                raise KeyboardInterrupt
            super().check(kernel)

    with pytest.raises(KeyboardInterrupt):
        Dying(tmp_path).tune()
    assert Worker(tmp_path).tune() == ["default" if is_fault else "best"]


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"",
        lambda data: data[: len(data) // 2],
        lambda data: b"\xff\x00" * 50,
        lambda data: b"[1]",
        lambda data: data.replace(b"9.0", b"0.1"),
    ],
)
def test_a_damaged_cache_is_ignored_and_mended(tmp_path, damage):
    Worker(tmp_path).tune()
    (file,) = tmp_path.rglob("*.json")
    file.write_bytes(damage(file.read_bytes()))
    second, third = Worker(tmp_path), Worker(tmp_path)
    assert not list(second.cache)
    assert second.tune() == third.tune() == ["best"] and second.timed and not third.timed


def test_a_cache_that_cannot_be_written_gets_one_warning(tmp_path, caplog):
    (tmp_path / "file").touch()
    assert Worker(tmp_path / "file" / "cache").tune() == ["best"]
    assert caplog.text.count("--tune-cache") == 1


@pytest.fixture
def later_is_faster(monkeypatch):
    """Stands in for a GPU's clock, with workloads that suit Triton's interpreter."""
    timings = count(1)
    monkeypatch.setattr(startup, "device_clock", lambda *_: Clock(lambda _: 1 / next(timings)))
    monkeypatch.setattr("batchgen.tuning.trials.MEAN_CONTEXT", 16)
    monkeypatch.setattr("batchgen.tuning.trials.SAMPLER_ROWS", 12)
    monkeypatch.setattr(
        "batchgen_kernels.checks.Checks.attention_paths",
        lambda checks, *shape, **features: checks.attention(*shape[:3], [(1, 40), (20, 20)]),
    )
    monkeypatch.setattr(
        "batchgen_kernels.checks.Checks.shared_prefixes",
        lambda checks, *shape, **features: checks.attention(
            *shape, [(1, 260)] * 2, prefixes=[((0, 1), 16)]
        ),
    )
    return timings


@pytest.mark.slow
def test_runs_use_what_the_tune_command_chose_and_give_the_same_text(
    later_is_faster, prompts, tmp_path, monkeypatch
):
    heads = {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1}
    model = save_model(tmp_path / "model", random_model(**heads))
    cache = ("--kernels=triton", "--dtype=float32", f"--tune-cache={tmp_path / 'cache'}")
    flags = ("--max-num-seqs=2", "--max-num-batched-tokens=32", "--max-tokens=3", "--speculate=off")
    lines = invoke("tune", "--model", model, "--input", prompts, *cache, *flags).stdout.splitlines()
    kinds = [line.partition(",")[0] for line in lines[:-1]]
    assert kinds == ["decode attention", "prefill attention", "prefix attention", "sampler"]
    assert all("µs" in line and "dropped" not in line for line in lines[:-1])
    timed, picked, pick = next(later_is_faster), {}, LaunchTable.pick

    def spy(table, case, candidates):
        picked[case] = (pick(table, case, candidates), candidates[-1])
        return picked[case][0]

    monkeypatch.setattr(LaunchTable, "pick", spy)
    found = run(model, prompts, tmp_path / "tuned", "--max-examples=2", *cache, *flags)
    assert ids(found) == ids(run(model, prompts, tmp_path / "plain", "--max-examples=2", *flags))
    assert len(picked) == 4 and all(ours == last for ours, last in picked.values())

    bench = ("bench", "--model", model, "--input-len=4", "--max-examples=2", "--json")
    bench += (*cache, *flags)
    tuning = json.loads(invoke(*bench).stdout)["tuning"]
    assert [f"{name}: {chosen}" for name, chosen in tuning.items()] == lines[:-1]
    assert json.loads(invoke(*bench, "--tune-seconds=0").stdout)["tuning"] == {}
    monkeypatch.setattr("batchgen.measure.doctor.list_checks", lambda backend: [])
    assert set(lines[:-1]) < set(invoke("doctor", *cache).stdout.splitlines())
    assert next(later_is_faster) == timed + 1


@pytest.mark.slow
def test_every_candidate_of_the_delta_rule_is_checked_and_timed(
    later_is_faster, tmp_path, monkeypatch
):
    steps, check = (((70, 70), (3, 2)), ((2, 2), (1, 1))), Checks.delta_rule
    monkeypatch.setattr(Checks, "delta_rule", lambda checks, shape: check(checks, shape, steps))
    heads = {"linear_num_key_heads": 1, "linear_num_value_heads": 1}
    model, _ = save_family(tmp_path / "model", "qwen3_5", **heads)
    flags = ("--kernels=triton", "--dtype=float32", f"--tune-cache={tmp_path / 'cache'}")
    output = invoke(
        "tune", "--model", model, *flags, "--max-num-seqs=2", "--max-num-batched-tokens=32"
    )
    decode, prefill = (line for line in output.stdout.splitlines() if "delta rule" in line)
    assert "Blocks(columns=128" in decode and "Blocks(columns=16" in prefill
    assert "dropped" not in output.stdout and "untried" not in output.stdout


def test_tuning_without_a_gpu_is_refused(tiny):
    assert "needs a GPU" in invoke("tune", "--model", tiny, code=2).stderr


class FakeTunableOp:
    """torch's module needs a GPU. As in it, a matmul is tuned when it is first launched."""

    def __init__(self):
        self.on, self.tuning, self.results = False, True, {}

    def __getattr__(self, name):
        assert name.startswith("set_") and hasattr(torch.cuda.tunable, name)
        return lambda *_: None

    def enable(self, on):
        self.on = on

    def tuning_enable(self, on):
        self.tuning = on

    def get_validators(self):
        return (("ROCM_VERSION", "7.2"),)

    def get_results(self):
        return tuple(("Gemm", size, solution, 0.1) for size, solution in self.results.items())

    def read_file(self, path):
        rows = [line.split(",") for line in Path(path).read_text().splitlines()]
        self.results |= {row[1]: row[2] for row in rows[1:]}
        return rows[0] == ["Validator", "ROCM_VERSION", "7.2"]


@pytest.mark.parametrize(("gain", "padded"), [(2.0, (2560, 3072)), (1.01, ())])
def test_library_matmuls_are_tuned_once_and_large_steps_padded_if_that_pays(
    gain, padded, tmp_path, monkeypatch
):
    def matmul(x, weight, bias):
        size, library = f"{len(x)}_{len(weight)}_{x.shape[1]}", tunable_op.tunable
        if library.on and library.tuning:
            library.results.setdefault(size, "Gemm_Hipblaslt_7")
        return len(x) / (gain if library.on and size in library.results else 1)

    model, cache = paged(random_model(), REFERENCE), TuningCache(tmp_path, PLATFORM)
    monkeypatch.setattr(tunable_op, "tunable", first := FakeTunableOp())
    monkeypatch.setattr(torch.nn.functional, "linear", matmul)
    sizes = {"slots": 8, "step_tokens": 3072, "pages": 9, "page_size": 16, "context": 64}
    capacity, clock = Capacity(**sizes, drafts=0, size_classes=(16, 2048)), Clock(lambda f: f())
    tunable_op.search(model, capacity, cache, Tuner(LaunchTable(), cache, clock, 1000), clock)
    # Four sizes, for a layer's four matmuls and the output layer.
    assert len(first.results) == 4 * 5 and not first.tuning

    monkeypatch.setattr(tunable_op, "tunable", later := FakeTunableOp())
    library = tunable_op.LibraryTuning(*cache.read(tunable_op.entry_name(model)))
    (tuning := startup.Tuning(library=library)).apply(REFERENCE)
    assert later.results == first.results and later.on and not later.tuning
    assert tuning.with_large_sizes(capacity).size_classes == (16, 2048, *padded)
