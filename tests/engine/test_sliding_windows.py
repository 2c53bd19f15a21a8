"""Sliding-window layers, which give back their pages."""

import pytest

from batchgen.engine.cache_layout import CacheSpec, Groups, plan_layout
from engines import assert_generates_as, paged, random_prompts, with_draft_models
from random_models import random_model

SLIDING, FULL = "sliding_attention", "full_attention"
GEMMA = {"layer_types": [SLIDING, SLIDING, FULL] * 2, "num_hidden_layers": 6, "sliding_window": 20}
LOGICAL_PAGE_BYTES = 6 * 2 * 16 * 32 * 4


@pytest.mark.parametrize(
    ("full", "sliding", "context", "drafter", "expected"),
    [
        (18, 18, 8192, 1, Groups(1, 1, 1024)),
        (10, 52, 8192, 0, Groups(1, 4, 1024)),
        (10, 52, 8192, 26, Groups()),
        (0, 32, 8192, 0, Groups(0, 1, 1024)),
        (0, 32, 8192, 1, Groups()),
        (18, 18, 1024, 0, Groups()),
    ],
)
def test_layers_are_grouped_with_little_waste(full, sliding, context, drafter, expected):
    layers = [CacheSpec(4096)] * full + [CacheSpec(4096, window=1024)] * sliding
    assert plan_layout(layers, context, [CacheSpec(4096)] * drafter).groups == expected


@pytest.mark.parametrize(("overlap", "with_drafter"), [(False, False), (True, True)])
def test_requests_that_outgrow_the_pool_run_at_once_and_match_generate(overlap, with_drafter):
    module = random_model("gemma3_text", **GEMMA, eos_token_id=None, tie_word_embeddings=False)
    module.lm_head.weight.data[1] = 0
    drafters = [paged(random_model(num_hidden_layers=1))] * with_drafter
    # Whole, the requests would take 34 logical pages. A drafter makes each half as large again.
    engine = assert_generates_as(
        module,
        with_draft_models(paged(module), *drafters),
        random_prompts(40, 37, 36, 5),
        max_tokens=100,
        overlap=overlap,
        num_speculative_tokens=2,
        max_num_batched_tokens=32,
        kv_cache_memory_bytes=(33 if with_drafter else 22) * LOGICAL_PAGE_BYTES,
    )
    assert engine.capacity.groups == Groups(1, 2, 20) and engine.capacity.pool_tokens < 22 * 16
    assert engine.preemptions == 0 and engine._scheduler._steps < 120
