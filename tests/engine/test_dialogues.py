"""What a rollout needs of the engine: stops for each call, priority, and the last turn's pages."""

import random
from itertools import pairwise

import numpy as np
import pytest

from batchgen.engine.cache_layout import Groups
from batchgen.engine.request import Request
from batchgen.settings import Sampling
from fake_runner import END, allow_preemption, converse, decode, drain, fake_engine, next_token


def request(row, max_tokens=4, **options):
    return Request(row, 0, np.array([row + 1], np.int32), max_tokens, Sampling(), row, **options)


def never_ending(key, tokens):
    return 1 + next_token(key, tokens) % 26


def later_turns(dialogues):
    return [pair for dialogue in dialogues for pair in pairwise(dialogue)]


@pytest.mark.parametrize("seed", range(36))
def test_a_later_turn_reads_only_exact_pages(seed):
    """The runner checks each position that is read."""
    rng = random.Random(seed)
    groups = Groups(rng.randint(0, 1), 1, rng.choice([2, 8, 13])) if seed % 3 == 1 else Groups()
    engine, _ = fake_engine(
        slots=3,
        step_tokens=rng.choice([3, 8, 50]),
        pages=rng.choice([32, 200]) * groups.size,
        groups=groups,
        drafts=rng.choice([0, 4]),
        snapshots=rng.choice([1, 2, 7]) if seed % 3 == 2 else 0,
        steps_ahead=seed % 2,
        memory=rng.choice([12, 100, 100]),
        seed=seed,
    )
    openings = [[1] * rng.randint(1, 12) + [row + 2] for row in range(5)]
    stop = rng.choice([None, ("q", "e")])
    for dialogue in converse(allow_preemption(engine), openings, 4, 20, stop=stop):
        assert len(dialogue) == 4
        for item in dialogue:
            tokens = []
            while (
                len(tokens) < 20 and END not in tokens and not set(stop or ()) & {*decode(tokens)}
            ):
                tokens.append(next_token(item.key, item.prompt.tolist() + tokens))
            assert item.sample.tokens == tokens
    assert engine._scheduler.tables.pool.free == engine.capacity.pages - 1


@pytest.mark.parametrize("groups", [Groups(), Groups(1, 1, window=9)])
@pytest.mark.parametrize("stop", [None, ("q",)])
def test_a_later_turn_finds_all_full_pages_of_the_last_one(groups, stop):
    """The pool holds the dialogues that run, and far from all twelve."""
    engine, _ = fake_engine(
        2, 64, 130 * groups.size, 4, groups=groups, steps_ahead=1, model=never_ending
    )
    dialogues = converse(engine, [[row + 1] * 21 for row in range(12)], 4, 30, stop=stop)
    for last, turn in later_turns(dialogues):
        assert turn.sample.cached_tokens == (len(last.known_tokens()) - 1) // 4 * 4


def test_new_dialogues_leave_a_small_pool_to_those_under_way():
    """A next turn comes two steps late, and meanwhile first calls could take its pages."""
    engine, _ = fake_engine(32, 256, 250, steps_ahead=1, model=lambda key, tokens: 1)
    openings = [[row + 30] * (30 + row % 9) for row in range(40)]
    pairs = later_turns(converse(engine, openings, 4, 14, delay=2))
    earlier = sum(len(last.known_tokens()) for last, _ in pairs)
    assert sum(turn.sample.cached_tokens for _, turn in pairs) > 0.9 * earlier


def test_calls_that_no_others_follow_soon_fill_the_pool():
    def late_batch(in_dialogue):
        engine, runner = fake_engine(32, 256, 80, model=lambda key, tokens: 1)
        drain(engine, [request(row, 8 + row % 9, in_dialogue=in_dialogue) for row in range(400)])
        return np.mean([plan.sampling_slots for plan in runner.plans[-80:-20]])

    assert late_batch(True) > 0.9 * late_batch(False)


def test_other_requests_leave_only_their_prompts_in_the_cache():
    engine, _ = fake_engine(model=never_ending)
    ((_, second),) = converse(engine, [[1] * 21], 2, 30, cached=False)
    assert second.sample.cached_tokens == 20


@pytest.mark.parametrize("steps_ahead", [0, 1])
def test_with_recurrent_state_a_later_turn_goes_on_from_near_the_end_of_the_last_prompt(
    steps_ahead,
):
    """Each slot has a snapshot, and four more are for those between two calls."""
    engine, _ = fake_engine(8, 64, 900, snapshots=12, steps_ahead=steps_ahead)
    dialogues = converse(engine, [[row + 1] * 21 for row in range(20)], 4, 25)
    for last, turn in later_turns(dialogues):
        assert len(last.prompt) - 6 < turn.sample.cached_tokens


def test_a_request_has_its_own_stop_strings_in_place_of_the_jobs():
    engine, _ = fake_engine(strings=("c",), drafts=3, model=lambda key, tokens: len(tokens))
    requests = [request(row, 9, stop=stop) for row, stop in enumerate([None, (), ("ef", "x")])]
    drain(engine, requests)
    texts = [engine.stops.of(item).text(item.sample.tokens) for item in requests]
    assert texts == ["ab", "abcdefghi", "abcd"]


def test_only_slots_with_stop_strings_are_flushed_often():
    engine, _ = fake_engine(model=lambda key, tokens: 1)
    requests = [request(0, 99), request(1, 99, stop=("z",))]
    for item in requests:
        engine.add(item)
    for _ in range(20):
        engine.step()
    assert [len(item.sample.tokens) for item in requests] == [0, 16]


def test_requests_that_follow_go_first_in_their_own_order():
    engine, _ = fake_engine(slots=1)
    finished = drain(engine, [request(row, follows=row in (2, 4, 5)) for row in range(6)])
    assert [item.row_index for item in finished] == [2, 4, 5, 0, 1, 3]


def test_cancelled_requests_never_finish_and_free_their_pages():
    engine, _ = fake_engine(slots=2, steps_ahead=1, model=lambda key, tokens: 1)
    requests = [request(row, follows=row < 4) for row in range(5)]
    for item in requests:
        engine.add(item)
    assert engine.step() + engine.step() == []
    engine.cancel([requests[1], requests[2], request(9)])
    assert [item.row_index for item in drain(engine, [])] == [0, 3, 4]
    assert engine._scheduler.tables.pool.free == engine.capacity.pages - 1
