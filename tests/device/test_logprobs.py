"""The likeliest tokens and the prompt's log probabilities, against transformers' logits."""

from dataclasses import replace

import numpy as np
import pytest

from batchgen.engine.request import Request
from batchgen.runtime.builder import Models
from batchgen.settings import Penalties, Sampling
from checkpoints import load
from engines import (
    SCORING,
    assert_scored_as,
    complete,
    engine_on,
    paged,
    random_prompts,
    real_engine,
    real_runner,
    slightly_different,
    tokens_of,
)
from fake_runner import allow_preemption, drain
from families import FAMILIES, save_family
from random_models import random_model
from tape import Tape

MORE = [pytest.mark.slow, pytest.mark.exhaustive]
PROMPTS = random_prompts(1, 17, 16, 49, 33)
# One is there twice. Another parts from it after two whole pages, which decides their last score.
PROMPTS += [PROMPTS[3], np.r_[PROMPTS[3][:32], PROMPTS[1] + 9]]


@pytest.fixture(scope="module")
def module():
    return random_model()


@pytest.mark.parametrize("overlap", [True, pytest.param(False, marks=MORE)])
def test_scores_hold_with_drafts_cut_prompts_shared_pages_and_preemption(
    module, overlap, monkeypatch
):
    monkeypatch.setattr("batchgen.device.logprobs.SCORED_ROWS", 16)
    speed = {"max_num_batched_tokens": 40, "num_speculative_tokens": 3, "overlap": overlap}
    # The logits processors must not show in the values.
    rules = replace(SCORING, min_tokens=45, suppress_tokens=tuple(range(100, 150)))
    engine = real_engine(
        module, slightly_different(module), rules=rules, kv_cache_memory_bytes=170_000, **speed
    )
    samples = complete(allow_preemption(engine), PROMPTS, 45, temperature=0.7)
    assert_scored_as(module, PROMPTS, samples)
    assert engine.preemptions and 0 < engine.counts.accepted < engine.counts.drafts
    assert any(sample.cached_tokens for sample in samples)


@pytest.mark.parametrize(
    "name", ["mistral", *(pytest.param(name, marks=MORE) for name in FAMILIES)]
)
def test_recurrent_and_sliding_layers_are_scored_in_graphs(name, tmp_path):
    if name == "mistral":
        models = Models(paged(module := random_model(name, sliding_window=8)))
    else:
        folder, module = save_family(tmp_path, name)
        models = load(folder)
    speed = {"max_num_batched_tokens": 32, "speculate": "off"}
    runner = real_runner(models, 96, True, Tape, SCORING, **speed)
    samples = complete(engine_on(runner), PROMPTS, 3)
    assert_scored_as(module, PROMPTS, samples)
    assert len(runner.ctx.graphs) and runner.ctx.graphs.failure is None
    assert any(sample.cached_tokens for sample in samples) == (name != "mistral")


def test_with_no_tokens_allowed_a_sample_only_scores_its_prompt(module):
    samples = complete(real_engine(module, rules=SCORING, overlap=True), PROMPTS, 0)
    assert_scored_as(module, PROMPTS, samples)
    assert {(s.finish_reason, len(s.tokens), s.decode_steps) for s in samples} == {("stop", 0, 0)}
    assert [sample.cached_tokens for sample in samples[-2:]] == [48, 16]


def test_a_prompt_that_is_scored_as_nan_fails(module):
    engine = real_engine(module, rules=SCORING)
    engine.runner._forward._model.embedding.weight.data[200] = float("nan")
    good, bad = complete(engine, [PROMPTS[1], np.array([5, 200, 6], np.int32)], 0)
    assert (good.finish_reason, bad.finish_reason, bad.prompt_logprobs) == ("stop", "error", [])


def test_a_resumed_sample_and_a_trimmed_stop_have_one_entry_for_each_token(module):
    rules = replace(SCORING, penalties=Penalties(presence_penalty=0.5))
    engine = real_engine(module, module, rules=rules, num_speculative_tokens=4)
    prompt = PROMPTS[4]
    (whole,), (begun,) = (complete(engine, [prompt], n) for n in (40, 20))
    begun.finish_reason = None
    # The text is `str` of the list of tokens.
    stop = (str(whole.tokens[21:23])[1:-1],)
    drain(engine, [Request(0, 0, prompt, 40, Sampling(), 0, begun, stop=stop)])
    assert begun.tokens == whole.tokens[:23]
    # This prompt runs on into tokens that were generated, which had no scores.
    longer = np.array([*prompt, *begun.tokens], np.int32)
    assert_scored_as(module, [prompt, longer], [begun, *complete(engine, [longer], 0)])


def test_scoring_changes_no_token(module):
    plain, scored = real_engine(module), real_engine(module, rules=SCORING)
    assert tokens_of(complete(scored, PROMPTS, 12)) == tokens_of(complete(plain, PROMPTS, 12))
