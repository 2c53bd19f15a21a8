"""The small kernels around the model: against their references, and on cases worked by hand."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from batchgen.device.transfer import upload_together
from batchgen_kernels import REFERENCE
from batchgen_kernels.checks import Checks
from batchgen_kernels.draft_model import DraftCache
from batchgen_kernels.step_state import ChainState, Chosen, Report, Sequences, StepPlan, Work
from gpu import TRITON, checks_for, has_gpu

CPU = torch.device("cpu")
both = pytest.mark.parametrize("kernels", [REFERENCE, TRITON], ids=lambda kernels: kernels.name)


def ints(values):
    return torch.tensor(values, dtype=torch.int32)


def blank(slots, drafts):
    work = Work(*torch.zeros((4, slots), dtype=torch.int32), torch.ones(slots, dtype=torch.bool))
    counts, verified, source, behind = torch.zeros((4, slots), dtype=torch.int32)
    tokens = torch.zeros((slots, drafts + 1), dtype=torch.int32)
    return work, Report(counts, tokens, verified, source, behind, torch.zeros(slots, 1, drafts))


@pytest.mark.parametrize(("slots", "drafts"), [(1, 1), (9, 0), (20, 4), (5, 16)])
def test_the_kernels_match_their_references(slots, drafts):
    # test_kernels.py has the n-gram kernels, which are slow in the interpreter.
    kernels = replace(TRITON, lookup=REFERENCE.lookup, learn=REFERENCE.learn)
    checks_for(TRITON if has_gpu() else kernels, torch.float32).step(slots, drafts)


def test_running_totals_carry_over_from_one_block_of_slots_to_the_next(monkeypatch):
    monkeypatch.setattr("batchgen_kernels.batching_triton.MOST_WAVES", 1)
    # These take one slot a program, and so have no blocks.
    kernels = replace(TRITON, skip_cached=REFERENCE.skip_cached)
    checks = Checks(
        replace(kernels, keep_accepted_kv=REFERENCE.keep_accepted_kv), CPU, torch.float32
    )
    checks.batching(70)
    checks.allot_drafts(70, 16)
    checks.chains(70, 3)
    checks.catching_up(70, 3)


@pytest.mark.parametrize(
    "name",
    [
        "allot_drafts",
        "calibrate",
        "choose_drafts",
        "extend_chains",
        "skip_cached",
        "keep_accepted_kv",
    ],
)
def test_the_checks_notice_a_kernel_that_does_nothing(name):
    checks = Checks(replace(REFERENCE, **{name: lambda *_: None}), CPU, torch.float32)
    with pytest.raises(AssertionError, match=name):
        checks.step(16, 4)


@both
def test_a_step_s_drafts_go_to_the_most_confident_and_ties_to_the_first_slot(kernels):
    # Slot 3 is still reading its prompt, and slot 4 has finished.
    confidence = [[0.9, 0.5, 0.1], [0.8, 0.5, 0.5], [0.0, 0.0, 0.0], [1, 1, 1], [1, 1, 1]]
    chosen = Chosen(torch.tensor(confidence), ints([0] * 5))

    def granted(total, reach=3):
        state = Sequences(None, ints([5] * 5), ints([4, 4, 4, 2, 4]), ints([9, 9, 9, 9, 5]))
        work, report = blank(5, 3)
        orders = StepPlan(ints([1] * 5), *ints([total, reach, 0, 0]))
        kernels.allot_drafts(orders, state, chosen, work, report)
        assert (work.fed - report.verified).tolist() == [1, 1, 1, 1, 0]
        assert (work.num_logits - report.verified).tolist() == [1, 1, 1, 0, 0]
        return report.verified.tolist()[:2]

    found = [granted(total) for total in (0, 1, 3, 4, 5, 99)]
    assert found == [[0, 0], [1, 0], [2, 1], [2, 2], [2, 3], [3, 3]]
    assert granted(99, reach=2) == [2, 2]


@both
def test_a_batch_has_each_slot_s_tokens_in_turn_and_then_padding(kernels):
    tokens = 100 * ints([1, 2, 3])[:, None] + torch.arange(20, dtype=torch.int32)
    table, first = ints([[[4, 7], [9, 9], [5, 6]]]), ints([15, 3, 2])
    start = kernels.prefix_sums(ints([3, 0, 1]))
    packed = kernels.pack(tokens, table, first, start, 5)
    assert packed.tokens.tolist() == [115, 116, 117, 302, 0]
    assert packed.slot_mapping.tolist() == [[4 * 16 + 15, 7 * 16, 7 * 16 + 1, 5 * 16 + 2, 0]]
    assert packed.context.tolist() == [18, 3, 3]
    rows = kernels.logit_rows(ints([0, 2, 2, 3]), start, first, ints([10, 0, 3]), 4)
    assert [column.tolist() for column in rows] == [[0, 0, 2, 0], [1, 2, 3, 0], [7, 8, 0, 0]]


@both
def test_acceptance_cuts_at_a_mismatch_an_end_token_or_the_limit(kernels):
    # Each slot knows one token and has the drafts 5, 6 and 7. Token 9 ends a sample.
    tokens = ints([[1, 5, 6, 7, 0]] * 3 + [[1, 5, 9, 7, 0]] * 2 + [[1, 0, 0, 0, 0]])
    sampled = ints([5, 6, 7, 8, 5, 4, 7, 8, 5, 6, 7, 8, 5, 9, 7, 8, 5, 9, 7, 8])
    state = Sequences(tokens, ints([1] * 6), ints([1] * 6), ints([9, 9, 3, 4, 2, 9]))
    work, report = blank(6, 3)
    kernels.accept(sampled, None, ints([0, 4, 8, 12, 16, 20, 20]), ints([9]), state, work, report)
    runs = [row[:count].tolist() for row, count in zip(report.tokens, report.counts, strict=True)]
    assert runs == [[5, 6, 7, 8], [5, 4], [5, 6], [5, 9], [5], []]
    assert state.computed.tolist() == [4, 2, 2, 2, 1, 1]
    assert (state.length == state.limit).tolist() == [False, False, True, True, True, False]
    assert work.decoding.tolist() == [True, True, False, False, False, False]


@both
def test_a_draft_model_reads_the_slots_that_lag_least_and_a_shared_page_once(kernels):
    # Slots 0 and 1 share page 1, and slot 3's first page has been filled by another request.
    table, length = ints([[1, 2], [1, 3], [4, 5], [6, 7]]), ints([20, 18, 20, 21])
    state = Sequences(torch.zeros((4, 32), dtype=torch.int32), length, length - 1, length + 9)
    cache = DraftCache(table, torch.arange(8) == 6, ints([0] * 4))
    chain = ChainState(*torch.zeros((4, 4), dtype=torch.int32))
    kernels.begin_catch_up(
        cache, chain, state, blank(4, 3)[0], StepPlan(*ints([0, 0, 0, 4, 30])), 99
    )
    assert (chain.first.tolist(), chain.fed.tolist()) == ([0, 0, 0, 16], [20, 0, 5, 5])
    assert chain.going.tolist() == [1, 0, 0, 1]
    assert cache.filled.nonzero()[:, 0].tolist() == [1, 6]


def test_arrays_that_are_uploaded_together_keep_their_values_and_are_aligned():
    arrays = {
        "odd": np.arange(3, dtype=np.int32),
        "empty": np.zeros((0, 3), np.int64),
        "strided": np.arange(2**40, 2**40 + 6).reshape(2, 3).T,
        "float": np.float32([0.5]),
    }
    for name, tensor in upload_together(arrays, CPU).items():
        np.testing.assert_array_equal(tensor.numpy(), arrays[name], strict=True)
        assert tensor.data_ptr() % 16 == 0
