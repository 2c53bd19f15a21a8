"""Drafters that batchgen has never heard of, written against the interface alone."""

import pytest
import torch

from batchgen.drafters.base import Drafter, DrafterSpec, Proposal
from batchgen.drafters.draft_model import draft_model_spec
from batchgen.runtime.builder import Models
from engines import complete, engine_on, paged, random_prompts, real_engine, real_runner, tokens_of
from random_models import random_model
from tape import Tape

TARGET = random_model()
# With only six tokens to choose from, any guess is sometimes right.
TARGET.lm_head.weight.data[:3] = TARGET.lm_head.weight.data[9:] = 0
TARGET.lm_head.weight.data *= 5
PROMPTS = random_prompts(1, 15, 33, 60, 21)


class Repeater(Drafter):
    """Guesses that a request's last token comes again."""

    name = "repeater"

    def __init__(self, ctx, target):
        self.proposal, self._ctx = Proposal(ctx, prior=torch.tensor([0, 0.5]), weight=2), ctx

    def after_acceptance(self, tokens):
        self._ctx.run(self._propose)

    def _propose(self):
        slots = self._ctx.slots
        last = slots.tokens.gather(1, (slots.length[:, None] - 1).clamp(min=0).long())
        self.proposal.tokens.copy_(last)
        self.proposal.buckets.copy_(slots.work.decoding[:, None])


class Reader(Repeater):
    """Also reads a layer's input, and drafts only in passes, which the budget can pause."""

    name, aux_layers, relative_cost = "reader", (0,), 0.01

    def __init__(self, ctx, target):
        super().__init__(ctx, target)
        (self.seen,) = ctx.token_buffers([target.config.hidden_size], target.dtype)

    def read_aux_states(self, states):
        self.seen[: len(states[0])] = states[0]

    def after_acceptance(self, tokens):
        pass

    def run_passes(self, passes, slots):
        self._ctx.run(self._propose)
        return [(slots, slots)]


def engine_with(*specs, **options):
    return engine_on(real_runner(Models(paged(TARGET), specs), speculate="draft", **options))


def accepted(engine):
    by_drafter = engine.draft_stats.summary()["by_drafter"]
    return {name: counts["accepted_tokens"] for name, counts in by_drafter.items()}


@pytest.fixture(scope="module")
def expected():
    return tokens_of(complete(real_engine(TARGET, speculate="off"), PROMPTS, 40))


@pytest.mark.parametrize("toy", [Repeater, Reader])
@pytest.mark.parametrize(("overlap", "recorder"), [(False, None), (True, Tape)])
def test_a_toy_s_drafts_are_verified_and_change_no_token(toy, overlap, recorder, expected):
    speed = {"num_speculative_tokens": 2, "max_num_batched_tokens": 32}
    engine = engine_with(DrafterSpec(toy), overlap=overlap, recorder=recorder, **speed)
    assert tokens_of(complete(engine, PROMPTS, 40)) == expected
    assert 0 < accepted(engine)[toy.name] < engine.counts.drafts
    assert bool(len(engine.runner.ctx.graphs)) == overlap


def test_each_drafter_gets_the_hidden_states_that_it_asked_for():
    class Deeper(Reader):
        aux_layers = (1, 0)

    engine = engine_with(DrafterSpec(Deeper), DrafterSpec(Reader))
    complete(engine, PROMPTS[1:2], 1)
    with torch.no_grad():
        states = TARGET(torch.tensor(PROMPTS[1])[None], output_hidden_states=True).hidden_states
    for drafter, layer in zip(engine.runner._drafters, (1, 0), strict=True):
        torch.testing.assert_close(drafter.seen[:15], states[layer][0], rtol=0, atol=1e-4)


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("first", [0, 1])
def test_a_copy_of_the_target_is_always_right_beside_another_model_and_a_toy(
    overlap, first, expected
):
    models = [draft_model_spec(paged(module)) for module in (TARGET, random_model(seed=1))]
    specs = (models[first], DrafterSpec(Reader), models[1 - first])
    engine = engine_with(*specs, overlap=overlap, num_speculative_tokens=3)
    assert tokens_of(complete(engine, PROMPTS, 40)) == expected
    copy = engine.runner._drafters[2 * first].proposal._tallies
    assert copy.hits.sum() == copy.tries.sum() > 50
    assert engine.counts.accepted > 0.6 * engine.counts.tokens
