"""A later turn that goes on from the last one's pages gives the tokens that it gives without."""

from itertools import pairwise

import pytest

from batchgen.device.sampler import SamplingRules
from checkpoints import load
from engines import engine_on, random_prompts, real_engine, real_runner, slightly_different
from fake_runner import converse
from families import save_family
from random_models import random_model

MORE = [pytest.mark.slow, pytest.mark.exhaustive]
RULES = SamplingRules(dialogues=True)
SPEED = {"rules": RULES, "overlap": True, "num_speculative_tokens": 3, "context": 1024}


def talk(make_engine):
    """Pairs of successive turns. A stop string ends the replies, so that tokens are trimmed."""
    openings, added = random_prompts(130, 171), range(40, 60)
    cached, fresh = (
        converse(make_engine(), openings, 4, 50, added, keep, stop=("77",))
        for keep in (True, False)
    )
    replies = [[turn.sample.tokens for turns in run for turn in turns] for run in (cached, fresh)]
    assert replies[0] == replies[1] and min(map(len, replies[0])) < 50
    return [pair for turns in cached for pair in pairwise(turns)]


@pytest.mark.parametrize("drafter", ["self", pytest.param("draft", marks=MORE)])
def test_a_later_turn_takes_nine_tenths_of_its_earlier_tokens_from_the_cache(drafter):
    module = random_model(max_position_embeddings=1024)
    modules = [module, slightly_different(module)][: 1 + (drafter == "draft")]
    for last, turn in talk(lambda: real_engine(*modules, speculate=drafter, **SPEED)):
        assert turn.sample.cached_tokens >= 0.9 * len(last.known_tokens())


@pytest.mark.parametrize("name", ["qwen3_5", pytest.param("gemma4 with experts", marks=MORE)])
def test_sliding_layers_find_the_last_reply_and_recurrent_ones_the_last_prompt(name, tmp_path):
    models = load(save_family(tmp_path, name, max_position_embeddings=1024)[0])
    for last, turn in talk(lambda: engine_on(real_runner(models, **SPEED))):
        kept = len(last.prompt) - 8 if name == "qwen3_5" else len(last.known_tokens())
        assert turn.sample.cached_tokens >= kept - 16
