import random
from dataclasses import replace

import pytest

from batchgen_kernels import REFERENCE
from engines import (
    complete,
    engine_on,
    greedy,
    paged,
    random_prompts,
    real_engine,
    real_runner,
    slightly_different,
    tokens_of,
    with_draft_models,
)
from fake_runner import allow_preemption
from random_models import VOCAB, random_model

TARGET = random_model()
# Favouring the prompts' few tokens makes the model repeat itself, which gives lookup work.
TARGET.lm_head.weight.data[:3] = TARGET.lm_head.weight.data[9:] = 0
TARGET.lm_head.weight.data *= 5
DRAFTER = slightly_different(TARGET)
PROMPTS = random_prompts(1, 15, 16, 17, 32, 33, 60, 90, 90, 21)
PAGE_BYTES = 2 * 16 * 2 * 2 * 16 * 4
SAMPLINGS = [{"temperature": 0}, {"temperature": 0.8}, {"top_p": 0.7, "top_k": 30, "min_p": 0.05}]


@pytest.fixture(scope="module", params=SAMPLINGS, ids=str)
def plain(request):
    """Sampling settings, and the tokens that they give alone, on the references, without drafts."""
    engine = real_engine(TARGET, kernels=REFERENCE, speculate="off", max_num_seqs=1)
    return request.param, tokens_of(complete(engine, PROMPTS, 40, **request.param))


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("pages", [None, 11], ids=["roomy", "cramped"])
@pytest.mark.parametrize("speculate", ["off", "ngram", "draft", "auto"])
def test_speed_settings_never_change_the_tokens(plain, speculate, pages, overlap):
    sampling, expected = plain
    models = [TARGET, DRAFTER] if speculate in ("draft", "auto") else [TARGET]
    engine = real_engine(
        *models,
        speculate=speculate,
        overlap=overlap,
        num_speculative_tokens=3,
        max_num_batched_tokens=40,
        kv_cache_memory_bytes=pages and pages * PAGE_BYTES * len(models),
    )
    samples = complete(allow_preemption(engine), PROMPTS, 40, **sampling)
    assert tokens_of(samples) == expected
    assert (engine.preemptions > 0) == (pages is not None)
    assert (engine.counts.drafts > 0) == (speculate != "off")
    if len(models) == 2:
        assert 0.2 < engine.counts.accepted / engine.counts.drafts < 1


@pytest.mark.parametrize("overlap", [False, True])
def test_a_copy_of_the_target_is_always_right_even_at_temperature_1(overlap):
    """So the drafter has the target's noise and a right cache, also in shared and reused pages."""
    engine = real_engine(
        TARGET,
        TARGET,
        speculate="draft",
        num_speculative_tokens=4,
        overlap=overlap,
        max_num_batched_tokens=30,
        kv_cache_memory_bytes=2 * 16 * PAGE_BYTES,
    )
    samples = complete(engine, PROMPTS, 40, temperature=1.0)
    whole = [sample for sample in samples if sample.finish_reason == "length"]
    assert len(whole) > 5 and any(sample.cached_tokens for sample in whole)
    assert all(sample.accepted_tokens == sample.draft_tokens > 20 for sample in whole)
    assert all(s.tokens != greedy(TARGET, p, 40) for s, p in zip(samples, PROMPTS, strict=True))


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize(("length", "max_tokens"), [(25, 30), (30, 30), (32, 9), (40, 9), (62, 2)])
def test_drafting_stops_at_the_end_of_either_context(length, max_tokens, overlap):
    # GPT-2 has a table of positions, so one position too many is an IndexError.
    target = random_model("gpt2", max_position_embeddings=64)
    drafter = random_model("gpt2", seed=1, max_position_embeddings=32)
    engine = real_engine(
        target,
        drafter,
        context=64,
        overlap=overlap,
        speculate="draft",
        max_num_seqs=1,
        num_speculative_tokens=4,
    )
    (prompt,) = random_prompts(length)
    (sample,) = complete(engine, [prompt], max_tokens, temperature=0)
    assert sample.tokens == greedy(target, prompt, max_tokens)
    if not overlap:
        assert (sample.draft_tokens > 0) == (length < 32)


@pytest.mark.parametrize(("target_rows", "drafter_rows"), [(VOCAB, 512), (512, VOCAB), (320, 512)])
def test_embedding_tables_padded_to_other_sizes_never_give_a_padding_id(target_rows, drafter_rows):
    target, drafter = random_model(vocab_size=target_rows), random_model(vocab_size=drafter_rows)
    plain = complete(real_engine(target, speculate="off"), PROMPTS[:4], 30)
    engine = real_engine(target, drafter, speculate="draft", num_speculative_tokens=4)
    samples = complete(engine, PROMPTS[:4], 30)
    assert tokens_of(samples) == tokens_of(plain)
    assert engine.counts.drafts and max(map(max, tokens_of(samples))) < VOCAB


@pytest.mark.parametrize("overlap", [False, True])
def test_a_paused_draft_model_catches_up_rightly_also_on_shared_pages(overlap):
    runner = real_runner(
        with_draft_models(paged(TARGET), paged(TARGET)),
        speculate="draft",
        num_speculative_tokens=3,
        overlap=overlap,
        max_num_seqs=4,
        max_num_batched_tokens=40,
        kv_cache_memory_bytes=2 * 24 * PAGE_BYTES,
    )
    launch, rng = runner.launch, random.Random(0)

    def fitfully(plan):
        slots, depth = rng.choice([1, 4]), rng.choice([0, 0, 0, 1, 3])
        passes = {0: plan.passes[0]._replace(slots=slots, depth=depth)}
        launch(replace(plan, passes=passes if depth else {}))

    runner.launch = fitfully
    samples = complete(engine_on(runner), PROMPTS + PROMPTS, 40, temperature=1.0)
    whole = [sample for sample in samples if sample.finish_reason == "length"]
    assert sum(sample.cached_tokens > 0 and sample.draft_tokens > 0 for sample in whole) > 5
    assert all(sample.accepted_tokens == sample.draft_tokens for sample in whole)


def test_a_draft_model_reads_a_shared_prompt_once():
    drafter, fed = paged(DRAFTER), []
    runner = real_runner(
        with_draft_models(paged(TARGET), drafter), speculate="draft", num_speculative_tokens=1
    )
    body = drafter.body
    drafter.body = lambda batch, aux_layers: (
        fed.append(len(batch.tokens)) or body(batch, aux_layers)
    )
    samples = complete(engine_on(runner), random_prompts(165) * 8, 6, temperature=1.0)
    assert all(sample.draft_tokens for sample in samples if len(sample.tokens) == 6)
    assert 165 < sum(fed) < 2 * 165
