import random

import numpy as np
import pytest

from batchgen.engine.cache_layout import Groups
from batchgen.engine.pages import page_hashes
from batchgen.engine.request import Request
from batchgen.engine.waiting import Entry, Waiting
from batchgen.errors import Failure
from batchgen.settings import Sampling
from fake_runner import END, allow_preemption, decode, drain, fake_engine, next_token


def request(row, prompt, max_tokens):
    return Request(row, 0, np.array(prompt, np.int32), max_tokens, Sampling(), key=row)


def one_token_at_a_time(request, strings):
    tokens = []
    while len(tokens) < request.max_tokens:
        tokens.append(next_token(request.key, request.prompt.tolist() + tokens))
        if tokens[-1] == END or any(string in decode(tokens) for string in strings):
            return tokens, "stop"
    return tokens, "length"


def common_length(one, other):
    return max(n for n in range(len(one) + 1) if one[:n] == other[:n])


def scripted(script, prompt_length=1):
    return lambda key, tokens: script[len(tokens) - prompt_length]


@pytest.mark.parametrize("seed", range(350))
def test_any_schedule_gives_each_request_its_own_tokens_once(seed):
    rng = random.Random(seed)
    prefixes = [rng.choices(range(1, 27), k=rng.randint(1, 20)) for _ in range(3)]
    requests = [
        request(row, rng.choice(prefixes) + [row + 1] * rng.randint(0, 9), rng.randint(1, 40))
        for row in range(25)
    ]
    slots, strings = rng.randint(1, 8), rng.choice([(), ("q", "ab", "ba", "cd")])
    groups = Groups()
    if 150 <= seed < 270:
        groups = Groups(rng.randint(0, 2), rng.randint(1, 3), rng.choice([1, 2, 5, 8, 30]))
    engine, _ = fake_engine(
        groups=groups,
        slots=slots,
        step_tokens=slots + rng.choice([0, 3, 50]),
        pages=rng.choice([19, 25, 200]) * groups.size,
        drafts=rng.choice([0, 1, 4]),
        strings=strings,
        steps_ahead=seed % 2,
        seed=seed,
        fixed=seed % 4 < 2,
        snapshots=rng.choice([1, 2, 6]) if seed >= 250 else 0,
        memory=rng.choice([2, 12, 100, 100]),
    )
    if seed % 3:
        allow_preemption(engine)
    for item in requests:
        engine.add(item)
    finished = []
    while not engine.idle:
        finished += engine.sync() if rng.random() < 0.1 else engine.step()

    assert sorted(item.row_index for item in finished) == list(range(25))
    for item in requests:
        sample = item.sample
        assert (sample.tokens, sample.finish_reason) == one_token_at_a_time(item, strings)
        assert 1 <= sample.decode_steps <= len(sample.tokens)
        assert sample.accepted_tokens <= sample.draft_tokens
        assert 0 < sample.first_token_seconds <= sample.seconds
    pool = engine._scheduler.tables.pool
    assert pool.free == engine._scheduler.capacity.pages - 1


@pytest.mark.parametrize("steps_ahead", [0, 1])
def test_a_full_pool_preempts_and_every_request_still_finishes(steps_ahead):
    engine, _ = fake_engine(
        pages=16, steps_ahead=steps_ahead, model=lambda key, tokens: 1 + len(tokens) % 5
    )
    finished = drain(
        allow_preemption(engine), [request(row, [row + 1] * 3, 40) for row in range(4)]
    )
    assert engine.preemptions > 0
    assert [len(item.sample.tokens) for item in finished] == [40] * 4


def test_requests_admitted_in_one_step_share_their_prefix():
    engine, runner = fake_engine(step_tokens=64)
    requests = [request(row, [1] * 17 + [row + 2], 1) for row in range(4)]
    drain(engine, requests)
    assert [item.sample.cached_tokens for item in requests] == [0, 16, 16, 16]
    assert [plan.tokens for plan in runner.plans] == [18 + 3 * 2]


def test_a_fully_cached_prompt_recomputes_its_last_page():
    engine, _ = fake_engine()
    requests = [request(row, [1] * 12, 3) for row in range(2)]
    drain(engine, requests)
    assert requests[1].sample.cached_tokens == 8


def test_prompt_chunks_fill_the_steps_that_decode():
    engine, runner = fake_engine(step_tokens=10, model=lambda key, tokens: 1)
    drain(engine, [request(0, [1, 2], 9), request(1, [3] * 30, 1)])
    assert [plan.feed[:2].tolist() for plan in runner.plans[:4]] == [[2, 8], [1, 9], [1, 9], [1, 4]]


@pytest.mark.parametrize(
    ("max_tokens", "tokens", "reason"),
    [(3, [5, 6, 7], "length"), (4, [5, 6, 7, END], "stop"), (5, [5, 6, 7, END], "stop")],
)
def test_the_first_of_end_token_and_limit_ends_an_accepted_run(max_tokens, tokens, reason):
    engine, _ = fake_engine(drafts=8, accuracy=1, model=scripted([5, 6, 7, END, 8, 9]))
    (done,) = drain(engine, [request(0, [1], max_tokens)])
    assert (done.sample.tokens, done.sample.finish_reason) == (tokens, reason)
    assert done.sample.decode_steps == 2


@pytest.mark.parametrize("steps_ahead", [0, 1])
def test_drafts_past_a_stop_string_are_not_kept_or_counted(steps_ahead):
    script = list(range(1, 27)) * 2
    options = {"drafts": 8, "accuracy": 1, "strings": ("cd",), "steps_ahead": steps_ahead}
    engine, _ = fake_engine(**options, model=scripted(script))
    (done,) = drain(engine, [request(0, [1], 40)])
    sample = done.sample
    assert (sample.tokens, engine.stops.text(sample.tokens)) == ([1, 2, 3, 4], "ab")
    assert (sample.decode_steps, sample.accepted_tokens) == (2, 2)
    assert engine.counts.tokens < 26


def test_unusable_logits_fail_only_their_own_sample():
    engine, _ = fake_engine(model=lambda key, tokens: -1 if key == 1 and len(tokens) > 2 else 3)
    requests = [request(row, [1], 5) for row in range(3)]
    drain(engine, requests)
    assert [item.sample.finish_reason for item in requests] == ["length", "error", "length"]
    assert "NaN" in requests[1].sample.error


def test_dropped_rows_never_finish_and_free_their_slots():
    engine, _ = fake_engine(slots=2, steps_ahead=1, model=lambda key, tokens: 1)
    for row in range(5):
        engine.add(request(row, [row + 1], 4))
    assert engine.step() + engine.step() == []
    engine.drop(range(1, 3))
    assert [item.row_index for item in drain(engine, [])] == [0, 3, 4]


def test_a_request_larger_than_the_pool_stops_the_run_rather_than_change_its_text():
    engine, _ = fake_engine(pages=3)
    with pytest.raises(Failure, match=r"Row 7 needs room for 9 tokens.*holds 8"):
        engine.add(request(7, [1] * 4, 5))


def test_requests_that_share_a_prefix_run_together_though_they_arrive_apart():
    """The pool can't keep one prefix while the other five run."""
    engine, _ = fake_engine(slots=2, step_tokens=64, pages=30, model=lambda key, tokens: 1)
    requests = [request(row, [row % 6 + 1] * 32 + [row + 7], 4) for row in range(36)]
    drain(engine, requests)
    assert sum(item.sample.cached_tokens for item in requests) == 30 * 32


@pytest.mark.parametrize("seed", range(5))
def test_the_next_request_is_the_oldest_of_those_that_share_most_with_the_last(seed):
    """Prompts have up to five pages of one token, all of which the queue indexes."""
    rng, waiting, queue, last = random.Random(seed), Waiting(patience=10**6), [], []
    for row in range(2000):
        if len(queue) < rng.randint(1, 12):
            item = request(row, rng.choices([1, 2], k=rng.randint(1, 5)), 1)
            queue.append(Entry(item, item.prompt, page_hashes(item.prompt, 1, 0)))
            waiting.add(queue[-1])
        elif rng.random() < 0.2:
            waiting.remove(queue.pop(rng.randrange(len(queue))))
        else:
            shared = [common_length(last, entry.tokens.tolist()) for entry in queue]
            expected = queue.pop(shared.index(max(shared)))
            assert waiting.peek() is expected
            waiting.take(expected)
            last = expected.tokens.tolist()


def test_a_request_that_shares_nothing_is_not_passed_over_for_ever():
    engine, _ = fake_engine(slots=1, model=lambda key, tokens: 1)
    requests = [request(row, [2 if row == 1 else 1] * 9, 1) for row in range(400)]
    order = [item.row_index for item in drain(engine, requests)]
    assert 1 < order.index(1) < 200


@pytest.mark.parametrize("steps_ahead", [0, 1])
@pytest.mark.slow
def test_admission_by_predicted_length_makes_preemption_rare_and_keeps_the_pool_full(steps_ahead):
    def run(prepare):
        ends = np.random.default_rng(0).integers(20, 60, 1000)
        engine, runner = fake_engine(
            slots=64,
            step_tokens=256,
            pages=250,
            steps_ahead=steps_ahead,
            model=lambda key, tokens: END if len(tokens) >= ends[key] else 1,
        )
        drain(prepare(engine), [request(row, [row + 1] * 4, 240) for row in range(1000)])
        return engine.preemptions, len(runner.plans)

    (preemptions, steps), (greedy_preemptions, greedy_steps) = (
        run(lambda e: e),
        run(allow_preemption),
    )
    assert preemptions <= 20 and greedy_preemptions > 200
    assert steps < 1.3 * greedy_steps


@pytest.mark.parametrize("steps_ahead", [0, 1])
def test_sliding_groups_give_back_pages_so_that_more_requests_run_at_once(steps_ahead):
    def steps(groups):
        engine, runner = fake_engine(
            8, pages=560, groups=groups, steps_ahead=steps_ahead, model=lambda *_: 1
        )
        drain(engine, [request(row, [row + 1] * 8, 150) for row in range(16)])
        assert engine.preemptions == 0 or not groups.sliding
        return len(runner.plans)

    # A whole request takes 40 pages in each full group, and 3 or 4 in a sliding one.
    assert steps(Groups(1, 5, window=8)) < 2.2 * 150 and steps(Groups(6)) > 5 * 150


def test_a_prefix_longer_than_the_window_is_shared_after_its_first_user_has_moved_on():
    engine, _ = fake_engine(slots=1, groups=Groups(1, 1, window=8), model=lambda *_: 1)
    finished = drain(engine, [request(row, [5] * 40 + [row], 30) for row in range(3)])
    assert [item.sample.cached_tokens for item in finished] == [0, 40, 40]


@pytest.mark.parametrize("steps_ahead", [0, 1])
def test_a_prompt_that_outgrows_the_pool_takes_its_sliding_pages_chunk_by_chunk(steps_ahead):
    groups = Groups(1, 5, window=8)
    engine, _ = fake_engine(2, 12, 110, 2, groups=groups, steps_ahead=steps_ahead)
    assert engine.capacity.pool_tokens == 72
    requests = [request(row, [row + 1] * 200, 30) for row in range(3)]
    for item in drain(engine, requests):
        assert item.sample.tokens == one_token_at_a_time(item, ())[0]


@pytest.mark.parametrize("steps_ahead", [0, 1])
def test_with_recurrent_state_each_shared_page_is_computed_once(steps_ahead):
    """Instructions of 3 pages, 4 documents of 5, 3 questions of 2 on each, and 2 samples."""
    prompts = [
        [1] * 12 + [document + 2] * 20 + [question + 9] * 9
        for document in range(4)
        for question in range(3)
        for _ in range(2)
    ]
    engine, _ = fake_engine(16, 64, 900, snapshots=8, steps_ahead=steps_ahead)
    finished = drain(engine, [request(row, prompt, 1) for row, prompt in enumerate(prompts)])
    computed = sum(len(item.prompt) - item.sample.cached_tokens for item in finished)
    assert computed == 12 + 4 * 20 + 12 * 8 + 24


def test_samples_that_wait_for_a_snapshot_hold_up_no_other_row():
    engine, runner = fake_engine(16, 200, 900, snapshots=9, model=lambda *_: 1)
    drain(engine, [request(number, [number // 2 + 1] * 9, 5) for number in range(16)])
    assert [len(plan.admissions.slots) for plan in runner.plans[:2]] == [8, 8]
