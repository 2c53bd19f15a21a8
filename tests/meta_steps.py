"""Models at production size on the meta device, and real engine steps on them.

That device holds no values, so a step fails if it reads a tensor on the host or has a shape that
depends on data.
"""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import torch
from transformers import AutoConfig

from batchgen.assembly import Launching, build_runner
from batchgen.config import Penalties, Sampling, SpeedSettings
from batchgen.device.memory import plan_batch
from batchgen.device.picking import Rules
from batchgen.engine.budget import Budget
from batchgen.engine.completions import Completions
from batchgen.engine.request import Request
from batchgen.engine.scheduler import Scheduler
from batchgen.engine.stops import StopRules
from batchgen.model.attention import ATTENTION_NAME
from batchgen.model.loading import load_weights
from batchgen.model.paged import PagedModel
from batchgen.model.ranks import ALONE
from batchgen_kernels import triton_kernels

META = torch.device("meta")
RULES = Rules((1, 2), 4, Penalties(repetition_penalty=1.1, frequency_penalty=0.1), logprobs=True)


def meta_weights(name, settings, ranks=ALONE, fp8=False):
    checkpoint = SimpleNamespace(config=AutoConfig.for_model(name, **settings), dummy=True)
    return load_weights(checkpoint, torch.bfloat16, META, triton_kernels(), ranks, fp8).eval()


def meta_model(module, ranks=ALONE, fp8_cache=False):
    module.set_attn_implementation(ATTENTION_NAME)
    model = PagedModel(module, triton_kernels(), module.config.vocab_size, ranks)
    if fp8_cache:
        model.cache.dtype = torch.uint8
    return model


def launch_steps(models, sizes=None, pages=24000):
    """A step with every drafter at work, padded to each of a GPU's sizes."""
    speed, groups = SpeedSettings(), models.target.cache.best_groups(8192, 0)
    capacity = replace(plan_batch(speed, torch.device("cuda"), 8192, True, 0, groups), pages=pages)
    models.target.cache.arrange(groups)
    for cache in models.caches:
        cache.allocate(pages)
    runner = build_runner(models, speed, capacity, RULES, Launching(overlap=True))
    budget = Budget(capacity, replace(runner.drafters, fixed=True), lead=1)
    scheduler = Scheduler(capacity, Completions(1024, 16, StopRules((), (), str)), budget)
    scheduler.add(Request(0, 0, np.ones(5, np.int32), 99, Sampling(), 0))
    plan = scheduler.plan()
    for size in sizes or (*capacity.size_classes[:10], 2048, capacity.step_tokens):
        runner.stage.least_size = size
        runner.launch(replace(plan, passes=plan.passes._replace(depth=min(plan.passes.depth, 2))))
