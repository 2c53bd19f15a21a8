"""The C attention kernel on requests that share pages."""

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from batchgen_kernels import REFERENCE, cpu
from batchgen_kernels.attention import PAGE_SIZE, Mask
from batchgen_kernels.checks.base import TOLERANCE, starts_of
from batchgen_kernels.cpu import compiler

CPU = torch.device("cpu")


def attention_on(tables, fed, context, shape=(6, 2, 64), dtype=torch.float32, **options):
    """Return a function that runs the given kernels on some of the slots. Page 0 holds NaN."""
    heads, kv_heads, head_dim = shape
    table = torch.nn.utils.rnn.pad_sequence(list(map(torch.tensor, tables)), batch_first=True).int()
    fed, context = torch.tensor(fed).int(), torch.tensor(context).int()
    torch.manual_seed(0)
    caches = cpu.allocate_kv(int(table.max()) + 1, kv_heads, head_dim, dtype, CPU)
    for cache in caches:
        cache.copy_(torch.randn(cache.shape))[0] = torch.nan
    queries = [torch.randn(count, heads, head_dim, dtype=dtype) for count in fed]

    def attend(kernels, slots=slice(None)):
        layout = (table[slots], starts_of(fed[slots]), context[slots])
        query = torch.cat(queries[slots])
        return kernels.paged_attention(query, *caches, *layout, head_dim**-0.5, **options)

    return attend


@pytest.mark.parametrize("seed", range(24))
def test_no_bit_of_a_result_depends_on_who_shares_its_pages(seed):
    rng = np.random.default_rng(seed)
    unused, tables, fed, context = iter((1 + rng.permutation(400)).tolist()), [[]], [], []
    for _ in range(12):
        # Each request continues some of an earlier one's full pages, so prefixes nest.
        earlier = tables[rng.integers(len(tables))][:-1]
        prefix = earlier[: len(earlier) - rng.choice([0, 0, 1, 5])]
        own = int(rng.integers(1, 40 if prefix else 300))
        tables.append(prefix + [next(unused) for _ in range(-(-own // PAGE_SIZE))])
        context.append(len(prefix) * PAGE_SIZE + own)
        fed.append(min(own, int(rng.choice([0, 1, 1, 5, 30]))))
    shape, dtype = [((6, 2, 64), torch.float32), ((7, 1, 128), torch.bfloat16)][seed % 2]
    options = {"window": [0, 0, 70][seed % 3], "mask": Mask.BLOCK if seed % 5 == 0 else Mask.CAUSAL}
    attend = attention_on(tables[1:], fed, context, shape, dtype, **options)

    together = attend(cpu)
    assert_close(together, attend(REFERENCE), rtol=TOLERANCE[dtype], atol=TOLERANCE[dtype])
    assert torch.equal(together, torch.cat([attend(cpu, slice(s, s + 1)) for s in range(12)]))


@pytest.mark.parametrize(
    ("shared", "fed", "window", "passes"),
    [
        (20, [1] * 24, 0, 3),
        # One group has ended or was preempted, and another has shrunk.
        (20, [1, 0, 1] * 4 + [1, 0, 0] * 4, 0, 2),
        (20, [1] * 24, 64, 24),
        (1, [1] * 24, 0, 24),
    ],
)
def test_the_samples_of_a_document_go_through_it_in_one_pass_from_any_slots(
    shared, fed, window, passes, monkeypatch
):
    def counting(library, function, *arguments):
        tasks.append(getattr(library, function)(*map(compiler._convert, arguments)))

    tasks = []
    monkeypatch.setattr(cpu, "call", counting)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 1)
    documents = np.arange(1, 1 + 3 * shared).reshape(3, shared).tolist()
    tables = [[*documents[slot % 3], 100 + 2 * slot, 101 + 2 * slot] for slot in range(24)]
    attention_on(tables, fed, [(shared + 2) * PAGE_SIZE] * 24, window=window)(cpu)
    assert tasks == [passes]
