"""How attention's work is dealt out to programs."""

import numpy as np
import pytest
import torch

from batchgen_kernels import triton_kernels
from batchgen_kernels.attention_schedule import schedule
from batchgen_kernels.checks import Checks
from batchgen_kernels.chips import CHIPS, OTHER_CHIP

CPU = torch.device("cpu")


def on_mi300x(requests, padding=0, window=0):
    """For Llama 3 8B. Each list's slots, each slot's splits, and the limits."""
    fed, context = torch.tensor(requests, dtype=torch.int32).T.contiguous()
    starts = torch.nn.functional.pad(fed.cumsum(0), (1, 0)).int()
    made, limits = schedule(
        *(starts, context),
        tokens=int(fed.sum()) + padding,
        longest=int(context.max()),
        window=window,
        decode_tile=8,
        prefill_tile=32,
        units=CHIPS["gfx942"].compute_units / 8,
    )
    lists = [owners[:count].tolist() for owners, count in zip(*made[1::-1], strict=True)]
    return lists, made.splits.tolist(), limits


@pytest.mark.parametrize("fed", [1, 5, 17])
def test_sixteen_requests_fill_the_chip_with_any_number_of_drafts(fed):
    (split, whole, prefill), _, _ = on_mi300x([(fed, 4096)] * 16)
    assert 8 * len(split) >= 8 * 304 and not whole and not prefill


def test_few_requests_are_split_beside_a_prompt_that_fills_the_step():
    (split, _, prefill), _, _ = on_mi300x([(1, 4096)] * 16 + [(8000, 8000)])
    assert 8 * len(split) >= 8 * 304 and prefill == [16] * 250


def test_a_full_batch_splits_only_its_outliers():
    (split, whole, _), splits, _ = on_mi300x([(1, 1280)] * 1023 + [(1, 40000)])
    assert set(split) == {1023} and whole == list(range(1023))
    assert 40000 / splits[1023] < 3 * 1280


@pytest.mark.parametrize("seed", range(12))
def test_each_tile_is_listed_once_within_the_limits(seed):
    rng = np.random.default_rng(seed)
    slots = int(rng.choice([1, 3, 20, 150, 1100]))
    fed = rng.choice([0, 1, 5, 9, 33, 300], slots, p=rng.dirichlet([0.5] * 6))
    context = fed + rng.integers(1, rng.choice([100, 3000, 60000]), slots)
    requests, window = list(zip(fed, context, strict=True)), int(rng.choice([0, 0, 500]))
    lists, splits, limits = on_mi300x(requests, int(rng.integers(1, 3)), window)
    assert all(len(items) <= most for items, most in zip(lists, limits, strict=True))
    decode, prefill = (np.bincount(i, minlength=slots) for i in (lists[0] + lists[1], lists[2]))
    as_decode = (decode == -(-fed // 8) * splits) & (prefill == 0)
    assert (as_decode | ((decode == 0) & (prefill == -(-fed // 32)))).all()


@pytest.mark.parametrize(("window", "fp8"), [(0, False), (150, False), (0, True)])
def test_prefill_tiles_and_splits_in_one_batch_match_the_reference(window, fp8):
    kernels = triton_kernels(OTHER_CHIP._replace(compute_units=4))
    requests = [(3, 700), (0, 9), (70, 330), (20, 20), (8, 300)]
    Checks(kernels, CPU, torch.float16, fp8).attention(4, 1, 16, requests, window, has_sinks=True)
