"""The model as its own drafter, on a share of its KV."""

import numpy as np
import pytest

from batchgen.engine.speculation.sparsity import LEAST_CONTEXT
from batchgen.errors import Refusal
from batchgen.runtime.builder import Models
from checkpoints import load
from command import ROOT
from engines import (
    LONG_PROMPTS,
    assert_self_drafting_keeps_the_text,
    complete,
    engine_on,
    paged,
    real_runner,
    tokens_of,
)
from families import save_family
from random_models import random_model
from self_drafting import read_chances, simulated_gain

MIXED = {"sliding_window": 32, "layer_types": ["sliding_attention", "full_attention"]}
FORCED = {"speculate": "self", "num_speculative_tokens": 3}


def models_of(name="llama", **settings):
    return Models(paged(random_model(name, **settings)), [])


@pytest.mark.parametrize("temperature", [0, 0.8])
@pytest.mark.parametrize("overlap", [False, True])
def test_the_tokens_are_those_without_drafts(temperature, overlap):
    speed = {"overlap": overlap, "max_num_batched_tokens": 64}
    assert_self_drafting_keeps_the_text(models_of(), temperature, **speed)


def test_sliding_layers_keep_their_windows():
    assert_self_drafting_keeps_the_text(
        models_of("qwen2", use_sliding_window=True, **MIXED), overlap=True
    )


def test_it_reads_fp8_kv():
    models = models_of()
    models.target.cache.use_fp8()
    assert_self_drafting_keeps_the_text(models)


def test_gemma_4_drafts_for_itself_with_layers_that_share_kv(tmp_path):
    assert_self_drafting_keeps_the_text(load(save_family(tmp_path, "gemma4 with shared KV")[0]))


def test_a_preempted_request_leaves_no_inexact_kv_in_the_prefix_cache():
    models = models_of()
    memory = 26 * 16 * sum(spec.token_bytes for spec in models.target.cache.specs)
    engine = assert_self_drafting_keeps_the_text(models, kv_cache_memory_bytes=memory, overlap=True)
    assert engine.preemptions


def test_with_all_of_its_kv_every_draft_is_right():
    engine = engine_on(real_runner(models_of(), **FORCED))
    samples = complete(engine, [prompt[:70] for prompt in LONG_PROMPTS], 9, temperature=0.8)
    assert {len(tokens) for tokens in tokens_of(samples)} == {9}
    assert engine.counts.accepted == engine.counts.drafts > 0


def test_a_pass_keeps_the_page_that_got_most_attention():
    """The first layer's queries are made to match only the key of token 9."""
    module = random_model(num_key_value_heads=1, attention_bias=True)
    attention, embedding = module.model.layers[0].self_attn, module.model.embed_tokens.weight.data
    embedding[:, 0], embedding[9, 0] = 0, 100
    for projection in (attention.q_proj, attention.k_proj):
        projection.weight.data.zero_(), projection.bias.data.zero_()
    # The last pair of a head's dimensions hardly rotates.
    attention.q_proj.bias.data[attention.head_dim - 1 :: attention.head_dim] = 10
    attention.k_proj.weight.data[-1, 0] = 1
    runner = real_runner(Models(paged(module), []), **FORCED)
    for page in (6, 8):
        prompt = np.full(230, 3 + page // 7, np.int32)
        prompt[16 * page + 5] = 9
        complete(engine_on(runner), [prompt], 3)
        table, (_, _, kept) = runner.ctx.slots.page_table[0], *runner._drafters[0]._phases._groups
        slot = int(kept.skipped.argmax())
        chosen = [table[slot].tolist().index(each) for each in kept.tables[0, slot, 0, :8].tolist()]
        assert chosen == [0, 1, 2, page, 10, 11, 12, 13]


@pytest.mark.parametrize(
    ("context", "speed", "expected"),
    [
        (2 * LEAST_CONTEXT, {}, ["ngram", "self"]),
        (LEAST_CONTEXT, {}, ["ngram"]),
        (2 * LEAST_CONTEXT, {"num_speculative_tokens": 2}, ["ngram"]),
    ],
)
def test_auto_has_it_where_it_could_pay_and_can_be_paused(context, speed, expected):
    runner = real_runner(models_of(max_position_embeddings=context), context, **speed)
    assert [drafter.name for drafter in runner.drafters] == expected


def test_a_recurrent_model_is_refused_only_if_it_is_asked_for(tmp_path):
    models = load(save_family(tmp_path, "qwen3_5")[0])
    with pytest.raises(Refusal, match="no recurrent layers"):
        real_runner(models, **FORCED)
    assert not any(drafter.sparse for drafter in real_runner(models, 2048).drafters)


@pytest.fixture(scope="module")
def measured():
    with (ROOT / "benchmarks/self_acceptance.json").open() as file:
        return read_chances(file)


@pytest.mark.parametrize(("context", "gain"), [(8000, 1.8), (16000, 2)])
@pytest.mark.slow
def test_a_simulated_full_batch_of_long_contexts_gains(measured, context, gain):
    assert simulated_gain(measured, context, 2000)["decoding_ratio"] > gain


@pytest.mark.slow
def test_drafts_that_are_always_wrong_pause_it(measured):
    useless = {percent: [0.0] * len(each) for percent, each in measured.items()}
    assert simulated_gain(useless, 16000, 1000)["decoding_ratio"] > 0.97
