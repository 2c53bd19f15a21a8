"""Sizing the KV pool, and steps that run out of memory anyway."""

import weakref

import pytest
import torch

from batchgen.device.memory import count_logical_pages
from batchgen.engine.cache_layout import CacheSpec, plan_layout
from batchgen.errors import Failure, Refusal
from batchgen.settings import SpeedSettings
from batchgen_kernels import REFERENCE
from engines import (
    complete,
    engine_on,
    paged,
    random_prompts,
    real_engine,
    real_runner,
    tokens_of,
    with_draft_models,
)
from random_models import random_model

PROMPTS = random_prompts(60, 70, 33, 5, 90, 21)
GIB = 2**30
MIB_PAGES = plan_layout([CacheSpec(2**16)], context=256)


def test_the_pool_gets_what_the_trial_leaves_of_the_allowed_share(monkeypatch):
    held = weakref.WeakSet()

    def trial():
        held.add(built := torch.ones(1))
        return built

    monkeypatch.setattr(
        torch.cuda, "mem_get_info", lambda _: ((48 - 7 * len(held)) * GIB, 64 * GIB)
    )
    speed, gpu = SpeedSettings(gpu_memory_utilization=0.75), torch.device("cuda")
    assert count_logical_pages(speed, gpu, MIB_PAGES, 8, trial) == (48 - 7 - 16) * 1024
    assert not held
    with pytest.raises(Refusal, match="--gpu-memory-utilization"):
        count_logical_pages(SpeedSettings(gpu_memory_utilization=0.3), gpu, MIB_PAGES, 8, trial)


class Scarce:
    """A kernel that runs out of memory, in the second layer, on more than `most` tokens."""

    most = 10**6

    def __init__(self):
        self.sizes = []

    def __call__(self, gate_up):
        self.sizes.append(len(gate_up))
        if len(gate_up) > self.most:
            raise torch.OutOfMemoryError("Tried to allocate 2 GiB.")
        return REFERENCE.silu_mul(gate_up)


def scarce_runner(kernel, **options):
    kernels = type(REFERENCE)(silu_mul=kernel)
    models = with_draft_models(paged(random_model(), kernels), paged(random_model(), kernels))
    return real_runner(models, max_num_batched_tokens=128, num_speculative_tokens=3, **options)


def test_the_warm_up_runs_the_largest_step():
    scarce_runner(kernel := Scarce(), overlap=True)
    # The last layer's MLP runs on the logit rows alone.
    assert {128, 8 * 4} <= set(kernel.sizes)
    kernel.most = 127
    with pytest.raises(Refusal, match="Lower --max-num-batched-tokens"):
        scarce_runner(kernel, overlap=True)


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("good_steps", [0, 3])
def test_a_step_that_runs_out_shrinks_the_batch_and_keeps_the_text(overlap, good_steps, caplog):
    runner = scarce_runner(kernel := Scarce(), overlap=overlap)
    launch, launched = runner.launch, []

    def launch_with_less(plan):
        launched.append(plan)
        kernel.most = 10 if len(launched) > good_steps else 10**6
        launch(plan)

    runner.launch = launch_with_less
    engine = engine_on(runner)
    expected = complete(real_engine(random_model(), speculate="off"), PROMPTS, 20)
    assert tokens_of(complete(engine, PROMPTS, 20)) == tokens_of(expected)
    assert engine.capacity.step_tokens <= 8 and "ran out of memory" in caplog.text


def test_a_device_without_room_for_one_token_fails_with_advice():
    runner = scarce_runner(kernel := Scarce())
    kernel.most = 0
    with pytest.raises(Failure, match=r"2 GiB.*Lower --gpu-memory-utilization"):
        complete(engine_on(runner), PROMPTS, 5)
