"""The draft budget, on a simulated MI300X. All seconds here are simulated."""

from functools import cache

import numpy as np
import pytest

from batchgen.engine.capacity import Capacity
from batchgen.engine.load import Demand, Load, Schedule
from batchgen.engine.plan import DrafterInfo, PassTiming, Plan, StepResult, Timing
from batchgen.engine.speculation.budget import Budget
from batchgen.engine.speculation.cost_model import CostModel
from batchgen.engine.speculation.depth import DepthController
from batchgen.engine.speculation.pricing import AcceptanceEstimate
from batchgen.engine.speculation.stats import DraftRuns
from batchgen.settings import SpeedSettings
from simulation import Recording, invented_recordings, simulate, step_seconds

USELESS, GOOD = (0.12, 0.0), (0.12, 0.8)


def run(batch, prompt=300, copying=0.6, guesser=None, batches=1.5, **speed):
    return run_once(batch, prompt, copying, guesser, batches, **speed)


@cache
def run_once(batch, prompt, copying, guesser, batches, **speed):
    recordings = invented_recordings(
        max(int(batch * batches), 4), prompt, 70 if batch > 64 else 160, copying
    )
    return simulate(recordings, SpeedSettings(max_num_seqs=batch, **speed), guesser)


def seconds(*arguments, **options):
    return run(*arguments, **options)[1].seconds


@pytest.mark.parametrize("batch", [1, 4, 16, 64, 256, 1024])
@pytest.mark.parametrize(("prompt", "copying"), [(40, 0.2), (300, 0.6)])
@pytest.mark.slow
def test_auto_is_within_5_percent_of_the_best_fixed_length(batch, prompt, copying):
    fixed = [seconds(batch, prompt, copying, num_speculative_tokens=n) for n in (0, 2, 4, 8)]
    assert min(fixed) / seconds(batch, prompt, copying) > 0.95
    assert fixed[0] / seconds(batch, prompt, copying) > 0.97


@pytest.mark.parametrize(
    ("batch", "prompt", "copying"), [(1, 40, 0.2), (4, 40, 0.2), (16, 300, 0.6)]
)
def test_drafts_that_wake_experts_are_not_taken_for_free(batch, prompt, copying):
    recordings = invented_recordings(max(2 * batch, 4), prompt, 150, copying)
    plain, *fixed, auto = (
        simulate(
            recordings, SpeedSettings(max_num_seqs=batch, num_speculative_tokens=n), experts=True
        )[1].seconds
        for n in (0, 2, 4, None)
    )
    assert plain / auto > 0.97 and min(fixed) / auto > 0.95


def test_a_small_batch_gets_long_runs_and_a_full_one_few_drafts():
    small, full = (run(batch)[0].draft_stats.summary() for batch in (4, 1024))
    assert len(small["by_position"]) > 8
    assert small["by_position"][0]["accepted_tokens"] < small["by_position"][0]["draft_tokens"]
    rates = [
        s["by_drafter"]["ngram"]["accepted_tokens"] / s["by_drafter"]["ngram"]["draft_tokens"]
        for s in (small, full)
    ]
    assert rates[1] > 2 * rates[0]


@pytest.mark.parametrize("batch", [1, 128])
def test_the_estimated_gain_is_near_the_real_one_in_a_job_of_many_batches(batch):
    engine, runner = run(batch, batches=10)
    real = seconds(batch, batches=10, num_speculative_tokens=0) / runner.seconds
    assert engine.draft_stats.summary()["estimated_gain"] == pytest.approx(real, rel=0.1)


@pytest.mark.parametrize("batch", [1, 16, 256])
def test_a_useless_draft_model_is_paused_but_still_probed(batch):
    _, runner = run(batch, copying=0.0, guesser=USELESS)
    assert seconds(batch, copying=0.0, num_speculative_tokens=0) / runner.seconds > 0.97
    working = [bool(plan.passes) for plan in runner.plans]
    assert 0 < np.mean(working) < 0.25


@pytest.mark.parametrize("batch", [1, 16, 256])
@pytest.mark.slow
def test_a_good_draft_model_is_within_5_percent_of_its_best_depth(batch):
    options = {"guesser": GOOD, "speculate": "draft"}
    fixed = [seconds(batch, **options, num_speculative_tokens=n) for n in (0, 2, 4, 8)]
    assert min(fixed) / seconds(batch, **options) > 0.95


def test_a_draft_model_sits_out_a_full_batch_and_returns_as_it_drains():
    recordings = invented_recordings(1024, 20, 40, 0) + invented_recordings(4, 20, 600, 0)
    speed = SpeedSettings(max_num_seqs=1024, speculate="draft")
    plans = simulate(recordings, speed, (0.25, 0.7))[1].plans

    def share(least, most):
        chosen = [plan for plan in plans if least <= plan.sampling_slots <= most]
        return np.mean([0 in p.passes and p.passes[0].slots >= most for p in chosen])

    assert share(800, 1024) == 0 and share(1, 4) > 0.9


@pytest.mark.parametrize("guessers", [(USELESS, GOOD), (GOOD, USELESS)])
def test_of_two_draft_models_the_good_one_runs_and_the_useless_one_pauses(guessers):
    recordings, speed = invented_recordings(24, 300, 160, 0.6), {"speculate": "draft"}
    _, runner = simulate(recordings, SpeedSettings(max_num_seqs=16, **speed), *guessers)
    running = [np.mean([index in plan.passes for plan in runner.plans]) for index in (0, 1)]
    assert running[guessers.index(GOOD)] > 0.8 and running[guessers.index(USELESS)] < 0.25
    assert seconds(16, guesser=GOOD, **speed) / runner.seconds > 0.95


def test_a_pass_is_timed_safely_before_the_cost_model_has_any_price():
    capacity = Capacity(slots=4, step_tokens=64, pages=9, page_size=16, context=64, drafts=4)
    controller = DepthController(capacity, CostModel(64), relative_cost=0.1, index=0)
    controller.update(1, PassTiming(0.5, [(4, 4)]), 1.0, 20, np.zeros((4, 1, 4), np.float32))
    assert controller._relative_cost == 0.1


def test_the_table_learns_from_other_requests():
    random = np.random.default_rng(0)
    phrases = random.integers(0, 2000, (40, 12), np.int32)
    recordings = [
        Recording(random.integers(0, 2000, 9, np.int32), random.permutation(phrases)[:4].flatten())
        for _ in range(100)
    ]
    settings = {"max_num_seqs": 8, "num_speculative_tokens": 4}
    alone, both = (
        simulate(recordings, SpeedSettings(**settings, ngram_table_bytes=size))[
            0
        ].draft_stats.summary()
        for size in (0, 2**20)
    )
    assert alone["tokens_per_step"] < 1.05 and both["tokens_per_step"] > 2.5


def test_confidence_is_calibrated_to_what_is_accepted():
    runner = run(64, guesser=GOOD, speculate="draft", num_speculative_tokens=2)[1]
    (drafter,) = runner._runner._drafters
    assert drafter.proposal.chance().tolist() == pytest.approx([0, GOOD[1]], abs=0.03)


def test_costs_are_learned_from_noisy_steps_with_stalls():
    random, costs = np.random.default_rng(0), CostModel(8192)

    def draw():
        rows = int(2 ** random.uniform(0, 10))
        tokens, context = rows + int(2 ** random.uniform(0, 12)), rows * random.integers(50, 2000)
        return Load(tokens, rows, context, context + 200 * tokens)

    for step in range(400):
        load, stall = draw(), 30 if step % 50 == 0 else 1
        costs.observe(load, step_seconds(*load) * random.lognormal(0, 0.05) * stall)
    loads = [draw() for _ in range(50)]
    assert [costs.of(x) for x in loads] == pytest.approx([step_seconds(*x) for x in loads], rel=0.1)


@pytest.mark.parametrize("copying", [0.1, 0.6])
def test_drafts_are_not_taken_for_free_while_prompts_fill_every_step(copying):
    recordings = invented_recordings(512, 1000, 12, copying)
    (engine, auto), (_, plain) = (
        simulate(recordings, SpeedSettings(max_num_seqs=256, num_speculative_tokens=n))
        for n in (None, 0)
    )
    real = plain.seconds / auto.seconds
    assert real > 0.99
    assert engine.draft_stats.summary()["estimated_gain"] == pytest.approx(real, rel=0.03)


@pytest.mark.parametrize(("tokens", "drafted"), [(1000, True), (120, False)])
def test_after_steps_of_one_size_a_smaller_one_is_first_timed_without_drafts(tokens, drafted):
    capacity = Capacity(slots=128, step_tokens=1024, pages=9, page_size=16, context=64, drafts=4)
    budget, slots = Budget(capacity, [DrafterInfo("ngram")], steps_ahead=0), np.arange(120)
    zeros, confidence = np.zeros(128, np.int32), np.full((128, 1, 4), 0.2, np.float32)

    def step(tokens):
        demand = Demand(Load(tokens, 120, 12000, 12000), 120, 12000, crowded=False)
        drafts = budget.add_drafts(Schedule(Plan(None, zeros, zeros, 120, 4), demand, None)).drafts
        timing = Timing(1e-3 * tokens)
        budget.update(
            StepResult(zeros + 1, zeros, zeros, zeros, zeros, confidence, timing), slots, slots
        )
        return drafts

    for _ in range(5):
        step(1000)
    assert bool(step(tokens)) == drafted


def test_expected_acceptance_is_the_mean_of_the_last_steps_scaled_to_the_batch():
    estimate, totals = AcceptanceEstimate(steps=2, most_drafts=4), np.array([0, 1, 2, 3, 100])
    estimate.add(np.ones((2, 2), np.float32))
    assert estimate.accepted(totals, slots=2) == pytest.approx([0, 1, 2, 3, 4])

    # Two slots like this one have two drafts at 0.8 and two at 0.4.
    estimate.add(np.array([[0.8, 0.4]], np.float32))
    estimate.add(np.array([[0.0, 0.0], [0.5, 0.0]], np.float32))
    expected = (np.array([0, 0.8, 1.6, 2.0, 2.4]) + np.array([0, 0.5, 0.5, 0.5, 0.5])) / 2
    assert estimate.accepted(totals, slots=2) == pytest.approx(expected)


def test_a_run_of_drafts_counts_for_its_drafter_at_each_position_that_it_reaches():
    runs = DraftRuns(("ngram", "draft"), positions=3)
    runs.add(source=np.array([0, 1, 0]), verified=np.array([3, 2, 0]), accepted=np.array([1, 2, 0]))
    runs.add(source=np.array([0]), verified=np.array([1]), accepted=np.array([0]))
    assert runs.slot_steps == 4
    assert runs.by_position() == {
        "ngram": [[2, 1], [1, 0], [1, 0]],
        "draft": [[1, 1], [1, 1], [0, 0]],
    }
