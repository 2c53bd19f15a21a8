"""The Triton kernels that find shared prefixes, alone and in an engine."""

from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest
import torch

from batchgen.runtime.builder import Models
from batchgen_kernels import REFERENCE, attention_triton, triton_kernels
from batchgen_kernels.attention import PAGE_SIZE
from batchgen_kernels.checks import Checks
from batchgen_kernels.checks.attention import share
from batchgen_kernels.checks.base import starts_of
from batchgen_kernels.cpu import CPU_KERNELS
from batchgen_kernels.prefix_groups import find_groups
from engines import complete, engine_on, paged, real_runner, tokens_of
from fake_runner import allow_preemption
from random_models import random_model


def groups_of(fed, prefixes, context=700, change=None):
    """Each slot's shared keys, and each group's tokens."""
    table = share(torch.arange(len(fed) * 44, dtype=torch.int32).view(-1, 44), prefixes)
    if change:
        table[change] = -5
    fed = torch.tensor(fed, dtype=torch.int32)
    sizes = {"tokens": int(fed.sum()), "members": 3, "tile": 4, "units": 8}
    found, _ = find_groups(table, starts_of(fed), torch.full_like(fed, context), **sizes)
    places = zip(found.places.tolist(), found.sizes.tolist(), strict=True)
    tokens = [found.order[place : place + size].tolist() for place, size in places if size]
    assert found.counts[0] == sum(-(-len(each) // 4) for each in tokens)
    return found.shared.tolist(), tokens


def test_a_group_has_whole_units_and_the_drafts_of_its_members():
    found = groups_of([1, 2, 1, 3, 1], [((0, 1, 3), 27)])
    assert found == ([384, 384, 0, 384, 0], [[0, 1, 2, 4, 5, 6]])


@pytest.mark.parametrize("fed", [0, 40])
def test_a_group_ends_when_too_few_of_its_members_decode(fed):
    assert groups_of([1, fed, 1], [((0, 1, 2), 27)]) == ([0, 0, 0], [])


def test_a_slot_joins_the_longest_prefix_that_enough_share():
    shared, tokens = groups_of([1] * 7, [(range(7), 16), ((1, 3, 5), 40), ((0, 2), 40)])
    assert shared == [256, 640, 256, 640, 256, 640, 256] and tokens == [[0, 2, 4, 6], [1, 3, 5]]


def test_a_prefix_ends_before_the_queries():
    assert groups_of([5] * 3, [(range(3), 40)], context=644)[0] == [512] * 3


def test_a_slot_with_one_other_page_reads_its_own():
    assert groups_of([1] * 4, [(range(4), 32)], change=(2, 3))[0] == [512, 512, 0, 512]


@pytest.mark.exhaustive
@pytest.mark.slow
@pytest.mark.parametrize("fp8", [False, True])
def test_every_candidate_passes_the_start_up_check(fp8):
    checks = Checks(triton_kernels(), torch.device("cpu"), torch.float16, fp8)
    table = checks.kernels.launch_table
    checks.shared_prefixes(4, 1, 16, scored=True)
    (case,) = (case for case in table.offered if case.startswith("prefix"))
    for candidate in table.offered[case][1:]:
        table.chosen[case] = candidate
        checks.shared_prefixes(4, 1, 16)


@pytest.mark.parametrize(("temperature", "fp8"), [(0, False), (0.8, True)])
@pytest.mark.slow
def test_groups_that_form_shrink_and_are_preempted_keep_the_text(temperature, fp8, monkeypatch):
    """Attention alone is Triton's, since the interpreter is slow."""
    members, triton = [], triton_kernels()

    def watched(*arguments, **options):
        found = find_groups(*arguments, **options)
        members.append(int(found[0].shared.count_nonzero()))
        return found

    monkeypatch.setattr(attention_triton, "find_groups", watched)
    shape = {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1}
    module, random = random_model(max_position_embeddings=320, **shape), np.random.default_rng(0)
    document = random.integers(3, 9, 256)
    prompts = [np.r_[document, random.integers(3, 9, n)].astype(np.int32) for n in range(7, 13)]

    def generate(kernels, **speed):
        model = paged(module, kernels)
        if fp8:
            model.cache.use_fp8()
        page = PAGE_SIZE * sum(spec.token_bytes for spec in model.cache.specs)
        speed |= {"kv_cache_memory_bytes": 26 * page} if speed["speculate"] == "self" else {}
        engine = allow_preemption(engine_on(real_runner(Models(model, []), 320, **speed)))
        return tokens_of(complete(engine, prompts, 12, temperature=temperature)), engine

    expected, _ = generate(CPU_KERNELS, speculate="off")
    names = ("allocate_kv", "write_kv", "paged_attention", "choose_pages")
    kernels = replace(REFERENCE, **{name: getattr(triton, name) for name in names})
    found, engine = generate(kernels, speculate="self", num_speculative_tokens=1)
    assert found == expected and engine.preemptions
    assert 0 < engine.counts.accepted < engine.counts.drafts
    assert any(0 < later < earlier for earlier, later in pairwise(members)) and members[-1] == 0
